"""`linear_cross_entropy`: a model's head and its loss, with no tensor of all the logits."""

import numbers
from typing import Any, Literal

import torch

from gemmsmith import _dispatch
from gemmsmith._dispatch import Precision
from gemmsmith._operands.packed import Packed
from gemmsmith._operands.quantized import Quantized
from gemmsmith._operands.sparse import Sparse24
from gemmsmith.torch._layers.common import is_ordinary
from gemmsmith.torch._layers.linear import linear
from gemmsmith.torch._ops import modes

_NAME = "linear_cross_entropy"


def _number_field(name: str, value: Any, kind: type) -> str:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if kind is int else numbers.Real):
        raise TypeError(f"{_NAME}: '{name}' is {value!r}, but must be {'an integer' if kind is int else 'a number'}.")
    return f"{name}={kind(value)!r}"


def _text(
    is_dynamic: bool, reduction: Any, ignore_index: Any, smoothing: Any, softcap: Any, chunk_tokens: Any, *options: Any
) -> str:
    fields = [
        _dispatch.option_fields(_NAME, *options),
        f"dynamic_sizes={is_dynamic:d}",
        f"reduction={_dispatch.word(str(reduction))}",
        _number_field("ignore_index", ignore_index, int),
        _number_field("label_smoothing", smoothing, float),
    ]
    if softcap is not None:
        fields.append(_number_field("softcap", softcap, float))
    if chunk_tokens is not None:
        fields.append(_number_field("chunk_tokens", chunk_tokens, int))
    return " ".join([_NAME, *fields])


def linear_cross_entropy(
    x: torch.Tensor,
    weight: torch.Tensor | Quantized | Packed | Sparse24,
    target: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    chunk_tokens: int | None = None,
    precision: Precision | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> torch.Tensor:
    """Computes `F.cross_entropy(F.linear(x, weight, bias).float(), target, ...)`, over the last axis of the logits.

    Only one chunk of tokens has logits at a time, in x's type, and none are stored if no gradient is wanted.

    Args:
        x: (..., in_features).
        weight: (classes, in_features). A `gs.Quantized`, `gs.pack(w.T).T` or `gs.sparse24(w.T).T` is frozen, and
            passes gradients on.
        target: (...), of int64 or int32. One that is neither a class nor `ignore_index` makes its loss NaN.
        bias: (classes,).
        ignore_index: With `reduction` and `label_smoothing`, as for `F.cross_entropy`.
        softcap: The logits become `softcap * tanh(logits / softcap)`.
        chunk_tokens: How many tokens a chunk has, up to 256 chunks. Fewer take less memory, and more launches.
        precision: With `batch_invariant` and `max_sms`, as for `linear`.

    Returns:
        The loss in float32. For `reduction="none"` it has the shape of `target`.
    """
    arguments = x, weight, target, bias
    if not is_ordinary(arguments):
        z = linear(x, weight, bias, precision=precision, batch_invariant=batch_invariant, max_sms=max_sms).float()
        z = z if softcap is None else softcap * torch.tanh(z / softcap)
        loss = torch.nn.functional.cross_entropy(
            z.reshape(-1, z.shape[-1]),
            target.reshape(-1).long(),
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
        return loss.reshape(target.shape) if reduction == "none" else loss
    options = modes.precision_for(precision, x), batch_invariant, max_sms
    constants = (
        modes.have_symbolic_sizes((x, weight)),
        reduction,
        ignore_index,
        label_smoothing,
        softcap,
        chunk_tokens,
        *options,
    )
    return _dispatch.call(_text, constants, arguments)[0]  # type: ignore[no-any-return]
