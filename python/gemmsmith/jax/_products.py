"""A fused product as a `Call`. Its operands have at least two axes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gemmsmith import _native
from gemmsmith._dispatch import parse
from gemmsmith._dtypes import STORED_DTYPES, STORED_NAMES
from gemmsmith._epilogue_text import read_elementwise, sees_axes
from gemmsmith._options import Options
from gemmsmith._per_group import PerGroup
from gemmsmith._quantized import Quantized
from gemmsmith.jax import _operand_gradients, _reductions
from gemmsmith.jax._calls import Call, Role, blocks_of, described, is_float, mx_types, refuse_gradient, roles_of


class Arguments(NamedTuple):
    a: Any
    b: Any
    inputs: tuple[Any, ...] = ()
    offsets: Any = None
    k_offsets: Any = None
    gather: Any = None

    def product_shape(self) -> tuple[int, ...]:
        a, b = self.a.shape, self.b.shape
        if self.k_offsets is not None:
            return self.k_offsets.shape[0] - 1, a[0], b[1]
        batch = () if self.offsets is not None else jnp.broadcast_shapes(a[:-2], b[:-2])
        return *batch, a[-2] if self.gather is None else self.gather.shape[0], b[-1]


def array_of(value: Any) -> Any:
    return value.tensor if isinstance(value, PerGroup) else value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Product(Call):
    text: str = "acc"
    dtypes: tuple[str | None, ...] = (None,)

    @property
    def epilogue(self) -> _native.Epilogue:
        return parse(self.text, self.name)

    def results(self, arguments: Arguments) -> list[tuple[tuple[int, ...], Any]]:
        a, b, inputs, *indices = described(self.name, arguments)
        options = Options(self.precision, self.max_sms, self.config, *indices, True, self.batch_invariant)  # type: ignore[call-arg]
        found = _native.infer_outputs(self.epilogue, a, b, inputs, options)
        return [(shape, STORED_DTYPES[own or name]) for (shape, name), own in zip(found, self.dtypes, strict=True)]

    def description(self, arguments: Arguments) -> tuple[list[Role], dict[str, Any]]:
        a, b, inputs, *indices = arguments
        roles = (
            roles_of(a, "asz") + roles_of(b, "bSZ") + [("e" if isinstance(x, PerGroup) else "i", None) for x in inputs]
        )
        roles += [role for index, letter in zip(indices, "okg", strict=True) for role in roles_of(index, letter)]
        types: list[str | None] = [None] * len(self.dtypes)
        for format, _, first, count, _, _ in self.epilogue.packings:
            types[first : first + count] = (*mx_types(format), None)[:count]
        return roles + [("y", own) for own in types], {"text": self.text, "blocks": blocks_of(a, b)}

    def batched(self, arguments: Arguments, axes: Arguments) -> list[jax.Array] | None:
        pairs = list(zip((*arguments[:2], *arguments.inputs), (*axes[:2], *axes.inputs), strict=True))
        is_plain = all(isinstance(is_mapped, bool) or not any(jax.tree.leaves(is_mapped)) for _, is_mapped in pairs)
        if sees_axes(self.text) or not is_plain or any(index is not None for index in arguments[3:]):
            return None
        rank = max(x.ndim - (is_mapped is True) for x, is_mapped in pairs)
        a, b, *inputs = (
            x.reshape(len(x), *[1] * (rank + 1 - x.ndim), *x.shape[1:]) if is_mapped is True else x
            for x, is_mapped in pairs
        )
        return self(Arguments(a, b, tuple(inputs)))

    def _leading(self, arguments: Arguments) -> tuple[int, ...]:
        """The batch axes and rows of the values in the epilogue."""
        read = zip(arguments.inputs, read_elementwise(self.epilogue), strict=True)
        shapes = [array_of(x).shape[isinstance(x, PerGroup) : -1] for x, is_read in read if is_read]
        return tuple(jnp.broadcast_shapes(arguments.product_shape()[:-1], *shapes))

    def _derivative(self, arguments: Arguments, wanted: Arguments, has_cotangent: Sequence[bool] | None) -> Any:
        """Without `has_cotangent`, that of all the outputs that can have one."""
        outputs = [jax.ShapeDtypeStruct(*each) for each in self.results(arguments)]
        is_differentiable = list(map(is_float, outputs))
        for _, _, first, count, _, _ in self.epilogue.packings:
            is_differentiable[first : first + count] = [False] * count
        is_read = read_elementwise(self.epilogue)
        is_grouped = [isinstance(x, PerGroup) for x in arguments.inputs]
        shapes = [
            array_of(x).shape[g:] if r else () for x, g, r in zip(arguments.inputs, is_grouped, is_read, strict=True)
        ]
        return _native.differentiate(
            self.epilogue,
            arguments.b.shape[-1],
            len(self._leading(arguments)) + 1,
            shapes,
            [any(jax.tree.leaves(wanted[:2])), *map(array_of, wanted.inputs)],
            [x and (has_cotangent is None or has_cotangent[i]) for i, x in enumerate(is_differentiable)],
            is_differentiable,
            [
                g and r and not _has_all_rows(x, arguments)
                for x, g, r in zip(arguments.inputs, is_grouped, is_read, strict=True)
            ],
            [STORED_NAMES[x.dtype] for x in outputs],
            "float32" if _is_integer(arguments) else _gradient_type(arguments),
        )

    def linearized(self, arguments: Arguments, wanted: Arguments) -> tuple[list[jax.Array], Any]:
        refuse_gradient(self.name, "'a'", arguments.a, wanted.a)
        refuse_gradient(self.name, "'b'", arguments.b, wanted.b)
        derivative, count = self._derivative(arguments, wanted, None), len(self.dtypes)
        call = self
        if derivative.saved == count:
            dtype = None if _is_integer(arguments) else derivative.saved_type
            call = dataclasses.replace(self, text=derivative.forward.text, dtypes=(*self.dtypes, dtype))
        results = call(arguments)
        return results[:count], None if derivative.saved is None else results[derivative.saved]

    def _alone(self, epilogue: _native.Epilogue, inputs: Sequence[Any], dtypes: Sequence[str], of: Arguments) -> Any:
        """Runs `epilogue` on a product with the same rows, groups and columns, and a K of 0."""
        leading, b_shape = self._leading(of), (*of.b.shape[: of.offsets is not None], 0, of.b.shape[-1])
        a = jnp.zeros((*leading[of.k_offsets is not None :], 0), _gradient_type(of))
        k_offsets = None if of.k_offsets is None else jnp.zeros_like(of.k_offsets)
        call = Product(name=epilogue.name, text=epilogue.text, dtypes=tuple(dtypes), precision=self.precision)
        return call(Arguments(a, jnp.zeros(b_shape, a.dtype), tuple(inputs), of.offsets, k_offsets))

    def gradients(self, arguments: Arguments, wanted: Arguments, saved: Any, cotangents: Sequence[Any]) -> Arguments:
        given = [x if x is not None and is_float(x) else None for x in cotangents]
        for _, _, first, count, _, _ in self.epilogue.packings:
            given[first : first + count] = [None] * count
        derivative = self._derivative(arguments, wanted, [x is not None for x in given])
        known = [*arguments.inputs, *[saved] * (derivative.saved is not None)]
        operands = []
        if derivative.unreduced:
            inputs = [known[i] for i in derivative.unreduced_arguments]
            operands = self._alone(
                derivative.unreduced, inputs, ["float32"] * derivative.unreduced.output_count, arguments
            )
        given, initials = _reductions.spread(derivative.reduced, given, operands, self._leading(arguments), arguments)

        found = [None if output is None else given[output] for output in derivative.unchanged]
        if arguments.offsets is not None:
            found[1:] = [x if x is None else _reductions.live_rows(x, arguments.offsets) for x in found[1:]]
        if derivative.backward:
            known += [x for x in given if x is not None]
            count, outputs = derivative.backward.output_count, derivative.gradients
            dz_type = derivative.product_gradient_type
            if dz_type == "float16" and any(x is not None and x.dtype != jnp.float16 for x in given):
                dz_type = "float32"
            dtypes = [dz_type if i not in outputs[1:] else "float32" for i in range(count)]
            results = self._alone(
                derivative.backward, [known[i] for i in derivative.backward_arguments], dtypes, arguments
            )
            found = [old if i is None else results[i] for old, i in zip(found, outputs, strict=True)]

        d_inputs = []
        for index, (x, gradient) in enumerate(zip(arguments.inputs, found[1:], strict=True)):
            if gradient is not None and _has_all_rows(x, arguments):
                gradient = _reductions.in_own_group(gradient, arguments.offsets)
            terms = [term.reshape(array_of(x).shape) for term in (gradient, *initials[index]) if term is not None]
            d_inputs.append(None if not terms else PerGroup(sum(terms)) if isinstance(x, PerGroup) else sum(terms))
        if found[0] is None:
            return Arguments(None, None, tuple(d_inputs))
        dz = _reductions.summed_to(found[0], arguments.product_shape())
        dz, scale = narrowed(dz, _gradient_type(arguments), arguments.offsets)
        multiply = functools.partial(self.multiply, scale=scale)
        da = _operand_gradients.of_a(multiply, arguments, dz) if wanted.a is True else None
        db = _operand_gradients.of_b(multiply, arguments, dz) if wanted.b is True else None
        return Arguments(da, db, tuple(d_inputs))

    def multiply(self, a: Any, b: Any, dtype: Any, *, scale: jax.Array | None = None, **indices: Any) -> jax.Array:
        """`a @ b * scale` in a backward pass."""
        text, inputs = ("acc", ()) if scale is None else ("acc * scale", (scale,))
        dtypes = (STORED_NAMES[jnp.dtype(dtype)],)
        call = Product(name=self.name, text=text, dtypes=dtypes, precision=self.precision, max_sms=self.max_sms)
        return call(Arguments(a, b, inputs, **indices))[0]


def narrowed(x: jax.Array, dtype: Any, offsets: Any = None) -> tuple[jax.Array, jax.Array | None]:
    """Values of `dtype`, and for float16, which has too little range, a power of two to multiply them by."""
    if x.dtype == dtype or jnp.dtype(dtype) != jnp.float16:
        return x.astype(dtype), None
    live = jax.lax.stop_gradient(x if offsets is None else _reductions.live_rows(x, offsets)).astype(jnp.float32)
    _, exponent = jnp.frexp(jnp.abs(live).max(where=jnp.isfinite(live), initial=2.0**-100))
    scale = jax.lax.bitcast_convert_type((exponent.astype(jnp.int32) + (127 - 15)) << 23, jnp.float32)
    return (x / scale).astype(dtype), scale


def _is_integer(arguments: Arguments) -> bool:
    """Sums of plain int8 are saved in their own type, of 32 bits."""
    return all(getattr(x, "dtype", None) == jnp.int8 for x in arguments[:2])


def _gradient_type(arguments: Arguments) -> str:
    """That of an operand that can have a gradient itself."""
    own = [STORED_NAMES[x.dtype] for x in arguments[:2] if not isinstance(x, Quantized) and is_float(x)]
    return own[0] if own else "bfloat16"


def _has_all_rows(x: Any, arguments: Arguments) -> bool:
    """Whether an input has all the ragged rows for each group. Its gradient is then no sum over a group."""
    return arguments.offsets is not None and isinstance(x, PerGroup) and x.tensor.ndim == 3 and x.tensor.shape[1] != 1
