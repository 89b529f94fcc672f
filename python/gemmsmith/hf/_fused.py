"""The calls that take the place of a decoder layer's steps. Dynamo can trace them.

The weights are proven to suit the layer's input. Other values come from the model's own code, so each call checks
those, and gives None if they are not what it takes.
"""

from typing import Any, TypeAlias

import torch

from gemmsmith import _dispatch
from gemmsmith.hf._formulas import recipe_text
from gemmsmith.hf._linears import Layers, extras_of
from gemmsmith.torch._ops.modes import have_symbolic_sizes

Context: TypeAlias = tuple[torch.Tensor, torch.dtype, tuple[Any, bool, int | None], torch.nn.Module, Any]
"""The layer's input; the type of its products; their `precision`, `batch_invariant` and `max_sms`; the layer;
and its `fp8`."""
Results: TypeAlias = tuple[torch.Tensor, ...] | None
# Each call has the `fields` of its recipe, and as `extras` its linear layers if those need more arguments, or else ().


def multiply(context: Context, kind: str, fields: str, dtype: Any, activation: Any, arguments: Any) -> tuple[Any, ...]:
    if context[4] is None:
        return _dispatch.call(recipe_text, (kind, fields, dtype, *activation, *context[2]), arguments)
    fields = f"{fields} fp8={context[4]}" + " dynamic_sizes=1" * have_symbolic_sizes(arguments[:1])
    return _dispatch.call_in_fp8(recipe_text, (kind, fields, dtype, *activation, *context[2]), arguments)


def _is_like(x: Any, like: torch.Tensor, dtype: torch.dtype) -> bool:
    if x is like:
        return True
    is_dense = type(x) is torch.Tensor and x.layout is torch.strided and not x.is_nested
    return is_dense and x.dtype is dtype and x.device == like.device and x.dim() > 0


def _is_stream(context: Context, x: Any, width: int) -> bool:
    return _is_like(x, context[0], context[0].dtype) and x.shape[-1] == width


def _is_input(context: Context, x: Any, width: int) -> bool:
    """Of a linear layer."""
    like = context[0]
    return (_is_like(x, like, context[1]) or _is_like(x, like, like.dtype)) and x.shape[-1] == width


def _is_branch(context: Context, branch: Any, x: torch.Tensor, width: int) -> bool:
    return _is_input(context, branch, width) and branch.shape[:-1] == x.shape[:-1]


def rms_norm(context: Context, x: Any, residual: Any, width: int, norm: Any, fields: str) -> Results:
    if not _is_stream(context, x, width):
        return None
    if residual is not None and not (_is_like(residual, x, x.dtype) and residual.shape == x.shape):
        return None
    return _dispatch.call(recipe_text, ("rms_norm", fields, None, "", False, *context[2]), (x, *norm, residual))[:1]


def _project(
    context: Context, x: Any, arguments: Any, count: int, fields: str, extras: Layers, carries: bool
) -> tuple[Any, ...]:
    """If it `carries`, x is a last result. Its gradient then joins that of the norm without a pass of its own."""
    returns_x = carries and x.requires_grad and torch.is_grad_enabled()
    fields = "returns_x=1 " + fields if returns_x else fields
    # PyTorch does not notice a write to a view that a compiled graph has returned.
    fields = "writable_results=1 " + fields if torch.compiler.is_compiling() else fields
    if extras:
        arguments = *arguments, *[None] * (13 - len(arguments)), *extras_of(context[3], extras, x)
    results = multiply(context, "norm_linear", fields, context[1], ("", False), (x, *arguments))
    return results[: count + 1] if returns_x else (*results[:count], x) if carries else results[:count]


def _is_projected(context: Context, x: Any, width: int, norm: Any) -> bool:
    return _is_input(context, x, width) if norm[0] is None else _is_stream(context, x, width)


def norm_linear(
    context: Context, x: Any, width: int, norm: Any, layers: Any, fields: str, extras: Layers, carries: bool
) -> Results:
    if not _is_projected(context, x, width, norm):
        return None
    return _project(context, x, (*norm, *layers), len(layers) // 2, fields, extras, carries)


def norm_heads(
    context: Context,
    x: Any,
    width: int,
    norm: Any,
    layers: Any,
    tables: Any,
    table_widths: tuple[int, int],
    is_cast: bool,
    head_norms: Any,
    fields: str,
    extras: Layers,
    carries: bool,
) -> Results:
    """`table_widths` are the least and the most. With `is_cast`, tables may be float32 and results are narrowed."""
    if not _is_projected(context, x, width, norm) or x.dim() != 3:
        return None
    (batch, length, _), (cos, sin), like = x.shape, tables, context[0]
    for table in tables:
        is_typed = _is_like(table, like, like.dtype) or (is_cast and _is_like(table, like, torch.float32))
        if not is_typed or table.requires_grad or table.dim() != 3:
            return None
    shape, (least, most) = cos.shape, table_widths
    if shape != sin.shape or shape[1] != length or (shape[0] != 1 and shape[0] != batch):
        return None
    if shape[2] != most and not (least <= shape[2] < most and shape[2] % 2 == 0):
        return None
    if is_cast:
        fields = f"out_dtype={str(context[1]).removeprefix('torch.')} {fields}"
    q, k, v, *others = _project(context, x, (*norm, *layers, cos, sin, *head_norms), 3, fields, extras, carries)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), *others


def mlp(context: Context, x: Any, width: int, activation: Any, layers: Any, fields: str, extras: Layers) -> Results:
    if not _is_input(context, x, width):
        return None
    arguments = (x, *layers, *extras_of(context[3], extras, x)) if extras else (x, *layers)
    return multiply(context, "mlp", fields, None, activation, arguments)[:1]


def norm_mlp(
    context: Context,
    x: Any,
    width: int,
    norm: Any,
    activation: Any,
    layers: Any,
    branch: Any,
    branch_width: int | None,
    fields: str,
    extras: Layers,
) -> Results:
    if not _is_stream(context, x, width):
        return None
    if branch_width is not None and not _is_branch(context, branch[0], x, branch_width):
        return None
    arguments = x, *layers, *norm, *branch
    if extras:
        of_branch = extras_of(context[3], extras[3:], x)
        arguments = *arguments, *extras_of(context[3], extras[:3], x), *of_branch
    return multiply(context, "norm_mlp", fields, context[1], activation, arguments)[:1]


def residual_linear(
    context: Context, x: Any, branch: Any, shape: tuple[int, int], fields: str, extras: Layers
) -> Results:
    if not _is_stream(context, x, shape[0]) or not _is_branch(context, branch[0], x, shape[1]):
        return None
    arguments = (x, *branch, *extras_of(context[3], extras, x)) if extras else (x, *branch)
    return multiply(context, "residual_linear", fields, None, ("", False), arguments)[:1]
