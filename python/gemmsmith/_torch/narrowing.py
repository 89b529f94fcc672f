"""Brings a float32 gradient into a product's type. float16 has too little range, so there it goes with a scale."""

from collections.abc import Callable
from typing import Any

import torch

from gemmsmith._options import Options
from gemmsmith._torch import operators

_LARGEST = "absmax(where(abs(x) < inf, x, 0.0))"
_EXPONENT_BITS = 0x7F800000


def narrowed(
    product: Callable[..., Any], x: Any, dtype: torch.dtype, options: Options, largest: torch.Tensor | None = None
) -> tuple[Any, torch.Tensor | None]:
    """Values of `dtype`, and a power of two to multiply them by, or None. Only rows within `options.offsets` count.

    `largest` is the greatest finite magnitude in `x`, if that is known.
    """
    if x is None or x.dtype == dtype or dtype != torch.float16:
        return x if x is None else x.to(dtype), None
    options = Options(max_sms=options.max_sms, offsets=options.offsets, guards_offsets=options.guards_offsets)
    groups = () if options.offsets is None else (options.offsets.shape[0] - 1,)
    a, b = (x.new_empty(shape, dtype=dtype) for shape in ((*x.shape[:-1], 0), (*groups, 0, x.shape[-1])))
    if largest is None:
        (largest,) = product(operators.parse(_LARGEST, "backward"), a, b, (x.detach(),), None, options)
    scale = (largest.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp(min=2.0**-100) * 2.0**-14
    return product(operators.parse("x * factor", "backward"), a, b, (x, 1 / scale), "float16", options)[0], scale
