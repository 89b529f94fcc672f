"""What the bytes of the MX formats mean."""

import numpy as np

from support.ranges import E4M3, E5M2

MXFP4, MXFP8, MXFP8_E5M2 = "mxfp4", "mxfp8", "mxfp8_e5m2"
BYTE = "uint8"
STORED_TYPES = {MXFP4: BYTE, MXFP8: E4M3, MXFP8_E5M2: E5M2}
BLOCK_LENGTH = 32
# By the axis that the blocks lie along.
BLOCKS = {-1: (1, BLOCK_LENGTH), -2: (BLOCK_LENGTH, 1)}
SCALE_OF_ONE, SCALE_OF_NAN = 127, 255
E2M1_VALUES = np.outer((1, -1), (0, 0.5, 1, 1.5, 2, 3, 4, 6)).ravel()


def powers(scales):
    return np.where(scales == SCALE_OF_NAN, np.nan, np.ldexp(1.0, scales.astype(int) - SCALE_OF_ONE))


def expanded(values, scales, block):
    """Each element times its scale, in fp32."""
    axis = block.index(BLOCK_LENGTH) - 2
    values, scales = (np.moveaxis(x, axis, -1) for x in (values, scales))
    if values.dtype == BYTE:
        codes = np.stack([values % 16, values // 16], -1)
        values = E2M1_VALUES[codes.reshape(*values.shape[:-1], 2 * values.shape[-1])]
    with np.errstate(all="ignore"):
        real = values.astype(np.float64) * powers(scales).repeat(BLOCK_LENGTH, -1)[..., : values.shape[-1]]
        return np.moveaxis(real.astype(np.float32), -1, axis)


def scale_bytes(least_scales):
    """Of the least powers of two that are no smaller."""
    with np.errstate(all="ignore"):
        exponents = np.ceil(np.log2(least_scales.astype(np.float64)))
    return np.clip(np.nan_to_num(exponents + SCALE_OF_ONE, nan=SCALE_OF_NAN), 0, SCALE_OF_NAN)
