"""A gradient is right whenever the forward result is, and none is cut in silence."""

import pytest

torch = pytest.importorskip("torch")

from support.models import DEVICES  # noqa: E402

import gemmsmith as gs  # noqa: E402
from gemmsmith.torch import linear, mlp  # noqa: E402

F = torch.nn.functional
BF16, FP16, FP8 = torch.bfloat16, torch.float16, "float8_e4m3fn"
every_device = pytest.mark.parametrize("device", DEVICES)


def drawn(device, dtype, *shapes_and_sizes):
    """Positive, so that no sum cancels."""
    torch.manual_seed(0)
    return [(size * (1 + torch.rand(shape))).to(device, dtype) for shape, size in shapes_and_sizes]


def assert_right(ours, exact, tensors, cotangent=1.0, wanted=None):
    """The result and the gradients, against float64."""
    found = []
    for function, leaves in (ours, tensors), (exact, [x.double() for x in tensors]):
        leaves = [x.detach().requires_grad_(wanted is None or i in wanted) for i, x in enumerate(leaves)]
        y = function(*leaves)
        gradients = torch.autograd.grad(y, [x for x in leaves if x.requires_grad], torch.full_like(y, cotangent))
        found.append([y.detach(), *gradients])
    for index, (got, right) in enumerate(zip(*found, strict=True)):
        info = torch.finfo(got.dtype)
        assert info.tiny < right.abs().max() < info.max, f"the test's own value {index} is out of range"
        assert (got - right).norm() <= 2 * torch.finfo(tensors[0].dtype).eps * right.norm(), index


# The sizes of a, b and the scale, and the cotangent.
RANGES = {
    "large-product": (40, 40, 1e-3, 1.0),
    "small-product": (1e-4, 1e-4, 1e6, 1.0),
    "small-gradient": (3000, 3000, 1e-8, 1.0),
    "large-gradient": (1e-4, 1e-4, 1e4, 100.0),
}
KINDS = {
    "dense": ({}, lambda a, b: a @ b),
    "gathered": ({"gather": [3, 3, 0]}, lambda a, b: a[[3, 3, 0]] @ b),
    "ragged": ({"offsets": [0, 1, 4]}, lambda a, b: torch.cat([a[:1] @ b[0], a[1:] @ b[1]])),
    "ragged-k": ({"k_offsets": [0, 32, 64]}, lambda a, b: torch.stack([a[:, :32] @ b[:32], a[:, 32:] @ b[32:]])),
}


@every_device
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", RANGES)
def test_float16_with_a_scale(name, kind, device):
    (a_size, b_size, s_size, cotangent), (indices, product) = RANGES[name], KINDS[kind]
    a, b = drawn(device, FP16, ((4, 64), a_size), ((2, 64, 8) if kind == "ragged" else (64, 8), b_size))
    options = {key: torch.tensor(values, device=device) for key, values in indices.items()}
    ours = lambda *given: gs.fuse("acc * s")(*given, **options)  # noqa: E731
    assert_right(ours, lambda a, b, s: product(a, b) * s, [a, b, torch.tensor([s_size], device=device)], cotangent)


@every_device
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu", "relu", "relu_sq"])
def test_a_dead_unit_beyond_float16_has_no_gradient(activation, device):
    a, b = drawn(device, FP16, ((4, 64), 40), ((64, 8), 40))
    assert not torch.autograd.grad(gs.matmul(a.requires_grad_(), -b, activation=activation).sum(), a)[0].any()


@every_device
def test_a_float32_cotangent_beyond_float16(device):
    tensors = drawn(device, FP16, ((4, 64), 1e-3), ((64, 8), 1e-3))
    assert_right(lambda a, b: gs.matmul(a, b, out_dtype="float32"), torch.matmul, tensors, 1e5)


@every_device
def test_main_grad_and_frozen_operands_beyond_float16(device):
    a, b = drawn(device, FP16, ((4, 128), 1e-4), ((128, 8), 1e-4))
    weight = b.T.detach().requires_grad_()
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    linear(a, weight, activation=lambda z: z * 1e7, main_grad=True).sum().backward()
    torch.testing.assert_close(weight.main_grad, 1e7 * a.float().sum(0).expand(8, -1), rtol=2e-3, atol=0)

    scaled, frozen = gs.fuse("acc * 1e6"), gs.quantize(b, "int8", block=(-1, 1), symmetric=False)
    assert_right(lambda a: scaled(a, frozen), lambda a: a @ frozen.dequantize().double() * 1e6, [a])
    large = gs.quantize(a.float() * 1e9, FP8, block=(1, -1))
    ours = lambda b: gs.matmul(large, b, out_dtype="float16")  # noqa: E731
    assert_right(ours, lambda b: large.dequantize().double() @ b, [b], 2.0**-10)


def exact_mlp(x, gate, up, down):
    return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T


@every_device
@pytest.mark.parametrize("layer", ["mlp", "compiled", "moe"])
def test_a_layer_whose_gate_is_beyond_float16(layer, device):
    tensors = drawn(device, FP16, ((4, 64), 40), ((16, 64), 40), ((16, 64), 1e-6), ((64, 16), 0.01))
    ids = torch.zeros(4, 1, dtype=torch.int32, device=device)

    def moe(x, gate, up, down):
        return gs.moe(x, ids, torch.ones(4, 1, device=device), torch.cat([gate, up]).T[None], down.T[None])

    torch.compiler.reset()
    ours = {"mlp": mlp, "compiled": torch.compile(mlp, backend="aot_eager", fullgraph=True), "moe": moe}[layer]
    assert_right(ours, exact_mlp, tensors, wanted=(0, 1, 3))


@every_device
@pytest.mark.parametrize(("weight", "size", "cotangent"), [(1e-8, 1, 1e4), (1e6, 1e-2, 1e-2), (1e-6, 1, 1e7)])
def test_routing_weights_beyond_float16(weight, size, cotangent, device):
    tensors = drawn(device, FP16, ((4, 64), size), ((1, 64, 16), size), ((1, 16, 64), size), ((1, 64), size))
    ids, weights = torch.zeros(4, 1, dtype=torch.int32, device=device), torch.full((4, 1), weight, device=device)

    def ours(x, w_in, w_out, bias, s):
        return gs.moe(x, ids, s, w_in, w_out, activation="relu", bias_out=bias, out_dtype="float32")

    exact = lambda x, w_in, w_out, bias, s: ((x @ w_in[0]).relu() @ w_out[0] + bias) * s  # noqa: E731
    assert_right(ours, exact, [*tensors, weights], cotangent, wanted=(0, 1, 2, 4) if weight > 1 else None)


SENSITIVE = {
    "exp": (lambda z: gs.exp(z), lambda z: z.exp()),
    "difference": (lambda z: gs.tanh(2 * (z - 72)) * z, lambda z: (2 * (z - 72)).tanh() * z),
    "threshold": (lambda z: gs.clamp(z, max=72.1) * 3, lambda z: z.clamp(max=72.1) * 3),
}


@every_device
@pytest.mark.parametrize("name", SENSITIVE)
def test_bfloat16_where_rounding_the_product_would_matter(name, device):
    ours, exact = SENSITIVE[name]
    a, b = drawn(device, BF16, ((64, 32), 1), ((32, 16), 1))
    down = torch.eye(16, device=device)
    assert_right(
        lambda a, b: gs.matmul(a, b, activation=lambda z: ours(z) + z), lambda a, b: exact(a @ b) + a @ b, [a, b]
    )
    assert_right(lambda a, b: mlp(a, None, b.T, down.to(BF16), activation=ours), lambda a, b: exact(a @ b), [a, b])


@pytest.mark.parametrize(
    ("text", "dtype", "saved"),
    [
        ("gelu(acc + s)", FP16, FP16),
        ("gelu(acc + s) + s", BF16, BF16),
        ("g, u = halves(acc)\nreturn swiglu(g, u)", BF16, BF16),
        ("where(acc > 0, acc, 0.1 * acc)", BF16, BF16),
        ("g, u = halves(acc)\nreturn swiglu(g, u)", FP16, torch.float32),
    ],
)
def test_the_product_is_saved_in_16_bits_where_that_is_enough(text, dtype, saved):
    a, b, s = drawn("cpu", dtype, ((5, 8), 1), ((8, 6), 1), ((6,), 1))
    y = gs.fuse(text)(a.requires_grad_(), b, *[s] * ("+ s" in text))
    assert [x.dtype for x in y.grad_fn.saved_tensors if x is not None and x.shape == (5, 6)] == [saved]


def test_jax_in_float16():
    jax = pytest.importorskip("jax")
    import gemmsmith.jax as gj

    jnp = jax.numpy
    for size, scale in (40, 1e-3), (2.0**-13, 1e6), (3000, 1e-8):
        a, b = jnp.full((1, 64), size, jnp.float16), jnp.full((64, 1), size, jnp.float16)
        da, ds = jax.grad(lambda a, s, b=b: gj.fuse("acc * s")(a, b, s).sum(), (0, 1))(a, jnp.float32([scale]))
        assert float(da[0, 0]) == pytest.approx(size * scale, rel=2e-3) and ds[0] == pytest.approx(64 * size**2)
    x, w_in = jnp.full((1, 64), 40, jnp.float16), jnp.tile(jnp.float16([40, 2.0**-20]), (1, 64, 1))
    layer = lambda x: gj.moe(x, jnp.int32([[0]]), jnp.ones((1, 1)), w_in, jnp.ones((1, 1, 64), x.dtype)).sum()  # noqa: E731
    assert float(jax.grad(layer)(x)[0, 0]) == pytest.approx(64 * 2 * 102400 * 2.0**-20, rel=2e-3)


def through_moe(w, x):
    ids, stack = torch.zeros(4, 1, dtype=torch.int32), gs.quantize(w[None], "int8")
    return gs.moe(x, ids, torch.ones(4, 1), stack, stack, activation="relu")


PLUS, NARROW = gs.fuse("acc + c"), gs.fuse("quantize(acc, int8, block=(1, -1))")
CUTS = {
    "operand": lambda w, x: gs.matmul(x, gs.quantize(w, FP8).T),
    "both": lambda w, x: gs.matmul(gs.quantize(x + w[0], FP8), gs.quantize(w.detach(), FP8)),
    "indexed": lambda w, x: gs.matmul(x, gs.quantize(w[None], "int8")[0].to("cpu")),
    "packed": lambda w, x: gs.matmul(x, gs.pack(gs.quantize(w, "mxfp4").mT)),
    "concat": lambda w, x: gs.matmul(x, gs.concat((gs.quantize(w.detach(), FP8), gs.quantize(w, FP8)), axis=-1)),
    "input": lambda w, x: PLUS(x, w.detach(), gs.quantize(w[:4], FP8)),
    "dequantized": lambda w, x: gs.quantize(w, FP8).dequantize(),
    "fused": lambda w, x: gs.matmul(NARROW(x, w), w.detach()),
    "mlp": lambda w, x: mlp(x, None, w.detach(), gs.quantize(w, "int8")),
    "moe": through_moe,
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", CUTS)
def test_a_backward_pass_through_quantize_raises(name, is_compiled):
    w, x = drawn("cpu", BF16, ((128, 128), 0.1), ((4, 128), 0.1))
    torch.compiler.reset()
    call = torch.compile(CUTS[name], backend="aot_eager", fullgraph=True) if is_compiled else CUTS[name]
    frozen = CUTS[name](w, x)
    y = call(w.requires_grad_(), x)
    assert y.equal(frozen) and not frozen.requires_grad
    with pytest.raises(RuntimeError, match=r"quantize: .*\.detach\(\)"):
        torch.autograd.grad(y.float().sum() + w.sum(), w)
    with torch.no_grad():
        assert CUTS[name](w, x).equal(frozen)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_quantized_result_that_nothing_reads_stops_no_backward_pass(is_compiled):
    w, x = drawn("cpu", BF16, ((128, 128), 0.1), ((4, 128), 0.1))
    both = gs.fuse("acc, quantize(acc, int8)")
    torch.compiler.reset()
    y, narrow = (torch.compile(lambda *given: both(*given), backend="aot_eager") if is_compiled else both)(
        x, w.requires_grad_()
    )
    y.sum().backward()
    assert w.grad.all() and not narrow.scales.requires_grad
    with pytest.raises(RuntimeError, match="call with 'out'"):
        gs.matmul(narrow, w.detach(), out=torch.empty_like(x))


def test_a_quantized_copy_neither_holds_its_weight_nor_forgets_it():
    import copy
    import weakref

    weight, x = torch.nn.Parameter(torch.ones(8, 8)), torch.ones(2, 8, requires_grad=True)
    narrow = gs.quantize(weight.T, "int8")
    rebuilt = gs.Quantized(narrow.values, narrow.scales), torch.utils._pytree.tree_map(lambda x: x, narrow)
    for same in narrow, copy.copy(narrow), *rebuilt:
        with pytest.raises(RuntimeError, match="quantizing has no derivative"):
            gs.matmul(x, same).sum().backward()
    weight.requires_grad_(False)
    gs.matmul(x, narrow).sum().backward()
    alive = weakref.ref(weight.requires_grad_())
    del weight
    assert alive() is None
    gs.matmul(x.detach(), narrow, out=torch.empty(2, 8))


@every_device
def test_a_constant_scale_and_experts_that_cancel(device):
    a, b = drawn(device, FP16, ((1, 1), 1e-4), ((1, 1), 1e-4))
    assert_right(gs.fuse("relu(acc) * 1e8"), lambda a, b: (a @ b).relu() * 1e8, [a, b])
    x, ids = torch.full((1, 8), 0.125, device=device, dtype=FP16), torch.tensor([[0, 1]], device=device)
    w_out = torch.tensor([25, -24], device=device, dtype=FP16).view(2, 1, 1).expand(2, 8, 8)
    y = gs.moe(x.requires_grad_(), ids, ids * 0.0 + 1, torch.ones_like(w_out), w_out, activation="relu")
    assert (torch.autograd.grad(y, x, torch.full_like(y, 100))[0] == 6400).all()
