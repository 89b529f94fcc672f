"""What the bytes of int4, nvfp4 and nf4 mean, and what quantizing to them gives."""

import numpy as np

from support.microscaling import E2M1_VALUES
from support.ranges import E4M3, numpy_dtype

INT4, NVFP4, NF4 = "int4", "nvfp4", "nf4"
FOUR_BIT = (INT4, NVFP4, NF4)
NVFP4_GROUP = 16
# NormalFloat4, from QLoRA: the 7 values below 0, and the 8 above it.
_BELOW = (-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036)
_ABOVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1)
TABLES = {INT4: np.arange(-8.0, 8), NVFP4: E2M1_VALUES, NF4: np.float32([*_BELOW, 0, *_ABOVE]).astype(np.float64)}


def axis_of(block):
    """The axis of the groups, along which two elements share a byte."""
    return -1 if block[0] == 1 else -2


def codes_of(values, axis=-1):
    lines = np.moveaxis(values, axis, -1)
    codes = np.stack([lines % 16, lines // 16], -1).reshape(*lines.shape[:-1], 2 * lines.shape[-1])
    return np.moveaxis(codes, -1, axis)


def bytes_of(codes):
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).astype(np.uint8)


def quantized(x, format, group, symmetric=True):
    """The codes, scales, zero points and global scale of finite float32 matrices, by the rules of the manual."""
    one, floor = np.float32(1), np.float32(2.0**-100)
    starts = range(0, x.shape[-1], group)
    high, low = (np.maximum(np.maximum.reduceat(side, starts, -1), 0) for side in (x, -x))
    greatest = np.maximum(high, low)

    def spread(entries):
        return entries.repeat(group, -1)[..., : x.shape[-1]]

    if format == INT4:
        scales = np.maximum(greatest, floor) / 7 if symmetric else np.maximum(high + low, floor) / 15
        zeros = None if symmetric else np.rint(low / scales - 8).astype(np.int32)
        shifted = np.rint(x / spread(scales)) + (0 if symmetric else spread(zeros))
        return np.clip(shifted, -8, 7).astype(int) + 8, scales, zeros, None
    if format == NF4:
        scales, table = np.maximum(greatest, floor), TABLES[NF4].astype(np.float32)
        return np.searchsorted((table[1:] + table[:-1]) / 2, x * spread(one / scales)), scales, None, None
    outer = np.maximum(greatest.max((-2, -1), keepdims=True), floor) / (6 * 448)
    scales = np.minimum(greatest / (6 * outer), 448).astype(numpy_dtype(E4M3))
    with np.errstate(divide="ignore"):
        inverse = np.where(scales == 0, 0, one / (scales.astype(np.float32) * outer))
    codes = np.clip(x * spread(inverse), -6, 6).astype("float4_e2m1fn").view(np.uint8)
    return codes, scales, None, outer
