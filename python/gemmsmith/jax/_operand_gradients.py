"""From the gradient of a product to those of its operands. Ragged rows and a ragged K give each other's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gemmsmith.jax._reductions import summed_to

Multiply = Callable[..., jax.Array]


def _in_range(indices: jax.Array, count: int) -> jax.Array:
    """JAX counts a negative index from the end, and ignores only those past it."""
    return jnp.where(indices < 0, count, indices)


def gathered(rows: jax.Array, indices: jax.Array, axis: int = 0) -> jax.Array:
    """With zeros for an index that is out of range."""
    if rows.shape[axis] == 0:
        return jnp.zeros_like(rows, shape=(*rows.shape[:axis], *indices.shape, *rows.shape[axis:][1:]))
    return jnp.take(rows, _in_range(indices, rows.shape[axis]), axis, mode="fill", fill_value=0)


def _scattered(rows: jax.Array, indices: jax.Array | None, count: int) -> jax.Array:
    if indices is None:
        return rows
    sums = jnp.zeros((*rows.shape[:-2], count, rows.shape[-1]), rows.dtype)
    return sums.at[..., _in_range(indices, count), :].add(rows, mode="drop")


def of_a(multiply: Multiply, arguments: Any, dz: jax.Array) -> jax.Array:
    a, b, _, offsets, k_offsets, gather = arguments
    is_summed = gather is not None or (k_offsets is None and dz.shape[:-2] != a.shape[:-2])
    dtype = jnp.float32 if is_summed else a.dtype
    if k_offsets is not None:
        return _scattered(multiply(b, dz.mT, dtype, offsets=k_offsets), gather, a.shape[1]).mT
    return summed_to(_scattered(multiply(dz, b.mT, dtype, offsets=offsets), gather, a.shape[-2]), a.shape)


def of_b(multiply: Multiply, arguments: Any, dz: jax.Array) -> jax.Array:
    a, b, _, offsets, k_offsets, gather = arguments
    if offsets is not None or k_offsets is not None:
        return multiply(a.mT, dz, b.dtype, offsets=k_offsets, k_offsets=offsets, gather=gather)
    if isinstance(a, jax.Array):
        a = a if gather is None else gathered(a, gather, -2)
        if b.ndim == 2:
            return multiply(jax.lax.collapse(a, 0, -1).mT, jax.lax.collapse(dz, 0, -1), b.dtype)
    elif gather is not None:
        dz = _scattered(dz.astype(jnp.float32), gather, a.shape[-2]).astype(dz.dtype)
    return summed_to(multiply(a.mT, dz, b.dtype if dz.shape[:-2] == b.shape[:-2] else jnp.float32), b.shape)
