"""Conversions to and from MX formats, where 32 elements along an axis share a power of two."""

import enum
import math

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith import Value
from gemmsmith.compat._calls import plain_kernel, shape_of
from gemmsmith.compat.triton_kernels import _mx
from gemmsmith.compat.triton_kernels._checks import require_axis, require_instance

__all__ = [
    "MXFP_BLOCK_SIZE",
    "DequantScaleRoundingMode",
    "dequantize_mxfp8_fn",
    "downcast_to_mxfp",
    "downcast_to_mxfp_torch",
    "upcast_from_mxfp",
    "upcast_from_mxfp_torch",
]

MXFP_BLOCK_SIZE = _mx.BLOCK
_WIDE_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_E2M1_LARGEST = 6.0
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_ELEMENTS_AT_ONCE = 2**24
"""Bounds the float32 temporaries, since a layer's experts may fill most of a device."""


class DequantScaleRoundingMode(enum.Enum):
    """Which way a block's scale goes to a power of two. Rounding down clips the largest values."""

    ROUND_UP = 0
    ROUND_DOWN = 1


def dequantize_mxfp8_fn(input: Value) -> Value:
    """The stock epilogue. Despite its name it quantizes, to MXFP8, and so fills `PrecisionConfig.out_scale`."""
    result: Value = gs.quantize(input, "mxfp8")
    return result


def _require_among(call: str, name: str, dtype: object, allowed: tuple[torch.dtype, ...]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{call}: '{name}' is {dtype!r}, but must be one of {', '.join(map(str, allowed))}.")


def _e2m1_pairs(scaled: Tensor) -> Tensor:
    """A size's code is the number of midpoints that it reaches, so ties go away from zero."""
    codes, size = scaled.signbit().to(torch.uint8) << 3, scaled.abs()
    for midpoint in _E2M1_MIDPOINTS:
        codes += size >= midpoint
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _downcast_rows(rows: Tensor, dtype: torch.dtype, rounds_up: bool) -> tuple[Tensor, Tensor]:
    """The roundings that `gs.quantize` does not have."""
    length, largest = rows.shape[1], _E2M1_LARGEST if dtype == torch.uint8 else torch.finfo(dtype).max
    blocks = torch.nn.functional.pad(rows.float(), (0, -length % _mx.BLOCK)).reshape(len(rows), -1, _mx.BLOCK)
    # On a GPU, PyTorch would multiply by the reciprocal of a number, and miss exact powers of two.
    bits = (blocks.abs().amax(2) / blocks.new_full((), largest)).view(torch.int32) & 0x7FFFFFFF
    exponents = ((bits >> 23) + ((bits & 0x7FFFFF != 0) & rounds_up)).clamp(max=255)
    is_usable = (exponents > 0) & (exponents < 255)
    reciprocals = torch.where(is_usable, (254 - exponents) << 23, 0).view(torch.float32)
    scaled = (blocks * reciprocals.unsqueeze(2)).nan_to_num(0.0).flatten(1)[:, :length]
    return _e2m1_pairs(scaled) if dtype == torch.uint8 else scaled.clamp(-largest, largest).to(dtype), exponents


@plain_kernel
def downcast_to_mxfp(
    src_tensor: Tensor,
    out_quant_type: torch.dtype,
    axis: int,
    DEQUANT_SCALE_ROUNDING_MODE: DequantScaleRoundingMode = DequantScaleRoundingMode.ROUND_UP,
) -> tuple[Tensor, Tensor]:
    """The values and the uint8 scales of `src_tensor` in blocks along `axis`, along which both are contiguous.

    `out_quant_type` is an fp8 type, or torch.uint8 for pairs of e2m1, whose ties round away from zero.
    """
    call, mode = "downcast_to_mxfp", DEQUANT_SCALE_ROUNDING_MODE
    shape = shape_of(call, "src_tensor", src_tensor)
    axis = require_axis(call, "axis", axis, len(shape))
    _require_among(call, "src_tensor", src_tensor.dtype, _WIDE_TYPES)
    _require_among(call, "out_quant_type", out_quant_type, tuple(_mx.FORMATS))
    require_instance(call, "DEQUANT_SCALE_ROUNDING_MODE", mode, DequantScaleRoundingMode)
    is_fp4, rounds_up, length = out_quant_type == torch.uint8, mode == DequantScaleRoundingMode.ROUND_UP, shape[axis]
    if is_fp4 and length % 2:
        raise ValueError(f"{call}: 'src_tensor' is {shape}, but e2m1 comes in pairs along axis {axis}. Pad it by one.")

    source = src_tensor.transpose(axis, -1)
    rows = source.reshape(math.prod(source.shape[:-1]), length)
    values = rows.new_empty((rows.shape[0], length // 2 if is_fp4 else length), dtype=out_quant_type)
    scales = rows.new_empty((rows.shape[0], (length + _mx.BLOCK - 1) // _mx.BLOCK), dtype=torch.uint8)
    if rounds_up and not is_fp4:
        format = _mx.FORMATS[out_quant_type]
        gs.quantize(rows, format, out=gs.Quantized(values, scales, format=format))
    elif length:
        step = max(_ELEMENTS_AT_ONCE // length, 1)
        for start in range(0, rows.shape[0], step):
            part = slice(start, start + step)
            values[part], scales[part] = _downcast_rows(rows[part], out_quant_type, rounds_up)
    values, scales = (x.view(*source.shape[:-1], x.shape[1]).transpose(axis, -1) for x in (values, scales))
    return values, scales


@plain_kernel
def upcast_from_mxfp(tensor: Tensor, scale: Tensor, dtype: torch.dtype, axis: int) -> Tensor:
    """The real values of what `downcast_to_mxfp` gave for `axis`, rounded once to `dtype`, and contiguous."""
    call = "upcast_from_mxfp"
    shape = shape_of(call, "tensor", tensor)
    axis = require_axis(call, "axis", axis, len(shape))
    _require_among(call, "dtype", dtype, _WIDE_TYPES)
    if len(shape) == 1 and len(shape_of(call, "scale", scale)) == 1:
        return upcast_from_mxfp(tensor.unsqueeze(0), scale.unsqueeze(0), dtype, 1)[0]
    scale = _mx.checked_scales(call, ("tensor", "scale"), tensor, scale, axis).transpose(axis, -1)
    real: Tensor = gs.Quantized(tensor.transpose(axis, -1), scale).dequantize(dtype)
    return real.transpose(axis, -1).contiguous()


downcast_to_mxfp_torch = downcast_to_mxfp


def upcast_from_mxfp_torch(tensor: Tensor, scale: Tensor, target_dtype: torch.dtype, axis: int) -> Tensor:
    """`upcast_from_mxfp`, with another name for the type."""
    return upcast_from_mxfp(tensor, scale, target_dtype, axis)
