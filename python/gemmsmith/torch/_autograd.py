"""Gives the results of any recipe their gradients, by saving what it names and calling its backward recipe.

A backward pass is a recipe too, and what a forward pass keeps are results of it, so derivatives of any order follow.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack

from gemmsmith import _native
from gemmsmith.torch._ops import fp8_cache, modes, operators
from gemmsmith.torch._ops.operators import NAMES

_functorch: Any = torch._C._functorch
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_is_transformed = torch._C._are_functorch_transforms_active
_MOST_LEGACY_LEVELS = 64


def run(recipe: _native.Recipe, forms: str, leaves: Sequence[Any], out: Any = None, sinks: Sequence[Any] = ()) -> Any:
    """`sinks` has for each leaf None, or a function that gives the tensor to add its gradient to."""
    if modes.is_traced() or any(map(modes.is_abstract, leaves)):
        packed = operators.pack(recipe.text, leaves, [sink and sink() for sink in sinks])
        call = functools.partial(operators.call, recipe.kind, recipe.text, forms, packed, out)
        return operators.launched(call, recipe, forms, leaves, out)[1]
    wanted = _wanted(recipe, leaves)
    with modes.profiled(operators.name_of(recipe.kind), leaves):
        work, results = _native.launch(recipe.training(wanted) if wanted else recipe, forms, leaves, out)
    return attach(work, leaves, results, sinks) if wanted else results


def attach(work: _native.Work, leaves: Sequence[Any], results: Any, sinks: Any = (), sketches: Any = None) -> Any:
    """The work has run already, so the GPU does not wait for autograd's bookkeeping.

    `sketches` take the place of the work's own, whose sizes cannot be symbols. With them the kept results stay.
    """
    apply: Any = _Attach.apply if _is_transformed() else _apply_unchecked
    results = apply((work, results, sinks, sketches), *leaves)
    return results[:-kept] if sketches is None and (kept := work.kept) else results


def _wanted(recipe: _native.Recipe, leaves: Sequence[Any]) -> list[bool]:
    """Empty if no leaf needs a gradient."""
    if not torch.is_grad_enabled() or not recipe.has_backward:
        return []
    flags = [isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves]
    return flags if any(flags) else []


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *leaves: Any) -> Any:
        work, results, ctx.sinks, ctx.sketches = call
        ctx.work = work
        saved = work.saved_among(leaves, results)
        # Later calls write to a cache, and a checkpoint may compute this call again with none.
        ctx.cache = leaves[-1] if leaves[-1] is not None and fp8_cache.is_cache(leaves[-1]) else None
        ctx.save_for_backward(*saved if ctx.cache is None else [x for x in saved if x is not ctx.cache])
        ctx.set_materialize_grads(False)
        if frozen := work.frozen:
            ctx.mark_non_differentiable(*[results[i] for i in frozen])
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        # Of the other tensors, the backward pass needs only the shapes and types.
        known, positions = list(ctx.sketches or ctx.work.sketches), ctx.work.saved
        if ctx.cache is not None:
            last = len(known) - len(cotangents) - 1
            known[last], positions = ctx.cache, [x for x in positions if x != last]
        for position, tensor in zip(positions, ctx.saved_tensors, strict=True):
            known[position] = tensor
        ctx.is_shared = torch.is_grad_enabled() or getattr(ctx, "is_shared", False)
        return None, *_gradients(ctx.work, known, cotangents, ctx.sinks, _is_last_use(ctx))


def _is_last_use(ctx: Any) -> bool:
    """A pass that made a graph has saved the same tensors again, and a hook may give them to others too."""
    if ctx.is_shared or keeps_graph() or not ctx.work.kept:
        return False
    return not any(getattr(saved, "unpack_hook", True) for saved in ctx._raw_saved_tensors)


# `Function.apply` spends several microseconds on torch.func, which is refused in any case.
_apply_unchecked = super(torch.autograd.Function, _Attach).apply


def _gradients(work: _native.Work, known: list[Any], cotangents: Any, sinks: Sequence[Any], is_last_use: bool) -> Any:
    given = [x for x in cotangents if x is not None]
    if not given:
        return (None,) * (len(known) - len(cotangents))
    if any(map(_is_batched, given)):
        return _one_by_one(work, known, cotangents, sinks)
    leaves = [*known, *cotangents]
    is_plain = not torch.is_grad_enabled() and not modes.is_watched() and not modes.is_abstract(given[0])
    if is_plain and not sinks:
        return _native.launch(work.backward_recipe((), is_last_use), work.forms, leaves, None)[1]
    out = [sink() if callable(sink) else sink for sink in sinks] or None
    # A traced backward pass may be run any number of times.
    consumes = is_last_use and not modes.is_traced() and (given[0].is_meta or not modes.is_abstract(given[0]))
    # The gradients of a gradient go to the same sinks.
    later = [*sinks, *[None] * (len(leaves) - len(sinks))] if sinks and torch.is_grad_enabled() else ()
    gradients = run(work.backward_recipe([x is not None for x in sinks], consumes), work.forms, leaves, out, later)
    return [x if sink is None else None for x, sink in zip(gradients, sinks, strict=True)] if sinks else gradients


def _is_batched(cotangent: torch.Tensor) -> bool:
    """As under `is_grads_batched`, or a `vmap` of the backward pass alone."""
    return bool(_functorch.is_legacy_batchedtensor(cotangent) or _functorch.is_batchedtensor(cotangent))


def _one_by_one(work: _native.Work, known: list[Any], cotangents: Any, sinks: Sequence[Any]) -> Any:
    batched = [x for x in cotangents if x is not None and _is_batched(x)]
    first = max(batched, key=_functorch.maybe_get_level)
    level, vmap = _functorch.maybe_get_level(first), _functorch
    outside: Any = temporarily_pop_interpreter_stack
    if _functorch.is_legacy_batchedtensor(first):  # It does not tell its levels. At any other it gets the size given.
        vmap, outside = torch, contextlib.nullcontext
        level = next(i for i in range(_MOST_LEGACY_LEVELS, 0, -1) if len(torch._remove_batch_dim(first, i, 0, 0)))
    count = len(vmap._remove_batch_dim(first, level, 0, 0))
    stacks = [x if x is None else vmap._remove_batch_dim(x, level, count, 0) for x in cotangents]
    with outside():
        each = [_gradients(work, known, [x if x is None else x[i] for x in stacks], sinks, False) for i in range(count)]
        gradients = [None if parts[0] is None else torch.stack(parts) for parts in zip(*each, strict=True)]
    return [x if x is None else vmap._add_batch_dim(x, 0, level) for x in gradients]


def _below_autograd(operator: Any, keys: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _differentiable(operator: Any, keys: Any, text: str, forms: str, *others: Any) -> Any:
    """An exported graph can be trained only if the operator itself is differentiable."""
    recipe, (leaves, sinks) = operators.recipe_in(text), operators.unpack(*others[:4])
    modes.refuse_tangents(recipe.name, leaves)
    if not (wanted := _wanted(recipe, leaves)):
        return _below_autograd(operator, keys, text, forms, *others)
    training = recipe.training(wanted)
    call = functools.partial(_below_autograd, operator, keys, training.text, forms, *operators.pack(text, leaves))
    work, results = operators.launched(call, training, forms, leaves)
    sketches = [(x.shape, NAMES[x.dtype]) if isinstance(x, torch.Tensor) else x for x in (*leaves, *results)]
    results = attach(work, leaves, results, sinks, sketches)
    return operators.chosen(results if recipe.is_training else results[: len(results) - work.kept], others[4])


def _checked_into(keys: Any, text: str, forms: str, *others: Any) -> None:
    recipe, (leaves, _) = operators.recipe_in(text), operators.unpack(*others[:4])
    modes.refuse_out(recipe.name, (*(leaves if recipe.has_backward else ()), *others[5]))
    modes.refuse_tangents(recipe.name, (*leaves, *others[5]))
    _below_autograd(operators.INTO, keys, text, forms, *others)


for _operator in operators.FUNCTIONAL:
    operators.LIBRARY.impl(_operator, functools.partial(_differentiable, _operator), "Autograd", with_keyset=True)
operators.LIBRARY.impl(operators.INTO, _checked_into, "Autograd", with_keyset=True)
