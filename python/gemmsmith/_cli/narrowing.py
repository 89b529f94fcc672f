"""Converts what `run` reads to the engine's types, and refuses to lose more than a rounding."""

from typing import Any

import numpy as np

from gemmsmith._cli.buffers import Array
from gemmsmith._cli.options import FLOAT32_LIMIT
from gemmsmith._dtypes import NUMPY_DTYPES

# Every float type rounds by less than this, until it runs out of exponents.
_ROUNDING = 0.01
_TOO_SMALL = "too small for float32, the widest type that is computed in"


def _cast(array: Array, dtype: Any) -> Array:
    with np.errstate(all="ignore"):
        return (array.astype(np.float32) if array.itemsize == 1 else array).astype(dtype)


def _overflows(array: Array, converted: Array) -> bool:
    return array.itemsize > 1 and bool(np.any(np.isinf(converted) & np.isfinite(array)))


def _underflows(array: Array, dtype: str, axis: int | tuple[()] | None) -> bool:
    """Whether even the greatest value along `axis` is lost. Beside one that is kept, such a loss is a rounding."""
    if array.itemsize == 1 or array.dtype.kind in "iu":
        return False
    with np.errstate(all="ignore"):
        greatest = np.abs(array).max(axis, initial=0, keepdims=True)
        kept = _cast(greatest, NUMPY_DTYPES[dtype]).astype(np.float64)
        return bool(np.any(np.abs(kept / greatest - 1) > _ROUNDING))


def require_float32_range(subject: str, array: Array, axis: int | tuple[()] | None = (), small: bool = True) -> None:
    """Refuses values that are too large, and with `small` those that are too small: each one, or all along `axis`."""
    if array.itemsize <= 4 or array.dtype.kind != "f":
        return
    if _overflows(array, _cast(array, np.float32)):
        raise ValueError(f"{subject}, which holds values {FLOAT32_LIMIT}. Scale them down.")
    if small and _underflows(array, "float32", axis):
        raise ValueError(f"{subject}, which holds values {_TOO_SMALL}. Scale them up, or make them 0.")


def to_float(subject: str, array: Array, dtype: str, flag: str, k_axis: int) -> Array:
    """An operand in the float type that `flag` has chosen."""
    require_float32_range(subject, array, k_axis if array.ndim > 1 else None)
    converted = _cast(array, NUMPY_DTYPES[dtype])
    if _overflows(array, converted):
        raise ValueError(f"{subject}, which holds values too large for {dtype}. Choose {flag} float32.")
    if dtype != "float32" and _underflows(array, dtype, None):
        raise ValueError(f"{subject}, which holds only values too small for {dtype}. Choose {flag} float32.")
    return converted


def _changed(integers: Array, converted: Array) -> Array:
    # Compared as floats, 64-bit integers would be rounded too. One that rounds up past its type cannot be cast back.
    wide = converted.astype(np.float64)
    changed: Array = integers[
        (wide >= float(np.iinfo(integers.dtype).max + 1)) | (_cast(wide, integers.dtype) != integers)
    ]
    return changed


def require_exact(subject: str, array: Array, converted: Array, flag: str) -> None:
    """Integers are exact, so to round them is to change them."""
    if array.dtype.kind in "iu" and (changed := _changed(array, converted)).size:
        wider = "" if _changed(array, _cast(array, np.float32)).size else f"Choose {flag} float32. "
        raise ValueError(
            f"{subject}, which holds the integer {changed[0]}, but {converted.dtype} cannot hold that exactly. "
            f"{wider}To have it rounded, save it as floats."
        )


def to_integers(subject: str, array: Array, dtype: str) -> Array:
    limits = np.iinfo(dtype)
    if array.size and not limits.min <= int(array.min()) <= int(array.max()) <= limits.max:
        raise ValueError(
            f"{subject}, which holds integers outside {limits.min} to {limits.max}, the range of {dtype}. "
            "Save it as floats."
        )
    return array.astype(dtype)
