"""Flexpoint: tensors whose real values are the stored ones times one float32 scale."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith import Value
from gemmsmith.compat._calls import shape_of
from gemmsmith.compat.triton_kernels._checks import require_instance
from gemmsmith.compat.triton_kernels.numerics import BaseFlexData, InFlexData, OutFlexData

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_RESULT_TYPES = (torch.bfloat16, torch.float16, torch.float32, *FP8_TYPES)
# triton_kernels stops one step short of float16's largest number.
_LARGEST = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0, torch.float16: 65472.0}


def _real_type(call: str, name: str, data: BaseFlexData, stored: torch.dtype) -> torch.dtype:
    if stored.itemsize > 1 or data.dtype is None:
        return stored
    if data.dtype not in (*FP8_TYPES, torch.int8):
        raise TypeError(
            f"{call}: 'flex_ctx.{name}.dtype' is {data.dtype!r}, but for a tensor of {stored} it must be None, "
            "torch.float8_e4m3fn, torch.float8_e5m2 or torch.int8."
        )
    return data.dtype


def operand(call: str, name: str, tensor: Tensor, data_name: str, data: InFlexData, may_be_fp4: bool = False) -> Tensor:
    """`tensor` in the type that its bytes really have, where uint8 is pairs of e2m1."""
    shape_of(call, name, tensor)
    dtype = _real_type(call, data_name, require_instance(call, f"flex_ctx.{data_name}", data, InFlexData), tensor.dtype)
    if dtype == torch.uint8 and not may_be_fp4:
        raise TypeError(
            f"{call}: '{name}' is torch.uint8, but only a weight with a 'precision_config.weight_scale' may be MXFP4. "
            f"If its bytes are fp8, say so in 'flex_ctx.{data_name}.dtype'."
        )
    return tensor if dtype == tensor.dtype else tensor.view(dtype)


def scalar(call: str, name: str, scale: Tensor | None, *types: torch.dtype) -> Tensor | None:
    """A view with no axes of a scale, which has one of `types` if any are given."""
    if scale is None:
        return None
    shape = shape_of(call, f"flex_ctx.{name}", scale)
    if scale.numel() != 1:
        raise ValueError(f"{call}: 'flex_ctx.{name}' is {shape}, but must have one element.")
    if types and scale.dtype not in types:
        raise TypeError(f"{call}: 'flex_ctx.{name}' is {scale.dtype}, but must be {' or '.join(map(str, types))}.")
    return scale.view(())


class Output(NamedTuple):
    """How a result is stored. Each flexpoint scale is None, or has no axes."""

    stored: torch.dtype
    dtype: torch.dtype
    """What the stored bytes mean."""
    expected: Tensor | None = None
    actual: Tensor | None = None
    checksum: Tensor | None = None
    saturates: bool = False
    mx_scales: Any = None
    """Where the scales of an MXFP8 result go."""

    @classmethod
    def of(cls, call: str, data: OutFlexData, stored: torch.dtype, saturate_inf: bool) -> "Output":
        dtype = _real_type(call, "out_data", require_instance(call, "flex_ctx.out_data", data, OutFlexData), stored)
        if dtype not in _RESULT_TYPES:
            remedy = "Say what its bytes hold in 'flex_ctx.out_data.dtype'" if stored.itemsize == 1 else "Ask for one"
            raise TypeError(
                f"{call}: the result would be {dtype}, but must be one of {', '.join(map(str, _RESULT_TYPES))}. "
                f"{remedy}."
            )
        expected = scalar(call, "out_data.expected_scale", data.expected_scale)
        actual = scalar(call, "out_data.actual_scale", data.actual_scale, torch.float32)
        checksum = scalar(call, "out_data.checksum_scale", data.checksum_scale, torch.float32, torch.int32)
        saturates = bool(saturate_inf) and expected is not None
        if (saturates or actual is not None) and dtype not in _LARGEST:
            what = "'flex_ctx.out_data.actual_scale'" if actual is not None else "saturation of infinities"
            raise ValueError(f"{call}: the result is {dtype}, but {what} needs fp8 or float16. Leave it out.")
        return cls(stored, dtype, expected, actual, checksum, saturates)

    @property
    def is_plain(self) -> bool:
        """Whether a result needs only rounding, to 16 bits or more."""
        return self.dtype.itemsize > 1 and self.expected is None and self.actual is None and self.checksum is None


def scaled_down(o: Value, expected: Value | None, saturates: bool, dtype: torch.dtype) -> Value:
    if expected is not None:
        o = o * (1.0 / expected)
    return gs.clamp(o, -_LARGEST[dtype], _LARGEST[dtype]) if saturates else o


def fitting_scale(o: Value, so_far: Value, dtype: torch.dtype) -> Value:
    """The running maximum of the scale that would just have held `o`. NaN counts as infinity."""
    size = gs.where(o == o, abs(o), math.inf)
    return gs.amax(size * (1 / _LARGEST[dtype]) + 1e-30, initial=so_far)


def add_checksum(checksum: Tensor, o: Tensor) -> None:
    """Adds the XOR of the bits of a float32 tensor, as an int32."""
    bits = o.reshape(-1).view(torch.int32)
    bits = torch.nn.functional.pad(bits, (0, (1 << max(bits.shape[0] - 1, 0).bit_length()) - bits.shape[0]))
    while bits.shape[0] > 1:
        bits = torch.bitwise_xor(*bits.chunk(2))
    checksum.add_(bits[0])
