"""`lora_linear`: a linear layer and its low-rank adapter, as one call."""

from typing import Any

import torch
import torch.nn.functional as F

from gemmsmith import _dispatch
from gemmsmith._dispatch import Precision
from gemmsmith._operands.packed import Packed
from gemmsmith._operands.quantized import Quantized
from gemmsmith._operands.sparse import Sparse24
from gemmsmith.torch._layers.common import is_ordinary
from gemmsmith.torch._layers.linear import linear
from gemmsmith.torch._ops import modes


def _text(*options: Any) -> str:
    return f"lora name=lora_linear {_dispatch.option_fields('lora_linear', *options)}"


def with_dropout(scale: float, dropout: float, x: torch.Tensor, features: int) -> tuple[float, torch.Tensor | None]:
    """A recipe's scale and `keep`, for an input with the leading axes of `x`."""
    if dropout == 0:
        return scale, None
    keep = x.new_empty((*x.shape[:-1], features), dtype=torch.bool).bernoulli_(1 - dropout)
    return scale / (1 - dropout) if dropout < 1 else 0.0, keep


def lora_linear(
    x: torch.Tensor,
    weight: torch.Tensor | Quantized | Packed | Sparse24 | None,
    lora_a: torch.Tensor,
    lora_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
    precision: Precision | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> torch.Tensor:
    """Computes `x @ weight.T + bias + scale * F.dropout(x, dropout) @ lora_a.T @ lora_b.T`, in the type of `x`.

    Args:
        x: (..., in_features).
        weight: (out_features, in_features), in any form that `linear` takes. With None, the term is added to `bias`,
            which is then the result of a layer that has run by itself.
        lora_a: (rank, in_features).
        lora_b: (out_features, rank). Both may be float32 beside a 16-bit `x`. They are then multiplied in its type, and
            get their gradients in float32.
        bias: (out_features,).
        scale: LoRA's alpha / rank.
        dropout: The probability that the adapter does not see an element of `x`. Pass 0 for evaluation.
        precision: As for `linear`.
        batch_invariant: As for `linear`.
        max_sms: As for `linear`.
    """
    if not 0 <= dropout <= 1:
        raise ValueError(f"lora_linear: 'dropout' is {dropout}, but must be a probability from 0 to 1.")
    if not is_ordinary((x, weight, lora_a, lora_b, bias)):
        y: Any = bias
        if weight is not None:
            y = linear(x, weight, bias, precision=precision, batch_invariant=batch_invariant, max_sms=max_sms)
        term = F.linear(F.linear(F.dropout(x.to(lora_a.dtype), dropout), lora_a), lora_b) * scale
        return torch.add(term, y).to(y.dtype)
    scale, keep = with_dropout(scale, dropout, x, x.shape[-1]) if dropout > 0 else (scale, None)
    constants = modes.precision_for(precision, x), batch_invariant, max_sms
    return _dispatch.call(_text, constants, (x, weight, lora_a, lora_b, bias, scale, keep))[0]  # type: ignore[no-any-return]
