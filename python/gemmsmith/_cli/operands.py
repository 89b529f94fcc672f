"""Reads the operands and inputs of `run`, and brings them to the types that it was asked for."""

import argparse
from typing import Any

import numpy as np

from gemmsmith._cli import options, reading
from gemmsmith._cli.buffers import Array
from gemmsmith._cli.quantized import block_of
from gemmsmith._dtypes import FORMATS, MX_BLOCK, MX_FORMATS, NAMES, NUMPY_DTYPES
from gemmsmith._quantize import quantize
from gemmsmith._quantized import Quantized


def _cast(array: Array, dtype: str) -> Array | None:
    """None if that would turn a finite value into infinity."""
    with np.errstate(all="ignore"):
        converted = (array.astype(np.float32) if array.itemsize == 1 else array).astype(NUMPY_DTYPES[dtype])
        can_overflow = array.itemsize > 1 and array.dtype != converted.dtype
        return None if can_overflow and np.any(np.isinf(converted) & np.isfinite(array)) else converted


def _require_float32_range(argument: str, text: str, array: Array) -> None:
    if array.itemsize > 4 and _cast(array, "float32") is None:
        raise ValueError(f"{argument} is {text}, which holds values {options.FLOAT32_LIMIT}. Scale them down.")


def read_value(argument: str, text: str) -> Array | float:
    """A number, or an array of a type that the engine has."""
    number = options.checked_number(argument, text)
    if number is not None:
        return number
    array = reading.read(text)
    if array.dtype.kind in "iu":
        narrow = array.astype(np.int32)
        if not np.array_equal(narrow, array):
            raise ValueError(f"{text} holds integers that do not fit in 32 bits. Save it as floats.")
        return narrow
    _require_float32_range(argument, text, array)
    return array if array.dtype in NAMES else array.astype(np.float64)


def _converted(args: argparse.Namespace, x: str, array: Array, dtype: str) -> Array:
    text = getattr(args, x)
    converted = _cast(array, dtype)
    if converted is None:
        _require_float32_range(x, text, array)
        flag = f"--dtype-{x}" if getattr(args, f"dtype_{x}") else "--dtype"
        raise ValueError(f"{x} is {text}, which holds values too large for {dtype}. Choose {flag} float32.")
    return converted


def _stored_values(text: str, array: Array, dtype: str) -> Array | None:
    """The 8-bit values that a file holds, or None if it holds real values that have yet to be quantized."""
    if array.dtype == np.uint8 and dtype != "int8":
        return array.view(NUMPY_DTYPES[dtype])
    if array.dtype.kind in "iu" and dtype == "int8":
        if not np.array_equal(array.astype(np.int8), array):
            raise ValueError(f"{text} holds integers outside -128 to 127, which int8 cannot. Save it as floats.")
        return array.astype(np.int8)
    if array.itemsize == 1:
        raise TypeError(f"{text} holds {array.dtype}, which is not converted to {dtype}. Leave the type out.")
    return None


def _read_scales(argument: str, text: str | None, axis: int) -> Any:
    """Scales or zero points. A vector lies along `axis`."""
    value = None if text is None else read_value(argument, text)
    if not isinstance(value, np.ndarray) or value.ndim != 1 or value.size == 1:
        return value
    return value[:, None] if axis == -2 else value[None]


def _holds_bytes(text: str | None) -> bool:
    return text is not None and options.as_number(text) is None and reading.read(text).dtype == np.uint8


def _as_mx(args: argparse.Namespace, x: str, array: Array, format: str | None) -> Quantized:
    """An MX operand. Without a `format`, the type of the values says which."""
    text, scale, block_text = (getattr(args, name) for name in (x, f"scale_{x}", f"block_{x}"))
    if getattr(args, f"zero_point_{x}") is not None:
        raise ValueError(f"--zero-point-{x} was given, but MX formats have no zero points. Leave it out.")
    if block_text not in (None, "1x32", "32x1"):
        raise ValueError(f"--block-{x} is {block_text}, but that of an MX format is 1x32 or 32x1. Leave it out.")
    if array.itemsize == 1 and not _holds_bytes(scale):
        raise ValueError(f"{text} holds MX values, so --scale-{x} must name a file of their scales, in uint8 or e8m0.")
    if array.itemsize > 1 and scale is not None:
        raise ValueError(
            f"--scale-{x} was given, but {text} holds {array.dtype}, and no MX values. "
            f"Leave it out, and choose a format to quantize to with --dtype-{x}."
        )
    if array.ndim < 2:
        raise ValueError(f"{text} has the shape {array.shape}, but MX formats need two axes. Save it as a matrix.")
    is_k_last = (x == "a") != getattr(args, f"transpose_{x}")
    block = block_of(block_text) or (MX_BLOCK if is_k_last or scale is not None else MX_BLOCK[::-1])
    real = _converted(args, x, array, "float32") if scale is None else None
    try:
        if real is None:
            return Quantized(array, reading.read(scale), block=block, format=format)
        result: Quantized = quantize(real if block == MX_BLOCK else real.swapaxes(-1, -2), format)
        return result if block == MX_BLOCK else result.mT
    except (TypeError, ValueError) as error:
        raise type(error)(f"{text} does not fit --dtype-{x}, --scale-{x} and --block-{x}. {error}") from None


def _as_stored(args: argparse.Namespace, x: str) -> Array | Quantized:
    """An operand with the axes of its file, to which its scales and blocks refer too."""
    text, flags = getattr(args, x), {name: getattr(args, f"{name}_{x}") for name in ("scale", "block", "zero_point")}
    array = reading.read(text)
    given = [f"--{name.replace('_', '-')}-{x}" for name, value in flags.items() if value is not None]
    dtype = getattr(args, f"dtype_{x}") or args.dtype or NAMES.get(array.dtype)
    if dtype in MX_FORMATS:
        return _as_mx(args, x, array, dtype)
    if getattr(args, f"dtype_{x}") is None and _holds_bytes(flags["scale"]):
        return _as_mx(args, x, array, None)
    if given and NAMES.get(array.dtype) in FORMATS:
        dtype = getattr(args, f"dtype_{x}") or NAMES[array.dtype]
    if given and dtype not in FORMATS:
        raise TypeError(
            f"{given[0]} needs an 8-bit {x}, but {text} would be {dtype or array.dtype}. Choose --dtype-{x}."
        )
    if dtype not in options.OPERAND_TYPES:
        raise TypeError(f"{text} holds {array.dtype}. Choose a type to convert it to, such as --dtype float32.")
    if dtype not in FORMATS:
        return array if array.dtype == NUMPY_DTYPES[dtype] else _converted(args, x, array, dtype)

    values = array if array.dtype == NUMPY_DTYPES[dtype] else _stored_values(text, array, dtype)
    if values is not None and not given:
        return values
    if values is not None and flags["scale"] is None:
        raise ValueError(f"{given[0]} was given, but {text} is already {dtype}. Name its scales with --scale-{x}.")
    if values is None and flags["zero_point"] is not None:
        raise ValueError(
            f"--zero-point-{x} was given, but {text} holds {array.dtype}, and no int8 values. Leave it out."
        )
    outer_axis = -2 if (x == "a") != getattr(args, f"transpose_{x}") else -1
    scale = _read_scales(f"--scale-{x}", flags["scale"], outer_axis)
    zero_point = _read_scales(f"--zero-point-{x}", flags["zero_point"], outer_axis)
    real = _converted(args, x, array, "float32") if values is None else None
    try:
        if values is None:
            result: Quantized = quantize(real, dtype, block=block_of(flags["block"]), scale=scale)
            return result
        return Quantized(values, scale, block=block_of(flags["block"]), zero_point=zero_point)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{text} does not fit --scale-{x}, --block-{x} and --zero-point-{x}. {error}") from None


def read_operand(args: argparse.Namespace, x: str) -> Array | Quantized:
    """The operand `x`, which is "a" or "b"."""
    operand = _as_stored(args, x)
    if not getattr(args, f"transpose_{x}"):
        return operand
    if len(operand.shape) < 2:
        raise ValueError(f"{getattr(args, x)} has the shape {operand.shape}, but transposing needs two axes.")
    return operand.mT if isinstance(operand, Quantized) else operand.swapaxes(-1, -2)


def type_of(operand: Array | Quantized) -> str:
    return operand.format if isinstance(operand, Quantized) else NAMES[operand.dtype]
