"""NaN, infinities, overflow and subnormals, through every function, conversion and the product itself."""

import numpy as np
from support.case import BF16, FP16, FP32, PADDED, PADDED_COLUMNS, Case, Output, Tensor
from support.parameters import on_every_backend
from support.table.common import ACTIVATIONS, GATED_ACTIVATIONS

import gemmsmith as gs

MAGNITUDES = [
    *(0, 1e-45, 1e-40, 2.0**-126, 1e-20, 2.0**-25, 6e-8, 1e-4),  # Subnormal in fp32, or in fp16.
    *(0.5, 1, 1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-11, 2, 3, 10, 20),  # Three are ties in 16 bits.
    *(87, 88.5, 89, 104),  # exp leaves fp32's range.
    *(65504, 65519, 65520, 2.0**31, 1e20, 1e38, 3.4e38, np.inf),  # Overflow in fp16, int32, a square, and bf16.
]
REALS = np.array([np.nan, np.nan, *MAGNITUDES, *(-np.array(MAGNITUDES))])
INTEGERS = np.array([-(2**31), 1 - 2**31, -(2**24) - 1, -7, -2, -1, 0, 1, 2, 7, 2**24 + 1, 2**31 - 1])


def through(name, results, dtype=FP32, *, values=REALS, input_dtype=FP32, **fields):
    """Every pair of `values`, as x and y."""
    inputs = {"x": Tensor("n", input_dtype, values=values), "y": Tensor("m, 1", input_dtype, values=values[:, None])}
    outputs = tuple(map(Output, [dtype] * len(results) if isinstance(dtype, str) else dtype))
    source = f"return {', '.join(results)}"
    return Case(name, "special values", (len(values), len(values), 8), source, inputs, outputs, **fields)


def function_cases():
    unary = [f"{name}(x)" for name in ("exp", "log", "tanh", "erf", "sigmoid", "sqrt", "rsqrt", "abs")]
    activations = [f"{name}(x)" for name in ACTIVATIONS]
    gates = [*(f"{name}(x, y)" for name in GATED_ACTIVATIONS), "swiglu_oai(x, y, limit=7)"]
    for name, results in {"unary": unary, "activations": activations, "gates": gates}.items():
        yield through(name, results)
        yield through(f"{name}-16", results, BF16)
        yield through(f"{name}-fast", results, precision="fast")
    yield through("arithmetic", ["x + y", "x - y", "x * y", "x / y", "-x", "1 / x", "x / 3"])
    yield through("written-sigmoids", ["x / (exp(-x) + 1)", "1 / (1 + exp(x))", "y / (exp(x) + 1)"])
    yield through("powers", ["x**y", "x**2", "x**0.5", "x**-1", "x**0", "x**3", "2**x"])
    yield through(
        "extremes", ["minimum(x, y)", "maximum(x, y)", "clamp(x, -1, y)", "clamp(1, x, y)", "where(x > 0, x, y)"]
    )
    yield through("comparisons", [f"x {symbol} y" for symbol in ("<", "<=", ">", ">=", "==", "!=")], "bool")
    yield through("identities", ["x * 0", "x - x", "x / x", "x == x", "0 / x", "~(x < y)", "x * 1 + 0"])
    yield through("casts", [f"cast(x, '{dtype}')" for dtype in (BF16, FP16, "int32", "bool")])
    yield through("stores", ["x"] * 5, (BF16, FP16, FP32, "int32", "bool"))
    for dtype in (BF16, FP16, "float64"):
        yield through(f"loads-{dtype}", ["x", "y"], input_dtype=dtype)
    integers = {"values": INTEGERS, "input_dtype": "int32"}
    yield through(
        "integers", ["x + y", "x - y", "x * y", "x // y", "x % y", "-x", "abs(x)", "x < y"], "int32", **integers
    )
    yield through("integers-as-reals", ["x", "x / y", "x + 0.5"], **integers)


def product_cases():
    def case(name, why, dtype, a, b, output=FP32):
        operands = {"a": Tensor("m, k", dtype, PADDED, a), "b": Tensor("k, n", dtype, PADDED_COLUMNS, b)}
        return Case(f"{name}-{dtype}", why, (len(a), b.shape[1], len(b)), outputs=(Output(output),), **operands)

    a, b = np.ones((72, 77)), np.ones((77, 40))
    a[1, 76], a[2, 0], a[70, 64], a[5, :2] = np.nan, np.inf, -np.inf, (np.inf, -np.inf)
    b[0, 3], b[76, 39], b[30, 7] = 0, np.nan, np.inf
    for dtype in (BF16, FP16, FP32):
        yield case("non-finite", "NaN and infinity reach their own row or column, and no other", dtype, a, b)
    ones = np.ones((24, 24))
    yield case("subnormal", "subnormal fp16 operands are not flushed", FP16, ones * 2.0**-24, ones * 3)
    yield case("large", "sums pass fp16's range", FP16, ones * 60000, ones * 60000)
    yield case("overflow", "and then round to infinity", FP16, ones * 60000, ones * -60000, FP16)
    yield case("overflow", "sums pass fp32's range", BF16, ones * 1e30, ones * 1e30)


@on_every_backend([*function_cases(), *product_cases()])
def test_special_values(case, check):
    check(case)


def test_activations_vanish_far_below_zero(backend):
    """The rounding model lets an error grow with |x|, so this is checked apart."""
    tails = gs.fuse(lambda acc: (gs.gelu(acc), gs.gelu_tanh(acc), gs.silu(acc)))
    a = backend.from_numpy(np.outer([-200, -1e4, -1e13, -1e30, -3e38], np.eye(8)[0]), BF16)
    results = tails(a, backend.from_numpy(np.ones((8, 8)), BF16), **backend.options())
    assert np.array_equal([backend.to_numpy(result).astype(float) for result in results], np.zeros((3, 5, 8)))
