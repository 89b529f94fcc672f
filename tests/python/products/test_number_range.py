"""Numbers at the ends of their types: tails of activations, scales, small blocks and 64-bit integers."""

import functools

import pytest

torch = pytest.importorskip("torch")

from support.models import DEVICES  # noqa: E402

import gemmsmith as gs  # noqa: E402

F = torch.nn.functional
BF16, FP16, FP8 = torch.bfloat16, torch.float16, "float8_e4m3fn"
pytestmark = pytest.mark.parametrize("device", DEVICES)

# Each from where PyTorch's own float32 result still has the precision of the output.
TAILS = {
    "silu": (gs.silu, F.silu, -60),
    "gelu_tanh": (gs.gelu_tanh, functools.partial(F.gelu, approximate="tanh"), -4),
    "gelu": (gs.gelu, F.gelu, -3.5),
    "glu": (lambda x: gs.glu(x, 1.0), torch.sigmoid, -60),
    "swiglu_oai": (lambda x: gs.swiglu_oai(x, 0.0, limit=7.0), lambda x: x * torch.sigmoid(1.702 * x), -30),
}


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("name", TAILS)
def test_an_activation_and_its_gradient_are_right_to_two_units_in_their_tails(name, dtype, device):
    ours, exact, low = TAILS[name]
    x = torch.linspace(low, 6, 4096).to(device, dtype)[:, None].requires_grad_()
    y = gs.matmul(x, torch.eye(1, 8, device=device, dtype=dtype), activation=ours)[:, :1]
    wide = x.detach().double().requires_grad_()
    info, right = torch.finfo(dtype), exact(wide)
    assert ((y - right).abs() <= 2 * info.eps * right.abs().clamp(min=info.tiny)).all()
    (slope,), (right_slope,) = torch.autograd.grad(y.sum(), x), torch.autograd.grad(right.sum(), wide)
    near_its_zero = 1e-6 * (wide.abs() < 2)
    assert ((slope - right_slope).abs() <= 2 * info.eps * right_slope.abs().clamp(min=info.tiny) + near_its_zero).all()


@pytest.mark.parametrize("rows", [1, 8, 300])
@pytest.mark.parametrize(("scale", "size"), [(3e-10, 1000), (1000, 1e-3)])
@pytest.mark.parametrize("format", ["int8", FP8, "mxfp4"])
def test_float16_beside_scales_outside_its_range(format, scale, size, rows, device):
    torch.manual_seed(0)
    real = (1 + torch.rand(64, 256, device=device)) * 100 * scale * torch.logspace(0, 2, 64, device=device)[:, None]
    w = gs.quantize(real, format, block=(1, 32))
    for b in w.T, gs.quantize(real.T.contiguous(), format, block=(1, 32)):
        a = torch.full((rows, 256), size, device=device, dtype=FP16)
        right = a.double() @ b.dequantize().double()
        torch.testing.assert_close(gs.matmul(a, b, out_dtype="float32").double(), right, rtol=2e-3, atol=0)


@pytest.mark.parametrize(("scale", "size"), [(3e-10, 1000), (1000, 1e-3)])
@pytest.mark.parametrize(("block", "dtype"), [((128, 128), FP16), ((1, 64), FP16), ((128, 128), torch.bfloat16)])
def test_weights_in_large_blocks_are_not_rounded_even_beside_many_rows(block, dtype, scale, size, device):
    w = gs.quantize((1 + torch.rand(4096, 256, device=device)) * 100 * scale, FP8, block=block)
    a = torch.full((1024, 256), size, device=device, dtype=dtype)
    right = (a[:1].double() @ w.dequantize().double().T).expand(1024, -1)
    torch.testing.assert_close(gs.matmul(a, w.T, out_dtype="float32").double(), right, rtol=1e-5, atol=0)


@pytest.mark.parametrize("size", [1e-10, 1e-25])
@pytest.mark.parametrize("block", [(1, 128), (128, 128), (1, -1), None])
def test_fp8_keeps_small_values(block, size, device):
    x = torch.randn(128, 256, generator=torch.Generator().manual_seed(0)).to(device) * size
    fused = gs.fuse(lambda acc, x: gs.quantize(acc + x, FP8, block=block))(x[:, :0], x[:0], x)
    for narrow in gs.quantize(x, FP8, block=block), fused:
        assert (narrow.dequantize().double() - x).norm() <= 0.04 * x.double().norm()


WIDE = {
    "acc / (p * q)": ((50000, 50000), 4e-10),
    "acc * (p - q)": (([2**40 + 500], [2**40]), 500),
    "acc * (p - q) + 0": ((2**62 + 3, 2**62), 3),
    "acc * (p % q)": (([2**40 + 5], 2**33), 5),
    "acc * (p // q)": (([-(2**40) - 1], [2**38]), -5),
    "where(p == q, 0.0, acc)": (([2**32 + 1], [1]), 1),
    "where(p > 4294967296, acc, 0.0) * q": (([2**32 + 1], 2), 2),
    "acc * (maximum(p, q) - minimum(p, q))": (([2**50 + 1], [2**50 - 1]), 2),
}


def test_64_bit_integers_keep_their_values(device):
    one = torch.ones(1, 1, device=device)
    for text, (inputs, right) in WIDE.items():
        given = [torch.tensor(x, device=device) if isinstance(x, list) else x for x in inputs]
        assert gs.fuse(text)(one, one, *given).item() == pytest.approx(right, rel=1e-6), text


def test_numbers_that_float32_cannot_hold_are_refused(device):
    one = torch.ones(1, 1, device=device)
    for call in lambda: gs.fuse("acc * 1e300 / 1e300")(one, one), lambda: gs.fuse("acc * s")(one, one, 1e300):
        with pytest.raises(ValueError, match="float32"):
            call()
    with pytest.raises(ValueError, match="float32"):
        gs.Quantized(one.to(torch.int8), 1e-50)
    with pytest.raises(ValueError, match="float32"):
        gs.matmul(one, one, activation=lambda x: x * 1e-60)


def test_a_64_bit_result_is_stored_in_32_only_on_request(device):
    one, bias = torch.ones(1, 1, device=device, dtype=torch.int8), torch.tensor([2**40], device=device)
    with pytest.raises(TypeError, match="give its output a type"):
        gs.matmul(one, one, bias=bias)
    assert gs.matmul(one, one, bias=bias, out_dtype="float32").item() == 2**40
    assert gs.matmul(one, one, bias=bias, out_dtype="int32").item() == 2**31 - 1
