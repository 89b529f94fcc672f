"""`route`, `sort_by_expert` and `combine` as PyTorch operators, with their gradients. Dynamo can trace the entries."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith import _native
from gemmsmith._options import DEFAULTS
from gemmsmith._torch import autograd, operators
from gemmsmith._torch.gather import gathered, scattered
from gemmsmith._torch.shapes import type_name

_ROW_DOTS = _native.Epilogue.parse(b"inputs left, right\nreturn sum(left * right, axis=-1)", "combine")


def takes_operator(name: str, tensors: Sequence[Any], out: Any = None) -> bool:
    """Whether a call's tensors are all PyTorch's. It refuses what PyTorch could not follow."""
    if not torch.compiler.is_dynamo_compiling():
        if torch._C._get_tracing_state():
            raise RuntimeError(f"{name}: torch.jit.trace cannot record this call. Use torch.export.")
        autograd.refuse_tangents(name, (*tensors, out))
    if out is not None:
        autograd.refuse_out(name, tensors, out)
    return all(isinstance(x, torch.Tensor) for x in (*tensors, out) if x is not None) and tensors[0] is not None


def computed(name: str, result: Any) -> Any:
    """The engine's result for a call with other frameworks' tensors in it."""
    if result is None:
        raise TypeError(
            f"{name}: an argument requires grad, so all the others must be PyTorch tensors. "
            "Convert them with torch.from_dlpack, or make the call under torch.no_grad()."
        )
    return result


def dtype_for(name: str, out: torch.Tensor | None, dtype: str | None) -> str | None:
    if out is not None and dtype not in (None, type_name(out)):
        raise TypeError(f"{name}: 'out' is {type_name(out)}, but 'out_dtype' asks for {dtype}. Leave 'out_dtype' out.")
    return dtype if out is None else type_name(out)


def stored(name: str, result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """In a graph, `out` gets a copy."""
    if out is not None and out.shape != result.shape:
        raise ValueError(f"{name}: 'out' is {out.shape}, but the result is {result.shape}. Pass that shape.")
    return result if out is None else out.copy_(result)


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


def _save_route(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    logits, _, softmax, renormalize = inputs
    ctx.softmax = "after" if softmax == "before" and renormalize else softmax
    ctx.renormalize, ctx.shape, ctx.dtype = renormalize, logits.shape, logits.dtype
    reads_logits = ctx.softmax == "before" or (ctx.softmax == "none" and renormalize)
    ctx.save_for_backward(*output, logits if reads_logits else None)


def _route_gradient(ctx: Any, _: Any, d_weights: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
    ids, weights, logits = ctx.saved_tensors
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
    d_logits = chosen.new_zeros(ctx.shape).scatter(-1, ids, chosen)
    if ctx.softmax == "before":
        d_logits = d_logits - logits.softmax(-1, dtype=torch.float32) * mean
    return d_logits.to(ctx.dtype), None, None, None


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    y_rows, rows, weights, *_ = inputs
    ctx.count, ctx.dtype = y_rows.shape[0], y_rows.dtype
    ctx.save_for_backward(y_rows if weights is not None and weights.requires_grad else None, rows, weights)


def _combine_gradient(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
    y_rows, rows, weights = ctx.saved_tensors
    (tokens, top_k), width = rows.shape, dy.shape[1]
    d_rows = d_weights = None
    if ctx.needs_input_grad[0]:
        terms = dy.unsqueeze(1).expand(tokens, top_k, width)
        terms = terms.float() if weights is None else terms * weights.float().unsqueeze(-1)
        d_rows = scattered(terms.flatten(0, 1), rows.flatten(), ctx.count).to(ctx.dtype)
    if y_rows is not None:
        chosen = gathered(y_rows, rows.flatten()).view(tokens, top_k, width)
        a, b = (dy.new_empty(shape, dtype=torch.bfloat16) for shape in ((tokens, top_k, 0), (0, width)))
        (dots,) = autograd.product(_ROW_DOTS, a, b, (chosen, dy.unsqueeze(1)), None, DEFAULTS)
        d_weights = torch.where((rows >= 0) & (rows < ctx.count), dots, 0).to(weights.dtype)
    return d_rows, None, d_weights, None, None


def _define(schema: str, compute: Callable[..., Any], fake: Callable[..., Any]) -> str:
    def without_gradients(*arguments: Any) -> Any:
        with torch.no_grad():  # A caller may exclude autograd from dispatch, and yet leave grad mode on.
            return compute(*arguments)

    name = operators.LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
    operators.LIBRARY.impl(name, without_gradients, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmsmith::{name}", fake, lib=operators.LIBRARY)
    return f"gemmsmith::{name}"


_define(
    "sort_by_expert(Tensor ids, int num_experts) -> (Tensor, Tensor, Tensor, Tensor)",
    _native.sort_by_expert,
    _fake_sort,
)
torch.library.register_autograd(
    _define(
        "route(Tensor logits, int top_k, str softmax, bool renormalize) -> (Tensor, Tensor)", _native.route, _fake_route
    ),
    _route_gradient,
    setup_context=_save_route,
    lib=operators.LIBRARY,
)
torch.library.register_autograd(
    _define(
        "combine(Tensor y_rows, Tensor rows, Tensor? weights, str? dtype, int? max_sms) -> Tensor",
        _combine,
        _fake_combine,
    ),
    _combine_gradient,
    setup_context=_save_combine,
    lib=operators.LIBRARY,
)
