"""Random tensors, for the commands that work from sizes."""

import math
from typing import Any

import numpy as np

from gemmsmith._cli import quantized
from gemmsmith._cli.buffers import Array
from gemmsmith._dtypes import STORED_DTYPES

_SCALED_DEVIATION = 64  # The values then fill int8.
_INTEGER_DEVIATION = 4
# Of all codes alike.
_FOUR_BIT_DEVIATIONS = {"mxfp4": 3, "nvfp4": 3, "int4": 5, "nf4": 0.5}


def in_layout(array: Array, layout: str) -> Array:
    """The same memory and shape, read as column-major matrices if so asked."""
    if layout == "row" or array.ndim < 2:
        return array
    return array.reshape(*array.shape[:-2], array.shape[-1], array.shape[-2]).swapaxes(-1, -2)


def random_array(shape: tuple[int, ...], deviation: float, dtype: str, generator: np.random.Generator) -> Array:
    values = generator.random(shape, np.float32)
    values -= 0.5
    values *= math.sqrt(12) * deviation
    return (np.rint(values) if dtype.startswith("int") else values).astype(STORED_DTYPES[dtype])


def random_operand(
    kind: quantized.Described, shape: tuple[int, ...], layout: str, deviation: float, generator: np.random.Generator
) -> Any:
    """An operand whose real values have about this deviation, unless they are integers."""

    def values(shape: tuple[int, ...], dtype: str, layout: str) -> Array:
        is_fp4 = dtype == "uint8"
        drawn = generator.integers(0, 256, shape, np.uint8) if is_fp4 else random_array(shape, stored, dtype, generator)
        return in_layout(drawn, layout)

    def companion(shape: tuple[int, ...], dtype: str, layout: str) -> Array:
        if dtype == "uint8":
            exponent = 127 + round(math.log2(scale))
            return in_layout(generator.integers(exponent - 1, exponent + 2, shape, np.uint8), layout)
        # Beside a global scale, which has the size, those of one byte are near 1.
        size = 1 if dtype.startswith("float8") else scale
        drawn = generator.integers(-8, 8, shape) if dtype == "int32" else generator.uniform(0.5, 1.5, shape) * size
        return in_layout(np.asarray(drawn).astype(STORED_DTYPES[dtype]), layout)

    stored = _SCALED_DEVIATION if kind.block_text else _INTEGER_DEVIATION if kind.dtype == "int8" else deviation
    scale = deviation / _FOUR_BIT_DEVIATIONS.get(kind.dtype, stored)
    return kind.operand(shape, layout, values, companion)
