"""MX tensors, which triton_kernels passes as values and scales apart, as `gs.Quantized`."""

from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith._frameworks import hooks_for
from gemmsmith._operands.quantized import assembled
from gemmsmith.compat._calls import Shape, shape_of
from gemmsmith.compat.triton_kernels import tensor as wrappers

BLOCK = 32
FORMATS = {torch.uint8: "mxfp4", torch.float8_e4m3fn: "mxfp8", torch.float8_e5m2: "mxfp8_e5m2"}
"""By the type that stores the values."""


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = length
    return tuple(sizes)


def real_shape(values: Tensor, axis: int) -> Shape:
    """The shape in elements, of which a uint8 holds two along `axis`."""
    shape = tuple(values.shape)
    is_packed = values.dtype == torch.uint8 and -len(shape) <= axis < len(shape)
    return with_length(shape, axis, 2 * shape[axis]) if is_packed else shape


def unwrapped(call: str, name: str, value: Any, axis: int = -1) -> Any:
    """The PyTorch tensor in a `tensor.Tensor`, whose FP4 pairs must lie along `axis`. Other things stay as they are."""
    if not isinstance(value, wrappers.Tensor):
        return value
    stored = tuple(value.data.shape)
    shape = real_shape(value.data, axis) if isinstance(value.dtype, wrappers.FloatType) else stored
    if tuple(value.shape) != shape:
        raise ValueError(
            f"{call}: '{name}' has the shape {tuple(value.shape)}, but its data of {stored} makes {shape}. "
            f"Wrap exactly the data that is meant, which for FP4 has stride 1 along axis {axis}."
        )
    return value.data


def checked_scales(call: str, names: tuple[str, str], values: Tensor, scales: Any, axis: int) -> Tensor:
    """uint8 scales for blocks of `values` along `axis`. `names` are those of the two arguments."""
    name, scales_name = names
    if values.dtype not in FORMATS:
        raise TypeError(
            f"{call}: '{name}' is {values.dtype}, but with '{scales_name}' it must be one of "
            f"{', '.join(map(str, FORMATS))}. Make both with downcast_to_mxfp."
        )
    scales = unwrapped(call, scales_name, scales)
    found, shape = shape_of(call, scales_name, scales), real_shape(values, axis)
    if scales.dtype.itemsize != 1:
        raise TypeError(f"{call}: '{scales_name}' is {scales.dtype}, but must hold e8m0 exponents. Pass torch.uint8.")
    wanted = with_length(shape, axis, (shape[axis] + BLOCK - 1) // BLOCK)
    if found not in (wanted, (1, *wanted)) and (1, *found) != wanted:
        raise ValueError(
            f"{call}: '{scales_name}' is {found}, but '{name}' has {shape} elements, and each {BLOCK} along axis "
            f"{axis} share a scale. Pass {wanted}."
        )
    if scales.device != values.device:
        raise ValueError(f"{call}: '{scales_name}' is on {scales.device}, but '{name}' is on {values.device}. Move it.")
    exponents: Tensor = scales if scales.dtype == torch.uint8 else scales.view(torch.uint8)
    return exponents if found == wanted else exponents.view(wanted)


def quantized(call: str, names: tuple[str, str], values: Tensor, scales: Any, axis: int) -> gs.Quantized:
    """Matrices with blocks along the axis -1 or -2. A decode step has no time for the constructor's second check."""
    scales = checked_scales(call, names, values, scales, axis)
    hooks_for(values)
    return assembled(values, scales, (1, BLOCK) if axis == -1 else (BLOCK, 1), None, FORMATS[values.dtype])
