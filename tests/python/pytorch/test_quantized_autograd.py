"""Gradients beside frozen 8-bit operands, and `gs.Quantized` under autocast, torch.compile and torch.export."""

import io

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from gemmsmith.torch import linear, mlp  # noqa: E402

E4M3 = torch.float8_e4m3fn
M, K, N, E = 24, 256, 160, 3


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with torch.device(request.param):
        torch.manual_seed(0)
        yield request.param


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


def integers(*shape, dtype=torch.bfloat16):
    return torch.randint(-2, 3, shape).to(dtype)


def leaf(*shape):
    return integers(*shape).requires_grad_()


def powers(*shape):
    return 2.0 ** torch.randint(-6, -3, shape)


def weight(layout, *batch, n=N, k=K):
    """(..., n, k), as a checkpoint has it. Its real values are exact in bfloat16."""
    values = integers(*batch, n, k, dtype=torch.int8 if "zero" in layout else E4M3)
    if layout == "plain":
        return values
    if layout == "blocks":
        return gs.Quantized(values, powers(*batch, -(-n // 128), -(-k // 128)), block=(128, 128))
    shape = () if "tensor" in layout else (*batch, n, 1)
    return gs.Quantized(
        values, powers(*shape), zero_point=integers(*shape, dtype=torch.int32) if "zero" in layout else None
    )


def real(operand):
    """In float64, with PyTorch alone."""
    if isinstance(operand, gs.Concat):
        return torch.cat([real(part) for part in operand.parts], operand.axis)
    if not isinstance(operand, gs.Quantized):
        return operand.double()
    scales = operand.scales.double()
    for axis, size in zip((-2, -1), operand.block or (), strict=False):
        scales = scales.repeat_interleave(abs(size), axis).narrow(axis, 0, operand.shape[axis] if size > 0 else 1)
    return (operand.values.double() - (0 if operand.zero_point is None else operand.zero_point)) * scales


def assert_same_gradients(found, expected, leaves):
    """Every sum is exact in float32, so both sides round the same number once."""
    assert torch.equal(found, expected.to(found.dtype))
    cotangent = integers(*found.shape, dtype=found.dtype)
    wanted = torch.autograd.grad(expected, leaves, cotangent.to(expected.dtype))
    for gradient, other in zip(torch.autograd.grad(found, leaves, cotangent), wanted, strict=True):
        torch.testing.assert_close(gradient, other, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("device", "layout"),
    [
        *(("cpu", layout) for layout in ("plain", "tensor", "rows", "blocks", "tensor zero", "rows zero")),
        *(pytest.param("cuda", layout, marks=pytest.mark.gpu) for layout in ("rows", "blocks")),
        *(
            pytest.param("cuda", x, marks=[pytest.mark.gpu, pytest.mark.long])
            for x in ("plain", "tensor zero", "rows zero")
        ),
    ],
    indirect=["device"],
)
def test_through_a_frozen_weight(device, layout):
    x, w, bias = leaf(M, K), weight(layout), leaf(N)
    found = gs.matmul(x, w.T, bias=bias, activation="relu")
    assert_same_gradients(found, (real(x) @ real(w).T + bias).relu(), (x, bias))


@pytest.mark.parametrize("layout", ["blocks", "rows zero"])
@pytest.mark.parametrize(("x_shape", "batch"), [((2, M, K), ()), ((E, M, K), (E,)), ((M, K), (E,)), ((K,), ())])
def test_batches_and_vectors(layout, x_shape, batch):
    x, w = leaf(*x_shape), weight(layout, *batch)
    assert_same_gradients(gs.matmul(x, w.mT), real(x) @ real(w).mT, (x,))


def test_a_vector_as_the_weight():
    x, w = leaf(M, K), gs.Quantized(integers(K, dtype=E4M3), powers(K))
    assert_same_gradients(gs.matmul(x, w), real(x) @ real(w), (x,))


@pytest.mark.parametrize(("layout", "gathers"), [("blocks", False), ("rows zero", True)])
def test_ragged_rows(device, layout, gathers):
    x, w, bounds = leaf(M, K), weight(layout, E), [0, 7, 7, M - 2]
    gather = torch.randint(0, M, (M,)) if gathers else None
    rows = real(x)[gather] if gathers else real(x)
    groups = [rows[bounds[e] : bounds[e + 1]] @ real(w[e]).T for e in range(E)]
    expected = torch.cat([*groups, rows.new_zeros(2, N)])
    assert_same_gradients(gs.matmul(x, w.mT, offsets=torch.tensor(bounds), gather=gather), expected, (x,))


def test_a_gather_and_a_ragged_depth():
    x, w, gather = leaf(M, K), weight("rows zero"), torch.randint(0, M, (40,))
    assert_same_gradients(gs.matmul(x, w.T, gather=gather), real(x)[gather] @ real(w).T, (x,))
    expected = torch.stack([real(x)[:, span] @ real(w).T[span] for span in (slice(100), slice(100, K))])
    assert_same_gradients(gs.matmul(x, w.T, k_offsets=torch.tensor([0, 100, K])), expected, (x,))


@pytest.mark.parametrize("layout", ["plain", "blocks", "rows zero"])
def test_a_concat(layout):
    x, w = leaf(M, K), gs.concat((weight(layout), weight(layout)), 0)
    gate, up = (real(x) @ real(w).T).chunk(2, -1)
    assert_same_gradients(gs.matmul(x, w.T, activation=lambda g, u: g - 2 * u), gate - 2 * up, (x,))


@pytest.mark.parametrize("layout", ["plain", "blocks", "rows zero"])
def test_a_weight_beside_frozen_activations(layout):
    x, w = weight(layout, n=M), leaf(N, K)
    assert_same_gradients(gs.matmul(x, w.T, out_dtype="float32"), real(x) @ real(w).T, (w,))


def test_experts_beside_activations_with_a_scale_for_each():
    x, w = gs.Quantized(integers(M, K, dtype=E4M3), powers(2, 1, 1)), leaf(2, N, K)
    expected = torch.cat([real(x)[0, :9] @ real(w)[0].T, real(x)[1, 9:] @ real(w)[1].T])
    assert_same_gradients(gs.matmul(x, w.mT, offsets=torch.tensor([0, 9, M])), expected, (w,))


def test_inputs_beside_two_8_bit_operands():
    x, w, factor = integers(M, K, dtype=torch.int8), integers(K, N, dtype=torch.int8), powers(N).requires_grad_()
    residual = weight("rows", n=M, k=N)
    found = gs.fuse(lambda acc, factor, r: (acc + 1000 + r) * factor)(x, w, factor, residual)
    assert_same_gradients(found, (real(x) @ real(w) + 1000 + real(residual)) * factor, (factor,))


def test_a_second_derivative():
    x, w = leaf(M, K), weight("rows zero")
    cotangent = leaf(M, N)
    (dx,) = torch.autograd.grad(gs.matmul(x, w.T), x, cotangent, create_graph=True)
    assert_same_gradients(dx, real(cotangent) @ real(w), (cotangent,))


def test_only_the_weight_itself_is_saved():
    x, w, saved = leaf(M, K), weight("blocks"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x):
        gs.matmul(x, w.T)
    assert [tensor.data_ptr() for tensor in saved] == [w.values.data_ptr(), w.scales.data_ptr()]
    y = gs.matmul(x, w.T)
    w.scales.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_8_bit_tensors_and_scales_get_no_gradient():
    x, w = leaf(M, K), weight("rows")
    learned = gs.Quantized(w.values, w.scales.clone().requires_grad_())
    values = torch.nn.Parameter(w.values)
    calls = [
        lambda: gs.matmul(x, learned.T),
        lambda: gs.matmul(x.detach(), values.T),
        lambda: gs.matmul(learned, x.T),
        lambda: gs.matmul(x.new_zeros(N, 8), x.new_zeros(8, K), bias=learned),
        lambda: gs.matmul(x.new_zeros(N, 8), x.new_zeros(8, K), bias=values),
        lambda: mlp(x, None, learned, weight("rows", n=K, k=N)),
        learned.dequantize,
    ]
    for call in calls:
        with pytest.raises(RuntimeError, match="requires grad, but 8-bit values and their scales get no gradient"):
            call()
        with torch.no_grad():
            call()


@gs.fuse
def both(acc, bias):
    y = gs.relu(acc + bias)
    return gs.quantize(y, "float8_e4m3fn", block=(1, 128)), y, gs.cast(y, "float8_e5m2")


def test_quantized_outputs_are_not_differentiable(device):
    x, w, bias = leaf(M, K), weight("rows"), leaf(N)
    quantized, y, narrow = both(x, w.T, bias)
    alone = gs.quantize(x, E4M3)
    assert not any(t.requires_grad for t in (quantized.values, quantized.scales, narrow, alone.values, alone.scales))
    assert_same_gradients(y, (real(x) @ real(w).T + bias).relu(), (x, bias))


def test_a_cast_to_fp8_and_back_passes_its_gradient_on():
    x, w = leaf(M, K), weight("rows")
    y = gs.fuse(lambda acc: gs.cast(gs.cast(acc, E4M3), "bfloat16"))(x, w.T)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], real(w).sum(0).expand(M, K).bfloat16())


def test_autocast_leaves_8_bit_tensors_alone():
    x, w = integers(M, K, dtype=torch.float32), weight("rows")
    w = gs.Quantized(w.values, w.scales * 1.001)
    with torch.autocast("cpu", torch.float16):
        found, narrow = gs.matmul(x, w.T), gs.matmul(w.values, w.values.T)
    assert torch.equal(found, gs.matmul(x.half(), w.T))
    assert narrow.dtype == torch.bfloat16


@pytest.mark.parametrize("layout", ["blocks", "rows zero"])
def test_linear_and_mlp(layout):
    x, gate, up, down = leaf(2, M, K), weight(layout), weight(layout), weight(layout, n=K, k=N)
    bias = leaf(N)
    assert_same_gradients(linear(x, up, bias, main_grad=True), real(x) @ real(up).T + bias, (x, bias))
    found = mlp(x, gate, up, down, up_bias=bias)
    expected = (torch.nn.functional.silu(real(x) @ real(gate).T) * (real(x) @ real(up).T + bias)) @ real(down).T
    cotangent = integers(2, M, K)
    gradients = [torch.autograd.grad(y, (x, bias), cotangent.to(y.dtype)) for y in (found, expected)]
    for ours, theirs in [(found, expected), *zip(*gradients, strict=True)]:
        assert (ours - theirs).norm() <= 2**-7 * theirs.norm()  # Four roundings to bfloat16 at most.


def tensors_in(results):
    return torch.utils._pytree.tree_leaves(results)


def assert_identical(found, expected):
    assert torch.utils._pytree.tree_structure(found) == torch.utils._pytree.tree_structure(expected)
    for ours, theirs in zip(tensors_in(found), tensors_in(expected), strict=True):
        assert (ours.dtype, ours.requires_grad) == (theirs.dtype, theirs.requires_grad)
        assert torch.equal(ours.float(), theirs.float())


static = gs.fuse(lambda acc, s, r: gs.quantize(acc + r, "int8", scale=s, block=(1, 128)))


class Block(torch.nn.Module):
    """Has a `Quantized` in every place where one can be."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.bias = weight("blocks"), weight("rows", n=K, k=N), torch.nn.Parameter(integers(N))
        self.experts = weight("rows zero", E)
        self.register_buffer("storage", integers(N, K, dtype=E4M3).view(torch.uint8))

    def forward(self, x, w):
        h, y, _ = both(x, w.T, self.bias)
        stored = gs.Quantized(self.storage, 0.5, format="e4m3")
        rows = gs.quantize(x, torch.int8, block=(1, -1), symmetric=False)
        narrow = static(rows.dequantize(torch.bfloat16), stored.T, h.scales, gs.quantize(y, E4M3, scale=2.0))
        y = y + gs.matmul(x, gs.concat((self.experts[0], self.experts[2]), 0).T, activation="reglu")
        return linear(y, self.down) + mlp(x, w, self.up, self.down), gs.matmul(h, self.down.T), h, rows, narrow


def assert_same_block(traced, block, rows):
    x, w = leaf(rows, K), weight("blocks")
    found, expected = traced(x, w), block(x, w)
    assert_identical(found, expected)
    assert found[2].scales.stride() == expected[2].scales.stride()
    torch.testing.assert_close(*(torch.autograd.grad(y[0].sum(), x) for y in (found, expected)), rtol=2**-6, atol=2**-6)


def test_compile():
    block = Block()
    assert_same_block(torch.compile(block, fullgraph=True, backend="aot_eager"), block, M)


@pytest.mark.long
def test_compile_with_inductor_and_dynamic_sizes():
    block = Block()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    assert_same_block(compiled, block, M)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_block(compiled, block, M + 5)


def test_compile_with_a_closure_and_out():
    x, w, bias = integers(M, K), weight("rows"), integers(N)

    def step(x, first, second):
        gs.quantize(x, E4M3, block=(1, 128), out=first)
        return first, both(first, w.T, bias, out=(second, None, None))

    def fresh():
        return [gs.quantize(torch.zeros(M, n), E4M3, block=(1, 128)) for n in (K, N)]

    assert_identical(torch.compile(step, fullgraph=True, backend="aot_eager")(x, *fresh()), step(x, *fresh()))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.long)])
def test_export(strict):
    block, file = Block(), io.BytesIO()
    torch.export.save(torch.export.export(block, (leaf(M, K), weight("blocks")), strict=strict), file)
    assert_same_block(torch.export.load(file).module(), block, M)


@pytest.mark.parametrize("block", [[], [1, 128], [1, -1], [128, 128], [128, 1], [-1, 1], [1, 1], [1, 512]])
def test_traced_scales_have_the_real_layout(block):
    from torch._subclasses import FakeTensorMode

    def layouts():
        x, size = torch.zeros(2, M, K, dtype=torch.bfloat16), tuple(block) or None
        results = gs.quantize(x, E4M3, block=size), gs.fuse(lambda acc: gs.quantize(acc, E4M3, block=size))(x, x.mT)
        return [[(n, step) for n, step in zip(t.shape, t.stride(), strict=True) if n > 1] for t in tensors_in(results)]

    with FakeTensorMode():
        traced = layouts()
    assert traced == layouts()
