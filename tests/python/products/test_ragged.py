"""Ragged and gathered products at their edges: known values, huge tensors, graphs, bad offsets and bad arguments."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from support.backends import menu_of
from support.bad_offsets import BAD_OFFSETS, dtype_of
from support.case import BF16, FP32, Case, Data, Output, Tensor
from support.parameters import on_every_backend
from support.processes import run_scenario
from support.table.common import SWIGLU, ragged_k, ragged_rows
from support.table.ragged import EDGES

import gemmsmith as gs

MOST_GROUPS = 32768

# It lets the next kernel start at once, and only writes much later.
LATE_COPY = r"""
extern "C" __global__ void late_copy(short* to, const short* from, int count) {
  asm volatile("griddepcontrol.launch_dependents;");
  const long long start = clock64();
  while (clock64() - start < 20000000) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}
"""


def ones(backend, *shape):
    return backend.from_numpy(np.ones(shape), BF16)


def values_of(backend, tensor):
    return backend.to_numpy(tensor).astype(float)


def of_ones(name, why, given, **fields):
    return Case(name, why, **given | {key: replace(given[key], values=1) for key in "ab"} | fields)


def known_results():
    """Cases, each with the values of its first output along that one's first axis."""
    old = {"inputs": {"c": Tensor("e, m, n", FP32, values=7)}, "outputs": (Output(FP32, into="c"),)}
    for sizes in [(16, 0, 16), (0, 0, 32), (32, 0, 0), (0, 0, 0)]:
        case = of_ones("ragged-k-{}-{}-{}".format(*sizes), "a slice equals its group's size", ragged_k(sizes))
        yield case, sizes
        why, adding = (
            "an empty group keeps its old values",
            {"epilogue": "return c + acc", "call": {"accumulate": True}},
        )
        yield case.variant("accumulate", why=why, **adding, **old), np.add(sizes, 7)
    bias = {"epilogue": "return acc + bias", "inputs": {"bias": Tensor("e, n", values=[[2], [3]], per_group=True)}}
    yield of_ones("ragged-empty-k", "the result is the bias", ragged_rows((1, 2), k=0), **bias, call={}), (2, 3, 3)
    yield of_ones("ragged-empty-m", "the result is empty", ragged_rows((0, 0)), **bias, call={}), ()
    unused = of_ones("ragged-unused", "a is NaN from row 40 on", ragged_rows((16, 24), k=128, unused=24))
    reduced = {"epilogue": "return acc, sum(acc, axis=0), amax(acc)", "outputs": (Output(), Output(FP32), Output(FP32))}
    allocated = unused.variant("allocated", outputs=(Output(allocated=True),))
    for case in (unused, allocated, unused.variant("reduced", **reduced)):
        yield case, [128] * 40 + [0] * 24


def empty_problems():
    allocated = {"outputs": (Output(allocated=True),)}
    yield Case("ragged-empty-n", "N is 0", **ragged_rows((3, 4), n=0), **allocated)
    yield Case("ragged-k-empty-m", "M is 0", **ragged_k((3, 4), m=0), **allocated)
    yield Case("ragged-k-empty-n", "N is 0", **ragged_k((3, 4), n=0), **allocated)
    yield Case("ragged-k-nothing-live", "all of K is unused", **ragged_k((0, 0), unused=40), **allocated)
    yield Case("gather-empty", "there is no index", (0, 24, 16), a=Tensor("5, k"), gather=Tensor("m", "int32"))
    yield Case("gather-ragged-k-empty", "there is no index", **ragged_k((0, 0), gather="int64"))


KNOWN_RESULTS = dict(known_results())


@on_every_backend([*KNOWN_RESULTS, *empty_problems()])
def test_hard_case(case, check):
    check(case)


@pytest.mark.parametrize("case", KNOWN_RESULTS, ids=lambda case: case.name)
def test_the_hard_cases_are_held_to_their_known_values(case):
    allowed, *reductions = Data(case).expected()
    for bound in (allowed.low, allowed.high):
        assert [np.unique(part).item() for part in bound] == list(KNOWN_RESULTS[case])
    assert [np.unique(reduction.low).item() for reduction in reductions] in ([], [40 * 128, 128])


GATED = {"epilogue": SWIGLU.format(split="halves"), "inputs": {"bias": Tensor("n")}, "outputs": (Output(),) * 2}
MENU_PROBLEMS = [
    Case("ragged-rows", "", **ragged_rows(EDGES, 528, 136, unused=70)),
    Case("ragged-k", "", **ragged_k(EDGES[1:-2], 264, 272, unused=70)),
    Case("gather-ragged-rows", "", **ragged_rows(EDGES, 528, 136, unused=70, gather="int32"), **GATED),
    Case("gather-ragged-k", "", **ragged_k(EDGES[1:-2], 264, 272, unused=70, gather="int32")),
]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "problem",
    [pytest.param(x, id=x.name, marks=[pytest.mark.long] * (x is not MENU_PROBLEMS[0])) for x in MENU_PROBLEMS],
)
def test_every_config_of_the_menu(problem, check):
    menu = menu_of(problem)
    assert 1 <= len(menu) <= 16
    check(*(problem.variant(config, why="the planner may return this config", config=config) for config in menu))


def test_expert_weights_of_more_than_2_to_the_32_elements(backend):
    weights, experts = backend.sparse_buffer(513 * 2048 * 4096).reshape(513, 2048, 4096), [255, 256, 512]
    for expert in [0, *experts]:
        weights[expert] = expert % 7 + 1
    offsets = backend.indices(np.searchsorted(experts, np.arange(514)))
    result = gs.matmul(ones(backend, 3, 4096), weights.swapaxes(1, 2), offsets=offsets, **backend.options())
    assert [np.unique(row).item() for row in values_of(backend, result)] == [16384, 20480, 8192]


@pytest.mark.parametrize("gather", [None, "loadgather", "copygather"])
def test_ragged_offsets_past_32_bits(backend, gather):
    """Rows of a and of the result, and then the result's matrices, are 2^30 elements apart."""
    buffer, scales = backend.sparse_buffer(5 * 2**30).reshape(5, -1), np.arange(1, 6)
    a, rows, matrices = buffer[:, :64], buffer[:, 128:192], buffer[:, 256:4352].reshape(5, 64, 64)
    a[...], rows[...], matrices[...] = backend.from_numpy(scales[:, None], BF16), float("nan"), float("nan")
    options = {"gather": backend.indices([4, 3, 2, 1, 0]), "config": gather} if gather else {}
    options |= backend.options()
    picked = scales[::-1] if gather else scales
    gs.matmul(a, ones(backend, 3, 64, 64), offsets=backend.indices([0, 1, 4, 5]), out=rows, **options)
    assert (64 * picked == values_of(backend, rows).T).all()
    gs.matmul(a.T, ones(backend, 5, 64), k_offsets=backend.indices(range(6)), out=matrices, **options)
    assert (picked == values_of(backend, matrices).T).all()


@gs.fuse
def with_group_sums(acc, scale):
    return acc * scale, gs.sum(acc, axis=0, per_group=True)


def test_the_most_groups(backend):
    lengths = np.random.default_rng(0).choice([0, 0, 0, 1, 2], MOST_GROUPS)
    lengths[-1] = 3
    offsets, groups = backend.indices(np.cumsum([0, *lengths])), np.repeat(np.arange(MOST_GROUPS), lengths)
    scales, weights = np.arange(MOST_GROUPS) % 3 + 1, np.arange(MOST_GROUPS) % 5 + 1
    a, b = ones(backend, len(groups), 8), backend.from_numpy(weights[:, None, None] * np.ones((8, 8)), BF16)
    scale = gs.per_group(backend.from_numpy(scales, FP32))
    rows, sums = with_group_sums(a, b, scale, offsets=offsets, **backend.options())
    assert ((8 * weights * scales)[groups] == values_of(backend, rows).T).all()
    assert (8 * weights * lengths == values_of(backend, sums).T).all()
    assert (lengths == values_of(backend, gs.matmul(a.T, a, k_offsets=offsets, **backend.options())).T).all()


def expert_products(x, weights, scale, offsets, gather, config=None):
    """A gathered forward product with a sum for each group, and its weights' gradient."""
    y, sums = with_group_sums(x, weights, gs.per_group(scale), offsets=offsets, gather=gather, config=config)
    return y, sums, gs.matmul(x.T, y, k_offsets=offsets, gather=gather, config=config)


def expert_tensors(backend, sizes, seed=0, rows=256):
    random = np.random.default_rng(seed)
    reals = [backend.from_numpy(random.standard_normal(shape), BF16) for shape in [(100, 72), (4, 72, 136), 4]]
    return [*reals, backend.indices(np.cumsum([0, *sizes])), backend.indices(random.integers(-1, 100, rows))]


EACH_SCHEDULE = pytest.mark.parametrize("config", ["static-copygather", "dynamic-loadgather"])


@pytest.mark.gpu
@EACH_SCHEDULE
def test_one_graph_serves_any_ragged_groups(backend, config):
    torch, tensors = backend.torch, expert_tensors(backend, [64] * 4)
    expert_products(*tensors, config)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = expert_products(*tensors, config)
    expert_products(*expert_tensors(backend, [70] * 4, rows=280), config)
    routings = itertools.cycle([[64, 64, 64, 64], [256, 0, 0, 0], [0, 1, 0, 255], [3, 0, 40, 0]])
    for seed, sizes in enumerate(itertools.islice(routings, 12)):
        for tensor, new in zip(tensors, expert_tensors(backend, sizes, seed), strict=True):
            tensor.copy_(new)
        graph.replay()
        assert list(map(torch.equal, replayed, expert_products(*tensors, config))) == [True] * 3, sizes


@pytest.mark.gpu
@EACH_SCHEDULE
@pytest.mark.parametrize("axis", ["offsets", "k_offsets"])
def test_dependent_launch_waits_for_offsets_and_gather(backend, axis, config):
    """The calls are captured, since under GEMMSMITH_CHECK=1 an eager one would wait for the stream to read offsets."""
    cupy, torch = pytest.importorskip("cupy"), backend.torch
    late_copy, stream = cupy.RawKernel(LATE_COPY, "late_copy"), cupy.cuda.Stream(non_blocking=True)
    late_copy((1,), (1,), (np.uint64(0), np.uint64(0), np.int32(0)))
    settled = expert_tensors(backend, [3, 200, 0, 40], seed=1)
    y = expert_products(*settled, config)[0]

    def call(x, weights, scale, offsets, gather):
        if axis == "k_offsets":
            return (gs.matmul(x.T, y, k_offsets=offsets, gather=gather, config=config),)
        return with_group_sums(x, weights, gs.per_group(scale), offsets=offsets, gather=gather, config=config)

    expected = call(*settled)
    for late, stale in enumerate(expert_tensors(backend, [64] * 4)):
        tensors, graph = [*settled[:late], stale, *settled[late + 1 :]], torch.cuda.CUDAGraph()
        addresses = np.uint64(stale.data_ptr()), np.uint64(settled[late].data_ptr())
        with stream, torch.cuda.graph(graph, stream=torch.cuda.ExternalStream(stream.ptr)):
            late_copy((1,), (256,), (*addresses, np.int32(stale.nbytes // 2)))
            results = call(*tensors)
        graph.replay()
        assert all(map(torch.equal, results, expected)), f"tensor {late} was read early"


@pytest.mark.parametrize("axis", ["offsets", "k_offsets"])
def test_bad_ragged_offsets_are_an_error_before_any_write(backend, axis):
    """On the GPU, that is because the tests run under GEMMSMITH_CHECK=1."""
    shapes = [(300, 8), (4, 8, 8), (300, 8)] if axis == "offsets" else [(8, 300), (300, 8), (4, 8, 8)]
    a, b, out = (ones(backend, *shape) for shape in shapes)
    good = backend.indices([0, 100, 100, 230, 300])
    gs.matmul(a, b, **{axis: good}, **backend.options())
    for name, values in BAD_OFFSETS.items():
        with pytest.raises(ValueError, match=f"matmul: .*'{axis}'"):
            gs.matmul(a, b, out=out, **{axis: backend.indices(values, dtype_of(values))}, **backend.options())
        assert (values_of(backend, out) == 1).all(), name


@pytest.mark.gpu
def test_bad_ragged_offsets_stay_in_bounds_and_are_reported_later():
    assert run_scenario("survive_bad_offsets", GEMMSMITH_CHECK=None) >= len(BAD_OFFSETS)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["offsets", "gather"])
def test_ragged_indices_on_another_device_are_refused(backend, name):
    indices = {"offsets": backend.indices([0, 8]), "gather": backend.indices(range(8))}
    with pytest.raises(ValueError, match=f"'{name}'.*cpu"):
        gs.matmul(ones(backend, 8, 8), ones(backend, 1, 8, 8), **indices | {name: indices[name].cpu()})


def real(*shape):
    return np.ones(shape, np.float32)


OFFSETS = np.int32([0, 2, 2, 6])
ROWS = {"a": real(6, 8), "b": real(3, 8, 4), "offsets": OFFSETS}
DEPTH = {"a": real(5, 6), "b": real(6, 4), "k_offsets": OFFSETS}
DENSE = {"a": real(6, 8), "b": real(8, 4)}
TOO_MANY = np.zeros(MOST_GROUPS + 2, np.int32)
BAD_CALLS = {
    "both-axes": (ROWS | {"k_offsets": OFFSETS}, "k_offsets"),
    "real-offsets": (ROWS | {"offsets": real(4)}, "'offsets'.*float32"),
    "bool-offsets": (DEPTH | {"k_offsets": np.zeros(4, bool)}, "'k_offsets'.*bool"),
    "list": (ROWS | {"offsets": [0, 2, 2, 6]}, "'offsets'"),
    "matrix-of-offsets": (ROWS | {"offsets": OFFSETS[:, None]}, "'offsets'"),
    "scalar-offsets": (ROWS | {"offsets": np.zeros((), np.int32)}, "'offsets'"),
    "no-group": (DEPTH | {"k_offsets": OFFSETS[:1]}, "'k_offsets'"),
    "no-offset": (DEPTH | {"k_offsets": OFFSETS[:0]}, "'k_offsets'"),
    "too-many-rows": (ROWS | {"b": np.broadcast_to(real(8, 4), (32769, 8, 4)), "offsets": TOO_MANY}, "32,?768"),
    "too-many-k": (DEPTH | {"k_offsets": TOO_MANY}, "32,?768"),
    "only-the-ends": (ROWS | {"offsets": OFFSETS[1:]}, "'offsets'"),
    "one-weight": (ROWS | {"b": real(8, 4)}, "'b'"),
    "broadcast-weight": (ROWS | {"b": real(1, 8, 4)}, "'b'"),
    "batch-of-weights": (ROWS | {"b": real(2, 3, 8, 4)}, "'b'"),
    "batch-of-rows": (ROWS | {"a": real(3, 6, 8)}, "'a'"),
    "vector": (ROWS | {"a": real(8)}, "'a'"),
    "depths-differ": (ROWS | {"b": real(3, 4, 8)}, "'b'"),
    "batch-under-k": (DEPTH | {"b": real(3, 6, 4)}, "'b'"),
    "k-differs": (DEPTH | {"b": real(7, 4)}, "'b'"),
    "out-of-groups": (ROWS | {"out": real(3, 6, 4)}, "'out'"),
    "out-without-groups": (DEPTH | {"out": real(5, 4)}, "'out'"),
    "bias-for-other-groups": (ROWS | {"bias": real(2, 4)}, "'bias'"),
    "real-gather": (DENSE | {"gather": real(4)}, "'gather'.*float32"),
    "matrix-gather": (DENSE | {"gather": np.zeros((2, 2), np.int32)}, "'gather'"),
    "gather-of-a-vector": (DENSE | {"a": real(8), "gather": OFFSETS}, "'a'"),
    "gather-is-not-k": (DEPTH | {"gather": OFFSETS}, "'gather'"),
    "out-as-tall-as-the-source": (DENSE | {"gather": OFFSETS, "out": real(6, 4)}, "'out'"),
    "offsets-past-the-gather": (ROWS | {"gather": OFFSETS}, "'offsets'"),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_ragged_call_is_refused(name):
    arguments, message = BAD_CALLS[name]
    with pytest.raises((TypeError, ValueError), match=message):
        gs.matmul(**arguments)


BAD_EPILOGUES = {
    "input-without-groups": (DENSE, "acc + x", (3, 4), "'x'.*offsets"),
    "input-for-other-groups": (ROWS, "acc + x", (2, 4), "'x'"),
    "input-for-one-group": (DEPTH, "acc + x", (1, 4), "'x'"),
    "input-without-axes": (ROWS, "acc + x", (), "'x'|per_group"),
    "input-of-another-width": (ROWS, "acc + x", (3, 5), "'x'"),
    "input-with-a-batch": (DEPTH, "acc + x", (3, 2, 5, 4), "'x'"),
    "reduction-without-groups": (DENSE, "sum(acc, axis=0, per_group=True)", None, "per_group"),
    "reduction-keeps-the-rows": (ROWS, "sum(acc, axis=1, per_group=True)", None, "per_group"),
    "reduction-of-a-third-axis": (DEPTH, "sum(acc, axis=2, per_group=True)", None, "axis"),
}


@pytest.mark.parametrize("name", BAD_EPILOGUES)
def test_a_bad_use_of_ragged_groups_is_refused(name):
    arguments, source, shape, message = BAD_EPILOGUES[name]
    (_, a), (_, b), *indices = arguments.items()
    with pytest.raises((TypeError, ValueError), match=message):
        gs.fuse(source)(a, b, *([] if shape is None else [gs.per_group(real(*shape))]), **dict(indices))


def test_an_input_may_not_add_an_axis_to_ragged_rows():
    with pytest.raises(ValueError, match="'x'"):
        gs.fuse("acc + x")(ROWS["a"], ROWS["b"], real(3, 1, 4), offsets=OFFSETS)


@pytest.mark.parametrize("name", ["offsets", "gather"])
def test_an_output_may_not_share_memory_with_ragged_indices(name):
    out = np.zeros((6, 4), np.int32)
    with pytest.raises(ValueError, match=f"'{name}'"):
        indices = {"offsets": OFFSETS, name: out[0] if name == "offsets" else out[:, 0]}
        gs.fuse("cast(acc, int32)")(ROWS["a"], ROWS["b"], out=out, **indices)


@pytest.mark.parametrize("config", ["dynamic", "static", "loadgather", "static-copygather"])
def test_the_cpu_ignores_hints_on_ragged_schedules(config):
    assert (gs.matmul(**ROWS, gather=np.arange(6), config=config) == 8).all()


def test_a_cached_plan_takes_new_ragged_offsets_and_indices(backend):
    """Calls that differ in nothing but the values, types and strides of these look alike to a cache of plans."""
    a = backend.from_numpy(np.arange(8)[:, None] * np.ones(8), BF16)
    b = backend.from_numpy(np.arange(1, 3)[:, None, None] * np.ones((8, 8)), BF16)
    for cut, dtype, step in [(2, "int32", 1), (5, "int32", 1), (3, "int64", 1), (7, "int32", 2)]:
        picks = np.roll(np.arange(8), cut)
        offsets, gather = (backend.indices(np.repeat(x, step), dtype)[::step] for x in ([0, cut, 8], picks))
        result = gs.matmul(a, b, offsets=offsets, gather=gather, **backend.options())
        assert (8 * picks * np.repeat([1, 2], [cut, 8 - cut]) == values_of(backend, result).T).all()


@pytest.mark.parametrize("ragged", [False, True], ids=["dense", "ragged"])
def test_large_copies_keep_several_rows_in_flight(backend, ragged):
    """From 2^21 positions on, `map` loads rows in fours or twos, and a gather walks bands of columns."""
    random = np.random.default_rng(0)
    source, indices = random.integers(-8, 8, (999, 1036)), random.integers(-1, 999, 2051)
    ends = [0, 5, 5, 1030, 2049] if ragged else [0, 2051]
    live = np.arange(2051)[:, None] < ends[-1]
    gathered = np.where(indices[:, None] >= 0, source[indices], 0)
    groups = (len(ends) - 1,) if ragged else ()
    options = {"offsets": backend.from_numpy(np.array(ends), "int32")} if ragged else {}

    def padded(values):
        return backend.from_numpy(np.pad(values, ((0, 0), (0, 4))), BF16)[:, :-4]

    gather = backend.from_numpy(indices, "int32")
    b = ones(backend, *groups, 1036, 8)
    sums = gs.matmul(padded(source), b, gather=gather, out_dtype=FP32, config="copygather", **options)
    assert (values_of(backend, sums) == live * gathered.sum(1, keepdims=True)).all()

    nothing, c = (ones(backend, 2051, 0), ones(backend, *groups, 0, 1036)), padded(gathered)
    doubled, column_sums = gs.fuse("c + c, sum(c, axis=0)")(*nothing, c, **options)
    assert (values_of(backend, doubled) == live * 2 * gathered).all()
    assert (values_of(backend, column_sums) == (live * gathered).sum(0)).all()
    assert (values_of(backend, gs.fuse("c * d")(*nothing, c, c, **options)) == live * gathered**2).all()
