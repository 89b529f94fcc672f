"""`gs.moe` as gpt-oss is served: with MX weights as checkpoints have them, and with batch invariance."""

import functools

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from support.torch_twin import ON_EACH_DEVICE, TWIN, check_gradients, leaves  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*torch.jit.script.*:DeprecationWarning")
# Rows of scales are 3 and 5 bytes long.
T, TOP_K, E, H, INNER = 20, 2, 4, 96, 160
IDS = torch.randint(-1, E - 1, (T, TOP_K), generator=torch.Generator().manual_seed(0))


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def clamped(gate, up):
    return gs.swiglu_oai(gate, up, limit=7.0)


def as_checkpoint(w):
    q = gs.quantize(w, "mxfp4")
    return gs.Quantized(q.values.unflatten(-1, (-1, 16)), q.scales, format="mxfp4").mT


# Each takes weights as linear layers keep them.
KINDS = {
    "checkpoint": as_checkpoint,
    "packed": lambda w: gs.pack(as_checkpoint(w)),
    "mxfp8": lambda w: gs.quantize(w, "mxfp8").mT,
    "parts": lambda w: gs.concat([gs.quantize(part, "mxfp4") for part in w.chunk(2, -2)], -2).mT,
    "fp8": lambda w: gs.quantize(w, "float8_e4m3fn", block=(1, -1)).mT,
    "wide": lambda w: w.mT,
}


def weights_of(kind, device="cpu", dtype=torch.float32):
    weights = leaves((E, 2 * INNER, H), (E, H, INNER), scale=1 / 8, device=device, dtype=dtype, seed=3)
    return [KINDS[kind](w.detach()) for w in weights]


def tensors_of(device="cpu", dtype=torch.float32, tokens=T):
    """x, the routing weights and both biases."""
    return leaves((tokens, H), (tokens, TOP_K), (E, 2 * INNER), (E, H), device=device, dtype=dtype)


def ours(w_in, w_out, x, weights, bias_in, bias_out, ids=IDS, **options):
    options |= {"activation": clamped, "gate_layout": "pairs", "bias_in": bias_in, "bias_out": bias_out}
    return gs.moe(x, ids.to(x.device), weights, w_in, w_out, **options)


def twin_of(kind, dtype):
    real = weights_of("mxfp8" if kind == "mxfp8" else "checkpoint", dtype=dtype)
    w_in, w_out = (w.dequantize().double() for w in real)

    def twin(x, weights, bias_in, bias_out):
        y = 0
        for e in range(E):
            h = TWIN.swiglu_oai(*TWIN.pairs(x @ w_in[e] + bias_in[e]), limit=7.0)
            y = y + (weights * (e == IDS)).sum(-1, keepdim=True) * (h @ w_out[e] + bias_out[e])
        return y

    return twin


@ON_EACH_DEVICE
@pytest.mark.parametrize("kind", ["checkpoint", "packed", long("mxfp8"), long("parts")])
def test_mx_weights_with_every_gradient(device, dtype, kind):
    tensors, layer = tensors_of(device, dtype), functools.partial(ours, *weights_of(kind, device, dtype))
    check_gradients(layer, twin_of(kind, dtype), *tensors)
    with torch.no_grad():
        inferred = layer(*tensors)
    assert torch.equal(inferred, layer(*tensors))


@ON_EACH_DEVICE
@pytest.mark.parametrize(
    ("kind", "format", "x_block"),
    [("packed", "mxfp8", None), long("fp8", "mxfp8_e5m2", None), long("checkpoint", "float8_e4m3fn", (1, 128))],
)
def test_quantized_activations_are_those_of_the_parts(device, dtype, kind, format, x_block):
    x, weights, bias_in, bias_out = tensors = tensors_of(device, dtype)
    w_in, w_out = weights_of(kind, device, dtype)
    first = gs.fuse(lambda acc, bias: gs.quantize(clamped(*gs.pairs(acc + bias)), format, block=x_block))
    with torch.no_grad():
        r = gs.sort_by_expert(IDS.to(device), E)
        rows = gs.quantize(x, format, block=x_block)
        h = first(rows, w_in, gs.per_group(bias_in), offsets=r.offsets, gather=r.tokens)
        expected = gs.combine(gs.matmul(h, w_out, bias=bias_out, offsets=r.offsets, out_dtype=dtype), r.rows, weights)
        assert torch.equal(ours(w_in, w_out, *tensors, quantize_activations=format), expected)
    assert torch.equal(ours(w_in, w_out, *tensors, quantize_activations=format), expected)


def test_gradients_pass_straight_through_mxfp8():
    layer = functools.partial(ours, *weights_of("checkpoint"), quantize_activations="mxfp8")
    # Three bits of mantissa leave errors of 2^-4 in x and in the activation.
    check_gradients(layer, twin_of("checkpoint", torch.float32), *tensors_of(), tolerance=2**-4)


@ON_EACH_DEVICE
@pytest.mark.parametrize(
    ("kind", "format"), [("wide", None), ("packed", None), long("fp8", "float8_e4m3fn"), long("checkpoint", "mxfp8")]
)
@torch.no_grad()
def test_a_token_has_the_same_bits_in_any_batch(device, dtype, kind, format):
    x, weights, *biases = tensors_of(device, dtype, 1024)
    ids = torch.randint(E, (1024, TOP_K), generator=torch.Generator().manual_seed(1))
    options = {"batch_invariant": True, "quantize_activations": format, "out_dtype": "float32"}
    layer = functools.partial(ours, *weights_of(kind, device, dtype), **options)
    whole = layer(x, weights, *biases, ids)
    for count in (1, 16, 32, 64, 128):
        some = slice(3 * count, 4 * count)
        assert torch.equal(layer(x[some], weights[some], *biases, ids[some]), whole[some]), count


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        long("checkpoint", {"batch_invariant": True}),
        long("packed", {"quantize_activations": "mxfp8"}),
        long("parts", {}),
    ],
)
def test_compiled(kind, options):
    torch.compiler.reset()
    tensors, weights = tensors_of(), weights_of(kind)
    results = []
    for layer in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=True)):
        y = layer(*weights, *tensors, **options)
        results.append((y, *torch.autograd.grad(y.sum(), tensors)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_refusals(mode):
    tensors, (w_in, w_out) = tensors_of(), weights_of("checkpoint")
    with_zero_points = gs.quantize(w_in.dequantize(), "int8", block=(-1, 1), symmetric=False)
    with mode():
        with pytest.raises(ValueError, match="moe: 'quantize_activations' is mxfp4, but activations need 8 bits"):
            ours(w_in, w_out, *tensors, quantize_activations="mxfp4")
        with pytest.raises(ValueError, match="moe: 'quantize_activations' is mxfp8 and 'w_in' has zero points"):
            ours(with_zero_points, w_out, *tensors, quantize_activations="mxfp8")
        with pytest.raises(ValueError, match=r"moe: 'w_in' is \(4, 320, 96\) .* pass its .mT"):
            ours(w_in.mT, w_out, *tensors)
        with pytest.raises(TypeError, match="moe: 'batch_invariant' is 1, but must be True or False"):
            ours(w_in, w_out, *tensors, batch_invariant=1)
