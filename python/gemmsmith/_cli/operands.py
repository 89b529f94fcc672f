"""Reads the operands and inputs of `run`, and brings them to the types that it was asked for."""

import argparse
from typing import Any

import numpy as np

from gemmsmith._cli import elements, files, narrowing, options, parts, reading
from gemmsmith._cli.buffers import Array
from gemmsmith._cli.quantized import block_of, block_within
from gemmsmith._cli.reading import Tensor
from gemmsmith._dtypes import FORMATS, GROUPED_FORMATS, MX_FORMATS, NAMES, NUMPY_DTYPES, PLAIN_FORMATS
from gemmsmith._operands.quantized import Quantized
from gemmsmith._ops.quantize import quantize


def read_value(argument: str, text: str, inputs: parts.Inputs) -> Array | float:
    """A number, or an array of a type that the engine has."""
    subject, number = f"{argument} is {text}", options.checked_number(argument, text)
    # A bias is only added, so one that is too small for float32 changes no result.
    can_be_too_small = argument != "--bias"
    if number is not None:
        narrowing.require_float32_range(subject, np.array([number], np.float64), small=can_be_too_small)
        return number
    tensor = reading.read(text)
    array = elements.as_numbers(argument, tensor)
    parts.require_for_value(argument, tensor, inputs)
    if array.dtype.kind in "iu":
        return narrowing.to_integers(subject, array, "int32")
    narrowing.require_float32_range(subject, array, small=can_be_too_small)
    return array if array.dtype in NAMES else array.astype(np.float64)


def _is_k_last(args: argparse.Namespace, x: str) -> bool:
    return bool((x == "a") != getattr(args, f"transpose_{x}"))


def _converted(args: argparse.Namespace, x: str, array: Array, dtype: str, *, is_final: bool = False) -> Array:
    """In a float type. Unless that `is_final`, the values are about to be quantized, which rounds integers too."""
    subject, flag = f"{x} is {getattr(args, x)}", f"--dtype-{x}" if getattr(args, f"dtype_{x}") else "--dtype"
    converted = narrowing.to_float(subject, array, dtype, flag, -1 if _is_k_last(args, x) else -2)
    if is_final:
        narrowing.require_exact(subject, array, converted, flag)
    return converted


def _stored_values(x: str, text: str, array: Array, dtype: str) -> Array | None:
    """The 8-bit values that a file holds, or None if it holds real values that have yet to be quantized."""
    if array.dtype == np.uint8 and dtype != "int8":
        return array.view(NUMPY_DTYPES[dtype])
    if array.dtype.kind in "iu" and dtype == "int8":
        return narrowing.to_integers(f"{x} is {text}", array, "int8")
    if array.itemsize == 1:
        raise TypeError(f"{text} holds {array.dtype}, which is not converted to {dtype}. Leave the type out.")
    return None


def _read_scales(argument: str, text: str | None, axis: int) -> Any:
    """Scales or zero points. A vector lies along `axis`."""
    value = None if text is None else read_value(argument, text, parts.Inputs())
    if not isinstance(value, np.ndarray) or value.ndim != 1 or value.size == 1:
        return value
    return value[:, None] if axis == -2 else value[None]


def _as_mx(args: argparse.Namespace, x: str, array: Array, format: str | None, block_text: str | None) -> Quantized:
    """An MX operand. Without a `format`, the type of the values says which."""
    text, scale = getattr(args, x), getattr(args, f"scale_{x}")
    scales = elements.mx_scales(scale, is_mx=True)
    if getattr(args, f"zero_point_{x}") is not None:
        raise ValueError(f"--zero-point-{x} was given, but MX formats have no zero points. Leave it out.")
    group = FORMATS[format or MX_FORMATS[0]].group
    if block_text not in (None, f"1x{group}", f"{group}x1"):
        raise ValueError(
            f"--block-{x} is {block_text}, but that of an MX format is 1x{group} or {group}x1. Leave it out."
        )
    if array.itemsize == 1 and scales is None:
        raise ValueError(f"{text} holds MX values, so --scale-{x} must name a file of their scales, in uint8 or e8m0.")
    if array.itemsize > 1 and scale is not None:
        raise ValueError(
            f"--scale-{x} was given, but {text} holds {array.dtype}, and no MX values. "
            f"Leave it out, and choose a format to quantize to with --dtype-{x}."
        )
    if array.ndim < 2:
        raise ValueError(f"{text} has the shape {array.shape}, but MX formats need two axes. Save it as a matrix.")
    block = block_of(block_text) or ((1, group) if _is_k_last(args, x) or scale is not None else (group, 1))
    real = _converted(args, x, array, "float32") if scale is None else None
    try:
        if real is None:
            return Quantized(array, scales, block=block, format=format)
        result: Quantized = quantize(real if block[0] == 1 else real.swapaxes(-1, -2), format)
        return result if block[0] == 1 else result.mT
    except (TypeError, ValueError) as error:
        raise type(error)(f"{text} does not fit --dtype-{x}, --scale-{x} and --block-{x}. {error}") from None


def _nvfp4_scales(x: str, text: str) -> Array:
    array = None if options.as_number(text) is not None else reading.read(text).array
    if array is None or array.dtype not in (np.uint8, NUMPY_DTYPES["float8_e4m3fn"], reading.OPAQUE):
        raise TypeError(f"--scale-{x} is {text}, but nvfp4 needs a file of float8_e4m3fn scales, or of their bytes.")
    return array.view(np.uint8)


def _as_four_bit(args: argparse.Namespace, x: str, array: Array, format: str, block_text: str | None) -> Quantized:
    """An operand in int4, nvfp4 or nf4. Stored values are packed along the axis of their blocks."""
    text, own, block = getattr(args, x), FORMATS[format], block_of(block_text)
    flags = {name: getattr(args, f"{name.replace('-', '_')}_{x}") for name in ("scale", "zero-point", "global-scale")}
    is_stored = array.dtype == np.uint8
    if array.ndim < 2:
        raise ValueError(f"{text} has the shape {array.shape}, but {format} needs two axes. Save it as a matrix.")
    if is_stored and (flags["scale"] is None or (block_text is None and not own.group)):
        needed = f"--scale-{x}" if own.group else f"--scale-{x}, and --block-{x} such as 1x{own.default_group}"
        raise ValueError(f"{text} holds {format} values, so it needs {needed}.")
    if not is_stored and (given := [name for name, value in flags.items() if value is not None]):
        raise ValueError(f"--{given[0]}-{x} was given, but {text} holds {array.dtype}, and no {format}. Leave it out.")
    if block_text is None:
        length = own.group or own.default_group
        block = (1, length) if is_stored or _is_k_last(args, x) else (length, 1)
    if block is None:
        raise ValueError(f"--block-{x} is {block_text}, but {format} has groups along one axis, such as 1x32.")
    # A vector has one entry for each line of groups.
    axis = -2 if block[0] == 1 else -1
    scales, zero_point, global_scale = (
        _nvfp4_scales(x, value)
        if name == "scale" and own.group and value
        else _read_scales(f"--{name}-{x}", value, axis)
        for name, value in flags.items()
    )
    real = None if is_stored else _converted(args, x, array, "float32")
    try:
        if real is None:
            others = {"zero_point": zero_point, "global_scale": global_scale}
            return Quantized(array, scales, block=block, format=format, **others)
        is_turned = block[0] != 1
        turned = (real.swapaxes(-1, -2), (block[1], block[0])) if is_turned else (real, block)
        result: Quantized = quantize(turned[0], format, block=turned[1])
        return result.mT if is_turned else result
    except (TypeError, ValueError) as error:
        raise type(error)(f"{text} does not fit --dtype-{x}, --scale-{x} and --block-{x}. {error}") from None


def _block_text(args: argparse.Namespace, x: str, tensor: Tensor) -> str | None:
    """--block-X, which the label of a result settles when that is given its own scales."""
    text: str | None = getattr(args, f"block_{x}")
    scale, own = getattr(args, f"scale_{x}"), parts.beside(tensor).get("scale")
    if tensor.label is None or own is None or scale is None or not files.is_same(own, files.parse_location(scale)):
        return text
    block, shape = tensor.label.block, tensor.array.shape
    if None not in (text, block) and block_within(block_of(text), shape) != block_within(block_of(block), shape):
        raise ValueError(f"--block-{x} is {text}, but {tensor.text} was quantized in blocks of {block}. Leave it out.")
    return block or text


def _as_stored(args: argparse.Namespace, x: str, tensor: Tensor) -> Array | Quantized:
    """An operand with the axes of its file, to which its scales and blocks refer too."""
    text, flags = tensor.text, {name: getattr(args, f"{name}_{x}") for name in ("scale", "block", "zero_point")}
    given = [f"--{name.replace('_', '-')}-{x}" for name, value in flags.items() if value is not None]
    flags["block"] = _block_text(args, x, tensor)
    dtype = getattr(args, f"dtype_{x}") or args.dtype
    implies_mx = getattr(args, f"dtype_{x}") is None and elements.mx_scales(flags["scale"], is_mx=False) is not None
    if len(labelled := elements.formats_of_pairs(tensor.array)) == 1 and flags["scale"] is not None:
        dtype = getattr(args, f"dtype_{x}") or labelled[0]
    array = elements.of_operand(x, tensor, dtype, implies_mx)
    if dtype in GROUPED_FORMATS and dtype not in MX_FORMATS:
        return _as_four_bit(args, x, array, dtype, flags["block"])
    if getattr(args, f"global_scale_{x}") is not None:
        raise ValueError(f"--global-scale-{x} was given, but only nvfp4 has one. Pass --dtype-{x} nvfp4.")
    if dtype in MX_FORMATS or implies_mx:
        return _as_mx(args, x, array, dtype if dtype in MX_FORMATS else None, flags["block"])
    dtype = dtype or NAMES.get(array.dtype)
    if given and NAMES.get(array.dtype) in PLAIN_FORMATS:
        dtype = getattr(args, f"dtype_{x}") or NAMES[array.dtype]
    if given and dtype not in PLAIN_FORMATS:
        raise TypeError(
            f"{given[0]} needs an 8-bit {x}, but {text} would be {dtype or array.dtype}. Choose --dtype-{x}."
        )
    if dtype not in options.OPERAND_TYPES:
        raise TypeError(f"{text} holds {array.dtype}. Choose a type to convert it to, such as --dtype float32.")
    if dtype not in PLAIN_FORMATS:
        return array if array.dtype == NUMPY_DTYPES[dtype] else _converted(args, x, array, dtype, is_final=True)

    values = array if array.dtype == NUMPY_DTYPES[dtype] else _stored_values(x, text, array, dtype)
    if values is not None and not given:
        return values
    if values is not None and flags["scale"] is None:
        raise ValueError(f"{given[0]} was given, but {text} is already {dtype}. Name its scales with --scale-{x}.")
    if values is None and flags["zero_point"] is not None:
        raise ValueError(
            f"--zero-point-{x} was given, but {text} holds {array.dtype}, and no int8 values. Leave it out."
        )
    outer_axis = -2 if _is_k_last(args, x) else -1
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


def read_operand(args: argparse.Namespace, x: str, inputs: parts.Inputs) -> Array | Quantized:
    """The operand `x`, which is "a" or "b"."""
    tensor = reading.read(getattr(args, x))
    parts.require_for_operand(
        x, tensor, {part: getattr(args, f"{part}_{x}") for part in ("scale", "zero_point", "global_scale")}, inputs
    )
    operand = _as_stored(args, x, tensor)
    if not getattr(args, f"transpose_{x}"):
        return operand
    if len(operand.shape) < 2:
        raise ValueError(f"{getattr(args, x)} has the shape {operand.shape}, but transposing needs two axes.")
    return operand.mT if isinstance(operand, Quantized) else operand.swapaxes(-1, -2)


def type_of(operand: Array | Quantized) -> str:
    return operand.format if isinstance(operand, Quantized) else NAMES[operand.dtype]
