"""Element types and formats, which the engine knows by name."""

import sys
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from gemmsmith import _native

DType: TypeAlias = Any
"""A framework's dtype object, or its name."""

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")},
    **{name: np.dtype(name) for name in ("float16", "float32", "float64", "int8", "int32", "int64", "bool")},
}
NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}
STORED_DTYPES = {**NUMPY_DTYPES, "uint8": np.dtype(np.uint8)}
"""With the type that only the parts of a `Quantized` have."""
STORED_NAMES = {dtype: name for name, dtype in STORED_DTYPES.items()}


class Format(NamedTuple):
    """A row of the engine's table, as `formats.hpp` describes it."""

    name: str
    values: str
    stored: str
    """The type in which frameworks hold the values, and `packing` is how many lie in one such element."""
    packing: int
    scales: str
    group: int
    has_zero_points: bool
    has_global_scale: bool
    default_group: int


FORMATS = {row[0]: Format(*row) for row in _native.formats()}
PLAIN_FORMATS = tuple(name for name, own in FORMATS.items() if not own.group and own.packing == 1)
"""Those that are types too, and take any blocks."""
GROUPED_FORMATS = tuple(name for name in FORMATS if name not in PLAIN_FORMATS)
"""Those whose blocks are groups: runs of neighbours along one axis."""
MX_FORMATS = tuple(name for name, own in FORMATS.items() if own.scales == "float8_e8m0fnu")
GROUP_STEP = 32
"""It divides the length of a group, where that is the caller's choice."""


def unsupported(dtype: object) -> TypeError:
    """The error for a tensor of another type. The caller puts the tensor's name in front."""
    return TypeError(f"is {dtype}, but a tensor must be one of {', '.join(NUMPY_DTYPES)}. Convert it first.")


def _full_name(name: str) -> str:
    try:
        return _native.dtype_name(name)
    except (TypeError, ValueError):
        return ""


_full_name._dynamo_marked_constant = True  # type: ignore[attr-defined]  # So Dynamo runs it, and does not trace it.


def dtype_name(dtype: DType, call: str, argument: str) -> str:
    """The engine's name for `dtype`, which is the named argument of `call`."""
    torch = sys.modules.get("torch")
    try:
        if isinstance(dtype, str) or (torch is not None and isinstance(dtype, torch.dtype)):
            name = _full_name(dtype if isinstance(dtype, str) else str(dtype).removeprefix("torch."))
            if name in NUMPY_DTYPES:
                return name
        elif dtype is not None:
            return NAMES[np.dtype(dtype)]
    except (KeyError, TypeError, ValueError):
        pass
    # A misspelt name is a wrong value of the right type.
    error = ValueError if isinstance(dtype, str) else TypeError
    allowed = [name for name in NUMPY_DTYPES if argument != "out_dtype" or not name.endswith("64")]
    raise error(f"{call}: '{argument}' is {dtype!r}, but must be one of {', '.join(allowed)}, or a name of one.")


def format_name(format: DType, call: str) -> str:
    """The full name of a format, which may also be given as the dtype of its values."""
    if isinstance(format, str) and format in FORMATS:
        return format
    try:
        name = dtype_name(format, call, "format")
    except (TypeError, ValueError):
        name = ""
    if name in PLAIN_FORMATS:
        return name
    error = ValueError if isinstance(format, str) else TypeError
    raise error(f"{call}: 'format' is {format!r}, but must be one of {', '.join(FORMATS)}.")
