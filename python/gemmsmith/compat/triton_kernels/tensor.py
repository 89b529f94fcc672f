"""PyTorch tensors wrapped with a layout, and with an element type that may be narrower than a byte."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from gemmsmith.compat._calls import shape_of
from gemmsmith.compat.triton_kernels._checks import require_instance
from gemmsmith.compat.triton_kernels._defaults import FILLED_IN, fill_in
from gemmsmith.compat.triton_kernels.tensor_details.layout import Layout, StridedLayout

__all__ = ["FP4", "FloatType", "Storage", "Tensor", "bitwidth", "convert_layout", "get_layout", "wrap_torch_tensor"]


@dataclass(frozen=True)
class FloatType:
    """An element type, by its fields."""

    bitwidth_exponent: int
    bitwidth_mantissa: int
    is_signed: bool

    @property
    def bitwidth(self) -> int:
        """The size of an element."""
        return self.bitwidth_exponent + self.bitwidth_mantissa + self.is_signed


FP4 = FloatType(2, 1, is_signed=True)
"""e2m1. Two share a byte, with the even one in its low half."""


def bitwidth(type: FloatType | torch.dtype) -> int:
    """The size of an element of either kind of type."""
    return type.bitwidth if isinstance(type, FloatType) else 8 * type.itemsize


@dataclass(eq=False)
class Storage:
    """The memory of a `Tensor`. `data` may be written to or replaced, and the next call sees that."""

    data: torch.Tensor
    layout: Layout = FILLED_IN

    def __post_init__(self) -> None:
        shape = shape_of("Storage", "data", self.data)
        fill_in(self, layout=lambda: StridedLayout(shape))

    @property
    def device(self) -> torch.device:
        """Where the memory is."""
        return self.data.device


@dataclass(eq=False)
class Tensor:
    """`storage`, which may be given as a PyTorch tensor, read as `shape` elements of `dtype`."""

    storage: Storage
    dtype: FloatType | torch.dtype = FILLED_IN
    shape: Sequence[int] = FILLED_IN
    shape_max: Sequence[int] = FILLED_IN

    def __post_init__(self) -> None:
        given: Any = self.storage
        self.storage = given if isinstance(given, Storage) else Storage(given)
        fill_in(self, dtype=lambda: self.data.dtype)
        if self.dtype != self.data.dtype and not (self.dtype == FP4 and self.data.dtype == torch.uint8):
            raise TypeError(
                f"Tensor: 'dtype' is {self.dtype!r} for data of {self.data.dtype}, but must be the data's own, or FP4 "
                "for torch.uint8. Reinterpret the data with .view(dtype)."
            )
        fill_in(self, shape=self._full_shape, shape_max=lambda: list(self.shape))

    def _full_shape(self) -> list[int]:
        shape, strides = list(self.data.shape), self.data.stride()
        if self.dtype == FP4:
            if 1 not in strides:
                raise ValueError(
                    f"Tensor: FP4 data has the strides {strides}, but its pairs lie along an axis of stride 1. "
                    "Make that axis contiguous."
                )
            shape[strides.index(1)] *= 2
        return shape

    @property
    def data(self) -> torch.Tensor:
        """The stored tensor."""
        return self.storage.data

    @property
    def device(self) -> torch.device:
        """Where the memory is."""
        return self.data.device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def dim(self) -> int:
        """The number of axes."""
        return self.ndim

    def size(self, i: int | None = None) -> Any:
        """The shape, or one axis of it, in elements of `dtype`."""
        return self.shape if i is None else self.shape[i]

    def stride(self, i: int | None = None) -> Any:
        """The strides of the stored tensor, or one of them."""
        return self.data.stride() if i is None else self.data.stride(i)

    def numel(self) -> int:
        """The stored tensor's count of elements, which for FP4 are pairs."""
        return int(self.data.numel())

    def element_size(self) -> int:
        """Whole bytes in an element, so 0 for FP4."""
        return bitwidth(self.dtype) // 8

    def data_ptr(self) -> int:
        """The address of the first element."""
        return int(self.data.data_ptr())


def get_layout(tensor: torch.Tensor | Tensor | None) -> Layout | type[Layout] | None:
    """A wrapped tensor's layout. For a PyTorch tensor it is the class `StridedLayout`."""
    if isinstance(tensor, Tensor):
        return tensor.storage.layout
    return None if tensor is None else StridedLayout


def wrap_torch_tensor(torch_tensor: torch.Tensor, dtype: FloatType | torch.dtype | None = None) -> Tensor:
    """The same memory as a `Tensor`. With `FP4`, the axis of stride 1 counts two elements for each byte."""
    shape_of("wrap_torch_tensor", "torch_tensor", torch_tensor)
    return Tensor(Storage(torch_tensor), torch_tensor.dtype if dtype is None else dtype)


def convert_layout(tensor: Tensor, layout_cls: type[Layout], **layout_kwargs: Any) -> Tensor:
    """The same values in the layout `layout_cls(shape, **layout_kwargs)`."""
    require_instance("convert_layout", "tensor", tensor, Tensor)
    if not (isinstance(layout_cls, type) and issubclass(layout_cls, Layout)):
        raise TypeError(
            f"convert_layout: 'layout_cls' is {layout_cls!r}, but must be a class of this package's "
            "tensor_details.layout, such as StridedLayout."
        )
    layout = layout_cls(tensor.data.shape, **layout_kwargs)
    return replace(tensor, storage=Storage(layout.swizzle_data(tensor.data), layout))
