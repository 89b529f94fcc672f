"""Gradients of ragged and gathered calls, against loops over the groups in plain PyTorch."""

import functools
import io
import itertools
import math
from types import SimpleNamespace

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from support.torch_twin import (  # noqa: E402
    ON_EACH_DEVICE,
    TWIN,
    Work,
    assert_close,
    check_gradients,
    check_operators,
    leaves,
    saved_by,
)
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402

E, M, K, N, SOURCE = 4, 24, 16, 32, 8
BOUNDS = [0, 5, 5, 6, 19]
LIVE = BOUNDS[-1]
# Repeats, three kinds of index out of range, and a source row, the last, that only an unused row picks.
PICKS = [3, -1, SOURCE, -(2**31), *(5 * r % (SOURCE - 1) for r in range(4, M - 1)), SOURCE - 1]
GATHER = pytest.mark.parametrize("gather", [False, True], ids=["plain", "gather"])
compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def indices(device="cpu", **lists):
    """The keywords of a call. A `gather` of True stands for PICKS."""
    lists = {name: PICKS if values is True else values for name, values in lists.items() if values is not False}
    return {name: torch.tensor(values, dtype=torch.int32, device=device) for name, values in lists.items()}


def picked(a, picks):
    padded = torch.cat([a, a.new_zeros(*a.shape[:-2], 1, a.shape[-1])], -2)
    return padded[..., [i if 0 <= i < a.shape[-2] else -1 for i in picks], :]


def loop_reductions(groups_of, has_ragged_rows, pad):
    def reduction(name):
        def of(v, axis, keepdims):
            if v.numel() == 0 and name != "sum":
                return TWIN.sum(v, axis, keepdims=keepdims) - (math.inf if name == "amax" else 0)
            return getattr(TWIN, name)(v, axis, keepdims=keepdims)

        def function(v, axis=None, *, keepdims=False, per_group=False, initial=None):
            result = torch.stack([of(x, axis, keepdims) for x in groups_of(v)]) if per_group else of(v, axis, keepdims)
            if initial is not None:
                initial = torch.as_tensor(getattr(initial, "whole", initial), dtype=v.dtype)
                result = result + initial if name == "sum" else torch.maximum(result, initial)
            return [pad(result) if has_ragged_rows and axis in (1, -1) else result]

        return function

    return SimpleNamespace(**{**vars(TWIN), **{name: reduction(name) for name in ("sum", "amax", "absmax")}})


def by_loops(epilogue, a, b, *inputs, offsets=False, k_offsets=False, gather=False):
    """What a fused call gives. The indices are lists."""
    gather = PICKS if gather is True else gather
    if gather is not False:
        a = picked(a.mT, gather).mT if k_offsets else picked(a, gather)
    if not offsets and not k_offsets:
        return epilogue(TWIN, a @ b, *inputs)
    spans = [slice(*pair) for pair in itertools.pairwise(offsets or k_offsets)]
    rows, live = a.shape[0], spans[-1].stop

    def pad(v):
        return torch.cat([v, v.new_zeros(rows - live, *v.shape[1:])])

    def seen(x):
        if isinstance(x, torch.Tensor):
            return x[:live] if offsets and x.dim() and x.shape[0] == rows and (x.dim() == 2 or rows == M) else x
        matrices = [torch.atleast_2d(matrix) for matrix in x.tensor]
        pieces = [matrix.expand(rows, -1)[span] for matrix, span in zip(matrices, spans, strict=True)]
        result = torch.cat(pieces) if offsets else torch.stack(matrices)
        result.whole = x.tensor
        return result

    if offsets:
        acc = torch.cat([a[span] @ weight for span, weight in zip(spans, b, strict=True)])
    else:
        acc = torch.stack([a[:, span] @ b[span] for span in spans])
    functions = loop_reductions(lambda v: [v[span] for span in spans] if offsets else v, bool(offsets), pad)
    outputs = epilogue(functions, acc, *map(seen, inputs))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return tuple(v[0] if isinstance(v, list) else pad(v) if offsets else v for v in outputs)


def check(epilogue, *tensors, per_group=(), wrap=lambda function: function, **lists):
    """`per_group` has positions among the inputs."""
    fused, keywords = gs.fuse(functools.partial(epilogue, gs)), indices(tensors[0].device, **lists)
    flags = [i in per_group for i in range(len(tensors) - 2)]

    def marked(inputs):
        return [gs.per_group(x) if flag else x for x, flag in zip(inputs, flags, strict=True)]

    check_gradients(
        wrap(lambda a, b, *inputs: fused(a, b, *marked(inputs), **keywords)),
        lambda a, b, *inputs: by_loops(epilogue, a, b, *marked(inputs), **lists),
        *tensors,
    )


def identity(f, acc):
    return acc


def expert(f, acc, bias, scale):
    return f.swiglu(*f.halves(acc + bias)) * scale


def operand_shapes(kind, gather):
    rows = SOURCE if gather else M
    return {"offsets": ((rows, K), (E, K, N)), "k_offsets": ((K, rows), (M, N))}[kind]


@ON_EACH_DEVICE
@GATHER
def test_ragged_rows(device, dtype, gather):
    a, w, bias, scale = leaves((SOURCE if gather else M, K), (E, N, K), (E, N), (M, 1), device=device, dtype=dtype)
    check(expert, a, w.mT, bias, scale, per_group=[0], offsets=BOUNDS, gather=gather)


@ON_EACH_DEVICE
@GATHER
def test_ragged_k(device, dtype, gather):
    x, dy = leaves((SOURCE if gather else M, K), (M, N), device=device, dtype=dtype)
    check(identity, x.mT, dy, k_offsets=BOUNDS, gather=gather)


@ON_EACH_DEVICE
def test_gather_alone(device, dtype):
    check(identity, *leaves((SOURCE, K), (K, N), device=device, dtype=dtype), gather=True)


@pytest.mark.parametrize(
    ("a", "b"),
    [((3, SOURCE, K), (K, N)), ((SOURCE, K), (3, K, N)), ((2, 1, SOURCE, K), (3, K, N)), ((SOURCE, K), (K,))],
    ids=str,
)
def test_gather_with_batch_axes(a, b):
    check(lambda f, acc: f.tanh(acc), *leaves(a, b), gather=True)


@pytest.mark.parametrize("kind", ["offsets", "k_offsets"])
@pytest.mark.parametrize("grouped", [False, True], ids=["shared", "per_group"])
@pytest.mark.parametrize("shape", ["", "n", "1", "1n", "m1", "mn", "11"])
def test_inputs_of_every_shape(kind, grouped, shape):
    sizes = {"n": N, "m": M if kind == "offsets" else K, "1": 1}
    shape = (*[E] * grouped, *(sizes[letter] for letter in shape))
    tensors = leaves(*operand_shapes(kind, False), shape, shape)
    check(lambda f, acc, x, y: f.tanh(acc * x) + y, *tensors, per_group=[0, 1] * grouped, **{kind: BOUNDS})


@pytest.mark.parametrize("kind", ["offsets", "k_offsets"])
@pytest.mark.parametrize("name", ["sum", "amax", "absmax"])
@pytest.mark.parametrize(("axis", "per_group"), [(None, False), (-2, False), (-1, False), (None, True), (0, True)])
def test_reductions(kind, name, axis, per_group):
    def epilogue(f, acc, start):
        # All values are negative, so that the zeros of unused rows would win a maximum.
        return getattr(f, name)(f.tanh(acc) - 2, axis, per_group=per_group, initial=start)

    a, b = leaves(*operand_shapes(kind, False))
    check(epilogue, a, b, torch.tensor(-1.5, requires_grad=True), **{kind: BOUNDS})


@pytest.mark.parametrize("kind", ["offsets", "k_offsets"])
def test_reductions_of_the_bare_product_with_initial_values(kind):
    def epilogue(f, acc, by_group, by_row):
        return f.sum(acc, -2, per_group=True, initial=by_group), f.sum(acc, -1, initial=by_row)

    tensors = leaves(*operand_shapes(kind, False), (E, N), (M if kind == "offsets" else K,))
    check(epilogue, *tensors, per_group=[0], **{kind: BOUNDS})


@ON_EACH_DEVICE
def test_a_sum_per_group_alone(device, dtype):
    tensors = leaves(*operand_shapes("offsets", False), device=device, dtype=dtype)
    check(lambda f, acc: f.sum(acc, 0, keepdims=True, per_group=True), *tensors, offsets=BOUNDS)


@pytest.mark.parametrize("keywords", [{}, {"offsets": [0, 0]}], ids=["dense", "ragged"])
def test_an_absmax_of_nothing_is_above_a_negative_initial(keywords):
    start = torch.tensor(-1.0, requires_grad=True)
    a, b = leaves((0, K), (1, K, N))
    gs.fuse("absmax(acc, initial=start)")(a, b, start, **indices(**keywords)).backward()
    assert start.grad == 0


def test_ties_share_within_their_group():
    a, b = torch.ones(M, K, requires_grad=True), torch.ones(E, K, N, requires_grad=True)
    check(lambda f, acc: f.amax(acc, 0, per_group=True, initial=0.0), a, b, offsets=BOUNDS)


@pytest.mark.parametrize("kind", ["offsets", "k_offsets", None])
@pytest.mark.parametrize("axis", [-1, -2])
@GATHER
def test_two_weights(kind, axis, gather):
    a_shape, b_shape = operand_shapes(kind or "offsets", gather)
    a, b = leaves(a_shape, b_shape if kind else b_shape[1:])
    parts = [part.detach().clone().requires_grad_() for part in b.chunk(2, axis)]
    lists = {"gather": gather, **({kind: BOUNDS} if kind else {})}
    check_gradients(
        lambda a, *parts: gs.matmul(a, gs.concat(parts, axis), activation="swiglu", **indices(**lists)),
        lambda a, *parts: by_loops(lambda f, acc: f.swiglu(*f.halves(acc)), a, torch.cat(parts, axis), **lists),
        a,
        *parts,
    )


@pytest.mark.parametrize(
    ("rows", "source", "bounds"),
    [(1, 1, [0, 0, 1]), (1, 3, [0, 0, 0]), (3, 2, [0, 3]), (0, 2, [0, 0, 0]), (3, 0, [0, 1, 2])],
    ids=["one row", "no live row", "one group", "no row", "no source"],
)
def test_degenerate_sizes(rows, source, bounds):
    groups, picks = len(bounds) - 1, [0] * rows
    tensors = leaves((source, K), (groups, K, N), (groups, N), (rows, 1))
    check(expert, *tensors, per_group=[0], offsets=bounds, gather=picks)
    tensors = leaves((K, source), (rows, N), (groups, N), (K, 1))
    check(expert, *tensors, per_group=[0], k_offsets=bounds, gather=picks)


def test_a_weight_that_the_groups_share():
    a, b = leaves((M, K), (K, N))
    check_gradients(
        lambda a, b: gs.matmul(a, b.expand(E, K, N), **indices(offsets=BOUNDS)),
        lambda a, b: by_loops(identity, a, b.expand(E, K, N), offsets=BOUNDS),
        a,
        b,
    )


def poisoned(tensor, start):
    tensor = tensor.detach().clone()
    tensor[start:] = math.nan
    return tensor.requires_grad_()


def assert_unmoved_by_poison(function, tensors, starts, cotangent_starts):
    """Gradients keep their bits if each tensor and cotangent has NaN from its start on, and are zero there."""
    found = []
    for spoil in (lambda tensor, start: tensor, poisoned):
        sources = list(map(spoil, tensors, starts))
        outputs = function(*sources)
        cotangents = [y.detach().to(x) for x, y in zip(outputs, leaves(*(x.shape for x in outputs)), strict=True)]
        found.append(torch.autograd.grad(outputs, sources, list(map(spoil, cotangents, cotangent_starts))))
    for clean, spoiled, start in zip(*found, starts, strict=True):
        assert torch.equal(clean, spoiled)
        assert not spoiled[start:].any()


@ON_EACH_DEVICE
@GATHER
def test_unused_rows_may_hold_anything(device, dtype, gather):
    fused, keywords = gs.fuse(functools.partial(expert, gs)), indices(device, offsets=BOUNDS, gather=gather)
    assert_unmoved_by_poison(
        lambda a, w, bias, scale: [fused(a, w.mT, gs.per_group(bias), scale, **keywords)],
        leaves((SOURCE if gather else M, K), (E, N, K), (E, N), (M, 1), device=device, dtype=dtype),
        [SOURCE - 1 if gather else LIVE, E, E, LIVE],
        [LIVE],
    )


@ON_EACH_DEVICE
@GATHER
def test_unused_k_may_hold_anything(device, dtype, gather):
    assert_unmoved_by_poison(
        lambda x, dy: [gs.matmul(x.mT, dy, **indices(device, k_offsets=BOUNDS, gather=gather))],
        leaves((SOURCE if gather else M, K), (M, N), device=device, dtype=dtype),
        [SOURCE - 1 if gather else LIVE, LIVE],
        [E],
    )


@pytest.mark.parametrize("text", ["acc + c", "sum(acc + c, axis=1, initial=s)", "amax(acc + c, axis=1, initial=s)"])
def test_cotangents_that_pass_straight_through_lose_their_unused_rows(text):
    fused = gs.fuse(f"inputs c, s; return {text}, sum(acc, axis=1, initial=s)")
    tensors = leaves((M, K), (E, K, N), (M, N), (M,))
    function = functools.partial(fused, **indices(offsets=BOUNDS))
    assert_unmoved_by_poison(function, tensors, [LIVE, E, LIVE, LIVE], [LIVE, LIVE])


@GATHER
@pytest.mark.parametrize("transposed", [False, True])
def test_a_weights_gradient_is_laid_out_as_it_is(gather, transposed):
    a, w = leaves((SOURCE if gather else M, K), (E, N, K) if transposed else (E, K, N))
    y = gs.matmul(a.detach(), w.mT if transposed else w, **indices(offsets=BOUNDS, gather=gather))
    dy = torch.ones_like(y)
    with Work() as work:
        (gradient,) = torch.autograd.grad(y, w, dy)
    assert work.steps == ["product"]
    assert gradient.is_contiguous()
    assert not gradient[1].any()


def test_the_gathered_rows_are_not_saved():
    a, b = leaves((SOURCE, K), (E, K, N))
    keywords = indices(offsets=BOUNDS, gather=True)
    _, saved = saved_by(lambda: gs.matmul(a, b, **keywords))
    assert {x.data_ptr() for x in saved} == {x.data_ptr() for x in (a, b, *keywords.values())}


def test_indices_that_change_before_the_backward_pass_are_noticed():
    keywords = indices(offsets=BOUNDS)
    y = gs.matmul(*leaves((M, K), (E, K, N)), **keywords)
    keywords["offsets"][1] = 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("kind", ["offsets", "k_offsets", None])
def test_second_derivatives(kind):
    def epilogue(f, acc, scale):
        return f.tanh(acc * scale)

    def penalty(function):
        def gradients(a, w, scale):
            y = function(a, w.mT, gs.per_group(scale) if kind else scale)
            y = y[0] if isinstance(y, tuple) else y
            return torch.autograd.grad(y.square().sum(), (a, w, scale), create_graph=True)

        return gradients

    lists = {"gather": True, **({kind: BOUNDS} if kind else {})}
    a_shape, b_shape = operand_shapes(kind or "offsets", True)
    a, b, scale = leaves(a_shape, b_shape if kind else b_shape[1:], (E, N) if kind else (N,))
    ours = functools.partial(gs.fuse(functools.partial(epilogue, gs)), **indices(**lists))
    w = b.detach().mT.contiguous().requires_grad_()
    check_gradients(penalty(ours), penalty(functools.partial(by_loops, epilogue, **lists)), a, w, scale)


@pytest.mark.gpu
def test_a_captured_step_serves_any_routing_and_repeats_its_bits():
    fused, keywords = gs.fuse(functools.partial(expert, gs)), indices("cuda", offsets=BOUNDS, gather=True)
    tensors = leaves((SOURCE, K), (E, N, K), (E, N), (M, 1), device="cuda", dtype=torch.bfloat16)

    def step():
        a, w, bias, scale = sources = [x.detach().requires_grad_() for x in tensors]
        y = fused(a, w.mT, gs.per_group(bias), scale, **keywords)
        return torch.autograd.grad(y, sources, y.detach())

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # A capture fails at any synchronisation.
        captured = step()
    keywords["offsets"].copy_(torch.tensor([0, 0, 20, 21, M]))
    keywords["gather"].copy_(keywords["gather"].flip(0))
    graph.replay()
    assert all(map(torch.equal, captured, step()))


def layer(x, w, bias, offsets, gather):
    return gs.matmul(x, w.mT, bias=bias, activation="swiglu", offsets=offsets, gather=gather)


def layer_by_loops(x, w, bias, **lists):
    return by_loops(lambda f, acc, bias: expert(f, acc, bias, 1), x, w.mT, gs.per_group(bias), **lists)


@pytest.mark.parametrize("backend_name", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_one_graph_serves_every_routing(backend_name):
    counter = CompileCounterWithBackend(backend_name)
    ours = compiled(layer, backend=counter, dynamic=True)
    for source, lists in (
        (SOURCE, {"offsets": BOUNDS, "gather": PICKS}),
        (11, {"offsets": [0, 1, 2, 3, 3, 7, 8], "gather": PICKS[:9]}),
    ):
        groups = len(lists["offsets"]) - 1
        tensors = leaves((source, K), (groups, N, K), (groups, N))
        check_gradients(
            functools.partial(ours, **indices(**lists)), functools.partial(layer_by_loops, **lists), *tensors
        )
    assert counter.frame_count == 1


@pytest.mark.parametrize(("kind", "dynamic"), [("offsets", True), ("k_offsets", True), ("offsets", False)])
def test_compiled_inputs_and_reductions_per_group(kind, dynamic):
    def epilogue(f, acc, scale):
        z = acc * scale
        return z, f.absmax(z, 0, per_group=True), f.sum(z, -1)

    tensors = leaves(*operand_shapes(kind, not dynamic), (E,))
    wrap = functools.partial(compiled, dynamic=dynamic)
    check(epilogue, *tensors, per_group=[0], wrap=wrap, gather=not dynamic, **{kind: BOUNDS})


def test_a_compiled_call_leaves_the_unused_rows_of_out():
    both, keywords = gs.fuse("return acc, 2 * acc"), indices(offsets=BOUNDS)
    a, b, out = torch.ones(M, K), torch.ones(E, K, N), torch.full((M, N), 7.0)
    new, _ = compiled(lambda: both(a, b, out=(None, out), **keywords))()
    assert new[:, 0].tolist() == [K] * LIVE + [0] * (M - LIVE)
    assert out[:, 0].tolist() == [2 * K] * LIVE + [7] * (M - LIVE)


def test_an_exported_graph_can_be_saved_and_trained():
    class Layer(torch.nn.Module):
        forward = staticmethod(layer)

    tensors, keywords = leaves((SOURCE, K), (E, N, K), (E, N)), indices(offsets=BOUNDS, gather=True)
    file = io.BytesIO()
    torch.export.save(torch.export.export(Layer(), (*tensors, *keywords.values())), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    theirs = functools.partial(layer_by_loops, offsets=BOUNDS, gather=True)
    check_gradients(lambda *x: loaded(*x, *keywords.values()), theirs, *tensors)


def test_fake_tensors_have_no_values_to_read():
    with FakeTensorMode():
        tensors = [torch.empty(shape, requires_grad=True) for shape in ((SOURCE, K), (E, N, K), (E, N))]
        y = layer(*tensors, torch.empty(E + 1, dtype=torch.int64), torch.empty(M, dtype=torch.int64))
        assert y.shape == (M, N // 2)
        assert [x.shape for x in torch.autograd.grad(y.sum(), tensors)] == [x.shape for x in tensors]


def test_opcheck():
    a, b, scale = leaves((SOURCE, K), (E, K, N), (E,))
    text = "z = acc * s; return z, sum(z, axis=0, per_group=True)"
    call = functools.partial(gs.fuse(text), a, b, gs.per_group(scale), **indices(offsets=BOUNDS, gather=True))
    assert check_operators(lambda: call()[1].sum().backward()) == ["fused", "backward"]


def test_autocast():
    tensors = leaves((SOURCE, K), (E, N, K), (E, N))
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(*tensors, **indices(offsets=BOUNDS, gather=True))
    assert y.dtype == torch.bfloat16
    assert_close(y, layer_by_loops(*tensors, offsets=BOUNDS, gather=True)[0].double(), 2e-2)
    assert {x.dtype for x in torch.autograd.grad(y.sum(), tensors)} == {torch.float32}


@pytest.mark.parametrize(
    ("b", "keywords", "error", "message"),
    [
        ((E + 1, K, N), indices(offsets=BOUNDS), ValueError, r"'offsets' has 5 entries and 'b' is \(5, 16, 32\)"),
        ((K, N), indices(offsets=BOUNDS), ValueError, r"'b' is \(16, 32\), but with 'offsets'"),
        ((E, K, N), indices(k_offsets=BOUNDS), ValueError, r"'a' is \(24, 16\) and 'b' is \(4, 16, 32\)"),
        ((E, K, N), indices(offsets=BOUNDS, k_offsets=BOUNDS), ValueError, "got both"),
        ((K, N), indices(gather=[[0, 1]]), ValueError, r"'gather' is \(1, 2\)"),
        ((E, K, N), {"offsets": torch.zeros(E + 1)}, TypeError, "'offsets' is float32"),
        ((E, K, N), indices(offsets=[0, 5, 4, 6, 7]), ValueError, "'offsets'"),
        ((E, K, N), {"offsets": BOUNDS}, TypeError, "'offsets' is of type list"),
        ((E, K, N), {"offsets": torch.tensor(BOUNDS).numpy()}, TypeError, "must be PyTorch tensors"),
    ],
)
def test_errors_give_the_real_arguments(b, keywords, error, message):
    with pytest.raises(error, match=message):
        gs.matmul(*leaves((M, K), b), **keywords)
