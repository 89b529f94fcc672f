"""Derivatives of epilogues, on the CPU, against PyTorch's autograd in float64."""

import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gemmsmith as gs
from gemmsmith import _native

torch = pytest.importorskip("torch")
F = torch.nn.functional


def _swiglu_oai(gate, up, *, limit, alpha=1.702):
    capped = gate.clamp(max=limit)
    return capped * torch.sigmoid(alpha * capped) * (up.clamp(-limit, limit) + 1)


SAME_NAMES = ["exp", "log", "tanh", "erf", "sigmoid", "sqrt", "rsqrt", "abs", "minimum", "maximum", "clamp", "where"]
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in SAME_NAMES},
    relu=F.relu,
    relu_sq=lambda x: F.relu(x) ** 2,
    gelu=F.gelu,
    gelu_tanh=lambda x: F.gelu(x, approximate="tanh"),
    silu=F.silu,
    glu=lambda gate, up: torch.sigmoid(gate) * up,
    reglu=lambda gate, up: F.relu(gate) * up,
    geglu=lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    swiglu=lambda gate, up: F.silu(gate) * up,
    swiglu_oai=_swiglu_oai,
    halves=lambda v: v.chunk(2, -1),
    pairs=lambda v, n=2: [v[..., i::n] for i in range(n)],
    join_halves=lambda a, b: torch.cat((a, b), -1),
    join_pairs=lambda a, b: torch.stack((a, b), -1).flatten(-2),
    sum=torch.sum,
)
"""gemmsmith's functions, in PyTorch."""

POINTS = np.array([-30, -7, -3, -1.5, -1, -0.25, -0.0, 0, 0.25, 1, 1.5, 2, 3, 7, 30], np.float32)
GRID = np.meshgrid(POINTS, POINTS)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def operands_of(product):
    """An a and b whose product is exactly `product`."""
    return product, np.eye(product.shape[-1], dtype=np.float32)


def evaluate(function, *inputs):
    return gs.fuse(function)(*operands_of(np.zeros_like(inputs[0])), *inputs)


def autograd(function, primals, cotangents):
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in primals]
    outputs = function(TORCH, *leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    loss = sum((y * torch.from_numpy(c)).sum() for y, c in zip(outputs, cotangents, strict=True) if c is not None)
    return [gradient.numpy() for gradient in torch.autograd.grad(loss, leaves, materialize_grads=True)]


def check_vjp(function, primals, cotangent=None):
    """`function` takes a namespace of functions, and then the primals."""
    cotangent = normal(*primals[0].shape, seed=9) if cotangent is None else cotangent

    def backward(acc, *inputs):
        return gs.vjp(lambda *xs: function(gs, *xs), *inputs[:-1])[1](inputs[-1])

    found = evaluate(backward, *primals, cotangent)
    for actual, expected in zip(found, autograd(function, primals, [cotangent]), strict=True):
        # Terms of the size of the largest gradient may cancel, which leaves their float32 error behind.
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        assert_allclose(actual, expected, rtol=1e-5, atol=2e-6 * scale)


@pytest.mark.parametrize("info", [f for f in _native.functions() if f.is_activation], ids=lambda info: info.name)
def test_every_activation_at_its_kinks_and_between(info):
    keywords = {"limit": 3.0} if info.name == "swiglu_oai" else {}
    for primals in (GRID, [3 * normal(16, 32, seed=seed) for seed in (1, 2)]):
        check_vjp(lambda m, *xs: getattr(m, info.name)(*xs, **keywords), primals[: info.positional])


@pytest.mark.parametrize(
    "text",
    [
        "m.maximum(x, y)",
        "m.minimum(x, y)",
        "m.maximum(x, x) + y",
        "m.abs(x) * y",
        "m.clamp(x, -1.5, 2) * y",
        "m.clamp(x, min=y)",
        "m.clamp(x, max=y)",
        "m.clamp(x, y, y + 3)",
        "m.where(x > y, x * y, -y)",
        "(x > 0) * y - x",
        "x**2 + y**3 + x**1 + y**0",
        "m.relu(x) ** m.clamp(y, 0, 3)",
        "2**x / 2**30 + y",
        "x / (y * y + 1)",
        "m.sqrt(m.relu(x)) + m.log(m.abs(y) + 1) + m.rsqrt(y * y + 1)",
        "m.tanh(x) * m.erf(y) + m.sigmoid(x) * m.exp(-y * y)",
    ],
)
def test_primitives_at_ties_and_edges(text):
    check_vjp(eval(f"lambda m, x, y: {text}"), GRID)


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("m.swiglu(*m.halves(x * y))", 8),
        ("m.geglu(*m.pairs(x + y))", 8),
        ("m.halves(x)[1] * m.halves(y)[0]", 8),
        ("m.pairs(x, 4)[1] * m.pairs(x, 4)[2] + m.pairs(y, 4)[3]", 4),
        ("m.join_halves(x * y, y)", 32),
        ("m.join_pairs(x, m.exp(y))", 32),
        ("x * m.join_pairs(*m.pairs(x * y)[::-1])", 16),
    ],
)
def test_splits_and_joins_are_adjoint(text, columns):
    check_vjp(eval(f"lambda m, x, y: {text}"), [normal(5, 16, seed=1), normal(5, 16, seed=2)], normal(5, columns))


RANDOM_STEPS = [
    *["{0} + {1}", "{0} - {1}", "{0} * m.tanh({1})", "{0} / ({1} ** 2 + 1)", "-{0}", "m.where({0} > {1}, {2}, {1})"],
    *["m.exp(-m.abs({0}))", "m.log({0} * {0} + 1)", "m.sqrt({0} * {0} + 1)", "m.rsqrt(m.abs({0}) + 1)", "m.erf({0})"],
    *["(m.sigmoid({0}) + 0.5) ** m.tanh({1})", "m.minimum({0}, {1})", "m.maximum({0}, {1})", "m.clamp({0}, -1, 1.5)"],
    *["m.relu({0})", "m.gelu({0})", "m.gelu_tanh({0})", "m.silu({0})", "m.glu({0}, {1})", "m.swiglu({0}, {1})"],
    "m.join_pairs(m.pairs({0})[1], m.pairs({1})[0])",
]


def random_graph(seed):
    rng = random.Random(seed)
    steps = [(rng.choice(RANDOM_STEPS), [rng.randrange(max(i - 3, 0), i + 3) for _ in range(3)]) for i in range(14)]

    def function(m, *values):
        values = list(values)
        for text, operands in steps:
            values.append(eval(text.format(*(f"v[{i}]" for i in operands)), {"m": m, "v": values}))
        return values[-1] + values[-2] * values[-3] + values[8]

    return function


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed):
    check_vjp(random_graph(seed), [normal(6, 8, seed=3 * seed + i) for i in range(3)])


def test_a_blocked_cotangent_is_not_multiplied_by_zero():
    x = np.array([[-1, 0, 1]], np.float32)
    (dx,) = evaluate(lambda acc, x: gs.vjp(gs.relu, x)[1](math.nan), x)
    assert_array_equal(dx, [[0, 0, math.nan]])


def test_casts_to_floats_pass_the_gradient_and_others_stop_it():
    def f(x):
        noisy = gs.cast(x, "float16", rounding="stochastic", seed=2**64 - 1)
        return gs.cast(x, "bfloat16") + 2 * noisy + 4 * gs.cast(x, "int32") + 8 * gs.cast(x, "bool")

    x, c = normal(3, 4), normal(3, 4, seed=1)
    assert_array_equal(evaluate(lambda acc, x, c: gs.vjp(f, x)[1](c), x, c)[0], 3 * c)


def test_primals_have_identities_of_their_own():
    def backward(acc, x):
        return (
            *gs.vjp(lambda p, q: p * p * q, x, x)[1](1.0),
            *gs.vjp(lambda p, q: p * q * x, x, 2 * x)[1](1.0),
            *gs.vjp(lambda p: -p * x, 2)[1](1.0),
        )

    x = GRID[0]
    assert_array_equal(evaluate(backward, x), [2 * x * x, x * x, 2 * x * x, x * x, -x])


def test_several_outputs_take_a_tuple_and_an_unused_primal_gets_zeros_of_its_width():
    def backward(acc, x):
        outputs, pullback = gs.vjp(lambda p, q: (3 * p, p), *gs.halves(x))
        return *outputs, *pullback(gs.halves(x))

    x = normal(3, 8)
    left, right = np.split(x, 2, -1)
    assert_allclose(evaluate(backward, x), [3 * left, left, 3 * left + right, 0 * right], atol=1e-6)


def test_a_pullback_can_be_differentiated():
    x = normal(3, 8)
    (second,) = evaluate(lambda acc, x: gs.vjp(lambda p: gs.vjp(gs.tanh, p)[1](1.0)[0], x)[1](1.0), x)
    assert_allclose(second, -2 * np.tanh(x) / np.cosh(x) ** 2, atol=2e-6)


def test_text_gives_the_same_bits_and_reads_back():
    @gs.fuse
    def backward(acc, z):
        return gs.vjp(lambda g, u: gs.swiglu_oai(g, u, limit=7), *gs.halves(z))[1](acc)

    text = "g, u = halves(z); h = swiglu_oai(g, u, limit=7); return vjp(h, (g, u), acc)"
    arguments = (*operands_of(normal(5, 4)), 8 * normal(5, 8))
    for same in (text, backward.text()):
        assert_array_equal(gs.fuse(same)(*arguments), backward(*arguments))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda acc: gs.vjp("gelu", acc), TypeError, "must be a function"),
        (lambda acc: gs.vjp(gs.gelu), ValueError, "no primals"),
        (lambda acc: gs.vjp(gs.gelu, np.ones(3)), TypeError, "real tensor"),
        (lambda acc: gs.vjp(lambda x: None, acc), TypeError, "the function's result"),
        (lambda acc: gs.vjp(gs.sum, acc), ValueError, "involves a reduction"),
        (lambda acc: gs.vjp(gs.halves, acc)[1](acc), ValueError, r"1 cotangent\(s\) for 2"),
        (lambda acc: gs.vjp(lambda x: 1 // 0, acc), ZeroDivisionError, "zero"),
    ],
)
def test_mistakes_are_explained(function, error, message):
    with pytest.raises(error, match=message):
        gs.fuse(function).text()


def check_call(function, product, *inputs, without=(), reusable=True):
    """`without` lists the outputs that get no cotangent. One of too few bits is not `reusable` by the backward pass."""
    shapes = [y.shape for y in function(TORCH, *map(torch.from_numpy, (product, *inputs)))]
    cotangents = [None if i in without else normal(*shape, seed=20 + i) for i, shape in enumerate(shapes)]
    cotangents = [c if c is None or reusable else torch.tensor(c).bfloat16().float().numpy() for c in cotangents]
    a, *given = (torch.tensor(x, requires_grad=True) for x in (product, *inputs))
    fused = gs.fuse(lambda *values: function(gs, *values))
    outputs = fused(a, torch.eye(a.shape[-1]), *given, out_dtype=None if reusable else "bfloat16")
    loss = sum((y * torch.from_numpy(c)).sum() for y, c in zip(outputs, cotangents, strict=True) if c is not None)
    found = torch.autograd.grad(loss, [a, *given], materialize_grads=True)
    for actual, expected in zip(found, autograd(function, (product, *inputs), cotangents), strict=True):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("reusable", [True, False])
@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("acc + x + y,", [(5, 8), (8,), (5, 8)]),
        ("acc + x, m.gelu(acc + x) * y", [(2, 5, 8), (8,), (2, 1, 1)]),
        ("m.relu(acc * x) + y,", [(2, 5, 8), (), (5, 8)]),
        ("m.sigmoid(acc + x), acc > y", [(5, 8), (5, 1), (1, 8)]),
        ("m.swiglu(*m.halves(acc * x)) * x + y,", [(5, 8), (5, 1), (4,)]),
        ("m.swiglu(*m.pairs(acc * m.exp(x) + y)) * m.exp(x),", [(5, 8), (5, 1), (8,)]),
        ("m.swiglu(*m.halves(acc * x)) * m.pairs(y * x)[0] * x,", [(5, 8), (), (5, 8)]),
        ("m.swiglu(*m.halves(acc)) * x + y,", [(5, 2), (), (5, 1)]),
        ("m.tanh(m.pairs(acc, 4)[2] * x) + y,", [(5, 4), (5, 1), ()]),
        ("m.join_halves(acc * x, acc) * y * x,", [(5, 8), (5, 1), (16,)]),
        ("m.tanh(acc * x) * y,", [(1, 1), (1,), (1, 1)]),
        ("m.sum(acc * acc * x, -1, keepdims=True), m.sum(m.halves(acc)[0] * y)", [(5, 8), (8,), (4,)]),
    ],
)
def test_whole_calls(text, shapes, reusable):
    values = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    check_call(eval(f"lambda m, acc, x, y: ({text})"), *values, reusable=reusable)


def test_an_output_may_have_no_cotangent():
    check_call(lambda m, acc, x, y: (acc * y, m.silu(acc + x)), normal(5, 8), normal(8), normal(5, 1), without=[0])


@pytest.mark.parametrize("seed", range(10))
def test_whole_calls_of_random_graphs(seed):
    graph = random_graph(seed)
    full = normal(6, 8, seed=seed + 1)
    check_call(lambda m, acc, x, y: (graph(m, acc, x + acc, y),), normal(6, 8, seed=seed), normal(6, 1), full)
