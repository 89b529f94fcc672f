"""`route`, `sort_by_expert` and `combine` as PyTorch operators, with their gradients. Dynamo can trace the entries."""

from typing import Any

import torch

from gemmsmith import _native
from gemmsmith._options import DEFAULTS
from gemmsmith._torch import autograd, operators
from gemmsmith._torch.calls import computed, dtype_for, stored, takes_operator
from gemmsmith._torch.gather import sorted_targets, summed_runs
from gemmsmith._torch.operators import define
from gemmsmith._torch.shapes import type_name

_ROW_DOTS = _native.Epilogue.parse(b"inputs left, right\nreturn sum(left * right, axis=-1)", "combine")


def route(logits: Any, top_k: int, softmax: str, renormalize: bool) -> Any:
    run = torch.ops.gemmsmith.route.default if takes_operator("route", [logits]) else _native.route
    return run(logits, top_k, softmax, renormalize)


def sort_by_expert(ids: Any, num_experts: int) -> Any:
    if not takes_operator("sort_by_expert", [ids]):
        return _native.sort_by_expert(ids, num_experts)
    return torch.ops.gemmsmith.sort_by_expert.default(ids, num_experts)


def combine(y_rows: Any, rows: Any, weights: Any, out: Any, dtype: str | None) -> Any:
    is_torch = takes_operator("combine", [y_rows, rows, weights], out) and rows is not None
    if is_torch and (out is None or torch.compiler.is_dynamo_compiling() or operators.is_traced()):
        result = torch.ops.gemmsmith.combine.default(y_rows, rows, weights, dtype_for("combine", out, dtype), None)
        return stored("combine", result, out)
    return computed("combine", _native.combine(y_rows, rows, weights, out, dtype, None))[0]


def _combine(y_rows: Any, rows: Any, weights: Any, dtype: str | None, max_sms: int | None) -> torch.Tensor:
    return computed("combine", _native.combine(y_rows, rows, weights, None, dtype, max_sms))[0]  # type: ignore[no-any-return]


def launch_sort(ids: torch.Tensor, num_experts: int) -> Any:
    """This and `launch_combine` are not differentiable, and go past the dispatcher unless they are traced."""
    run = torch.ops.gemmsmith.sort_by_expert.default if operators.is_traced() else _native.sort_by_expert
    return run(ids, num_experts)


def launch_combine(y_rows: Any, rows: Any, weights: Any, dtype: str | None, max_sms: int | None) -> torch.Tensor:
    run = torch.ops.gemmsmith.combine.default if operators.is_traced() else _combine
    return run(y_rows, rows, weights, dtype, max_sms)


def _fake_route(logits: torch.Tensor, top_k: int, *_: Any) -> tuple[torch.Tensor, ...]:
    return tuple(logits.new_empty((*logits.shape[:-1], top_k), dtype=dtype) for dtype in (torch.int32, torch.float32))


def _fake_sort(ids: torch.Tensor, num_experts: int) -> tuple[torch.Tensor, ...]:
    shapes = (num_experts + 1,), (ids.numel(),), (ids.numel(),), ids.shape
    return tuple(ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _fake_combine(y_rows: torch.Tensor, rows: torch.Tensor, _: Any, dtype: str | None, __: Any) -> torch.Tensor:
    return y_rows.new_empty((*rows.shape[:-1], *y_rows.shape[-1:]), dtype=getattr(torch, dtype or type_name(y_rows)))


def _save_route(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    # Callers edit ids and weights in place, so the backward pass chooses them again.
    logits, ctx.top_k, softmax, ctx.renormalize = inputs
    ctx.softmax = "after" if softmax == "before" and ctx.renormalize else softmax
    ctx.save_for_backward(logits)


def _route_gradient(ctx: Any, _: Any, d_weights: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
    (logits,) = ctx.saved_tensors
    ids, weights = torch.ops.gemmsmith.route.default(logits, ctx.top_k, ctx.softmax, ctx.renormalize)
    ids = ids.long()
    mean = (weights * d_weights).sum(-1, keepdim=True)
    if ctx.softmax == "after":
        chosen = weights * (d_weights - mean)
    elif ctx.softmax == "before":
        chosen = weights * d_weights
    elif ctx.renormalize:
        chosen = (d_weights - mean) / logits.gather(-1, ids).float().sum(-1, keepdim=True)
    else:
        chosen = d_weights
    d_logits = chosen.new_zeros(logits.shape).scatter(-1, ids, chosen)
    if ctx.softmax == "before":
        d_logits = d_logits - logits.softmax(-1, dtype=torch.float32) * mean
    return d_logits.to(logits.dtype), None, None, None


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    y_rows, rows, weights, *_ = inputs
    ctx.count, ctx.dtype = y_rows.shape[0], y_rows.dtype
    ctx.save_for_backward(y_rows if weights is not None and weights.requires_grad else None, rows, weights)


def _rows_gradient(ctx: Any, dy: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    targets, slots = sorted_targets(rows.flatten(), ctx.count)
    tokens = torch.where(targets < ctx.count, slots // rows.shape[-1], -1).unsqueeze(1)
    factors = None if weights is None else weights.flatten()[slots].unsqueeze(1)

    def sums(columns: torch.Tensor) -> torch.Tensor:
        terms = torch.ops.gemmsmith.combine.default(columns, tokens, factors, "float32", None)
        return summed_runs(terms, targets, ctx.count).to(ctx.dtype)

    # Terms and sums in float32 take four times the memory of 16-bit rows, so a quarter of them exists at a time.
    quarter = (dy.shape[-1] + 31) // 32 * 8
    return torch.cat([sums(columns) for columns in torch.split(dy.unsqueeze(0).flatten(0, -2), quarter, 1)], 1)


def _weights_gradient(ctx: Any, dy: torch.Tensor, rows: torch.Tensor, y_rows: torch.Tensor) -> torch.Tensor:
    chosen = torch.ops.gemmsmith.combine.default(y_rows, rows.unsqueeze(-1), None, None, None)
    a, b = (dy.new_empty(shape, dtype=torch.bfloat16) for shape in ((*rows.shape, 0), (0, dy.shape[-1])))
    (dots,) = autograd.product(_ROW_DOTS, a, b, (chosen, dy.unsqueeze(-2)), None, DEFAULTS)
    return torch.where((rows >= 0) & (rows < ctx.count), dots, 0)


def _combine_gradient(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
    y_rows, rows, weights = ctx.saved_tensors
    d_weights = None if y_rows is None else _weights_gradient(ctx, dy, rows, y_rows).to(weights.dtype)
    return _rows_gradient(ctx, dy, rows, weights) if ctx.needs_input_grad[0] else None, None, d_weights, None, None


define(
    "sort_by_expert(Tensor ids, int num_experts) -> (Tensor, Tensor, Tensor, Tensor)",
    _native.sort_by_expert,
    _fake_sort,
)
torch.library.register_autograd(
    define(
        "route(Tensor logits, int top_k, str softmax, bool renormalize) -> (Tensor, Tensor)", _native.route, _fake_route
    ),
    _route_gradient,
    setup_context=_save_route,
    lib=operators.LIBRARY,
)
torch.library.register_autograd(
    define(
        "combine(Tensor y_rows, Tensor rows, Tensor? weights, str? dtype, int? max_sms) -> Tensor",
        _combine,
        _fake_combine,
    ),
    _combine_gradient,
    setup_context=_save_combine,
    lib=operators.LIBRARY,
)
