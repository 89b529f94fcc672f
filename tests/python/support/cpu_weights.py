"""Products with every kind of weight, in every way that the CPU reads one. Run as a module, it checks them all."""

import itertools
import json

import numpy as np

import gemmsmith as gs
from support import four_bit
from support.case import BF16, FP16, FP32
from support.ranges import numpy_dtype

FLOAT4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
# The type of A, the format of B, and the k and columns that share a scale.
KINDS = {
    "bf16": (BF16, BF16, None),
    "fp16": (FP16, FP16, None),
    "fp32": (FP32, FP32, None),
    "int8 by column": (BF16, "int8", (-1, 1)),
    "int8 against fp32": (FP32, "int8", (-1, 1)),
    "int8 in groups": (BF16, "int8", (32, 1)),
    "int8 in groups finer than a step": (BF16, "int8", (4, 1)),
    "fp8 in blocks": (BF16, FLOAT8[0], (128, 128)),
    "mxfp8": (BF16, "mxfp8", (32, 1)),
    "mxfp4": (BF16, "mxfp4", (32, 1)),
    "mxfp4 against fp16": (FP16, "mxfp4", (32, 1)),
}
# Both sides of each number of rows at which the plan changes.
ROWS = (1, 2, 3, 8, 9, 70)


def laid_out(matrix, order):
    return np.asarray(matrix, order=order)


def mx_weight(codes, scale_bytes, format, order="F"):
    """Both have k as their first axis."""
    if format == "mxfp4":
        codes = codes[0::2] | codes[1::2] << 4
    values, scales = (laid_out(x.astype(np.uint8), order).T for x in (codes, scale_bytes))
    return gs.Quantized(values, scales, format=format).T


def random_weight(random, format, block, k, n, order):
    """A weight and its real values, which are so short that sums of their products are exact in float32."""
    values = random.integers(-7, 8, (k, n))
    if block is None:
        return laid_out(values.astype(numpy_dtype(format)), order), values
    rows, columns = k if block[0] < 0 else block[0], block[1]
    exponents = random.integers(-2, 2, (-(-k // rows), -(-n // columns)))
    scales = (2.0**exponents).repeat(rows, 0).repeat(columns, 1)[:k, :n]
    if format == "mxfp4":
        return mx_weight(values + 8, exponents + 127, format, order), FLOAT4[values + 8] * scales
    if format == "mxfp8":
        codes = values.astype(numpy_dtype(FLOAT8[0])).view(np.uint8)
        return mx_weight(codes, exponents + 127, format, order), values * scales
    stored = laid_out(values.astype(numpy_dtype(format)), order)
    return gs.Quantized(stored, (2.0**exponents).astype(np.float32), block=block), values * scales


def product(a, dtype, b, order="C"):
    return gs.matmul(laid_out(a.astype(numpy_dtype(dtype)), order), b, out_dtype=FP32)


def check_kind(name):
    dtype, format, block = KINDS[name]
    random = np.random.default_rng(0)
    depths = (352, 4128) if format.startswith("mx") else (331, 4104)
    for k, order in itertools.product(depths, "FC"):
        b, real = random_weight(random, format, block, k, 147, order)
        for m, a_order in itertools.product(ROWS, "CF"):
            a = random.integers(-3, 4, (m, k))
            where = f"{name}: {m} rows in order {a_order}, K = {k} in order {order}"
            np.testing.assert_array_equal(product(a, dtype, b, a_order), a @ real.astype(float), where)


def check_picked_rows(dtype, b, real):
    """Rows of the identity pick rows of a weight whose columns are each wholly finite, or wholly the same."""
    for m in (1, 8, 40):
        a = np.eye(m, len(real)) if np.isfinite(real).all() else np.ones((m, len(real)))
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(product(a, dtype, b), a @ real, f"{m} rows")


def check_every_code():
    for format, order in itertools.product((*FLOAT8, "int8", FP16), "FC"):
        bits = np.arange(0, 65536, 31, np.uint16) if format == FP16 else np.arange(256, dtype=np.uint8)
        values = bits.view(numpy_dtype(format))
        with np.errstate(invalid="ignore"):
            is_finite = np.isfinite(values.astype(float))
            # Each code comes to lie at each place in a word.
            mixed = np.stack([np.roll(values[is_finite], k) for k in range(128)])
            for stored in (mixed, np.tile(values, (128, 1))):
                b = laid_out(stored, order) if format == FP16 else gs.Quantized(laid_out(stored, order), 1.0)
                check_picked_rows(FP16 if format == FP16 else BF16, b, stored.astype(float))


def check_extreme_scales():
    """bfloat16 instructions would flush the weights under the least scales, so those must not meet them."""
    codes = np.random.default_rng(0).integers(0, 16, (128, 160))
    for byte, order in itertools.product((0, 1, 62, 63, 250, 255), "FC"):
        scale_bytes = np.full((4, 160), 127)
        scale_bytes[:, 77] = byte
        scales = np.where(scale_bytes == 255, np.nan, 2.0 ** (scale_bytes - 127)).repeat(32, 0)
        check_picked_rows(BF16, mx_weight(codes, scale_bytes, "mxfp4", order), FLOAT4[codes] * scales)


def check_four_bit_weights():
    """In both orders and both directions. Where bfloat16 does not hold a weight, it is the nearest that does."""
    random = np.random.default_rng(0)
    codes = random.integers(0, 16, (150, 352))
    for format, group in (("int4", 32), ("int4", 128), ("int4", -1), ("nvfp4", 16), ("nf4", 64)):
        length = group if group > 0 else codes.shape[1]
        shape = (len(codes), -(-codes.shape[1] // length))
        scales = np.float32(random.choice((-1, 1, 1), shape) * 2.0 ** random.integers(-3, 3, shape))
        zeros = random.integers(-8, 8, shape, np.int8) * (format == "int4")
        spread = [x.repeat(length, 1)[:, : codes.shape[1]] for x in (zeros, scales)]
        real = (four_bit.TABLES[format][codes] - spread[0]) * spread[1]
        scales = scales.astype(numpy_dtype(FLOAT8[0])) if format == "nvfp4" else scales
        parts = {"block": (1, group), "format": format, "zero_point": zeros if format == "int4" else None}
        plain = gs.Quantized(four_bit.bytes_of(codes), scales, **parts).T
        for b, dtype, m in itertools.product((plain, gs.pack(plain)), (BF16, FP16), (1, 9, 70)):
            for weight, rows in ((b, real.T), (b.T, real)):
                picked = random.integers(0, len(rows), m)
                result, expected = product(np.eye(len(rows))[picked], dtype, weight), rows[picked]
                rounded = expected.astype(numpy_dtype(dtype if dtype == BF16 else FP32))
                assert ((result == expected) | (result == rounded)).all(), (format, group, dtype, weight.shape, m)


def check_ragged():
    """Groups of few rows go row by row, and the others of the same call are packed."""
    random = np.random.default_rng(0)
    offsets = np.cumsum([0, 1, 0, 21, 3, 8, 2], dtype=np.int32)
    a, b = random.integers(-3, 4, (offsets[-1], 352)), random.integers(-7, 8, (len(offsets) - 1, 147, 352))
    expected = np.concatenate([rows @ weight.T for rows, weight in zip(np.split(a, offsets[1:-1]), b, strict=True)])
    for weights in (b.astype(numpy_dtype(BF16)).swapaxes(1, 2), gs.Quantized(b.astype(np.int8), 1.0).mT):
        result = gs.matmul(a.astype(numpy_dtype(BF16)), weights, offsets=offsets, out_dtype=FP32)
        np.testing.assert_array_equal(result, expected)


CHECKS = (check_every_code, check_extreme_scales, check_four_bit_weights, check_ragged)

if __name__ == "__main__":
    for kind in KINDS:
        check_kind(kind)
    for check in CHECKS:
        check()
    print(json.dumps(len(KINDS)))
