"""The calls that take the place of a decoder layer's steps. Dynamo can trace them.

The weights are proven to suit the layer's input. Other values come from the model's own code, so each call checks
those, and gives None if they are not what it takes.
"""

from typing import Any, TypeAlias

import torch

import gemmsmith as gs
from gemmsmith import _dispatch
from gemmsmith._epilogue.activations import field_of
from gemmsmith.hf._formulas import activation_of
from gemmsmith.torch._ops import modes

Context: TypeAlias = tuple[torch.Tensor, torch.dtype, tuple[Any, bool, int | None]]
"""The layer's input, the type of its products, and their `precision`, `batch_invariant` and `max_sms`."""
Results: TypeAlias = tuple[torch.Tensor, ...] | None

_ADDED = gs.fuse(lambda acc, residual, bias: acc + residual if bias is None else acc + bias + residual)


def _text(kind: str, dtype: Any, adds_one: bool, head_dim: int, formula: str, is_gated: bool, *options: Any) -> str:
    fields = [kind, _dispatch.option_fields(kind, *options), f"adds_one={adds_one:d}"]
    fields += [f"product_dtype={str(dtype).removeprefix('torch.')}"] if dtype else []
    fields += [f"head_dim={head_dim}"] if head_dim else []
    return " ".join([*fields, field_of(activation_of(formula, is_gated), kind)] if formula else fields)


def _is_like(x: Any, like: torch.Tensor, dtype: torch.dtype) -> bool:
    if x is like:
        return True
    return (
        type(x) is torch.Tensor and x.dtype is dtype and modes.is_plain(x) and x.device == like.device and x.dim() > 0
    )


def _is_normable(context: Context, x: Any, weight: torch.Tensor) -> bool:
    return _is_like(x, context[0], context[0].dtype) and x.shape[-1] == weight.shape[0]


def _is_branch(context: Context, branch: Any, x: torch.Tensor, width: int) -> bool:
    like, dtype, _ = context
    is_typed = _is_like(branch, like, dtype) or _is_like(branch, like, like.dtype)
    return is_typed and branch.shape == (*x.shape[:-1], width)


def rms_norm(context: Context, x: Any, weight: Any, epsilon: float, adds_one: bool, residual: Any) -> Results:
    if not _is_normable(context, x, weight):
        return None
    if residual is not None and not (_is_like(residual, x, x.dtype) and residual.shape == x.shape):
        return None
    constants = "rms_norm", None, adds_one, 0, "", False, *context[2]
    return _dispatch.call(_text, constants, (x, weight, epsilon, residual))[:1]


def norm_linear(context: Context, x: Any, weight: Any, epsilon: float, adds_one: bool, layers: Any) -> Results:
    if not _is_normable(context, x, weight):
        return None
    constants = "norm_linear", context[1], adds_one, 0, "", False, *context[2]
    return _dispatch.call(_text, constants, (x, weight, epsilon, *layers))[: len(layers) // 2]


def norm_heads(
    context: Context,
    x: Any,
    weight: Any,
    epsilon: float,
    adds_one: bool,
    layers: Any,
    head_dim: int,
    cos: Any,
    sin: Any,
    head_norms: Any,
) -> Results:
    if not _is_normable(context, x, weight) or x.dim() != 3:
        return None
    batch, length, _ = x.shape
    for table in (cos, sin):
        if not _is_like(table, x, x.dtype) or table.requires_grad:
            return None
        if table.shape != (1, length, head_dim) and table.shape != (batch, length, head_dim):
            return None
    constants = "norm_linear", context[1], adds_one, head_dim, "", False, *context[2]
    q, k, v = _dispatch.call(_text, constants, (x, weight, epsilon, *layers, cos, sin, *head_norms))[:3]
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def norm_mlp(
    context: Context, x: Any, weight: Any, epsilon: float, adds_one: bool, activation: Any, layers: Any, branch: Any
) -> Results:
    if not _is_normable(context, x, weight) or (branch and not _is_branch(context, branch[0], x, branch[1].shape[1])):
        return None
    constants = "norm_mlp", context[1], adds_one, 0, *activation, *context[2]
    return _dispatch.call(_text, constants, (x, *layers, weight, epsilon, *branch))[:1]


def residual_linear(context: Context, x: Any, branch: Any, weight: Any, bias: Any, shape: tuple[int, int]) -> Results:
    like, _, (precision, batch_invariant, max_sms) = context
    if not _is_like(x, like, like.dtype) or x.shape[-1] != shape[0] or not _is_branch(context, branch, x, shape[1]):
        return None
    options = {"precision": precision, "batch_invariant": batch_invariant, "max_sms": max_sms}
    return (_ADDED(branch, weight.mT, x, bias, out_dtype=x.dtype, **options),)
