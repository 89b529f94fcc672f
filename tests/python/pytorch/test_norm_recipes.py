"""The recipes with an RMSNorm, against the same formulas in float64."""

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from support.models import DEVICES  # noqa: E402

import gemmsmith as gs  # noqa: E402
import gemmsmith.torch  # noqa: E402
from gemmsmith import _dispatch, _native  # noqa: E402
from gemmsmith._operands.protocol import untracked  # noqa: E402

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


def tables_of(batch, length, width):
    return torch.randn(2, batch, length, width, generator=torch.Generator().manual_seed(1)).bfloat16()


def heads(z):
    return z.unflatten(-1, (-1, 16))


def adapted(x, weight, a, b, keep=None):
    return F.linear(x, weight) + 0.5 * F.linear(F.linear(x if keep is None else x * keep.to(x.device), a), b)


def extras(a=None, b=None, keep=None):
    return a, b, None if a is None else 0.5, None if keep is None else keep.to(a.device), None, None


def mask(length, width):
    return torch.rand(2, length, width, generator=torch.Generator().manual_seed(width)) < 0.7


def norm_linear(length):
    tables = tables_of(1, length, 16)

    def ours(x, weight, q, q_bias, k, v, v_bias, q_norm):
        layers = q, q_bias, k, None, v, v_bias
        return run("norm_linear head_dim=16", x, weight, EPSILON, *layers, *tables.to(x), q_norm, None, EPSILON)

    def exact(x, weight, q, q_bias, k, v, v_bias, q_norm):
        q, k, v = (F.linear(norm(x, weight), *own).unflatten(-1, (-1, 16)) for own in ((q, q_bias), (k,), (v, v_bias)))
        return rotated(norm(q, q_norm), *tables.to(x)), rotated(k, *tables.to(x)), v

    return ours, exact, [(2, length, 64), (64,), (48, 64), (48,), (32, 64), (32, 64), (32,), (16,)]


def rotated_at_once(length, fields=""):
    """With few tokens the products rotate, since each token has its own row of the tables."""
    tables = tables_of(2, length, 16)

    def ours(x, weight, q, q_bias, k, v, v_bias):
        layers = q, q_bias, k, None, v, v_bias
        return run(f"norm_linear head_dim=16 returns_x=1 {fields}", x, weight, EPSILON, *layers, *tables.to(x))

    def exact(x, weight, q, q_bias, k, v, v_bias):
        q, k, v = (heads(F.linear(norm(x, weight), *own)) for own in ((q, q_bias), (k,), (v, v_bias)))
        return rotated(q, *tables.to(x)), rotated(k, *tables.to(x)), v, x

    return ours, exact, [(2, length, 64), (64,), (64, 64), (64,), (32, 64), (32, 64), (32,)]


def one_weight(length, width=12):
    tables = tables_of(2, length, width // 2)

    def ours(x, weight, qkv, bias):
        layers = qkv, bias, *[None] * 4
        return run("norm_linear head_dim=16 kv_heads=2 half_tables=1", x, weight, EPSILON, *layers, *tables.to(x))

    def exact(x, weight, qkv, bias):
        q, k, v = heads(F.linear(norm(x, weight), qkv, bias)).split((4, 2, 2), -2)
        turned = [rotated(y[..., :width], *tables.to(x).repeat(1, 1, 1, 2)) for y in (q, k)]
        return torch.cat((turned[0], q[..., width:]), -1), torch.cat((turned[1], k[..., width:]), -1), v

    return ours, exact, [(2, length, 64), (64,), (128, 64), (128,)]


def one_weight_at_once(length):
    return one_weight(length, 16)


def norms_over_all_heads(length):
    tables = tables_of(1, length, 16)

    def ours(x, q, k, v, *norms):
        return run("norm_linear head_dim=16", x, None, None, q, None, k, None, v, None, *tables.to(x), *norms, EPSILON)

    def exact(x, q, k, v, q_norm, k_norm):
        turned = [rotated(heads(norm(F.linear(x, w), gain)), *tables.to(x)) for w, gain in ((q, q_norm), (k, k_norm))]
        return *turned, heads(F.linear(x, v))

    return ours, exact, [(2, length, 64), (96, 64), (32, 64), (32, 64), (96,), (32,)]


def adapted_heads(length, drops=False):
    tables, keep = tables_of(1, length, 16), mask(length, 64) if drops else None

    def ours(x, weight, q, k, v, *factors):
        last = *extras(*factors[:2], keep), *extras(), *extras(*factors[2:])
        return run(
            "norm_linear head_dim=16", x, weight, EPSILON, q, None, k, None, v, None, *tables.to(x), *[None] * 3, *last
        )

    def exact(x, weight, q, k, v, *factors):
        n = norm(x, weight)
        q, k, v = map(heads, (adapted(n, q, *factors[:2], keep), F.linear(n, k), adapted(n, v, *factors[2:])))
        return rotated(q, *tables.to(x)), rotated(k, *tables.to(x)), v

    return ours, exact, [(2, length, 64), (64,), (48, 64), (32, 64), (32, 64), (4, 64), (48, 4), (8, 64), (32, 8)]


def dropped_heads(length):
    return adapted_heads(length, drops=True)


def adapted_mlp(length, drops=False):
    keeps = [mask(length, width) if drops else None for width in (64, 64, 96, 32)]

    def ours(x, weight, branch, *others):
        (gate, up, down, out), factors = others[:4], others[4:]
        last = [y for i in range(4) for y in extras(*factors[2 * i : 2 * i + 2], keeps[i])]
        return run("norm_mlp", x, gate, up, down, None, None, None, weight, EPSILON, branch, out, *[None] * 3, *last)

    def exact(x, weight, branch, *others):
        def layer(i, y):
            return adapted(y, others[i], *others[4 + 2 * i : 6 + 2 * i], keeps[i])

        h = x + layer(3, branch)
        return (h + layer(2, F.silu(layer(0, norm(h, weight))) * layer(1, norm(h, weight))),)

    weights = [(96, 64), (96, 64), (64, 96), (64, 32)]
    factors = [shape for rows, columns in weights for shape in ((8, columns), (rows, 8))]
    return ours, exact, [(2, length, 64), (64,), (2, length, 32), *weights, *factors]


def dropped_mlp(length):
    return adapted_mlp(length, drops=True)


def residual_linear(length):
    def ours(x, branch, weight, bias, a, b):
        return run("residual_linear", x, branch, weight, bias, *extras(a, b))

    def exact(x, branch, weight, bias, a, b):
        return (x + adapted(branch, weight, a, b) + bias,)

    return ours, exact, [(2, length, 64), (2, length, 32), (64, 32), (64,), (4, 32), (64, 4)]


def norm_mlp(length):
    def ours(x, weight, gate, up, down, gate_bias, down_bias, *branch):
        return run("norm_mlp", x, gate, up, down, gate_bias, None, down_bias, weight, EPSILON, *branch)

    def exact(x, weight, gate, up, down, gate_bias, down_bias, *branch):
        h = x + F.linear(*branch)
        n = norm(h, weight)
        return (h + F.linear(F.silu(F.linear(n, gate, gate_bias)) * F.linear(n, up), down, down_bias),)

    shapes = [(2, length, 64), (64,), (96, 64), (96, 64), (64, 96), (96,), (64,), (2, length, 32), (64, 32), (64,)]
    return ours, exact, shapes


def norms_after_products(length, has_norm=True):
    def ours(x, gate, up, down, branch, out, first, last, weight=None):
        return run("norm_mlp", x, gate, up, down, None, None, None, weight, EPSILON, branch, out, None, first, last)

    def exact(x, gate, up, down, branch, out, first, last, weight=None):
        h = x + norm(F.linear(branch, out), first)
        n = h if weight is None else norm(h, weight)
        return (h + norm(F.linear(F.silu(F.linear(n, gate)) * F.linear(n, up), down), last),)

    shapes = [(2, length, 64), (96, 64), (96, 64), (64, 96), (2, length, 32), (64, 32)]
    return ours, exact, shapes + [(64,)] * (2 + has_norm)


def norms_only_after_products(length):
    return norms_after_products(length, has_norm=False)


def norm_plain_mlp(length):
    def ours(x, weight, up, down, bias):
        return run("norm_mlp activation=gelu", x, None, up, down, None, bias, None, weight, EPSILON)

    def exact(x, weight, up, down, bias):
        return (x + F.linear(F.gelu(F.linear(norm(x, weight), up, bias)), down),)

    return ours, exact, [(2, length, 64), (64,), (96, 64), (64, 96), (96,)]


CASES = [rms_norm, norm_linear, norm_mlp, norm_plain_mlp, rotated_at_once, one_weight, one_weight_at_once]
CASES += [norms_over_all_heads, adapted_heads, dropped_heads, adapted_mlp, dropped_mlp, residual_linear]
CASES += [norms_after_products, norms_only_after_products]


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", CASES)
def test_16_bits(case, dtype):
    ours, exact, shapes = case(70)
    check(ours, exact, randoms(shapes, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "dtype"),
    [(case, torch.bfloat16) for case in (norm_linear, rotated_at_once, norm_mlp, adapted_heads, adapted_mlp)]
    + [(one_weight, torch.float16)],
)
def test_on_a_gpu(case, dtype):
    ours, exact, shapes = case(70)
    check(ours, exact, randoms(shapes, dtype, "cuda"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", [1, 12, 24, 200, 256, 264])
def test_a_norm_of_any_width(width, device):
    ours, exact, _ = rms_norm(1)
    check(ours, exact, randoms([(3, 45, width), (width,), (3, 45, width)], device=device), [1, 2])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("length", "width"), [(1, 128), (3, 96), (530, 64), (40, 256), (40, 36)])
def test_norms_of_heads_of_any_width(length, width, device):
    tables = tables_of(1, length, width)

    def ours(x, q, k, *norms):
        layers = q, None, k, *[None] * 3
        return run(f"norm_linear head_dim={width}", x, None, None, *layers, *tables.to(x), *norms, EPSILON)

    def exact(x, q, k, *norms):
        parts = [F.linear(x, weight).unflatten(-1, (-1, width)) for weight in (q, k)]
        return [rotated(norm(z, gain), *tables.to(x)) for z, gain in zip(parts, norms, strict=True)]

    shapes = [(2, length, 64), (5 * width, 64), (width, 64), (width,), (width,)]
    check(ours, exact, randoms(shapes, torch.bfloat16, device))


@pytest.mark.parametrize(("width", "passes"), [(256, 1), (264, 2)])
def test_a_short_norm_is_one_pass_on_a_gpu(width, passes):
    leaves = [([4096, width], "bfloat16"), ([width], "bfloat16"), EPSILON]
    steps = _native.describe(_native.Recipe(b"rms_norm"), "", leaves, None).explain("sm_90").steps
    assert sum(step.config.endswith("x256") for step in steps) == passes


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


FORMATS = [("int8", (1, -1)), ("int4", (1, 32)), ("mxfp4", None), ("nvfp4", None), ("float8_e4m3fn", None)]
FORMATS += [("float8_e4m3fn", (rows, 32)) for rows in (8, 24, 32, 64)]


def check_quantized(case, format, block, device="cpu"):
    ours, exact, shapes = case(9)
    values = randoms(shapes, torch.bfloat16, device)
    large = [index for index, x in enumerate(values) if x.dim() == 2 and min(x.shape) > 8]
    weights = {index: gs.quantize(values[index], format, block=block) for index in large}
    values = [weights[i].dequantize().to(x.dtype) if i in weights else x for i, x in enumerate(values)]
    wanted = [index for index in range(len(values)) if index not in weights]
    check(lambda *given: ours(*[weights.get(i, x) for i, x in enumerate(given)]), exact, values, wanted)


@pytest.mark.parametrize(("format", "block"), FORMATS)
@pytest.mark.parametrize("case", [norm_linear, norm_mlp, rotated_at_once, one_weight_at_once, adapted_mlp])
def test_quantized_weights(case, format, block):
    check_quantized(case, format, block)


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "block"), [("int4", (1, 32)), ("float8_e4m3fn", (32, 64))])
def test_quantized_weights_by_heads_on_a_gpu(format, block):
    check_quantized(rotated_at_once, format, block, "cuda")


def test_batch_invariance_holds_where_few_tokens_have_a_path_of_their_own():
    x, weight, *layers = randoms([(1, 300, 128), (128,), (64, 128), (32, 128), (32, 128)], torch.bfloat16)
    tables = tables_of(1, 300, 16)
    quantized = [gs.quantize(w, "float8_e4m3fn", block=(1, -1)) for w in layers]
    for fields, weights in (("", layers), ("quantize_inputs=row,row,row", quantized)):
        text, own = f"norm_linear head_dim=16 batch_invariant=1 {fields}", [y for w in weights for y in (w, None)]
        few, many = (run(text, x[:, :n], weight, EPSILON, *own, *tables[:, :, :n]) for n in (3, 300))
        assert all(torch.equal(first, second[:, :3]) for first, second in zip(few, many, strict=True))


INPUTS = {
    "128": ("float8_e4m3fn", {"block": (1, 128)}),
    "row": ("int8", {"block": (1, -1)}),
    "row:zero_point": ("int8", {"block": (1, -1), "symmetric": False}),
    "tensor": ("float8_e4m3fn", {}),
    "tensor:power_of_two": ("float8_e4m3fn", {"power_of_two": True}),
    "static": ("int8", {}),
}


def eight_bits(entry, dtype, length, device="cpu"):
    """`norm_mlp` whose layers quantize their inputs, and its formula with or without that rounding."""
    (format, options), is_static = INPUTS[entry], entry == "static"
    shapes = [(1, length, 128), (128,), (1, length, 256), (256, 128), (256, 128), (128, 256), (128, 256)]
    *values, gate, up, down, out = randoms(shapes, dtype, device)
    weights = [gs.quantize(w, format, block=(1, -1)) for w in (gate, up, down, out)]
    scales = [torch.tensor(x, device=device) if is_static else None for x in (0.05, 0.04, 0.2, 0.03)]
    text = "norm_mlp quantize_inputs=" + ",".join(["tensor" if is_static else entry] * 4)

    def ours(x, weight, branch):
        last = [y for scale in scales for y in (*[None] * 4, scale, None)]
        return run(text, x, *weights[:3], *[None] * 3, weight, EPSILON, branch, weights[3], *[None] * 3, *last)

    def exact(x, weight, branch, rounds=True):
        def layer(i, y):
            rounded = gs.quantize(y.detach().float(), format, scale=scales[i], **options).dequantize()
            return F.linear(y + (rounded - y).detach() * rounds, weights[i].dequantize().to(y))

        h = x + layer(3, branch)
        return (h + layer(2, F.silu(layer(0, norm(h, weight))) * layer(1, norm(h, weight))),)

    return ours, exact, values


@pytest.mark.parametrize("entry", INPUTS)
def test_inputs_are_quantized_as_by_separate_layers(entry):
    """Most tokens are the same to float32's precision. In the others some value lay on the edge between two codes."""
    ours, exact, values = eight_bits(entry, torch.float32, 40)
    own, expected = derivatives(ours, values, [0, 2]), derivatives(exact, [x.double() for x in values], [0, 2])
    for first, second in zip(own, expected, strict=True):
        errors = (first - second).norm(dim=-1) / second.norm(dim=-1)
        assert errors.quantile(0.75) < 1e-5
        assert errors.max() < 2e-2


@pytest.mark.parametrize("device", DEVICES)
def test_only_many_tokens_of_16_bits_are_quantized(device):
    for length in (64, 200):
        ours, exact, values = eight_bits("128", torch.bfloat16, length, device)
        own = ours(*values)[0].double()
        plain, rounded = ((own - exact(*[x.double() for x in values], y)[0]).norm() / own.norm() for y in (False, True))
        assert plain < 5e-3 if length == 64 else rounded < plain < 0.1


def test_a_layer_at_decode_has_four_products_and_one_norm():
    def launches(text, *arguments):
        return len(_native.describe(_native.Recipe(text.encode()), *untracked(arguments), None).explain("sm_90").steps)

    x, gain, w, table = (
        torch.empty(shape, dtype=torch.bfloat16) for shape in ((4, 1, 512), 512, (512, 512), (4, 1, 128))
    )
    assert (
        launches("norm_linear head_dim=128", x, gain, EPSILON, w, None, w[:128], None, w[:128], None, table, table) == 2
    )
    assert launches("norm_mlp", x, w, w, w, None, None, None, gain, EPSILON, x, w) == 3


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
        ("norm_linear head_dim=2", (*QKV, TABLE, TABLE), "an even part of a head of 2"),
        ("norm_linear head_dim=4 kv_heads=1", (*QKV, TABLE, TABLE), "one weight that has the heads of Q, K and V"),
        ("norm_linear returns_x=1", (X, None, *QKV[2:]), "no 'norm_weight'"),
        ("norm_linear", (*QKV, *[None] * 5, WEIGHT[:2], WEIGHT), r"'q_lora_b' is .* must be \(rank, 8\)"),
        ("norm_linear", (*QKV, *[None] * 11, WEIGHT), "'k_lora_a' is given, but 'k_weight' is not"),
        ("norm_linear quantize_inputs=row", QKV, "must then be a Quantized of fp8 or int8"),
        ("norm_linear quantize_inputs=100", QKV, "a multiple of 128"),
        ("residual_linear quantize_inputs=row,row", (X, X, WEIGHT), "2 entries, but the recipe has 1"),
        ("residual_linear", (X, X, WEIGHT, *[None] * 5, GAIN[0]), "'quantize_inputs' must be tensor"),
    ],
)
def test_refusals(text, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(text, *arguments)
