"""Element types, which the engine knows by name."""

import sys
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from gemmsmith import _native

DType: TypeAlias = Any
"""A framework's dtype object, or its name."""

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    **{name: np.dtype(name) for name in ("float16", "float32", "float64", "int32", "int64", "bool")},
}
NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}


def unsupported(dtype: object) -> TypeError:
    """The error for a tensor of another type. The caller puts the tensor's name in front."""
    return TypeError(f"is {dtype}, but a tensor must be one of {', '.join(NUMPY_DTYPES)}. Convert it first.")


def dtype_name(dtype: DType, call: str, argument: str) -> str:
    """The engine's name for `dtype`, which is the named argument of `call`."""
    torch = sys.modules.get("torch")
    try:
        if isinstance(dtype, str):
            return _native.dtype_name(dtype)
        if torch is not None and isinstance(dtype, torch.dtype):
            return _native.dtype_name(str(dtype).removeprefix("torch."))
        if dtype is not None:
            return NAMES[np.dtype(dtype)]
    except (KeyError, TypeError, ValueError):
        pass
    # A misspelt name is a wrong value of the right type.
    error = ValueError if isinstance(dtype, str) else TypeError
    raise error(f"{call}: '{argument}' is {dtype!r}, but must be one of {', '.join(NUMPY_DTYPES)}, or a name of one.")
