"""The layouts that `tensor.convert_layout` takes.

None permutes elements. Each keeps a tensor's shape and values, and chooses the strides that `gs.pack` would.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from gemmsmith.compat.triton_kernels._checks import require_axis

__all__ = [
    "BlackwellMXScaleLayout",
    "HopperMXScaleLayout",
    "HopperMXValueLayout",
    "Layout",
    "StridedLayout",
    "make_default_matmul_mxfp4_w_layout",
    "make_default_matmul_mxfp4_w_scale_layout",
]

_VALUE_ROW_BYTES = 128
_SCALE_ROW_BYTES = 16


def _in_rows(data: Tensor, axis: int, alignment: int) -> Tensor:
    """A copy that is contiguous along `axis`, in rows that start a multiple of `alignment` bytes apart."""
    rows = data.detach().movedim(axis, -1)
    length = rows.shape[-1] * data.element_size()
    memory = torch.zeros(*rows.shape[:-1], length + -length % alignment, dtype=torch.uint8, device=data.device)
    return memory.view(data.dtype)[..., : rows.shape[-1]].copy_(rows).movedim(-1, axis)


class Layout:
    """A way to store a tensor of `shape`."""

    name: ClassVar[str | None] = None

    def __init__(self, shape: Sequence[int]) -> None:
        self.initial_shape = shape

    def swizzle_data(self, data: Tensor) -> Tensor:
        """`data` in this layout."""
        return data

    def unswizzle_data(self, data: Tensor) -> Tensor:
        """`data` with its axes in the same order in memory, and no padding."""
        order = sorted(range(data.ndim), key=lambda axis: -data.stride()[axis])
        return data.permute(order).contiguous().permute([order.index(axis) for axis in range(data.ndim)])


class StridedLayout(Layout):
    """The tensor's own order. Matrices of bytes, such as MX scales, have their rows padded if they need it."""

    def swizzle_data(self, data: Tensor) -> Tensor:
        """`data` itself, or a padded copy."""
        if data.ndim < 2 or data.element_size() > 1 or 1 not in data.stride()[-2:]:
            return data
        inner, outer = (-2, -1) if data.stride(-2) == 1 else (-1, -2)
        return _in_rows(data, inner, _SCALE_ROW_BYTES) if data.stride(outer) % _SCALE_ROW_BYTES else data


class _MXLayout(Layout):
    """Contiguous along the axis of the blocks."""

    _row_bytes: ClassVar[int] = _SCALE_ROW_BYTES

    def __init__(self, shape: Sequence[int], mx_axis: int) -> None:
        super().__init__(shape)
        self.mx_axis = require_axis(type(self).__name__, "mx_axis", mx_axis, len(shape))

    def swizzle_data(self, data: Tensor) -> Tensor:
        """A copy of `data` in this layout."""
        return _in_rows(data, self.mx_axis, self._row_bytes)


class HopperMXValueLayout(_MXLayout):
    """For the values of an MX weight. `mma_version` is not used."""

    name = "HOPPER_VALUE"
    _row_bytes = _VALUE_ROW_BYTES

    def __init__(self, shape: Sequence[int], mx_axis: int, mma_version: int = 3) -> None:
        super().__init__(shape, mx_axis)
        self.mma_version = mma_version


class HopperMXScaleLayout(_MXLayout):
    """For the scales of an MX weight. `num_warps` is not used."""

    name = "HOPPER_SCALE"

    def __init__(self, shape: Sequence[int], mx_axis: int, num_warps: int = 8) -> None:
        super().__init__(shape, mx_axis)
        self.num_warps = num_warps


class BlackwellMXScaleLayout(_MXLayout):
    """`HopperMXScaleLayout` for scales of (..., K / 32, N)."""

    name = "BLACKWELL_SCALE"

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__(shape, -2)


def make_default_matmul_mxfp4_w_layout(mx_axis: int) -> tuple[type[Layout], dict[str, Any]]:
    """The fastest layout for a weight's values on any device, and its keywords."""
    return HopperMXValueLayout, {"mx_axis": mx_axis}


def make_default_matmul_mxfp4_w_scale_layout(mx_axis: int, num_warps: int = 8) -> tuple[type[Layout], dict[str, Any]]:
    """The fastest layout for a weight's scales on any device, and its keywords."""
    return HopperMXScaleLayout, {"mx_axis": mx_axis, "num_warps": num_warps}
