"""Interval arithmetic in float64: for each element, every result that the rounding model allows.

The model:

- A product's sum is off by at most (K + 16) * 2^-24 * sum(|a| |b|). That covers fp32 additions in any order, and
  tensor cores, which truncate once per 16 terms. Where every partial sum fits in 24 bits, the sum is exact.
- Sums of int8 by int8 are exact. Scales add a few fp32 roundings to any sum.
  Beside a 16-bit operand, scales that change within 128 k may first be applied with one rounding to that type.
- Hopper sums fp8 by fp8 in a narrower format. One instruction takes 32 products and the running sum, aligns them to the
  largest, and drops what lies more than 13 bits below its leading bit. Their total is cut to 13 fraction bits in turn.
  Promotion adds the running sum to an fp32 one every 128 k and starts again, and precision="fast" never does. So
  integers are exact while a run's terms stay below 2^14. A sparse instruction finds its 32 products in 64 k.
- A GPU multiplies float32 as three products of tf32 parts, which is off by at most 2^-20 of each term. With
  precision="fast" it rounds both operands to the nearest tf32, ties either way. Terms of two tf32 numbers are exact.
- `+`, `-` and `*` give one of the two fp32 neighbours of the true result, or keep more bits, as an FMA does.
  So a result that fp32 can hold is exact.
- Division and the named functions are off by at most 1e-6 of their result, and may flush a subnormal result to zero.
  `exp` and `sigmoid` may first move their argument by two fp32 roundings.
- The hardware's tanh is off by at most 2^-11 of its result, and a sigmoid made from it by half of that, absolutely.
- Conversions round to nearest, ties to even. Integers wrap around. The sign of a computed zero is not specified.
- Conversions to 8 bits saturate, and NaN becomes 0 in int8.
- Stochastic rounding gives either neighbour, but never an infinity.
- A reduction's sum of n terms is off by at most n * 2^-24 * sum(|term|), and is exact where a product's would be.
- `logsumexp` joins its terms two at a time, in any order. Each join is off by one fp32 rounding, and by 2^-22.

A comparison whose operands' ranges overlap may go either way, and `where` then allows both branches.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

FUNCTION_ERROR = 1e-6
COARSE_TANH_ERROR = 2.0**-11
FP32_ROUNDING = 2.0**-24
FP32_LEAST_NORMAL = 2.0**-126
FP32_OVERFLOW = 2.0**128
TF32_ROUNDING = 2.0**-11
THREE_TF32_ERROR = 2.0**-20
FP8_TERMS_PER_INSTRUCTION = 32
FP8_SUM_FRACTION_BITS = 13

E4M3, E5M2, INT8 = "float8_e4m3fn", "float8_e5m2", "int8"
FP8 = (E4M3, E5M2)

BOOL, INTEGER, REAL = range(3)
LIMITS = {BOOL: (0, 1), INTEGER: (-(2**31), 2**31 - 1)}


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def largest(dtype):
    return 127.0 if dtype == INT8 else float(ml_dtypes.finfo(numpy_dtype(dtype)).max)


@dataclass(frozen=True, eq=False)
class Range:
    """Each element lies in [low, high], or is NaN if `may_be_nan`. Bounds that are NaN mean that it must be."""

    kind: int
    low: np.ndarray
    high: np.ndarray
    may_be_nan: np.ndarray

    def __post_init__(self):
        for name, array in zip(("low", "high", "may_be_nan"), np.broadcast_arrays(*self.arrays), strict=True):
            object.__setattr__(self, name, array)

    @property
    def arrays(self):
        return self.low, self.high, self.may_be_nan

    @property
    def shape(self):
        return self.low.shape

    def rearranged(self, move):
        return Range(self.kind, *(move(array) for array in self.arrays))

    def at(self, index):
        return self.rearranged(lambda array: array[index])

    def allows(self, values):
        return np.where(np.isnan(values), self.may_be_nan, (self.low <= values) & (values <= self.high))


@dataclass(frozen=True, eq=False)
class Stored(Range):
    """An output. Its `unused` elements are zeros if the library allocates it, and otherwise are not written."""

    unused: np.ndarray

    @staticmethod
    def without(allowed, unused):
        return Stored(allowed.kind, *(np.where(unused, False, array) for array in allowed.arrays), unused)


def exactly(values):
    """A number or an array as an epilogue reads it: narrowed to 32 bits."""
    values = np.asarray(values)
    kind = {"b": BOOL, "i": INTEGER}.get(values.dtype.kind, REAL)
    wide = values.astype(np.float32 if kind == REAL else np.int32).astype(np.float64)
    return Range(kind, wide, wide, np.isnan(wide))


def joined(join, parts):
    """np.stack or np.concatenate, of ranges of the first one's kind."""
    return Range(parts[0].kind, *map(join, zip(*(part.arrays for part in parts), strict=True)))


def product(a, b, *, error=None, loss=0):
    """`error` replaces the bound on fp32's roundings. `loss` is what narrower arithmetic may cost beside them."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    sums, magnitudes = a @ b + 0.0, np.abs(a) @ np.abs(b)
    exact = (magnitudes < 2**24 * _grid(a) * _grid(b)) | ~np.isfinite(sums)
    error = (a.shape[-1] + 16) * FP32_ROUNDING * magnitudes if error is None else error
    error = np.where(exact & (loss == 0) | ~np.isfinite(sums), 0, error + loss)
    return _in_fp32(sums - error, sums + error, np.isnan(sums))


def _in_tf32_units(values):
    """Each value over the place of its last bit in tf32, and that place. What is not finite counts as 0."""
    fractions, exponents = np.frexp(np.nan_to_num(values.astype(np.float64), nan=0, posinf=0, neginf=0))
    return fractions / TF32_ROUNDING, np.ldexp(TF32_ROUNDING, exponents)


def is_tf32(values):
    return _in_tf32_units(values)[0] % 1 == 0


def tf32_rounding_loss(a, b):
    """The most that rounding both operands to the nearest tf32 moves a @ b."""
    if is_tf32(a).all() and is_tf32(b).all():
        return 0

    def rounded(values):
        units, place = _in_tf32_units(values)
        is_tie = units % 1 == 0.5
        return np.where(is_tie, units, np.rint(units)) * place, is_tie * place / 2

    (x, x_doubt), (y, y_doubt) = rounded(a), rounded(b)
    return np.abs(x @ y - a @ b) + x_doubt @ (np.abs(y) + y_doubt) + np.abs(x) @ y_doubt


def fp8_loss(a, b, *, is_sparse=False):
    """The most that Hopper's tensor cores drop from a @ b in one run, with no promotion."""
    # A subnormal is aligned by its exponent, which is the least normal value's.
    floors = [np.float32(ml_dtypes.finfo(x.dtype).smallest_normal) for x in (a, b)]
    a, b = a.astype(np.float32), b.astype(np.float32)
    if not (np.abs(a) @ np.abs(b) >= 2**FP8_SUM_FRACTION_BITS * _grid(a) * _grid(b)).any():
        return 0

    def last_bit(size):
        return np.ldexp(1.0, np.frexp(size)[1] - 1 - FP8_SUM_FRACTION_BITS)

    def with_sum_cut(unit):
        return loss + np.where(loss == 0, np.abs(sums) % unit, unit)

    sums = loss = 0
    depth = FP8_TERMS_PER_INSTRUCTION * (2 if is_sparse else 1)
    for start in range(0, a.shape[-1], depth):
        terms = slice(start, start + depth)
        x, y = a[..., None, terms], np.swapaxes(b, -1, -2)[..., None, :, terms]
        greatest_product = (np.maximum(np.abs(x), floors[0]) * np.maximum(np.abs(y), floors[1])).max(-1)
        unit = last_bit(np.maximum(greatest_product, np.abs(sums) + loss))
        units = np.abs(x * y) / unit[..., None].astype(np.float32)
        loss = with_sum_cut(unit) + (units - np.floor(units)).sum(-1, np.float64) * unit
        sums = sums + (x * y).sum(-1, np.float64)
        loss = with_sum_cut(last_bit(np.abs(sums) + loss))
    return loss


def _grid(values):
    """A power of two that divides every finite value, or 0 if none from 2^-8 up does."""
    finite = values[np.isfinite(values)]
    return next((2.0**-bits for bits in (0, 4, 8) if np.array_equal(np.rint(finite * 2**bits), finite * 2**bits)), 0)


def _in_fp32(low, high, may_be_nan, *, may_stay_wide=False):
    """Widen bounds to their fp32 neighbours. An overflow is infinite, unless an FMA might take the value as it is."""

    def round_down(values):
        rounded = np.asarray(values).astype(np.float32)
        below = np.where(rounded > values, np.nextafter(rounded, np.float32(-np.inf)), rounded).astype(np.float64)
        below = np.where(below == 0, -0.0, below)
        return below if may_stay_wide else np.where(values >= FP32_OVERFLOW, np.inf, below)

    return Range(REAL, round_down(low), -round_down(-high), may_be_nan)


def _with_error(x, relative, absolute=FP32_LEAST_NORMAL):
    low = x.low * (1 - relative * np.sign(x.low)) - absolute
    high = x.high * (1 + relative * np.sign(x.high)) + absolute
    return _in_fp32(low, high, x.may_be_nan)


def _corners(function, *operands):
    """The exact range of a function that is monotonic in each operand."""
    values = [function(*corner) for corner in itertools.product(*((x.low, x.high) for x in operands))]
    may_be_nan = functools.reduce(np.logical_or, [*map(np.isnan, values), *(x.may_be_nan for x in operands)])
    return Range(REAL, functools.reduce(np.fmin, values), functools.reduce(np.fmax, values), may_be_nan)


def anything_where(condition, x):
    if not condition.any():
        return x
    low, high = np.where(condition, -np.inf, x.low), np.where(condition, np.inf, x.high)
    return Range(REAL, low, high, condition | x.may_be_nan)


def _holds_zero(x):
    return (x.low <= 0) & (x.high >= 0)


def _spans_zero(x):
    """Whether x may have either sign, counting the sign of zero."""
    return np.signbit(x.low) & ~np.signbit(x.high)


def _is_unbounded(x):
    return np.isinf(x.low) | np.isinf(x.high)


def real(x):
    if x.kind == REAL:
        return x
    return Range(REAL, nearest(x.low, "float32"), nearest(x.high, "float32"), x.may_be_nan)


def discrete(function, *operands, kind=None):
    """A function of integers or bools. Where an operand is in doubt, the result may be anything."""
    kind = max(x.kind for x in operands) if kind is None else kind
    if kind == REAL:
        raise TypeError("this operator takes integers or bools")
    result = function(*(x.low.astype(bool if kind == BOOL else np.int64) for x in operands))
    result = np.asarray(result).astype(np.int32).astype(np.float64)
    known = functools.reduce(np.logical_and, (x.low == x.high for x in operands))
    least, most = LIMITS[kind]
    return Range(kind, np.where(known, result, least), np.where(known, result, most), False)


def _are_integers(*operands):
    return all(x.kind != REAL for x in operands)


def add(a, b):
    if _are_integers(a, b):
        return discrete(np.add, a, b, kind=INTEGER)
    return _in_fp32(*_corners(np.add, real(a), real(b)).arrays)


def negate(x):
    if _are_integers(x):
        return discrete(np.negative, x, kind=INTEGER)
    return Range(REAL, -x.high, -x.low, x.may_be_nan)


def subtract(a, b):
    if _are_integers(a, b):
        return discrete(np.subtract, a, b, kind=INTEGER)
    return add(a, negate(real(b)))


def multiply(a, b):
    if _are_integers(a, b):
        return discrete(np.multiply, a, b, kind=INTEGER)
    a, b = real(a), real(b)
    zero_meets_infinity = (_holds_zero(a) & _is_unbounded(b)) | (_holds_zero(b) & _is_unbounded(a))
    result = anything_where(zero_meets_infinity & ((a.low < a.high) | (b.low < b.high)), _corners(np.multiply, a, b))
    return _in_fp32(*result.arrays, may_stay_wide=True)


def divide(a, b):
    a, b = real(a), real(b)
    return _with_error(anything_where(_spans_zero(b), _corners(np.divide, a, b)), FUNCTION_ERROR)


def power(a, b):
    a, b = real(a), real(b)
    is_square = bool(np.all((b.low == 2) & (b.high == 2)))
    a = absolute(a) if is_square else a
    not_monotonic = (_spans_zero(a) & (a.low < a.high) & (not is_square)) | ((a.low < 0) & (b.low < b.high))
    # A constant exponent of 0.5 is a square root, as in PyTorch: NaN at -inf, where C's pow gives inf.
    is_root = np.ndim(b.low) == 0 and b.low == b.high == 0.5
    result = anything_where(not_monotonic, _corners(np.sqrt, a) if is_root else _corners(np.power, a, b))
    # pow(NaN, 0) and pow(1, NaN) are 1.
    is_one = ((b.low == 0) & (b.high == 0)) | ((a.low == 1) & (a.high == 1))
    return _with_error(Range(REAL, result.low, result.high, result.may_be_nan & ~is_one), FUNCTION_ERROR)


def absolute(x):
    if _are_integers(x):
        return discrete(np.abs, x, kind=INTEGER)
    result = _corners(np.abs, x)
    return Range(REAL, np.where(_spans_zero(x), 0.0, result.low), result.high, x.may_be_nan)


def extreme(choose, a, b):
    """np.minimum or np.maximum, which both pass NaN on."""
    if _are_integers(a, b):
        return Range(INTEGER, choose(a.low, b.low), choose(a.high, b.high), False)
    a, b = real(a), real(b)
    return _in_fp32(choose(a.low, b.low), choose(a.high, b.high), a.may_be_nan | b.may_be_nan)


def ordered(compare, a, b):
    """np.less or np.less_equal."""
    a, b = (a, b) if _are_integers(a, b) else (real(a), real(b))
    return _truth(compare(a.high, b.low) & ~a.may_be_nan & ~b.may_be_nan, compare(a.low, b.high))


def equal(a, b):
    at_most, at_least = ordered(np.less_equal, a, b), ordered(np.less_equal, b, a)
    return _truth(at_most.low * at_least.low, at_most.high * at_least.high)


def _truth(surely, possibly):
    return Range(BOOL, np.asarray(surely, np.float64), np.asarray(possibly, np.float64), False)


def select(condition, a, b):
    a, b = (a, b) if _are_integers(a, b) else (real(a), real(b))
    may_be_a, may_be_b = condition.high == 1, condition.low == 0
    low = np.fmin(np.where(may_be_a, a.low, np.nan), np.where(may_be_b, b.low, np.nan))
    high = np.fmax(np.where(may_be_a, a.high, np.nan), np.where(may_be_b, b.high, np.nan))
    may_be_nan = (may_be_a & a.may_be_nan) | (may_be_b & b.may_be_nan)
    kind = max(a.kind, b.kind)
    return _in_fp32(low, high, may_be_nan, may_stay_wide=True) if kind == REAL else Range(kind, low, high, False)


def exp(x):
    return _with_error(_corners(np.exp, _with_error(real(x), 2 * FP32_ROUNDING)), FUNCTION_ERROR)


def sigmoid(x, *, coarse=False):
    result = _corners(lambda v: 1 / (1 + np.exp(-v)), _with_error(real(x), 2 * FP32_ROUNDING))
    return _with_error(result, FUNCTION_ERROR, COARSE_TANH_ERROR / 2 if coarse else FP32_LEAST_NORMAL)


def tanh(x, *, coarse=False):
    return _with_error(_corners(np.tanh, real(x)), COARSE_TANH_ERROR if coarse else FUNCTION_ERROR)


def erf(x):
    return _with_error(_corners(np.vectorize(math.erf, otypes=[np.float64]), real(x)), FUNCTION_ERROR)


def of_nonnegative(function, x):
    """A monotonic function that is NaN below zero."""
    x = real(x)
    crosses_zero = (x.low < 0) & (x.high >= 0)
    inside = Range(REAL, np.where(crosses_zero, -0.0, x.low), x.high, x.may_be_nan | crosses_zero)
    result = _corners(function, inside)
    return _with_error(anything_where(_spans_zero(inside) & np.isinf(function(0.0)), result), FUNCTION_ERROR)


def nearest(values, dtype):
    if dtype in FP8:
        values = np.clip(values, -largest(dtype), largest(dtype))
    return np.asarray(values).astype(numpy_dtype(dtype)).astype(np.float64)


def convert(x, dtype):
    """Round to a named type. A real becomes int32 by truncation and int8 by rounding, saturating, with 0 for NaN."""
    if dtype == "bool":
        return discrete(np.logical_not, equal(x, exactly(0)))
    if dtype in ("int32", INT8):
        whole, limits = (np.rint, (-128, 127)) if dtype == INT8 else (np.trunc, LIMITS[INTEGER])
        low, high = (np.nan_to_num(np.clip(whole(bound), *limits)) + 0.0 for bound in (x.low, x.high))
        low, high = np.where(x.may_be_nan, np.minimum(low, 0), low), np.where(x.may_be_nan, np.maximum(high, 0), high)
        return Range(INTEGER, low, high, False)
    x = real(x)
    low, high = nearest(x.low, dtype), nearest(x.high, dtype)
    return Range(REAL, low, high, x.may_be_nan)


def round_either_way(x, dtype):
    """Stochastic rounding to a float type of 16 or 8 bits."""
    narrow, limit = numpy_dtype(dtype), largest(dtype)

    def round_down(values):
        values = np.clip(values, -limit, limit)
        rounded = np.asarray(values).astype(narrow)
        below = np.nextafter(rounded, narrow.type(-limit))
        return np.where(rounded.astype(np.float64) > values, below, rounded).astype(np.float64)

    x = real(x)
    return Range(REAL, round_down(x.low), -round_down(-x.high), x.may_be_nan)


def total(terms):
    """The sum along the last axis, added in any order."""
    low, high = terms.low.sum(-1), terms.high.sum(-1)
    # One bound alone is NaN where a sure infinity may or may not meet its opposite.
    low, high = np.where(np.isnan(low), high, low), np.where(np.isnan(high), low, high)
    may_be_nan = terms.may_be_nan.any(-1) | (np.isneginf(terms.low).any(-1) & np.isposinf(terms.high).any(-1))
    magnitudes = np.maximum(*(np.where(np.isfinite(x), np.abs(x), 0) for x in (terms.low, terms.high))).sum(-1)
    exact = ~(terms.low < terms.high).any(-1) & (magnitudes <= 2**24 * _grid(terms.low))
    error = np.where(exact, 0, terms.shape[-1] * FP32_ROUNDING * magnitudes)
    return _in_fp32(low - error, high + error, may_be_nan)


def log_of_total(terms):
    """logsumexp along the last axis. No chain of joins is longer than 512."""
    low, high = (np.logaddexp.reduce(x, -1) for x in (terms.low, terms.high))
    joins = min(terms.shape[-1], 512)
    # The error of a join shrinks with its share of the whole, so only those near the result count.
    below, above = (np.where(np.isfinite(x), joins * FP32_ROUNDING * (np.abs(x) + 4), 0) for x in (low, high))
    return _in_fp32(low - below, high + above, terms.may_be_nan.any(-1))


def greatest(terms):
    """The maximum along the last axis."""
    return Range(REAL, terms.low.max(-1), terms.high.max(-1), terms.may_be_nan.any(-1))
