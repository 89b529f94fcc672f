"""What scales and zero points mean, for the reference: in a product's operands, and in a quantized output."""

from dataclasses import dataclass, replace

import numpy as np

from support import four_bit, microscaling, ranges
from support.ranges import FP8, FP32_ROUNDING, INT8, INTEGER, REAL, Range, Stored

WHOLE_AXIS = -1
# How many k a run of the tensor cores' fp8 sum has, and the least that a block scale must cover to be applied exactly.
PROMOTION_DEPTH = 128
# Two scales, their product and a conversion, each of which may go to either neighbour.
SCALING_ROUNDINGS = 8
LEAST_EXTENT = 2.0**-100


def _spread(entries, block, shape):
    """Give each element of a matrix of `shape` the entry of its block."""
    for axis, size in zip((-2, -1), block or (), strict=False):
        if size != WHOLE_AXIS and entries.shape[axis] > 1:
            entries = entries.take(np.arange(shape[axis]) // size, axis)
    return entries


@dataclass(frozen=True)
class Operand:
    """Values, each with its own scale and zero point, if there are any."""

    values: np.ndarray
    scales: np.ndarray | None = None
    zeros: np.ndarray | None = None
    block: tuple = (WHOLE_AXIS, WHOLE_AXIS)
    is_sparse: bool = False

    @classmethod
    def of(cls, values, scales, *, block=None, zero_point=None, format=None, global_scale=None):
        """Takes the arguments of gs.Quantized. An MX tensor is as good as the numbers that it stands for."""
        if format in four_bit.FOUR_BIT:
            values = four_bit.TABLES[format][four_bit.codes_of(values, four_bit.axis_of(block))]
        elif format:
            return cls(microscaling.expanded(values, scales, block))
        scales = np.atleast_2d(np.asarray(scales).astype(np.float32))
        zeros = np.atleast_2d(0 if zero_point is None else zero_point)
        spread = [_spread(x, block, values.shape).astype(np.float64) for x in (scales, zeros)]
        if global_scale is not None:
            spread[0] = spread[0] * global_scale.astype(np.float32)
        block = block or tuple(1 if count > 1 else WHOLE_AXIS for count in scales.shape[-2:])
        return cls(*np.broadcast_arrays(values, *spread), block)

    @classmethod
    def concat(cls, parts, axis):
        if all(part.scales is None for part in parts):
            return replace(parts[0], values=np.concatenate([part.values for part in parts], axis))
        # One part's scales may have a group axis that the other's lack.
        batch = np.broadcast_shapes(*(part.values.shape[:-2] for part in parts))
        parts = [part.rearranged(lambda x: np.broadcast_to(x, (*batch, *x.shape[-2:]))) for part in parts]
        arrays = zip(*((part.values, part.scales, part.zeros) for part in parts), strict=True)
        block = max(part.block for part in parts)
        return cls(*(np.concatenate(array, axis) for array in arrays), block, parts[0].is_sparse)

    @property
    def dtype(self):
        return self.values.dtype.name

    @property
    def has_four_bits(self):
        """Only the numbers that nibbles stand for are held in float64."""
        return self.dtype == "float64"

    @property
    def real(self):
        values = self.values.astype(np.float64)
        return values if self.scales is None else (values - self.zeros) * self.scales

    @property
    def magnitudes(self):
        """Of the terms of `real`, since a zero point's share may be summed apart."""
        values = np.abs(self.values.astype(np.float64))
        return values if self.scales is None else (values + np.abs(self.zeros)) * np.abs(self.scales)

    def as_input(self):
        if self.scales is None:
            return ranges.exactly(self.values)
        return ranges.multiply(ranges.exactly(self.values.astype(float) - self.zeros), ranges.exactly(self.scales))

    def rearranged(self, move):
        arrays = {name: getattr(self, name) for name in ("values", "scales", "zeros")}
        return replace(self, **{name: move(array) for name, array in arrays.items() if array is not None})

    def __getitem__(self, index):
        return self.rearranged(lambda array: array[index])

    def of_group(self, group):
        return self[group] if self.values.ndim == 3 else self


def product(a, b, *, fast=False, on_tensor_cores=True):
    dtypes = {a.dtype, b.dtype}
    loss = _tf32_loss(a, b, fast) if on_tensor_cores and "float32" in dtypes else 0
    if a.has_four_bits or b.has_four_bits or _is_in_groups(b, a):
        return _decoded_product(a, b, loss, on_tensor_cores)
    if dtypes.isdisjoint((*FP8, INT8)):
        return ranges.product(a.values, b.values, loss=loss)
    is_plain, depths = a.scales is None and b.scales is None, (a.block[1], b.block[0])
    has_blocks, depth = depths != (WHOLE_AXIS, WHOLE_AXIS), a.values.shape[-1]
    if dtypes == {INT8} and is_plain:
        return Range(INTEGER, *[a.real @ b.real + 0.0] * 2, False)
    magnitudes = a.magnitudes @ b.magnitudes
    if dtypes == {INT8} and not has_blocks:
        # The second term is the reference's own rounding.
        error = SCALING_ROUNDINGS * FP32_ROUNDING * np.abs(a.real @ b.real) + 2.0**-45 * magnitudes
    else:
        error = (depth + 16 + SCALING_ROUNDINGS * (not is_plain)) * FP32_ROUNDING * magnitudes
    if on_tensor_cores and dtypes <= set(FP8):
        loss = _fp8_loss(a, b, max(depth, 1) if fast and not has_blocks else PROMOTION_DEPTH)
    elif on_tensor_cores and any(size != WHOLE_AXIS and size % PROMOTION_DEPTH for size in depths):
        (wide,) = dtypes - {*FP8, INT8}
        a_rounded, b_rounded = (ranges.nearest(x.real.astype(np.float32), wide) for x in (a, b))
        loss = loss + np.abs(a_rounded @ b_rounded - a.real @ b.real)
    return ranges.product(a.real, b.real, error=error, loss=loss)


def _is_in_groups(b, a):
    """Whether an 8-bit weight is decoded as a 4-bit one is, and in no other way."""
    if b.scales is None:
        return False
    is_fine = b.block[0] != WHOLE_AXIS and b.block[0] % PROMOTION_DEPTH
    varies = b.block[0] != WHOLE_AXIS or (b.zeros != b.zeros[..., :1, :]).any()
    return (varies and b.zeros.any()) or (is_fine and a.dtype in (*FP8, INT8, "float32"))


def _decoded_product(a, b, loss, on_tensor_cores):
    if on_tensor_cores and a.has_four_bits:
        weight = replace(a.rearranged(_transposed), block=a.block[::-1])
        loss = loss + _transposed(_decoding_loss(_transposed(b.real), weight, b.dtype))
    if b.scales is not None and (on_tensor_cores or (a.dtype == "bfloat16" and b.has_four_bits)):
        loss = loss + _decoding_loss(a.real, b, a.dtype)
    error = (a.values.shape[-1] + 16 + SCALING_ROUNDINGS) * FP32_ROUNDING * (a.magnitudes @ b.magnitudes)
    return ranges.product(a.real, b.real, error=error, loss=loss)


def _transposed(array):
    return array.swapaxes(-1, -2)


def _rounded(x, bits):
    """To so many significant bits, and one last place where `x` is so near a tie that it may go either way."""
    fractions, exponents = np.frexp(np.nan_to_num(x))
    units, place = fractions * 2**bits, np.ldexp(1.0, exponents - bits)
    return np.rint(units) * place, place * (np.abs(units % 1 - 0.5) < 2.0**-6)


def _decoding_loss(left, weight, other):
    """A weight may be rounded to 16 bits as a value, times its scale, or both. It is not if it has so few."""
    stored, real, loss = weight.values.astype(np.float64) - weight.zeros, np.nan_to_num(weight.real), 0
    for bits in (8, 11) if other == "float16" else (8,):
        narrow = np.nan_to_num(_rounded(stored, bits)[0] * weight.scales)
        scaled_first = [_rounded(real, bits), _rounded(narrow, bits)] * (weight.block[0] != WHOLE_AXIS)
        for decoded, doubt in ((narrow, 0 * real), *scaled_first):
            # The errors of ties have random signs, so they add up as squares.
            loss = np.maximum(loss, np.abs(left @ (decoded - real)) + 3 * np.sqrt(left**2 @ doubt**2))
    return loss


def _tf32_loss(a, b, fast):
    if fast and a.scales is None and b.scales is None:
        return ranges.tf32_rounding_loss(a.real, b.real)
    # A scale may be applied before the product or after it.
    left, right = (ranges.is_tf32(x.values) & ranges.is_tf32(x.real) for x in (a, b))
    if left.all() and right.all():
        return 0
    inexact_terms = (a.magnitudes * ~left) @ b.magnitudes + (a.magnitudes * left) @ (b.magnitudes * ~right)
    return ((1 + ranges.TF32_ROUNDING) ** 2 - 1 if fast else ranges.THREE_TF32_ERROR) * inexact_terms


def _fp8_loss(a, b, run):
    loss, is_sparse = 0, a.is_sparse or b.is_sparse
    for start in range(0, a.values.shape[-1], run):
        left, right = a[..., start : start + run], b[..., start : start + run, :]
        scales = [np.abs(x.scales) for x in (left[..., :1], right[..., :1, :]) if x.scales is not None]
        unscaled = ranges.fp8_loss(left.values, right.values, is_sparse=is_sparse)
        loss = loss + unscaled * np.prod(np.broadcast_arrays(1, *scales), 0)
    return loss


def _in_fp32(function, x):
    """A monotonic function, computed in fp32."""
    ends = [function(np.asarray(bound, np.float32)).astype(np.float64) for bound in (x.low, x.high)]
    return Range(REAL, np.fmin(*ends), np.fmax(*ends), x.may_be_nan | np.isnan(ends[0]) | np.isnan(ends[1]))


def codes(x, dtype, scales, block, zero_points=None):
    """The values that stand for x under known scales."""
    scales = _spread(np.asarray(scales, np.float32), block, x.shape)
    if dtype in FP8:
        return ranges.convert(_in_fp32(lambda v: v * (np.float32(1) / scales), x), dtype)
    zeros = np.float32(0) if zero_points is None else _spread(zero_points.astype(np.float32), block, x.shape)
    return ranges.convert(_in_fp32(lambda v: np.rint(v / scales) + zeros, x), dtype)


@dataclass(frozen=True)
class Quantizing:
    """An output that finds its scales, which can be done only once its shape and its unused rows are known."""

    range: Range
    dtype: str
    block: tuple | None
    power_of_two: bool
    symmetric: bool
    # Of an MX output, whose scales are bytes.
    format: str | None = None

    def finish(self, terms, unused):
        terms = ranges.real(terms).rearranged(lambda array: np.where(unused, False, array))
        if self.symmetric:
            least, extent, limit = None, self._greatest(ranges.absolute(terms)), ranges.largest(self.dtype)
        else:
            least, most = ranges.negate(self._greatest(ranges.negate(terms))), self._greatest(terms)
            extent, limit = Range(REAL, most.low - least.high, most.high - least.low, most.may_be_nan), 255
        scales = _in_fp32(lambda x: self._scale(x, limit), extent)
        if self.format:
            scales = Range(REAL, scales.low, np.where(extent.may_be_nan, microscaling.SCALE_OF_NAN, scales.high), False)
        scales = Stored.without(scales, ~self._per_block(np.logical_or, ~unused))
        return QuantizedOutput(REAL, *terms.arrays, unused, self, scales, least)

    def _scale(self, extent, limit):
        if self.format:
            return microscaling.scale_bytes(extent / np.float32(limit))
        scale = np.maximum(extent, np.float32(LEAST_EXTENT)) / np.float32(limit)
        return np.exp2(np.ceil(np.log2(scale.astype(np.float64)))) if self.power_of_two else scale

    def _greatest(self, x):
        """Of each block and zero."""
        low, high = (np.maximum(self._per_block(np.maximum, bound), 0) for bound in (x.low, x.high))
        return Range(REAL, low, high, self._per_block(np.logical_or, x.may_be_nan.astype(bool)))

    def _per_block(self, combine, array):
        if self.block is None:
            return np.asarray(combine.reduce(array, None))
        for axis, size in zip((-2, -1), self.block, strict=True):
            array = combine.reduceat(array, [0] if size == WHOLE_AXIS else range(0, array.shape[axis], size), axis)
        return array


@dataclass(frozen=True, eq=False)
class QuantizedOutput(Stored):
    """Its own range is that of the real values. Which codes are right depends on the scales that were stored."""

    rule: Quantizing
    scales: Stored
    # Each block's least value, where there are zero points.
    least: Range | None

    def zero_points(self, scales):
        with np.errstate(all="ignore"):
            allowed = _in_fp32(lambda least: np.rint(np.float32(-128) - least / scales), self.least)
        return Stored.without(ranges.anything_where(allowed.may_be_nan, allowed), self.scales.unused)

    def values(self, scales, zero_points):
        with np.errstate(all="ignore"):
            if not self.rule.format:
                return Stored.without(codes(self, self.rule.dtype, scales, self.rule.block, zero_points), self.unused)
            # A block whose byte is 0 holds zeros, and one whose scale is NaN is NaN whatever it holds.
            powers = np.where(scales == 0, np.inf, microscaling.powers(scales))
            is_free = _spread(np.isnan(powers), self.rule.block, self.shape)
            allowed = ranges.anything_where(is_free, codes(self, self.rule.dtype, powers, self.rule.block))
            return Stored.without(allowed, self.unused)


def quantize(x, dtype, *, block=None, scale=None, power_of_two=False, symmetric=True):
    if dtype in microscaling.STORED_TYPES:
        return Quantizing(x, microscaling.STORED_TYPES[dtype], microscaling.BLOCKS[-1], True, True, dtype)
    if scale is None:
        return Quantizing(x, dtype, block, power_of_two, symmetric)
    return codes(ranges.real(x), dtype, scale.low, block)
