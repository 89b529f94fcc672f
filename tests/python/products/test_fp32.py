"""The accuracy of float32 operands, and their special values."""

from dataclasses import replace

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
KERNELS = {"": None, "portable-": "portable-64x64-w2x2"}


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
    for precision, prefix in (("default", ""), ("fast", ""), ("fast", "portable-")):
        why = "the rest of an infinity is no NaN, and nor is an infinity times a rest of 0"
        yield every_product(precision, f"{prefix}non-finite", why, values, values, config=KERNELS[prefix])
        both = [*payloads, 1]
        yield every_product(precision, f"{prefix}nan-bits", "any NaN stays one", both, both, config=KERNELS[prefix])
    large = [LARGEST, -LARGEST, LARGEST * (1 - 2.0**-12), LARGEST * (1 - 2.0**-11)]
    small = [0, 0.5, -0.75, 2.0**-100, (1 + 2.0**-13) / 2, np.inf]
    why = "rounding the largest values to tf32 must not overflow"
    yield every_product("default", "largest-a", why, large, small)
    yield every_product("default", "largest-b", why, small, large)
    for precision in PRECISIONS:
        yield every_product(precision, "overflow", "products pass fp32's range", [2.0**65, -3e19], [2.0**64, 5e19])
    yield every_product("default", "far-overflow", "so do those of low parts", [1e30, -3e33, 7e5], [1e30, 9e37])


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
