"""Reducers and their results used again, against PyTorch in float64."""

import functools
from itertools import pairwise

import pytest
import torch
from support.torch_twin import ON_EACH_DEVICE, TWIN, Work, check_epilogue, check_gradients, leaves

import gemmsmith as gs


@ON_EACH_DEVICE
def test_logsumexp_has_the_gradient_of_pytorch(device, dtype):
    def epilogue(f, acc, bias, start):
        return f.logsumexp(acc + bias), f.logsumexp(acc, 0, initial=start), f.logsumexp(acc, None, initial=3.0)

    check_epilogue(epilogue, *leaves((24, 16), (16, 40), (40,), (40,), device=device, dtype=dtype))


@pytest.mark.parametrize("size", [1e4, -1e30, 3e38])
def test_the_gradient_of_logsumexp_adds_up_to_one_at_any_magnitude(size):
    x = torch.tensor([[size, size, -torch.inf, size, size]], requires_grad=True)
    result = gs.fuse("logsumexp(acc + x)")(torch.zeros(1, 2), torch.zeros(2, 5), x)
    result.backward(torch.ones(1))
    assert torch.equal(result, x.logsumexp(-1))
    assert x.grad.tolist() == [[0.25, 0.25, 0, 0.25, 0.25]]


def test_an_infinite_term_of_logsumexp_leaves_the_others_a_gradient_of_zero():
    x = torch.tensor([[1, torch.inf, -torch.inf, 2], [torch.nan, torch.inf, 0, 1], [1, 2, 3, 4]], requires_grad=True)
    ours = gs.fuse("logsumexp(acc + x)")(torch.zeros(3, 2), torch.zeros(2, 4), x)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, x.logsumexp(-1))), equal_nan=True)


def test_a_masked_row_leaves_the_gradient_to_logsumexps_initial_value():
    x = torch.tensor([[1, 2, -torch.inf], [-torch.inf] * 3], requires_grad=True)
    sink = torch.tensor([0.5, -3], requires_grad=True)
    fused = gs.fuse(lambda acc, x, sink: gs.logsumexp(acc + x, initial=sink))
    results = fused(torch.zeros(2, 2), torch.zeros(2, 3), x, sink), torch.cat([x, sink[:, None]], 1).logsumexp(-1)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, sink)) for y in results))


def test_the_text_of_logsumexp_keeps_its_axes():
    fused = gs.fuse(gs.fuse(lambda acc: (gs.logsumexp(acc), gs.logsumexp(acc, None))).text())
    assert [x.shape for x in fused(*leaves((3, 2), (2, 5)))] == [(3,), ()]


def rms_norm(f, acc, bias, gain):
    z = acc + bias
    r = f.rsqrt(f.sum(z * z, -1, keepdims=True) / 48 + 1e-6)
    return z * r * gain, z, r


def softmax(f, acc, bias, gain):
    z = acc * gain + bias
    e = f.exp(z - f.amax(z, -1, keepdims=True))
    return e / f.sum(e, -1, keepdims=True)


def loss(f, acc, bias, gain):
    each = f.logsumexp(acc + bias) - f.sum(acc * gain, -1)
    return each, f.sum(each) / 24


def by_columns(f, acc, bias, gain):
    centred = acc - f.sum(acc, -2, keepdims=True) / 24
    return centred * gain / f.absmax(centred + bias), f.sum(centred * centred, 0)


def gated(f, acc, bias, gain):
    h = f.swiglu(*f.halves(acc + bias))
    return h / f.absmax(h, -1, keepdims=True) * f.halves(gain)[0]


def head_norm(f, acc, bias, gain):
    q = f.heads(acc + bias, 8)
    return f.join_heads(q * f.rsqrt(f.sum(q * q, -1, keepdims=True) / 8 + 1e-6) * f.heads(gain, 8))


def head_rotation(f, acc, bias, gain):
    (x, y), (cos, sin) = f.halves(f.heads(acc, 12)), f.halves(f.heads(gain, 12))
    return f.join_heads(f.join_halves(x * cos - y * sin, y * cos + x * sin)) + bias, f.logsumexp(x)


FORMULAS = pytest.mark.parametrize("formula", [rms_norm, softmax, loss, by_columns, gated, head_norm, head_rotation])
SHAPES = (24, 16), (16, 48), (48,), (48,)


@FORMULAS
@ON_EACH_DEVICE
def test_a_result_that_is_used_again_has_gradients(formula, device, dtype):
    check_epilogue(formula, *leaves(*SHAPES, device=device, dtype=dtype))


@FORMULAS
@pytest.mark.parametrize(
    "shapes",
    [((2, 5, 16), *SHAPES[1:]), ((1, 16), *SHAPES[1:]), ((48, 16), (16, 48), (3, 1, 48), (3, 48, 48))],
    ids=["batch", "one-row", "inputs-add-a-batch"],
)
def test_passes_take_any_shapes(formula, shapes):
    def on_the_whole_batch(f, acc, bias, gain):
        meets_them_at_once = f is not gs and formula is not head_rotation
        return formula(f, torch.broadcast_tensors(acc, bias)[0] if meets_them_at_once else acc, bias, gain)

    check_epilogue(on_the_whole_batch, *leaves(*shapes))


@pytest.mark.parametrize("formula", [rms_norm, head_norm])
def test_passes_take_a_vector(formula):
    check_epilogue(formula, *leaves((16,), *SHAPES[1:]))


@pytest.mark.parametrize(
    ("formula", "maps"), [(rms_norm, 2), (head_rotation, 3), (softmax, 2), (loss, 2), (head_norm, 2)]
)
def test_the_product_is_computed_once(formula, maps):
    arguments = leaves(*SHAPES)
    with Work() as work, torch.no_grad():
        gs.fuse(functools.partial(formula, gs))(*arguments)
    assert work.steps == ["product", *["map"] * maps]


@pytest.mark.parametrize("formula", [rms_norm, head_norm])
def test_passes_compile_for_any_number_of_rows(formula):
    def compiled(function):
        return torch.compile(lambda *x: function(*x), backend="aot_eager", fullgraph=True, dynamic=True)

    fused = compiled(gs.fuse(functools.partial(formula, gs)))
    for rows in (48, 7):
        check_gradients(fused, lambda a, b, *x: formula(TWIN, a @ b, *x), *leaves((rows, 16), *SHAPES[1:]))


@pytest.mark.parametrize("formula", [softmax, head_norm])
def test_passes_have_second_derivatives(formula):
    def slope(function):
        return lambda *x: torch.autograd.grad((function(*x) ** 2).sum(), x, create_graph=True)

    ours = gs.fuse(functools.partial(formula, gs))
    check_gradients(slope(ours), slope(lambda a, b, *x: formula(TWIN, a @ b, *x)), *leaves(*SHAPES))


def head_sums(f, acc, bias, gain):
    """It is NaN in a row of zeros."""
    q = f.heads(acc, 8)
    unit = q / f.sqrt(f.sum(q * q, -1, keepdims=True)) * f.heads(gain, 8)
    return f.join_heads(unit), f.logsumexp(unit + f.heads(bias, 8), 0), f.amax(unit, -1)


BOUNDS = [0, 7, 7, 20]


@pytest.mark.parametrize("formula", [rms_norm, softmax, loss, by_columns, gated, head_norm, head_rotation, head_sums])
def test_passes_leave_out_unused_ragged_rows(formula):
    def theirs(a, b, *inputs):
        results = formula(TWIN, torch.cat([a[i:j] @ w for (i, j), w in zip(pairwise(BOUNDS), b, strict=True)]), *inputs)
        results = results if isinstance(results, tuple) else (results,)
        return tuple(torch.cat([x, x.new_zeros(4, *x.shape[1:])]) if x.shape[:1] == (20,) else x for x in results)

    ours = functools.partial(gs.fuse(functools.partial(formula, gs)), offsets=torch.tensor(BOUNDS))
    check_gradients(ours, theirs, *leaves((24, 16), (3, 16, 48), *SHAPES[2:]))


@pytest.mark.parametrize("ragged", ["offsets", "k_offsets"])
def test_a_result_per_group_meets_its_own_group(ragged):
    def formula(f, acc, scale, **group):
        total = f.sum(acc * acc, 0, **group) * scale
        return acc * f.rsqrt(total * total + 1) + f.sum(acc, **group), f.tanh(total)

    def theirs(a, b, scale):
        parts = [slice(*ends) for ends in pairwise(BOUNDS)]
        products = [a[x] @ b[e] if ragged == "offsets" else a[:, x] @ b[x] for e, x in enumerate(parts)]
        matrices, totals = zip(*map(functools.partial(formula, TWIN), products, scale), strict=True)
        return (torch.cat if ragged == "offsets" else torch.stack)(matrices), torch.stack(totals)

    fused = gs.fuse(lambda acc, scale: formula(gs, acc, scale, per_group=True))
    check_gradients(
        lambda a, b, scale: fused(a, b, gs.per_group(scale), **{ragged: torch.tensor(BOUNDS)}),
        theirs,
        *leaves((20, 20), (3, 20, 3) if ragged == "offsets" else (20, 3), (3,)),
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_argmax_takes_the_first_of_a_tie_and_any_nan(device):
    x = torch.randint(-3, 3, (2, 40, 700), generator=torch.Generator().manual_seed(0)).float()
    x[0, 1], x[0, 2, [650, 90]], x[0, 3, [5, 600]], x[1, 4, 699] = -torch.inf, torch.nan, torch.inf, torch.nan
    fused = gs.fuse(
        lambda acc, x: (gs.argmax(acc + x), gs.argmax(acc + x, 1, keepdims=True), gs.argmax(gs.heads(x, 7)))
    )
    results = fused(torch.zeros(2, 40, 8, device=device), torch.zeros(8, 700, device=device), x.to(device))
    expected = x.argmax(-1), x.argmax(1, keepdim=True), x.unflatten(-1, (100, 7)).argmax(-1)
    torch.testing.assert_close([y.cpu() for y in results], [y.int() for y in expected])


def test_an_index_that_is_used_again_passes_no_gradient():
    fused = gs.fuse("z = acc * 0.3 + bias; sum(where(column() == argmax(z, keepdims=True), z, 0.0), -1)")
    check_gradients(fused, lambda a, b, bias: (a @ b * 0.3 + bias).amax(-1), *leaves(*SHAPES[:3]))


def test_a_value_equals_its_own_maximum():
    a, b, bias, gain = leaves(*SHAPES)
    fused = gs.fuse("p = acc * gain; z = p + bias; return where(z == amax(z, -1, keepdims=True), 1.0, 0.0), sum(p)")
    assert fused(a, b, gain, bias)[0].sum(-1).tolist() == [1] * 24


def test_an_output_may_overwrite_an_input_that_every_pass_reads():
    a, b, x = (t.detach() for t in leaves(*SHAPES[:2], (24, 48)))
    expected = (a @ b + x).log_softmax(-1) + x
    gs.fuse("z = acc + x; z - logsumexp(z, keepdims=True) + x")(a, b, x, out=x)
    torch.testing.assert_close(x, expected)


def test_a_statistic_keeps_its_32_bits():
    results = gs.fuse(functools.partial(rms_norm, gs))(*leaves(*SHAPES, dtype=torch.bfloat16))
    assert [x.dtype for x in results] == [torch.bfloat16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("acc - sum(acc, -1)", "24 columns from 'sum_0'"),
        ("heads(acc, 5)", "heads of 5 columns"),
        ("heads(acc, 0)", "'size' is 0"),
        ("join_heads(sum(acc, 0))", "last two"),
        ("argmax(acc, None)", "one 'axis'"),
        ("argmax(acc, 2)", "axis"),
        ("argmax(heads(acc, 8), 0)", "one of the last two"),
        ("vjp(heads(acc, 8), acc, 1.0)", "heads"),
    ],
)
def test_what_passes_cannot_do_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        gs.fuse(text)(*leaves(*SHAPES[:2]))
