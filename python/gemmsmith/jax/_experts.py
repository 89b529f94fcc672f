"""An expert layer as a `Call`: one call of the library, or under differentiation its products one by one."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gemmsmith import _native
from gemmsmith._dtypes import STORED_DTYPES, STORED_NAMES
from gemmsmith._epilogue_text import with_outputs
from gemmsmith._layer import Layer
from gemmsmith._matmul import matmul_text, ragged_bias
from gemmsmith.jax._calls import Call, Role, blocks_of, described, refuse_gradient, roles_of
from gemmsmith.jax._operand_gradients import gathered
from gemmsmith.jax._products import Arguments, Product, narrowed

# In the order of gemmsmith.h.
_C_FORMATS = (None, "float8_e4m3fn", "float8_e5m2", "int8", "mxfp8", "mxfp8_e5m2")


class Tensors(NamedTuple):
    x: Any
    ids: Any
    weights: Any
    w_in: Any
    w_out: Any
    bias_in: Any
    bias_out: Any


class _Sorted(NamedTuple):
    """As `gs.sort_by_expert` gives them."""

    offsets: jax.Array
    tokens: jax.Array
    slots: jax.Array
    rows: jax.Array

    @staticmethod
    def of(ids: jax.Array, experts: int) -> "_Sorted":
        keys = jnp.where((ids >= 0) & (ids < experts), ids, experts).ravel()
        order, places = jnp.argsort(keys, stable=True), jnp.arange(keys.size)
        offsets = jnp.searchsorted(keys[order], jnp.arange(experts + 1)).astype(jnp.int32)
        slots = jnp.where(places < offsets[-1], order, -1)
        rows = jnp.where(keys < experts, jnp.zeros_like(places).at[order].set(places, unique_indices=True), -1)
        return _Sorted(offsets, slots // ids.shape[-1], slots, rows.reshape(ids.shape))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts(Call):
    activation: _native.Activation = dataclasses.field(compare=False)
    texts: tuple[str, str, str]
    """The epilogues for training and for the backward pass, and the type of the pre-activation."""
    formula: str
    """What the activation computed when the call was made. JAX keeps its compiled calls by this."""
    in_pairs: bool
    dtype: str | None
    format: str | None

    def results(self, arguments: Tensors) -> list[tuple[tuple[int, ...], Any]]:
        options = self.in_pairs, self.precision, self.max_sms, self.dtype, self.format, self.batch_invariant
        Layer._make((*described("moe", arguments), *options)).run(self.activation, None, True)
        return [(arguments.x.shape, STORED_DTYPES[self.dtype] if self.dtype else arguments.x.dtype)]

    def description(self, arguments: Tensors) -> tuple[list[Role], dict[str, Any]]:
        letters = "x", "g", "w", "asz", "bSZ", "i", "o"
        roles = [role for argument, own in zip(arguments, letters, strict=True) for role in roles_of(argument, own)]
        numbers = {"gate_layout": np.int32(self.in_pairs), "format": np.int32(_C_FORMATS.index(self.format))}
        return [*roles, ("y", None)], {"text": self.formula, "blocks": blocks_of(*arguments[3:5]), **numbers}

    def batched(self, arguments: Tensors, axes: Tensors) -> list[jax.Array] | None:
        if any(jax.tree.leaves(axes[3:])):
            return None
        pairs = list(zip(arguments[:3], axes[:3], strict=True))
        size = next(len(x) for x, is_mapped in pairs if is_mapped)
        x, ids, weights = (x if is_mapped else jnp.broadcast_to(x, (size, *x.shape)) for x, is_mapped in pairs)
        return self(arguments._replace(x=x, ids=ids, weights=weights))

    def _product(self, text: str, *dtypes: Any) -> Product:
        names = tuple(STORED_NAMES[jnp.dtype(dtype)] for dtype in dtypes)
        return Product(name="moe", text=text, dtypes=names, precision=self.precision, max_sms=self.max_sms)

    def linearized(self, arguments: Tensors, wanted: Tensors) -> tuple[list[jax.Array], Any]:
        ((shape, dtype),) = self.results(arguments)
        refuse_gradient("moe", "'w_in'", arguments.w_in, wanted.w_in)
        refuse_gradient("moe", "'w_out'", arguments.w_out, wanted.w_out)
        if self.format is not None:
            raise TypeError("moe: in JAX it has no gradient with 'quantize_activations'. Leave that out for training.")
        x, ids, weights, w_in, w_out, bias_in, bias_out = _flattened(arguments)
        order = _Sorted.of(ids, w_in.shape[0])
        text, _, saved_type = self.texts
        first = self._product(text, x.dtype, saved_type)
        second = self._product(matmul_text(None, bias_out is not None, "halves", False), x.dtype)
        first, second = (dataclasses.replace(call, batch_invariant=self.batch_invariant) for call in (first, second))
        h, z = first(Arguments(x, w_in, _inputs(bias_in), order.offsets, gather=order.tokens))
        (y_rows,) = second(Arguments(h, w_out, _inputs(bias_out), order.offsets))
        factors = jnp.where(order.rows >= 0, weights, 0).astype(jnp.float32)[..., None]
        return [(gathered(y_rows, order.rows) * factors).sum(1).astype(dtype).reshape(shape)], (z, order)

    def gradients(self, arguments: Tensors, wanted: Tensors, saved: Any, cotangents: Sequence[Any]) -> Tensors:
        """XLA drops the products whose results are not wanted."""
        x, ids, weights, w_in, w_out, bias_in, bias_out = _flattened(arguments)
        z, (offsets, tokens, slots, rows) = saved
        dy, dy_scale = narrowed(cotangents[0].reshape(x.shape), x.dtype)
        factor, wide = 1 if dy_scale is None else dy_scale, jnp.float32 if x.dtype == jnp.float16 else x.dtype
        dy_rows, s = gathered(dy, tokens), gathered(weights.ravel(), slots).astype(jnp.float32)[:, None] * factor
        has_bias = wanted.bias_in is True
        epilogue = with_outputs(self.texts[1], (True, True, True, has_bias), "moe")
        backward = self._product(epilogue.text, wide, wide, *[jnp.float32] * (1 + has_bias))
        dz, scaled_h, ds, *sums = backward(Arguments(dy_rows, w_out.mT, (z, s), offsets))
        (dz, dz_scale), (scaled_h, h_scale), (s, s_scale) = (narrowed(y, x.dtype) for y in (dz, scaled_h, s))
        multiply = backward.multiply

        dx = gathered(multiply(dz, w_in.mT, wide, scale=dz_scale, offsets=offsets), rows).sum(1, dtype=jnp.float32)
        d_weights, d_bias_out = gathered(ds, rows), None
        if bias_out is not None:
            own = bias_out if bias_out.ndim == 1 else gathered(bias_out, ids)
            d_weights += jnp.where(rows >= 0, (own * dy[:, None].astype(jnp.float32)).sum(-1), 0)
            d_bias_out = _shared(multiply(dy_rows.mT, s, jnp.float32, scale=s_scale, k_offsets=offsets), bias_out)
        return Tensors(
            dx,
            None,
            d_weights * factor,
            multiply(x.mT, dz, w_in.dtype, scale=dz_scale, k_offsets=offsets, gather=tokens)
            if wanted.w_in is True
            else None,
            multiply(scaled_h.mT, dy_rows, w_out.dtype, scale=h_scale, k_offsets=offsets)
            if wanted.w_out is True
            else None,
            _shared(sums[0], bias_in) if has_bias else None,
            d_bias_out,
        )


def _flattened(arguments: Tensors) -> Tensors:
    x, ids, weights = (jax.lax.collapse(array[None], 0, -1) for array in arguments[:3])
    return arguments._replace(x=x, ids=ids, weights=weights)


def _inputs(bias: Any) -> tuple[Any, ...]:
    return () if bias is None else (ragged_bias(bias),)


def _shared(by_expert: jax.Array, bias: jax.Array) -> jax.Array:
    return by_expert.sum(0) if bias.ndim == 1 else by_expert
