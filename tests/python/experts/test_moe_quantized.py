"""`gs.moe` with narrow weights and activations, against its parts and against plain PyTorch in float64."""

import functools

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from support.torch_twin import ON_EACH_DEVICE, TWIN, check_gradients, leaves  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*torch.jit.script.*:DeprecationWarning")
T, TOP_K, E, H, INNER = 40, 2, 3, 256, 256
FP8 = "float8_e4m3fn"
IDS = torch.randint(-1, E, (T, TOP_K), generator=torch.Generator().manual_seed(0))


def in_parts(w, **options):
    return gs.concat([gs.quantize(part, FP8, **options) for part in w.chunk(2, -2)], -2)


# Each takes weights as linear layers keep them.
KINDS = {
    "blocks": lambda w: gs.quantize(w, FP8, block=(128, 128)),
    "channels": lambda w: gs.quantize(w, "int8", block=(1, -1)),
    "plain": lambda w: w.to(torch.float8_e4m3fn),
    "zero points": lambda w: gs.quantize(w, "int8", block=(1, -1), symmetric=False),
    "parts": lambda w: in_parts(w, block=(128, 128)),
    "int4": lambda w: gs.quantize(w, "int4", symmetric=False),
    "nvfp4": lambda w: gs.quantize(w, "nvfp4"),
}


def real(weight):
    if isinstance(weight, gs.Concat):
        return torch.cat([real(part) for part in weight.parts], weight.axis)
    return (weight.dequantize() if isinstance(weight, gs.Quantized) else weight).cpu().double()


def layer_of(kind, device="cpu", dtype=torch.float32):
    """x, the routing weights and both biases; and both weights."""
    tensors = leaves((T, H), (T, TOP_K), (E, 2 * INNER), (E, H), device=device, dtype=dtype)
    weights = leaves((E, 2 * INNER, H), (E, H, INNER), scale=1 / 16, device=device, dtype=dtype, seed=3)
    return tensors, [KINDS[kind](w.detach()).mT for w in weights]


def ours(w_in, w_out, x, weights, bias_in, bias_out, **options):
    return gs.moe(x, IDS.to(x.device), weights, w_in, w_out, bias_in=bias_in, bias_out=bias_out, **options)


def twin(w_in, w_out, x, weights, bias_in, bias_out):
    y = 0
    for e in range(E):
        h = TWIN.swiglu(*TWIN.halves(x @ w_in[e] + bias_in[e]))
        y = y + (weights * (e == IDS)).sum(-1, keepdim=True) * (h @ w_out[e] + bias_out[e])
    return y


@ON_EACH_DEVICE
@pytest.mark.parametrize("kind", ["blocks", *(pytest.param(x, marks=pytest.mark.long) for x in list(KINDS)[1:])])
def test_weight_only_with_every_gradient(device, dtype, kind):
    tensors, weights = layer_of(kind, device, dtype)
    check_gradients(functools.partial(ours, *weights), functools.partial(twin, *map(real, weights)), *tensors)
    with torch.no_grad():
        inferred = ours(*weights, *tensors)
    assert torch.equal(inferred, ours(*weights, *tensors))


@pytest.mark.parametrize("kind", list(KINDS)[1:])
def test_other_kinds_of_weight(kind):
    tensors, weights = layer_of(kind)
    check_gradients(functools.partial(ours, *weights), functools.partial(twin, *map(real, weights)), *tensors)


OTHER_KINDS = {
    "packed": lambda w: gs.pack(gs.quantize(w, "mxfp4").mT).mT,
    "sparse": lambda w: gs.sparse24(w.bfloat16().mT, prune=True).mT,
    "shared": lambda w: w[:1].expand(w.shape),
}


@ON_EACH_DEVICE
@pytest.mark.parametrize(
    ("kind", "format"), [*((kind, None) for kind in KINDS | OTHER_KINDS), ("blocks", FP8), ("packed", "mxfp8")]
)
@torch.no_grad()
def test_a_few_tokens_get_what_they_get_among_many(device, dtype, kind, format):
    dtype = torch.bfloat16 if kind == "sparse" else dtype
    (x, weights, bias_in, bias_out), _ = layer_of("plain", device, dtype)
    dense = leaves((E, 2 * INNER, H), (E, H, INNER), scale=1 / 16, device=device, dtype=dtype, seed=3)
    w_in, w_out = ((KINDS | OTHER_KINDS)[kind](w.detach()).mT for w in dense)
    options = {"bias_in": bias_in, "bias_out": bias_out, "quantize_activations": format}
    ids = IDS.to(device)
    many = gs.moe(x, ids, weights, w_in, w_out, **options).float()
    for some in (slice(1), slice(5, 9)):
        few = gs.moe(x[some], ids[some], weights[some], w_in, w_out, **options).float()
        # Sums in another order may round the other way.
        assert (few - many[some]).norm() <= 2**-8 * many[some].norm()


@functools.cache
def first_product(format):
    return gs.fuse(lambda acc, bias: gs.quantize(gs.swiglu(*gs.halves(acc + bias)), format, block=(1, 128)))


@ON_EACH_DEVICE
@pytest.mark.parametrize(
    ("kind", "format", "x_block"),
    [
        ("blocks", FP8, (1, 128)),
        ("channels", "int8", (1, -1)),
        ("int4", FP8, (1, 128)),
        pytest.param("nvfp4", "int8", (1, 128), marks=pytest.mark.long),
        pytest.param("parts", FP8, (1, 128), marks=pytest.mark.long),
        pytest.param("plain", "float8_e5m2", (1, -1), marks=pytest.mark.long),
    ],
)
def test_quantized_activations_are_those_of_the_parts(device, dtype, kind, format, x_block):
    tensors, (w_in, w_out) = layer_of(kind, device, dtype)
    x, weights, bias_in, bias_out = tensors
    with torch.no_grad():
        r = gs.sort_by_expert(IDS.to(device), E)
        rows = gs.quantize(x, format, block=x_block)
        h = first_product(format)(rows, w_in, gs.per_group(bias_in), offsets=r.offsets, gather=r.tokens)
        expected = gs.combine(gs.matmul(h, w_out, bias=bias_out, offsets=r.offsets, out_dtype=dtype), r.rows, weights)
        assert torch.equal(ours(w_in, w_out, *tensors, quantize_activations=format), expected)
    assert torch.equal(ours(w_in, w_out, *tensors, quantize_activations=format), expected)


@ON_EACH_DEVICE
def test_gradients_pass_straight_through_the_quantizers(device, dtype):
    tensors, weights = layer_of("blocks", device, dtype)
    layer = functools.partial(ours, *weights, quantize_activations=FP8)
    # Three bits of mantissa leave errors of 2^-4 in x and in the activation.
    check_gradients(layer, functools.partial(twin, *map(real, weights)), *tensors, tolerance=2**-4)


@pytest.mark.parametrize("tokens", [(4, 10), (0, 10)])
def test_leading_axes_that_do_not_merge(tokens):
    (x, weights, *_), experts = layer_of("blocks")
    x, ids, weights = (t.detach().view(10, 4, -1).transpose(0, 1)[: tokens[0]] for t in (x, IDS, weights))
    layer = functools.partial(gs.moe, quantize_activations=torch.float8_e4m3fn)
    assert torch.equal(layer(x, ids, weights, *experts), layer(x.contiguous(), ids, weights, *experts))


@pytest.mark.parametrize(
    ("kind", "format", "backend_name"),
    [
        ("blocks", FP8, "aot_eager"),
        pytest.param("parts", None, "aot_eager", marks=pytest.mark.long),
        pytest.param("zero points", None, "aot_eager", marks=pytest.mark.long),
        pytest.param("channels", torch.int8, "inductor", marks=pytest.mark.long),
    ],
)
def test_compiled(kind, format, backend_name):
    torch.compiler.reset()
    tensors, weights = layer_of(kind)
    results = []
    for layer in (ours, torch.compile(ours, fullgraph=True, backend=backend_name, dynamic=True)):
        y = layer(*weights, *tensors, quantize_activations=format)
        results.append((y, *torch.autograd.grad(y.sum(), tensors)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_refusals(mode):
    tensors, (w_in, w_out) = layer_of("channels")
    with mode():
        with pytest.raises(ValueError, match="moe: 'quantize_activations' is 'int3', but must be None or one of"):
            ours(w_in, w_out, *tensors, quantize_activations="int3")
        with pytest.raises(TypeError, match="moe: 'quantize_activations' is int8 and 'w_out' is float32"):
            ours(w_in, w_out.dequantize(), *tensors, quantize_activations="int8")
        with pytest.raises(ValueError, match="'w_out' has zero points"):
            ours(*layer_of("zero points")[1], *tensors, quantize_activations="int8")
        with pytest.raises(TypeError, match="moe: 'x' is a Quantized"):
            gs.moe(gs.quantize(tensors[0], FP8), IDS, tensors[1], w_in, w_out)


def test_scales_get_no_gradient():
    tensors, (w_in, w_out) = layer_of("channels")
    w_out.scales.requires_grad_()
    with pytest.raises(RuntimeError, match="moe: 'w_out' is a Quantized with a tensor that requires grad"):
        ours(w_in, w_out, *tensors)
