"""The derivatives of an epilogue's reductions, which the engine leaves to the caller."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith._per_group import PerGroup
from gemmsmith._torch import operators
from gemmsmith._torch.shapes import Size, is_zero


def live_rows(value: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """`value`, with zeros along its first axis from the last offset on."""
    is_live = torch.arange(value.shape[0], device=value.device) < offsets[-1:]
    return torch.where(is_live.view(-1, *[1] * (value.dim() - 1)), value, 0)


def in_own_group(value: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """A matrix for each group, which has that group's rows of `value`, and zeros for the others."""
    rows, bounds = torch.arange(value.shape[0], device=value.device).unsqueeze(-1), offsets.view(-1, 1, 1)
    return torch.where((bounds[:-1] <= rows) & (rows < bounds[1:]), value, 0)


class Axes:
    """Moves between the `shape` of a value and the `kept_shape` of its reduction."""

    def __init__(self, shape: Sequence[Size], axes: Sequence[int] | None, per_group: bool) -> None:
        counted = range(len(shape) - 2 if per_group else 0, len(shape))
        self.shape = shape
        self.dims = sorted({counted[axis] for axis in axes}) if axes else list(counted)
        self.kept_shape = [1 if axis in self.dims else size for axis, size in enumerate(shape)]

    def reduce(self, kind: str, value: torch.Tensor) -> torch.Tensor:
        """The sum or the greatest of `value`, which for an absmax is already absolute."""
        if kind != "sum" and any(is_zero(self.shape[axis]) for axis in self.dims):
            return value.new_full(self.kept_shape, -math.inf if kind == "amax" else 0)
        return value.sum(self.dims, keepdim=True) if kind == "sum" else value.amax(self.dims, keepdim=True)

    def expand(self, reduced: torch.Tensor) -> torch.Tensor:
        return reduced.reshape(self.kept_shape).expand(self.shape)

    def written(self, reduced: torch.Tensor) -> torch.Tensor:
        """`reduced`, with zeros where the reduction gives no result."""
        return reduced


class RaggedAxes(Axes):
    """The same for ragged rows. `run` takes an epilogue, its columns, its inputs and the type of its output."""

    def __init__(
        self,
        shape: Sequence[Size],
        axes: Sequence[int] | None,
        per_group: bool,
        offsets: torch.Tensor,
        run: Callable[..., tuple[torch.Tensor, ...]],
    ) -> None:
        super().__init__(shape, axes, per_group)
        self._per_group, self._offsets, self._run = per_group, offsets, run
        if per_group:
            self.kept_shape.insert(0, offsets.shape[0] - 1)

    def _apply(self, text: str, x: Any) -> torch.Tensor:
        return self._run(operators.parse(text, "reduction_backward"), self.shape[1], (x,), "float32")[0]

    def reduce(self, kind: str, value: torch.Tensor) -> torch.Tensor:
        axis = "" if len(self.dims) == 2 else f"axis={self.dims[0]}, "
        return self._apply(f"{kind}(acc + x, {axis}keepdims=True, per_group={self._per_group})", value)

    def expand(self, reduced: torch.Tensor) -> torch.Tensor:
        if not self._per_group:
            return super().expand(reduced)
        return self._apply("acc + x", PerGroup(reduced.reshape(self.kept_shape)))

    def written(self, reduced: torch.Tensor) -> torch.Tensor:
        return reduced if 0 in self.dims else live_rows(reduced, self._offsets)


def spread(
    kind: str, over: Axes, cotangent: torch.Tensor, operand: torch.Tensor | None, initial: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """The cotangents of the reduced value and of `initial`, before any broadcasting.

    A maximum also needs that value itself, `operand`. Ties share evenly, as in `torch.maximum(v.amax(axes), initial)`.
    """
    if kind == "sum":
        return over.expand(cotangent), cotangent

    assert operand is not None
    size = operand.abs() if kind == "absmax" else operand
    greatest = over.reduce(kind, size)
    to_value, to_initial = cotangent.float(), cotangent
    if initial is not None:
        ours = greatest.view(cotangent.shape)
        share = torch.where(ours == initial, 0.5, (ours < initial).float())
        to_value, to_initial = to_value * (1 - share), to_value * share
    ties = size == over.expand(greatest)
    # An empty group has no ties to share among. Nor has a NaN, which must spread.
    count = over.reduce("sum", ties).maximum(~greatest.isnan())
    result = over.expand(to_value.reshape(over.kept_shape) / count) * ties
    return result * operand.sign() if kind == "absmax" else result, to_initial
