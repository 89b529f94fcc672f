"""The gradients of a product's operands, given the product's own. Every tensor here has two axes or more."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from gemmsmith._options import Options
from gemmsmith._quantized import Quantized
from gemmsmith._torch.arguments import joined
from gemmsmith._torch.shapes import Size, is_one

Multiply: TypeAlias = Callable[..., torch.Tensor]
"""A differentiable product of (a, b), or of (a, b, the name of the result's type)."""


class Layout(NamedTuple):
    """What a gradient has to match, so that autograd can keep it as `.grad` with no copy."""

    shape: Sequence[Size]
    is_column_major: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        return Layout(tensor.shape, is_one(tensor.stride(-2)) and not is_one(tensor.stride(-1)))


class Dense:
    """The gradients of a dense product's operands. Other kinds of product replace some of its steps."""

    def __init__(self, multiply: Multiply, options: Options) -> None:
        self.options = options
        self.multiply = functools.partial(multiply, options=Options(options.precision, options.max_sms))

    def of_a(self, dz: torch.Tensor, b_parts: Sequence[torch.Tensor], axis: int, layout: Layout) -> torch.Tensor:
        return gradient_of_a(self.multiply, dz, b_parts, axis, layout)

    def of_b(self, a: torch.Tensor, dz: torch.Tensor, layout: Layout) -> torch.Tensor:
        return summed_product(self.multiply, a, dz, layout)

    def of_parts(
        self, a: torch.Tensor, dz: torch.Tensor, axis: int, layouts: Sequence[Layout], wanted: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        """The gradient of each wanted part of b. The parts are joined along `axis`."""
        if len(layouts) == 1:
            return [self.of_b(a, dz, layouts[0])]
        pieces = (dz if axis == -1 else a).split_with_sizes([layout.shape[axis] for layout in layouts], -1)
        return [
            (self.of_b(a, piece, layout) if axis == -1 else self.of_b(piece, dz, layout)) if is_wanted else None
            for piece, layout, is_wanted in zip(pieces, layouts, wanted, strict=True)
        ]


def gradient_of_a(
    multiply: Multiply, dz: torch.Tensor, b_parts: Sequence[torch.Tensor], axis: int, layout: Layout
) -> torch.Tensor:
    b_transposed = joined([part.mT for part in b_parts], -3 - axis)
    padded = [1] * (dz.dim() - len(layout.shape)) + list(layout.shape)
    is_shared = any(is_one(own) and not is_one(size) for own, size in zip(padded[:-2], dz.shape[:-2], strict=True))
    if len(b_parts) == 1 and not isinstance(b_transposed, Quantized) and (is_shared or layout.is_column_major):
        return summed_product(multiply, dz.mT, b_transposed, layout)
    if is_shared:  # Folding the batch of two weights, or of one with scales, would copy them.
        return multiply(dz, b_transposed, "float32").sum_to_size(layout.shape).to(dz.dtype)
    da = multiply(dz, b_transposed)
    return da if da.dim() == len(layout.shape) else da.view(layout.shape)


def summed_product(multiply: Multiply, left: torch.Tensor, right: torch.Tensor, layout: Layout) -> torch.Tensor:
    """`left.mT @ right`, summed over the batch axes along which `layout` broadcasts, as one product."""
    if left.dim() > 2 or right.dim() > 2:
        left, right = _fold(left, right, layout.shape[:-2])
    result = multiply(right.mT, left).mT if layout.is_column_major else multiply(left.mT, right)
    return result if result.dim() == len(layout.shape) == 2 else result.view(layout.shape)


def _fold(left: torch.Tensor, right: torch.Tensor, kept_batch: Sequence[Size]) -> tuple[torch.Tensor, torch.Tensor]:
    """Makes the other batch axes part of the rows, which takes no copy if they lead and the tensors are dense."""
    rank = max(left.dim(), right.dim()) - 2
    left, right = (x[(None,) * (rank + 2 - x.dim())] for x in (left, right))
    batch = [right.shape[axis] if is_one(left.shape[axis]) else left.shape[axis] for axis in range(rank)]
    target = [1] * (rank - len(kept_batch)) + list(kept_batch)
    folded = [axis for axis in range(rank) if is_one(target[axis])]
    kept = [axis for axis in range(rank) if axis not in folded]
    rows = math.prod([batch[axis] for axis in folded]) * left.shape[-2]

    def fold(x: torch.Tensor) -> torch.Tensor:
        x = x.expand([batch[axis] if axis in folded else -1 for axis in range(rank + 2)])
        return x.permute(*kept, *folded, -2, -1).reshape(*(x.shape[axis] for axis in kept), rows, x.shape[-1])

    return fold(left), fold(right)
