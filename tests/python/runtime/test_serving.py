"""Few rows, split K and batch invariance: faults that users have reported against other libraries, and refusals."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.backends import explain_for_hopper, for_this_gpu, menu_of, quantized
from support.case import BF16, FP32, PADDED, SHIFTED, SHIFTED_COLUMNS, Case, Data, Output, Tensor, offsets_of
from support.late_fill import assert_waits_for
from support.memory import poisoned_allocations
from support.parameters import CPU_CONFIGS, on_every_backend
from support.ranges import numpy_dtype
from support.table import CASES
from support.table.common import SMALL_TILE, operands, ragged_k, stacked
from support.table.eight_bit import IN_FP32
from support.table.features import experts, formats
from support.table.thin import THIN

import gemmsmith as gs

HEIGHTS = (1, 16, 32, 64, 128, 1024)


def odd_sizes():
    for (name, given), m in itertools.product(formats().items(), (1, 3, 5)):
        fields = {"outputs": IN_FP32, "long_on_gpu": name not in ("fp8-block", "bf16-mxfp4"), "runs_on_cpu": m == 3}
        yield Case(f"thin-odd-{name}-{m}", "the caller pads nothing", (m, 105, 2880), **given, **fields)
        fields["long_on_gpu"] = True
        yield Case(f"thin-odd-{name}-{m}-k", "nor K, which the thin kernel refuses", (m, 105, 106), **given, **fields)


@on_every_backend(odd_sizes())
def test_hard_case(case, check):
    check(case)


@pytest.mark.parametrize(
    "fields",
    [
        operands(majors="kn"),
        operands(majors="mk"),
        {"a": Tensor("m, k", layout=SHIFTED)},
        {"b": Tensor("k, n", layout=SHIFTED_COLUMNS)},
        {"mnk": (8, 64, 68)},
        {"b": stacked(32)},
        ragged_k((32, 32), majors="kk"),
        {"batch_invariant": True},
        {"batch_invariant": True, "config": f"{SMALL_TILE}-split2"},
    ],
    ids=[
        "n-major",
        "m-major",
        "shifted-a",
        "shifted-b",
        "odd-k",
        "concat-k",
        "ragged-k",
        "invariant",
        "invariant-split",
    ],
)
def test_a_thin_or_split_config_that_cannot_serve_is_refused(fields):
    case = Case("refused", "", **{"mnk": (8, 64, 64), "config": THIN, **fields})
    with pytest.raises(ValueError, match="'config'.*invariant" if case.batch_invariant else case.config):
        explain_for_hopper(case)


def splits_of(tile):
    return [f"{tile}-split{splits}" for splits in (1, 2, 3, 8, 33, 128, 256)]


# M and N, beside a K of 8192.
FEW_TILES = ((16, 2560), (8, 8192))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "configs",
    [
        pytest.param([None, *splits_of(SMALL_TILE)], id="planned"),
        pytest.param(splits_of("hopper-pingpong-64x128-c1x1"), id="c1x1"),
        pytest.param(splits_of("hopper-pingpong-64x128-c1x2"), id="c1x2"),
        pytest.param(splits_of("hopper-pingpong-64x128-c2x1"), id="c2x1", marks=pytest.mark.long),
        pytest.param([f"hopper-pingpong-64x64-c1x1-kcluster-split{parts}" for parts in (2, 3, 8)], id="kcluster"),
        pytest.param(splits_of("portable"), id="portable"),
        pytest.param([f"{THIN}-w{warps}" for warps in (1, 2, 4, 8)], id="thin"),
    ],
)
def test_no_split_hangs_even_beside_a_busy_stream(backend, configs):
    torch = backend.torch
    ones, other = torch.ones(8192, 8192, dtype=torch.bfloat16, device=backend.device), torch.cuda.Stream()
    for (m, n), config, is_busy in itertools.product(FEW_TILES, configs, (0, 1)):
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            for _ in range(is_busy):
                torch.mm(ones, ones)
        with poisoned_allocations():
            result = gs.matmul(ones[:m], ones[:n].T, out_dtype=FP32, config=config and for_this_gpu(config))
        assert result.unique().tolist() == [8192], config
    other.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_last_waves_folds_and_odd_widths_repeat_their_bits_beside_a_busy_stream(backend, dtype):
    torch = backend.torch
    draw = partial(torch.randn, dtype=getattr(torch, dtype), device=backend.device)
    large, other = draw(4096, 4096), torch.cuda.Stream()
    with_sums = gs.fuse("return acc, sum(acc * acc, axis=-1), amax(acc)")
    split = for_this_gpu("hopper-coop-128x128-c2x1-split3")
    for (m, n, k), config in ((1800, 1280, 2048), split), ((90, 1001, 4096), None), ((768, 768, 8192), None):
        call = partial(with_sums, draw(m, k), draw(n, k).T, config=config)
        alone = call()
        other.wait_stream(torch.cuda.current_stream())
        for _ in range(8):
            with torch.cuda.stream(other):
                torch.mm(large, large)
            with poisoned_allocations():
                assert all(map(torch.equal, call(), alone))
    other.synchronize()


@pytest.mark.parametrize("backend", CPU_CONFIGS, indirect=True)
def test_no_split_hangs_on_the_cpu_even_beside_other_calls(backend):
    """The CPU splits K only where there are fewer tiles still, as in the last shape."""
    ones, shapes = np.ones((8192, 8192), numpy_dtype(BF16)), [*FEW_TILES, (16, 256)]
    options = {"out_dtype": FP32, **backend.options()}
    assert "with K in" in str(gs.explain(ones[:16], ones[:256].T, **options))

    def values(m, n):
        return np.unique(gs.matmul(ones[:m], ones[:n].T, **options)).tolist()

    with poisoned_allocations(), ThreadPoolExecutor(len(shapes)) as pool:
        alone = [values(*shape) for shape in shapes]
        together = [pool.submit(values, *shape) for shape in shapes]
    assert alone == [call.result() for call in together] == [[8192]] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("config", [f"{SMALL_TILE}-split3", f"{THIN}-w4"])
def test_graph_replays_of_thin_and_split_products_equal_eager_calls(backend, config):
    torch = backend.torch
    x, w = (backend.from_numpy(np.ones(shape), BF16) for shape in ((256, 1024), (4, 136, 1024)))
    offsets = backend.indices([0, 64, 128, 192, 256])

    def products(x):
        matmul = partial(gs.matmul, x, out_dtype=FP32, config=for_this_gpu(config))
        return torch.stack([matmul(w[0].T), matmul(w.mT, offsets=offsets)])

    products(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = products(x)
    assert products(x.repeat(8, 1)).shape == (2, 2048, 136)
    for lengths in ([64, 64, 64, 64], [256, 0, 0, 0], [0, 1, 0, 255]) * 4:
        offsets.copy_(backend.indices(np.cumsum([0, *lengths])))
        x.normal_()
        w.normal_()
        graph.replay()
        assert torch.equal(replayed, products(x))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        "thin-bf16-normal",
        "thin-fp8-block-normal",
        "thin-bf16-mxfp4-normal",
        "thin-ragged-bf16-gather",
        "split-normal",
        "split-fp8-block",
        "split-ragged-rows-allocated",
        "mx-bf16-mxfp4",
    ],
)
def test_dependent_launch_waits_for_weights_scales_and_offsets(backend, name):
    (case,) = [case for case in CASES if case.name == name]
    data = Data(case)
    tensor_of = data.with_scales(lambda guarded: backend.upload(guarded)[0], quantized)
    tensors = {"a": data.a, "b": data.weights[0], **data.indices}
    for late, part in itertools.product(tensors, ("values", "scales")):
        given = {key: tensor_of(guarded) for key, guarded in tensors.items()}
        tensor = getattr(given[late], part) if isinstance(given[late], gs.Quantized) else given[late]
        if part == "scales" and tensor is given[late]:
            continue
        if late == "gather":
            given["a"].nan_to_num_()
        a, b = given.pop("a"), given.pop("b")
        call = partial(gs.matmul, a, b, **given, out_dtype=case.outputs[0].dtype, **backend.options(case))
        bits = 0 if late in data.indices else 0x7F7F if part == "scales" and tensor.itemsize == 1 else 0x4040
        assert_waits_for(tensor, bits, call, f"the {part} of {late}")


def invariance_problems():
    """Their sizes are those at which the planner would otherwise take the thin kernel, or split K."""
    m, n, k = mnk = max(HEIGHTS), 264, 1056
    sums = {"epilogue": "return acc, sum(acc * acc, axis=-1), amax(acc, axis=-1)", "outputs": (Output(FP32),) * 3}
    fields = {
        "dense": formats()["bf16"],
        "grouped": experts("bf16", (m // 8, 0, m // 2, m - m // 8 - m // 2), n, k, unused=0),
        "fp8": formats()["fp8-block"] | {"mnk": (m, 72, 288)},
        "mxfp4": formats()["bf16-mxfp4"],
        "row-sums": sums,
        "fp8-fast": formats()["fp8-line"] | {"mnk": (m, 72, 288), "precision": "fast"},
        "grouped-mxfp4": experts("bf16-mxfp4", (1, m - 1), n, k, unused=0),
        "int8-weights": formats()["fp16-int8"],
        "gated": {"epilogue": "return swiglu(*halves(acc))", "outputs": (Output(BF16, PADDED),)},
        "fp32": operands(dtype=FP32),
    }
    for name, given in fields.items():
        given = {"mnk": mnk, "outputs": IN_FP32, **given}
        yield Case(f"invariant-{name}", "a row's bits are its own", data="normal", batch_invariant=True, **given)


def with_rows(data, rows, suffix, **changes):
    """The case of `data` with only some rows of a, and with the same values."""

    def fixed(tensor, guarded, index):
        scales = tensor.scales and replace(tensor.scales, values=data.scalings[guarded].scales.view()[index])
        return replace(tensor, values=guarded.view()[index], scales=scales)

    case = data.case
    offsets = case.offsets and offsets_of(np.diff(np.searchsorted(rows, case.bounds)))
    given = {"a": fixed(case.a, data.a, rows), "b": fixed(case.b, data.weights[0], ...), "offsets": offsets}
    return case.variant(suffix, mnk=(len(rows), *case.mnk[1:]), **given, **changes)


def assert_rows_keep_their_bits(check, parts):
    """`parts` holds the rows of each case. The first case has them all."""
    whole, *others = check(*parts) or pytest.skip("only compiled")
    for (part, rows), results in zip(list(parts.items())[1:], others, strict=True):
        assert all(x.tobytes() == y[rows].tobytes() for x, y in zip(results, whole, strict=True)), part.name


def _problems(usual):
    cases = enumerate(invariance_problems())
    return [pytest.param(case, id=case.name, marks=[pytest.mark.long] * (index >= usual)) for index, case in cases]


@pytest.mark.parametrize("problem", _problems(usual=5))
def test_a_rows_bits_depend_on_neither_its_batch_nor_its_place(problem, check):
    data, random = Data(problem), np.random.default_rng(0)
    choices = [np.sort(random.choice(max(HEIGHTS), m, replace=False)) for m in reversed(HEIGHTS)]
    assert_rows_keep_their_bits(check, {with_rows(data, rows, len(rows)): rows for rows in choices})


@pytest.mark.gpu
@pytest.mark.parametrize("problem", _problems(usual=5))
def test_a_rows_bits_are_its_own_in_the_portable_kernel(problem, check):
    test_a_rows_bits_depend_on_neither_its_batch_nor_its_place(replace(problem, config="portable"), check)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [None, "portable"], ids=["default", "portable"])
@pytest.mark.parametrize("problem", _problems(usual=1))
def test_every_config_of_an_invariant_menu_gives_the_same_bits(problem, kernel, check):
    data, rows = Data(problem), np.arange(0, max(HEIGHTS), 5)
    configs = (kernel, *menu_of(replace(problem, config=kernel)))
    assert not any("thin" in config or "split" in config for config in configs[1:])
    parts = {with_rows(data, rows, config, config=config): slice(None) for config in configs}
    assert_rows_keep_their_bits(check, parts)


@pytest.mark.parametrize("a_format", ["mxfp8", "int8"])
def test_a_gated_quantized_output_is_planned_when_both_operands_are_widened(a_format):
    gated = gs.fuse(lambda acc: gs.quantize(gs.swiglu(*gs.halves(acc)), "mxfp8"))
    a = gs.quantize(np.ones((64, 256), np.float32), a_format)
    weight = gs.quantize(np.ones((512, 256), np.float32), "float8_e4m3fn", block=(128, 128))
    assert gated.explain(a, weight.T, arch="sm_90").steps[-1].purpose == "quantize"


def test_an_invariant_row_sum_beside_a_quantized_output_has_one_tile_width_for_every_m():
    @gs.fuse
    def gated(acc):
        hidden = gs.swiglu(*gs.halves(acc))
        return gs.quantize(hidden, "float8_e4m3fn", block=(1, 128)), gs.sum(hidden * hidden, axis=-1)

    weight = np.empty((1024, 1024), np.float16)
    for m in (1, 64):
        explanation = gated.explain(np.empty((m, 1024), np.float16), weight.T, arch="sm_90", batch_invariant=True)
        assert "x256-" in explanation.steps[0].config
