"""The accuracy of float32 operands, and their special values."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support import ranges
from support.case import FP32
from support.parameters import on_every_backend
from support.table.eight_bit import a_of, b_of
from support.table.fp32 import PRECISIONS, case

import gemmsmith as gs

LARGEST = float(np.finfo(np.float32).max)
# In tf32 the first three are exact, and the others leave a positive and a negative rest.
FACTORS = [1, -3, 2.0**-20, 1 + 2.0**-13, 1 - 2.0**-13, -(1 + 2.0**-23)]
KERNELS = {"": "hopper-coop-128x128-c1x1", "portable-": "portable-64x64-w2x2"}


def every_product(precision, name, why, left, right, **fields):
    """Each of `left` times each of `right`, in the last place of an otherwise empty sum."""
    a, b = np.zeros((len(left), 21)), np.zeros((21, len(right)))
    a[:, -1], b[-1] = left, right
    given = {"a": replace(a_of(FP32), values=a), "b": replace(b_of(FP32), values=b), "mnk": (len(left), len(right), 21)}
    return case(precision, name, why, **given, **fields)


def special_cases():
    values = [np.inf, -np.inf, np.nan, 0, *FACTORS]
    # Rounding to tf32 by adding to the bits would carry out of these.
    payloads = np.array([0x7FFFFFFF, 0x7FFFF000, 0xFFFFFFFF], np.uint32).view(np.float32)
    for precision, prefix in itertools.product(PRECISIONS, KERNELS):
        why = "the rest of an infinity is no NaN, and nor is an infinity times a rest of 0"
        yield every_product(precision, f"{prefix}non-finite", why, values, values, config=KERNELS[prefix])
        both = [*payloads, 1]
        yield every_product(precision, f"{prefix}nan-bits", "any NaN stays one", both, both, config=KERNELS[prefix])
    large = [LARGEST, -LARGEST, LARGEST * (1 - 2.0**-12), LARGEST * (1 - 2.0**-11)]
    small = [0, 0.5, -0.75, 2.0**-100, (1 + 2.0**-13) / 2, np.inf]
    why = "rounding the largest values to tf32 must not overflow"
    for prefix, config in KERNELS.items():
        yield every_product("default", f"{prefix}largest-a", why, large, small, config=config)
        yield every_product("default", f"{prefix}largest-b", why, small, large, config=config)
        for precision in PRECISIONS:
            factors = [2.0**65, -3e19], [2.0**64, 5e19]
            yield every_product(precision, f"{prefix}overflow", "products pass fp32's range", *factors, config=config)
        factors = [1.2345e-36, -7.7e-41, 1.5e-45, 3], [1e30, -7.654321e20, np.inf, 0]
        for side, ordered in ("a", factors), ("b", factors[::-1]):
            yield every_product("default", f"{prefix}tiny-{side}", "they are under any tf32", *ordered, config=config)
        factors = [1e30, -3e33, 7e5], [1e30, 9e37]
        yield every_product("default", f"{prefix}far-overflow", "so do those of low parts", *factors, config=config)


@on_every_backend(special_cases())
def test_special_values(case, check):
    check(case)


def product(backend, a, b, **options):
    a, weight = backend.from_numpy(a, FP32), backend.from_numpy(np.ascontiguousarray(b.T), FP32)
    return backend.to_numpy(gs.matmul(a, weight.T, **backend.options(), **options))


def test_integers_of_22_bits_pass_through_either_side_exactly(backend):
    """Two tf32 parts hold them."""
    integers = np.random.default_rng(0).integers(-(2**22), 2**22, (136, 136))
    assert np.array_equal(product(backend, integers, np.eye(136)), integers)
    assert np.array_equal(product(backend, np.eye(136), integers), integers)


def norms_of_errors(backend, a, b):
    """Of each precision, and of tf32 operands with exact sums, over the norm of the result."""
    a, b = (x.astype(np.float32).astype(np.float64) for x in (a, b))
    exact = a @ b
    results = {precision: product(backend, a, b, precision=precision, max_sms=2) for precision in PRECISIONS}
    errors = {name: result - exact for name, result in results.items()} | {"tf32": ranges.tf32_rounding_loss(a, b)}
    return {name: np.linalg.norm(error) / np.linalg.norm(exact) for name, error in errors.items()}


@pytest.mark.parametrize("signs", ["mixed", "positive"])
def test_the_default_is_as_accurate_as_fp32_and_far_more_than_tf32(backend, signs):
    """With terms of one sign, sums that are cut and not rounded would drift in proportion to K."""
    random, depth = np.random.default_rng(0), 4096
    a, b = (random.standard_normal(shape) for shape in ((136, depth), (depth, 144)))
    errors = norms_of_errors(backend, *((a, b) if signs == "mixed" else (abs(a), abs(b))))
    # K roundings of a plain fp32 loop add up as a random walk, and each has a deviation of at most 2^-24 / sqrt(3).
    assert errors["default"] < np.sqrt(depth / 3) * ranges.FP32_ROUNDING
    if signs == "mixed":
        assert errors["default"] < errors["tf32"] / 100
        assert errors["fast"] < 1.1 * errors["tf32"]
        assert (errors["fast"] > 0.9 * errors["tf32"]) == (backend.name == "gpu")


@pytest.fixture(params=[*KERNELS.values(), "portable-128x128-w2x4", "thin-16x32"])
def multiply(backend, request):
    return partial(_multiply, backend, request.param)


def _multiply(backend, config, a, b):
    a, weight = backend.from_numpy(a, FP32), backend.from_numpy(np.ascontiguousarray(b.T), FP32)
    return backend.to_numpy(gs.matmul(a, weight.T, config=config))


@pytest.mark.gpu
@pytest.mark.hopper
def test_every_exponent_passes_through_either_side_exactly(backend, multiply):
    numbers = np.random.default_rng(0).integers(0, 0x7F800000, (136, 136), np.uint32)
    numbers[:, ::8] >>= np.arange(9, 26, dtype=np.uint32)  # Subnormals of each size.
    numbers = numbers.view(np.float32) * np.float32(-1) ** np.arange(136, dtype=np.float32)
    assert np.array_equal(multiply(numbers, np.eye(136)), numbers)
    assert np.array_equal(multiply(np.eye(136), numbers), numbers)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("left", "right"), [(-140, 100), (100, -140), (-70, -70), (-135, 120), (39, 39), (60, 60), (120, -3)]
)
def test_sums_at_the_ends_of_the_range_are_those_of_float32(backend, multiply, left, right):
    random = np.random.default_rng(0)
    a, b = (np.ldexp(random.standard_normal((136, 136)), scale).astype(np.float32) for scale in (left, right))
    exact = a.astype(np.float64) @ b.astype(np.float64)
    # Among subnormals, each rounding loses up to half of the least. Terms round once in a k step, the others at each k.
    roundings = 8 if KERNELS[""] in multiply.args else 136
    assert np.abs(multiply(a, b) - exact).max() <= 2.0**-21 * np.abs(exact).max() + roundings * 2.0**-150


@pytest.mark.gpu
@pytest.mark.hopper
def test_an_infinity_changes_no_bit_outside_its_row_or_column(backend, multiply):
    a, b = np.random.default_rng(0).standard_normal((2, 136, 136))
    plain = multiply(a, b)
    a[5, 70], b[3, 9] = np.inf, -np.inf
    result = multiply(a, b)
    with np.errstate(invalid="ignore"):
        exact = np.einsum("mk,kn->mn", a, b)
    assert np.array_equal(result, np.where(np.isfinite(exact), plain, exact), equal_nan=True)


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_tiny_number_counts_and_changes_no_bit_outside_its_row_or_column(backend, multiply):
    a, b = np.random.default_rng(0).standard_normal((2, 136, 136)).astype(np.float32)
    plain, others = multiply(a, b), np.ix_(np.arange(136) != 77, np.arange(136) != 9)
    a[77] *= np.float32(2.0**-130)
    b[:, 9], b[3, 9] = 0, np.inf
    b[100, 9] = 2.0**-149
    result, exact = multiply(a, b), np.einsum("mk,kn->mn", a.astype(np.float64), b)
    assert np.array_equal(result[others], plain[others])
    assert np.array_equal(result[:, 9], exact[:, 9])
    assert np.abs(np.delete(result[77], 9) - np.delete(exact[77], 9)).max() <= 136 * 2.0**-150 + 2.0**-146


def test_few_rows_never_make_terms_of_whole_weights():
    x, experts = np.empty((16, 2048), np.float32), np.empty((32, 2048, 1536), np.float32)
    for b, options in (experts, {"offsets": np.zeros(33, np.int32)}), (experts[0], {"activation": "swiglu"}):
        assert gs.explain(x, b, arch="sm_90", **options).workspace_bytes < b.nbytes / 4
