"""The recipes with an RMSNorm, against the same formulas in float64."""

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from support.models import DEVICES  # noqa: E402

import gemmsmith as gs  # noqa: E402
import gemmsmith.torch  # noqa: E402
from gemmsmith import _dispatch  # noqa: E402

EPSILON = 1e-6
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 2.5e-3}


def run(text, *arguments):
    return _dispatch.call(str, (text,), arguments)


def norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPSILON) * weight


def rotated(x, cos, sin):
    left, right = x.chunk(2, -1)
    return x * cos[:, :, None] + torch.cat((-right, left), -1) * sin[:, :, None]


def rms_norm(length):
    def ours(x, weight, residual):
        return run("rms_norm adds_one=1", x, weight, EPSILON, residual)

    return ours, lambda x, w, residual: (norm(x, 1 + w) + residual,), [(2, length, 64), (64,), (2, length, 64)]


def norm_linear(length):
    tables = torch.randn(2, 1, length, 16, generator=torch.Generator().manual_seed(1)).bfloat16()

    def ours(x, weight, q, q_bias, k, v, v_bias, q_norm):
        layers = q, q_bias, k, None, v, v_bias
        return run("norm_linear head_dim=16", x, weight, EPSILON, *layers, *tables.to(x), q_norm, None, EPSILON)

    def exact(x, weight, q, q_bias, k, v, v_bias, q_norm):
        q, k, v = (F.linear(norm(x, weight), *own).unflatten(-1, (-1, 16)) for own in ((q, q_bias), (k,), (v, v_bias)))
        return rotated(norm(q, q_norm), *tables.to(x)), rotated(k, *tables.to(x)), v

    return ours, exact, [(2, length, 64), (64,), (48, 64), (48,), (32, 64), (32, 64), (32,), (16,)]


def norm_mlp(length):
    def ours(x, weight, gate, up, down, gate_bias, down_bias, *branch):
        return run("norm_mlp", x, gate, up, down, gate_bias, None, down_bias, weight, EPSILON, *branch)

    def exact(x, weight, gate, up, down, gate_bias, down_bias, *branch):
        h = x + F.linear(*branch)
        n = norm(h, weight)
        return (h + F.linear(F.silu(F.linear(n, gate, gate_bias)) * F.linear(n, up), down, down_bias),)

    shapes = [(2, length, 64), (64,), (96, 64), (96, 64), (64, 96), (96,), (64,), (2, length, 32), (64, 32), (64,)]
    return ours, exact, shapes


def norm_plain_mlp(length):
    def ours(x, weight, up, down, bias):
        return run("norm_mlp activation=gelu", x, None, up, down, None, bias, None, weight, EPSILON)

    def exact(x, weight, up, down, bias):
        return (x + F.linear(F.gelu(F.linear(norm(x, weight), up, bias)), down),)

    return ours, exact, [(2, length, 64), (64,), (96, 64), (64, 96), (96,)]


CASES = [rms_norm, norm_linear, norm_mlp, norm_plain_mlp]


def randoms(shapes, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    return [(torch.randn(shape) / (8 if len(shape) == 2 else 1)).to(device, dtype) for shape in shapes]


def derivatives(function, values, wanted, order=1):
    leaves = [x.detach().requires_grad_(index in wanted) for index, x in enumerate(values)]
    found = results = list(function(*leaves))
    for _ in range(order):
        generator = torch.Generator().manual_seed(2)
        cotangents = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in results]
        results, cotangents = zip(
            *[x for x in zip(results, cotangents, strict=True) if x[0].requires_grad], strict=True
        )
        sources = [leaves[index] for index in wanted]
        results = torch.autograd.grad(results, sources, cotangents, create_graph=order > 1, materialize_grads=True)
        found = [*found, *results]
    return [x.detach().double() for x in found]


def check(ours, exact, values, wanted=None, order=1):
    wanted = range(len(values)) if wanted is None else wanted
    expected = derivatives(exact, [x.double() for x in values], wanted, order)
    for index, (own, value) in enumerate(zip(derivatives(ours, values, wanted, order), expected, strict=True)):
        assert own.shape == value.shape
        assert (own - value).norm() <= TOLERANCES[values[0].dtype] * value.norm(), index


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", [rms_norm, norm_linear, norm_mlp])
def test_16_bits(case, dtype, device):
    ours, exact, shapes = case(70)
    check(ours, exact, randoms(shapes, dtype, device))


@pytest.mark.parametrize("length", [0, 1, 9])
@pytest.mark.parametrize("case", CASES)
def test_second_derivatives(case, length):
    ours, exact, shapes = case(length)
    check(ours, exact, randoms(shapes), order=2)


@pytest.mark.parametrize("case", CASES)
def test_each_gradient_alone(case):
    ours, exact, shapes = case(5)
    for index in range(len(shapes)):
        check(ours, exact, randoms(shapes), [index])


@pytest.mark.parametrize(("size", "gain"), [(8000, 8), (1e-3, 1e-3)])
def test_float16_has_the_range_of_the_norms_result(size, gain):
    """The product of x and the norm's weight overflows, or is subnormal."""
    x, weight, q = randoms([(2, 9, 64), (64,), (48, 64)])
    values = [(x * size).half(), (weight * gain).half(), (q / gain).half()]
    ours, exact = (lambda x, w, q: run("norm_linear", x, w, EPSILON, q)), lambda x, w, q: (F.linear(norm(x, w), q),)
    check(ours, exact, values, [1, 2])


@pytest.mark.parametrize(("format", "block"), [("int8", (1, -1)), ("int4", (1, 32)), ("mxfp4", None)])
@pytest.mark.parametrize("case", [norm_linear, norm_mlp])
def test_quantized_weights(case, format, block):
    ours, exact, shapes = case(9)
    values = randoms(shapes, torch.bfloat16)
    weights = {index: gs.quantize(x, format, block=block) for index, x in enumerate(values) if x.dim() == 2}
    values = [weights[i].dequantize().to(x.dtype) if i in weights else x for i, x in enumerate(values)]
    check(lambda *given: ours(*[weights.get(i, x) for i, x in enumerate(given)]), exact, values, [0, 1])


X, GAIN, WEIGHT, TABLE = randoms([(2, 3, 8), (8,), (8, 8), (1, 3, 4)])
QKV = X, GAIN, EPSILON, WEIGHT, None, None, None, None, None
MLP = X, None, WEIGHT, WEIGHT, None, None, None, GAIN, EPSILON


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("rms_norm", (X, GAIN[:1], EPSILON), "'norm_weight' is .* each of the 8 features"),
        ("rms_norm", (X, GAIN), "'epsilon' must be a number"),
        ("rms_norm", (X, GAIN, EPSILON, X[0]), "'residual' is .* must match 'x'"),
        ("rms_norm", (X.int(), GAIN, EPSILON), "'x' is int32"),
        ("norm_linear", (*QKV, TABLE, TABLE), "need the field 'head_dim'"),
        ("norm_linear head_dim=3", QKV, "no multiple of 'head_dim'"),
        ("norm_linear head_dim=4", (*QKV, TABLE[:, :1], TABLE), "'cos' is .* must be"),
        ("norm_linear head_dim=4", (*QKV, TABLE, TABLE.clone().requires_grad_()), "gradient of 'sin' is wanted"),
        ("norm_linear head_dim=4", (*QKV, None, None, GAIN[:4]), "needs 'cos' and 'sin'"),
        ("norm_linear", (*QKV[:7], WEIGHT), "the weight before it is not"),
        ("norm_linear", (*QKV[:5], WEIGHT.half()), "'k_weight' is float16"),
        ("norm_mlp", (*MLP[:3], WEIGHT[:1], *MLP[4:]), "'down_weight' has 1 rows"),
        ("norm_mlp", (*MLP, X[:1], WEIGHT), "the product of 'branch' is"),
        ("norm_mlp", (*MLP, X), "'branch_weight'"),
    ],
)
def test_refusals(text, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(text, *arguments)
