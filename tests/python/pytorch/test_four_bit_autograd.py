"""Training beside frozen 4-bit weights, and those in torch.compile and torch.export."""

import io

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from support.torch_twin import ON_EACH_DEVICE, TWIN, check_gradients, leaves  # noqa: E402
from test_quantized_autograd import assert_identical, fresh_compiler, tensors_in  # noqa: E402, F401

from gemmsmith.torch import linear, mlp  # noqa: E402

M, K, N, E = 24, 160, 96, 3


def by_row(w):
    """nvfp4 with a global scale for each row, as a fused weight has."""
    q, rows = gs.quantize(w, "nvfp4"), torch.linspace(0.5, 2, w.shape[-2], device=w.device)[:, None]
    return gs.Quantized(q.values, q.scales, global_scale=q.global_scale * rows)


KINDS = {
    "int4": lambda w: gs.quantize(w, "int4", block=(1, 64), symmetric=False),
    "int4 by row": lambda w: gs.quantize(w, "int4", block=(1, -1), symmetric=False),
    "nvfp4": lambda w: gs.quantize(w, "nvfp4"),
    "nvfp4 by row": by_row,
    "nf4": lambda w: gs.quantize(w, "nf4"),
    "int8": lambda w: gs.quantize(w, "int8", block=(1, 32), symmetric=False),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def weights(kind, *shapes, device="cpu"):
    """Each as a linear layer keeps it, packed, and then its real values."""
    quantized = [KINDS[kind](w.detach()) for w in leaves(*shapes, scale=1 / 8, device=device, seed=5)]
    return [gs.pack(w.mT).mT for w in quantized], [w.dequantize().cpu().double() for w in quantized]


@ON_EACH_DEVICE
@each_kind
def test_an_adapter_beside_a_frozen_weight(device, dtype, kind):
    (w,), (real,) = weights(kind, (N, K), device=device)
    tensors = leaves((2, M, K), (8, K), (N, 8), scale=1 / 2, device=device, dtype=dtype)
    check_gradients(
        lambda x, down, up: gs.matmul(x, w.T, bias=linear(linear(x, down), up), activation="gelu"),
        lambda x, down, up: TWIN.gelu(x @ real.T + x @ down.T @ up.T),
        *tensors,
    )


@ON_EACH_DEVICE
@each_kind
def test_a_gated_mlp_whose_parts_have_their_own_scales(device, dtype, kind):
    own, (gate, up, down) = weights(kind, (N, K), (N, K), (K, N), device=device)
    check_gradients(
        lambda x: mlp(x, *own, activation="silu"),
        lambda x: TWIN.swiglu(x @ gate.T, x @ up.T) @ down.T,
        *leaves((M, K), device=device, dtype=dtype),
    )


@ON_EACH_DEVICE
@each_kind
def test_experts(device, dtype, kind):
    (gate, up, down), real = weights(kind, (E, N, K), (E, N, K), (E, K, N), device=device)
    ids = torch.randint(-1, E, (M, 2), generator=torch.Generator().manual_seed(0))

    def ours(x, shares):
        return gs.moe(x, ids.to(device), shares, gs.concat((gate, up), 1).mT, down.mT)

    def twin(x, shares):
        each = TWIN.swiglu(x @ real[0].mT, x @ real[1].mT) @ real[2].mT
        return sum((shares * (ids == e)).sum(-1, keepdim=True) * each[e] for e in range(E))

    check_gradients(ours, twin, *leaves((M, K), (M, 2), device=device, dtype=dtype))


@each_kind
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_float16_gradients(kind, device):
    """A GPU may round the weight to bfloat16, for its range."""
    (w,), (real,) = weights(kind, (N, K), device=device)
    x = leaves((M, K), device=device, dtype=torch.float16)
    check_gradients(lambda x: linear(x, w), lambda x: x @ real.T, *x, tolerance=2**-10 if device == "cpu" else 2**-7)


def test_a_global_scale_gets_no_gradient():
    w = gs.quantize(torch.ones(N, K), "nvfp4")
    w.global_scale.requires_grad_()
    with pytest.raises(RuntimeError, match="is a Quantized with a tensor that requires grad"):
        linear(torch.ones(M, K), w)


class Block(torch.nn.Module):
    """Has 4-bit weights as arguments, attributes, buffers and results."""

    def __init__(self):
        super().__init__()
        (self.packed,), _ = weights("int4", (N, K))
        stored = gs.quantize(torch.randn(E, N, K), "nvfp4")
        for name in ("values", "scales", "global_scale"):
            self.register_buffer(name, getattr(stored, name))

    def forward(self, x, w):
        experts = gs.Quantized(self.values, self.scales, global_scale=self.global_scale)
        y = linear(x, self.packed) + linear(x, w) + gs.matmul(x, experts[1].T)
        made = gs.quantize(y, "nvfp4"), gs.quantize(y, "int4", symmetric=False), gs.quantize(y, "nf4", block=(1, 32))
        return y, *made, made[0].dequantize()


def assert_same_block(traced, block, w, rows=M):
    (x,) = leaves((rows, K))
    found, expected = traced(x, w), block(x, w)
    assert_identical(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y[0].sum(), x) for y in (found, expected)))


@pytest.mark.parametrize("backend_name", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_compile(backend_name):
    block, ((w,), _) = Block(), weights("nvfp4 by row", (N, K))
    compiled = torch.compile(block, fullgraph=True, backend=backend_name, dynamic=True)
    assert_same_block(compiled, block, w)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_block(compiled, block, w, M + 5)
    # The order is a part of what was compiled.
    assert_same_block(compiled, block, gs.Packed(by_row(torch.randn(N, K))))


@pytest.mark.filterwarnings("ignore:No complete tensor found")
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.long)])
def test_export(strict):
    block, ((w,), _), file = Block(), weights("nvfp4 by row", (N, K)), io.BytesIO()
    torch.export.save(torch.export.export(block, (*leaves((M, K)), w), strict=strict), file)
    program = torch.export.load(file).module()
    assert_same_block(program, block, w)
    with pytest.raises(ValueError, match="tree spec"):
        program(*leaves((M, K)), gs.Packed(by_row(torch.randn(N, K)), is_transposed=True))


@pytest.mark.parametrize("shape", [(2, M, K), (M, K), (K,)])
def test_traced_results_have_the_real_layout(shape):
    def layouts():
        x = torch.zeros(shape)
        results = gs.quantize(x, "nvfp4"), gs.quantize(x, "int4", symmetric=False), gs.quantize(x, "nf4")
        return [(t.shape, t.stride(), t.dtype) for t in tensors_in(results)]

    with torch._subclasses.FakeTensorMode():
        traced = layouts()
    assert traced == layouts()
