"""Outputs that show what a kernel wrote and what it did not, and their comparison."""

import math

import ml_dtypes
import numpy as np

from gemmsmith import _native
from gemmsmith._cli.buffers import Array, download, placeholder, upload
from gemmsmith._cli.random_data import in_layout
from gemmsmith._dtypes import STORED_DTYPES

# As floats of 16 or 32 bits and as int32, such bytes are NaN or far beyond any case's results.
_FILL = 0xFD
_MARGIN = 4096
# The library's functions are within two units in the last place of 16 bits on each side, or else about 1e-6.
_LAST_PLACES = 4
_FUNCTION_ERROR = 2.0**-16


class Wrong(Exception):
    """A kernel ran, and its result is not what it should be."""


def _is_unwritten(array: Array) -> Array:
    bits = array.view(f"u{array.itemsize}")
    return np.asarray(bits == int.from_bytes(bytes([_FILL]) * array.itemsize, "little"))


class Output:
    """A result's buffer, filled beforehand, between margins that nothing may write."""

    def __init__(self, result: _native.Result, layout: str, gpu: int | None) -> None:
        self._layout = "column" if result.is_column_major else layout
        dtype = STORED_DTYPES[result.dtype]
        size = (math.prod(result.shape) + 2 * _MARGIN) * dtype.itemsize
        self._memory = upload(np.full(size, _FILL, np.uint8).view(dtype), gpu)
        strides = placeholder(result.shape, result.dtype, gpu, self._layout).strides
        self.buffer = self._memory.window(_MARGIN, result.shape, strides)

    def read(self) -> Array:
        memory = download(self._memory)
        for margin, side in ((memory[:_MARGIN], "before"), (memory[-_MARGIN:], "after")):
            if not _is_unwritten(margin).all():
                raise Wrong(f"memory {side} an output was written")
        return in_layout(memory[_MARGIN:-_MARGIN].reshape(self.buffer.shape), self._layout)


def _allowance(expected: Array, dtype: np.dtype[np.generic]) -> Array:
    """A function's argument is exact, so this is its own error. The floor is for tails that vanish beside the rest."""
    limits, sizes = ml_dtypes.finfo(dtype), np.abs(expected)
    floor = _LAST_PLACES * float(limits.smallest_subnormal) + 2.0**-24 * sizes.max()
    return np.asarray((_LAST_PLACES * float(limits.eps) + _FUNCTION_ERROR) * sizes + floor)


def _wrong_elements(found: Array, expected: Array, is_exact: bool) -> Array:
    bits = f"u{found.itemsize}"
    is_wrong: Array = found.view(bits) != expected.view(bits)
    if found.dtype.kind in "iu" or not is_wrong.any():
        return is_wrong
    is_unused = _is_unwritten(expected)
    with np.errstate(all="ignore"):
        wanted = np.where(is_unused, 0, expected.astype(np.float32))
        allowed = 0 if is_exact else _allowance(wanted, expected.dtype)
        is_close = np.abs(found.astype(np.float32) - wanted) <= allowed  # So -0 is 0, and NaN is close to nothing.
    return np.asarray(is_wrong & (is_unused | ~is_close))


def compare(found: list[Array], expected: list[Array], *, is_exact: bool, source: str) -> None:
    """Raises `Wrong` with where the wrong elements lie, which tells one tile from a whole result."""
    for number, pair in enumerate(zip(found, expected, strict=True)):
        ours, theirs = map(np.atleast_1d, pair)
        is_wrong = _wrong_elements(ours, theirs, is_exact)
        if not is_wrong.any():
            continue
        places = np.nonzero(is_wrong)
        box = ", ".join(f"{axis.min()}:{axis.max() + 1}" for axis in places)
        wrong, right = ours[is_wrong], theirs[is_wrong]
        first, wanted = ("unwritten" if _is_unwritten(x[:1])[0] else f"{float(x[0]):.9g}" for x in (wrong, right))
        detail = (
            "they were never written"
            if _is_unwritten(wrong).all()
            else f"{[int(axis[0]) for axis in places]} is {first}, not {wanted}"
        )
        raise Wrong(f"output {number} differs from {source} in {len(wrong)} of {ours.size}, in [{box}]: {detail}")
