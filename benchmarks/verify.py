"""Checks a contender's results before it is timed."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from timing import ArgumentSet, Contender

# A few roundings to the output's type, since a peer may round an intermediate too. For fp32 the sum's error dominates.
TOLERANCES = {torch.bfloat16: 2.0**-6, torch.float16: 2.0**-9, torch.float32: 2.0**-15}
# Both operands are rounded or cut to 10 fraction bits.
TF32_TOLERANCE = 2.0**-8
# Against operands that were not rounded to e4m3's 3 fraction bits.
FP8_TOLERANCE = 2.0**-3


class WrongResultError(Exception):
    pass


def wrong_elements(result: torch.Tensor, right: torch.Tensor) -> int:
    return _count_wrong((result - right).abs(), right.abs(), TOLERANCES[result.dtype])


def wrong_in_tf32(result: torch.Tensor, right: torch.Tensor) -> int:
    return _count_wrong((result - right).abs(), right.abs(), TF32_TOLERANCE)


def wrong_rows(result: torch.Tensor, right: torch.Tensor, tolerance: float = TOLERANCES[torch.bfloat16]) -> int:
    """For a chain of products with bf16 between them, where one element's error has no tight bound but a row's has."""
    rows = _count_wrong((result - right).norm(dim=-1), right.norm(dim=-1), tolerance)
    return rows * right.shape[-1]


def wrong_rows_in_fp8(result: torch.Tensor, right: torch.Tensor) -> int:
    return wrong_rows(result, right, FP8_TOLERANCE)


def _count_wrong(errors: torch.Tensor, sizes: torch.Tensor, tolerance: float) -> int:
    return int((~(errors <= tolerance * (sizes + sizes.square().mean().sqrt()))).sum())


def verify(
    contenders: Mapping[str, Contender],
    arguments: ArgumentSet,
    expected: Any,
    out: torch.Tensor | None = None,
    *,
    count_wrong: Callable[[torch.Tensor, torch.Tensor], int] = wrong_elements,
) -> None:
    """Compare each contender's tensor, or tuple of tensors, with `expected`. `out` is filled with NaN before each."""
    for name, contender in contenders.items():
        if out is not None:
            out.fill_(torch.nan)
        for index, (result, right) in enumerate(zip(_tuple(contender(*arguments)), _tuple(expected), strict=True)):
            if result.shape != right.shape:
                raise WrongResultError(f"{name}: output {index} is {tuple(result.shape)}, not {tuple(right.shape)}")
            if wrong := count_wrong(result, right):
                raise WrongResultError(f"{name}: {wrong} of the {right.numel()} elements of output {index} are wrong")


def _tuple(results: Any) -> tuple[torch.Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)
