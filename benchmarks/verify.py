"""Checks a contender's results before it is timed."""

from collections.abc import Mapping
from typing import Any

import torch
from timing import ArgumentSet, Contender

# A few roundings to the output's type, since a peer may round an intermediate too. For fp32 the sum's error dominates.
TOLERANCES = {torch.bfloat16: 2.0**-6, torch.float16: 2.0**-9, torch.float32: 2.0**-15}


class WrongResultError(Exception):
    pass


def verify(
    contenders: Mapping[str, Contender], arguments: ArgumentSet, expected: Any, out: torch.Tensor | None = None
) -> None:
    """Compare each contender's tensor, or tuple of tensors, with `expected`. `out` is filled with NaN before each."""
    for name, contender in contenders.items():
        if out is not None:
            out.fill_(torch.nan)
        for index, (result, right) in enumerate(zip(_tuple(contender(*arguments)), _tuple(expected), strict=True)):
            if result.shape != right.shape:
                raise WrongResultError(f"{name}: output {index} is {tuple(result.shape)}, not {tuple(right.shape)}")
            allowed = TOLERANCES[result.dtype] * (right.abs() + right.square().mean().sqrt())
            if wrong := int((~((result - right).abs() <= allowed)).sum()):
                raise WrongResultError(f"{name}: {wrong} of the {right.numel()} elements of output {index} are wrong")


def _tuple(results: Any) -> tuple[torch.Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)
