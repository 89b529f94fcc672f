"""The derivatives of an epilogue's reductions, which JAX finds from a plain statement of each."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gemmsmith._per_group import PerGroup


def summed_to(value: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The transpose of broadcasting."""
    padded = (1,) * (value.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != value.shape[axis]]
    return (value.sum(axes, dtype=jnp.float32) if axes else value).reshape(shape)


def _groups(rows: int, offsets: jax.Array) -> jax.Array:
    """Of each row. Those past the last offset are in one more."""
    return jnp.searchsorted(offsets[1:], jnp.arange(rows), side="right")


def live_rows(value: jax.Array, offsets: jax.Array, fill: float = 0) -> jax.Array:
    is_live = jnp.arange(len(value)) < offsets[-1]
    return jnp.where(is_live.reshape(-1, *[1] * (value.ndim - 1)), value, fill)


def in_own_group(value: jax.Array, offsets: jax.Array) -> jax.Array:
    """A matrix for each group, which has that group's rows of `value`, and zeros for the others."""
    return jnp.where((_groups(len(value), offsets) == jnp.arange(len(offsets) - 1)[:, None])[..., None], value, 0)


def _reduced(reduction: Any, offsets: Any, shape: tuple[int, ...], value: jax.Array, initial: Any) -> jax.Array:
    kind, axes, _, _, _, _, per_group = reduction
    counted = range(value.ndim - 2 if per_group else 0, value.ndim)
    dims = {counted[axis] for axis in axes} if axes else set(counted)
    value = value * jnp.sign(value) if kind == "absmax" else value
    if offsets is not None and per_group:
        fold = jax.ops.segment_sum if kind == "sum" else jax.ops.segment_max
        value = fold(value, _groups(len(value), offsets), len(offsets) - 1, indices_are_sorted=True)
        dims.remove(0)
    elif offsets is not None:
        value = live_rows(value, offsets, 0 if kind == "sum" else -jnp.inf)
    result = (value.sum(sorted(dims)) if kind == "sum" else value.max(sorted(dims), initial=-jnp.inf)).reshape(shape)
    if isinstance(initial, PerGroup):
        own = initial.tensor.shape
        initial = initial.tensor.reshape(own[0], *[1] * (len(shape) - len(own)), *own[1:])
    if initial is not None:
        result = (jnp.add if kind == "sum" else jnp.maximum)(result, jnp.asarray(initial, jnp.float32))
    return live_rows(result, offsets) if offsets is not None and not per_group and 0 not in dims else result


def spread(
    reductions: Sequence[Any], given: Sequence[Any], maxima: Sequence[Any], leading: tuple[int, ...], arguments: Any
) -> tuple[list[Any], dict[int, list[jax.Array]]]:
    """The cotangents, with those of reductions in their operands' shapes; and by input, its gradients as an initial."""
    cotangents, operands = list(given), iter(maxima)
    initials: dict[int, list[jax.Array]] = collections.defaultdict(list)
    for i, reduction in enumerate(reductions):
        if reduction is None:
            continue
        kind, _, _, source, constant, columns, _ = reduction
        shape = (*leading, columns)
        operand = jnp.zeros(shape, jnp.float32) if kind == "sum" else next(operands).reshape(shape)
        if given[i] is None:
            continue
        function = functools.partial(_reduced, reduction, arguments.offsets, given[i].shape)
        pullback = jax.vjp(function, operand, constant if source is None else arguments.inputs[source])[1]
        cotangents[i], to_initial = pullback(given[i].astype(jnp.float32))
        if source is not None:
            initials[source] += [x for x in jax.tree.leaves(to_initial) if x.dtype != jax.dtypes.float0]
    return cotangents, initials
