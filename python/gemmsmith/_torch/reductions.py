"""The derivatives of an epilogue's reductions, which the engine leaves to the caller."""

from collections.abc import Sequence
from typing import Any

import torch

from gemmsmith._torch.shapes import Size


def spread(
    kind: str,
    axes: Sequence[int] | None,
    cotangent: torch.Tensor,
    shape: Sequence[Size],
    operand: torch.Tensor | None,
    initial: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The cotangents of the reduced value, whose shape is `shape`, and of `initial`, before any broadcasting.

    A maximum also needs that value itself, `operand`. Ties share evenly, as in `torch.maximum(v.amax(axes), initial)`.
    """
    dims = sorted({axis % len(shape) for axis in axes}) if axes else list(range(len(shape)))
    kept_shape = [1 if axis in dims else size for axis, size in enumerate(shape)]
    if kind == "sum" or any(shape[axis] == 0 for axis in dims):
        return cotangent.reshape(kept_shape).expand(shape), cotangent

    assert operand is not None
    size = operand.abs() if kind == "absmax" else operand
    greatest = size.amax(dims, keepdim=True)
    to_value, to_initial = cotangent.float(), cotangent
    if initial is not None:
        ours = greatest.view(cotangent.shape)
        share = torch.where(ours == initial, 0.5, (ours < initial).float())
        to_value, to_initial = to_value * (1 - share), to_value * share
    ties = size == greatest
    result = to_value.reshape(kept_shape) / ties.sum(dims, keepdim=True) * ties
    return result * operand.sign() if kind == "absmax" else result, to_initial
