"""Descriptions of tensors that have one float32 scale."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

__all__ = [
    "MAX_FINITE_FLOAT8E4B8",
    "MAX_FINITE_FLOAT8E4NV",
    "MAX_FINITE_FLOAT8E5",
    "BaseFlexData",
    "InFlexData",
    "OutFlexData",
]

MAX_FINITE_FLOAT8E4B8 = torch.finfo(torch.float8_e4m3fnuz).max
MAX_FINITE_FLOAT8E4NV = torch.finfo(torch.float8_e4m3fn).max
MAX_FINITE_FLOAT8E5 = torch.finfo(torch.float8_e5m2).max


@dataclass(frozen=True)
class BaseFlexData:
    """`dtype` says what a tensor of single bytes really holds."""

    dtype: torch.dtype | None = None

    def view(self, x: Tensor) -> Tensor:
        """The memory of `x` as `dtype`."""
        return x.view(self.dtype or x.dtype)

    def reinterpret(self, x: Tensor) -> Tensor:
        """Like `view`, but leaves elements of several bytes as they are."""
        return self.view(x) if x.element_size() == 1 else x


@dataclass(frozen=True)
class InFlexData(BaseFlexData):
    """An operand whose real values are the stored ones times `scale`."""

    scale: Tensor | None = None

    @property
    def is_per_batch(self) -> bool:
        """Whether each expert, or each product of a batch, has a scale of its own."""
        return self.scale is not None and self.scale.numel() > 1


@dataclass(frozen=True)
class OutFlexData(BaseFlexData):
    """A result that is divided by `expected_scale`, and that reports the scale which would have fitted."""

    expected_scale: Tensor | None = None
    actual_scale: Tensor | None = None
    checksum_scale: Tensor | None = None

    def __iter__(self) -> Iterator[Tensor | None]:
        return iter((self.expected_scale, self.actual_scale, self.checksum_scale))
