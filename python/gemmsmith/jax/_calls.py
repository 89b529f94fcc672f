"""The primitive behind every call. Its one parameter is a `Call`: a recipe, and those of its leaves that are no arrays.

The rule of differentiation sits on the primitive, and not around it, so that `grad` of a `vmap` sees one large product.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from gemmsmith import _native
from gemmsmith._dtypes import STORED_DTYPES, STORED_NAMES, unsupported
from gemmsmith.jax._handlers import TARGET

_PRIMITIVE = Primitive("gemmsmith")
_ARRAY = "array"


@dataclasses.dataclass(frozen=True)
class Call:
    text: str
    forms: str
    mappable: frozenset[int] = frozenset()
    """The leaves that may get a leading axis, so that one call serves all the examples of a `vmap`."""
    together: frozenset[int] = frozenset()
    """Those that then need the axis in any case."""
    has_mappable_backward: bool = False
    frozen: tuple[tuple[int, str], ...] = ()
    """The leaves of 8-bit arguments, and their names."""
    slots: tuple[Any, ...] = ()
    """For each leaf: `_ARRAY`, None, an integer, or the shape and type of a tensor that is not read."""

    def __call__(self, leaves: Sequence[Any]) -> list[Any]:
        """The results. A gradient that is zero is None."""
        call = dataclasses.replace(self, slots=tuple(_ARRAY if isinstance(x, jax.Array) else x for x in leaves))
        arrays = [x for x in leaves if isinstance(x, jax.Array)]
        # Under shard_map, the gradient of an array that all devices share is the sum of theirs.
        own = [jax.typeof(x).manual_axis_type.varying for x in arrays]
        varying = frozenset().union(*own)
        pairs = zip(arrays, own, strict=True)
        arrays = [x if axes == varying else jax.lax.pcast(x, tuple(varying - axes), to="varying") for x, axes in pairs]
        found, leaves = iter(_PRIMITIVE.bind(*arrays, call=call)), call.leaves(arrays)
        return [x and (next(found) if x.leaf is None else leaves[x.leaf]) for x in self.work(leaves).results]

    @property
    def recipe(self) -> _native.Recipe:
        return _native.Recipe(self.text.encode())

    @property
    def is_backward(self) -> bool:
        """Whether each result is the gradient of the leaf in its place."""
        return self.text.startswith("backward ")

    def leaves(self, values: Sequence[Any], other: Callable[[Any], Any] = lambda slot: slot) -> list[Any]:
        """`values` in the places of the arrays."""
        given = iter(values)
        return [next(given) if slot == _ARRAY else other(slot) for slot in self.slots]

    def work(self, leaves: Sequence[Any]) -> _native.Work:
        """It refuses what the call would."""
        try:
            sketches = [*map(_sketch, leaves)]
        except TypeError as error:
            raise TypeError(f"{self.recipe.name}: an argument {error}") from None
        return _native.describe(self.recipe, self.forms, sketches)


def _sketch(leaf: Any) -> Any:
    if not hasattr(leaf, "dtype"):
        return leaf
    if leaf.dtype not in STORED_NAMES:
        raise unsupported(leaf.dtype)
    return leaf.shape, STORED_NAMES[leaf.dtype]


def _computed(work: _native.Work) -> dict[int, _native.Result]:
    """The results that the primitive gives, by their positions."""
    return {i: x for i, x in enumerate(work.results) if x is not None and x.leaf is None}


def _abstract(*arrays: Any, call: Call) -> list[Any]:
    like = arrays[0].update(weak_type=False, sharding=arrays[0].sharding.update(spec=jax.P()))
    results = _computed(call.work(call.leaves(arrays))).values()
    return [like.update(shape=x.shape, dtype=STORED_DTYPES[x.dtype]) for x in results]


@functools.partial(jax.jit, static_argnames="call")
def _eager(*arrays: Any, call: Call) -> Any:
    return _PRIMITIVE.bind(*arrays, call=call)


def _without_jit_disabled(*arrays: Any, call: Call) -> Any:
    with jax.disable_jit(False):
        return _eager(*arrays, call=call)


def _is_transpose(value: Any, rank: int) -> bool:
    owner = getattr(value.owner, "operation", None)
    is_transpose = owner is not None and owner.name == "stablehlo.transpose"
    return is_transpose and list(owner.attributes["permutation"]) == _turned_order(rank)  # type: ignore[union-attr]


def _turned_order(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _turned(aval: Any) -> Any:
    return jax.core.ShapedArray([aval.shape[axis] for axis in _turned_order(aval.ndim)], aval.dtype)


def _lowered(context: Any, *values: Any, call: Call) -> Any:
    """XLA's buffers have no strides. To spare `w.T` a copy, the handler gets `w` and exchanges the axes itself.

    The gradient of such an operand is written the same way round, so that XLA finds two transposes that cancel.
    """
    operands, avals, words = list(values), list(context.avals_in), []
    for i, aval in enumerate(context.avals_in):
        is_turned = False
        while _is_transpose(operands[i], aval.ndim):
            operands[i], is_turned = operands[i].owner.operands[0], not is_turned
        if is_turned:
            avals[i] = _turned(aval)
        words.append(f"{'turned' if is_turned else 'array'} {STORED_NAMES[aval.dtype]}")

    def word(slot: Any) -> str:
        if isinstance(slot, tuple):
            return " ".join(map(str, ("unread", slot[1], len(slot[0]), *slot[0])))
        return "none" if slot is None else f"integer {slot}"

    work = call.work(call.leaves(context.avals_in))
    computed, leaves = _computed(work), call.leaves(words, word)
    turned = {i for i in computed if call.is_backward and leaves[i].startswith("turned")}
    results = [
        f"{'turned' if i in turned else 'array'} {computed[i].dtype}" if i in computed else "none"
        for i in range(len(work.results))
    ]
    outs = [_turned(aval) if i in turned else aval for i, aval in zip(computed, context.avals_out, strict=True)]
    attributes = {"recipe": call.text, "forms": call.forms, "leaves": " ".join(leaves), "results": " ".join(results)}
    found = jax.ffi.ffi_lowering(TARGET)(context.replace(avals_in=avals, avals_out=outs), *operands, **attributes)
    return [
        stablehlo.transpose(x, _turned_order(aval.ndim)) if i in turned else x
        for i, x, aval in zip(computed, found, outs, strict=True)
    ]


def _only(chosen: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    return [x for x, is_chosen in zip(values, chosen, strict=True) if is_chosen]


def _with_only(chosen: Sequence[bool], values: Sequence[Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one of the chosen values, with the others fixed."""

    def partial(*given: Any) -> Any:
        rest = iter(given)
        return function(*(next(rest) if is_chosen else x for x, is_chosen in zip(values, chosen, strict=True)))

    return partial


def _batched(arrays: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> Any:
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
    is_mapped = [axis is not None for axis in axes]
    mapped = {i for i, flag in enumerate(call.leaves(is_mapped, lambda _: False)) if flag}
    if not mapped | call.together <= call.mappable:
        one = _with_only(is_mapped, arrays, functools.partial(_PRIMITIVE.bind, call=call))
        results = jax.lax.map(lambda own: one(*own), _only(is_mapped, arrays))
        return results, [0] * len(results)

    leaves, size = call.leaves(arrays), len(_only(is_mapped, arrays)[0])
    single = [_sketch(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) if i in mapped else x) for i, x in enumerate(leaves)]
    rank = max(len(x[0]) for x in single if isinstance(x, tuple))
    for i in mapped | call.together:
        if isinstance(single[i], tuple):
            shape = (size, *[1] * (rank - len(single[i][0])), *single[i][0])
            if isinstance(leaves[i], tuple):
                leaves[i] = shape, leaves[i][1]
            else:
                leaves[i] = leaves[i].reshape(shape) if i in mapped else jnp.broadcast_to(leaves[i], shape)
    found = call(leaves)
    results = [
        found[i].reshape(size, *x.shape).astype(STORED_DTYPES[x.dtype]) for i, x in _computed(call.work(single)).items()
    ]
    return results, [0] * len(results)


def _differentiated(arrays: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> Any:
    is_wanted = [not isinstance(x, ad.Zero) for x in tangents]
    wanted, primals = call.leaves(is_wanted, lambda _: False), call.leaves(arrays)
    for leaf, name in call.frozen:
        if wanted[leaf]:
            raise TypeError(
                f"{call.recipe.name}: a gradient of '{name}' is asked for, but 8-bit values and their scales get none. "
                "Pass it through jax.lax.stop_gradient."
            )
    mappable = call.mappable if call.has_mappable_backward else frozenset()
    training = dataclasses.replace(call, text=call.recipe.training(wanted).text, mappable=mappable)
    work, positions = training.work(primals), [*_computed(call.work(primals))]
    sketches: list[Any] = [*map(_sketch, primals), *[x and (x.shape, x.dtype) for x in work.results]]
    added = frozenset(range(len(primals), len(sketches) + len(work.results)))
    together = added | {i for i, flag in enumerate(wanted) if flag}
    pull_back = Call(work.backward_recipe([], False).text, call.forms, mappable and mappable | added, together)

    def forward(*own: Any) -> Any:
        leaves = call.leaves([x.value for x in own])
        results = training(leaves)
        return [results[i] for i in positions], {i: [*leaves, *results][i] for i in work.saved}

    def backward(saved: dict[int, Any], given: Sequence[Any]) -> tuple[Any, ...]:
        cotangents: list[Any] = [None] * len(work.results)
        for i, x in zip(positions, given, strict=True):
            if i not in work.frozen and not isinstance(x, jax.custom_derivatives.SymbolicZero):
                cotangents[i] = jnp.asarray(x)
        known = [jnp.asarray(saved[i]) if i in saved and isinstance(x, tuple) else x for i, x in enumerate(sketches)]
        has_any = any(x is not None for x in cotangents)
        gradients = pull_back([*known, *cotangents]) if has_any else [None] * len(primals)
        return tuple(
            x if x is None or not flag else x.astype(like[1])
            for x, flag, like, slot in zip(gradients, wanted, sketches, call.slots, strict=False)
            if slot == _ARRAY
        )

    function = jax.custom_vjp(functools.partial(_PRIMITIVE.bind, call=call))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return jax.jvp(_with_only(is_wanted, arrays, function), _only(is_wanted, arrays), _only(is_wanted, tangents))


_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_without_jit_disabled)
_PRIMITIVE.def_abstract_eval(_abstract)
batching.primitive_batchers[_PRIMITIVE] = _batched
ad.primitive_jvps[_PRIMITIVE] = _differentiated
for _platform in ("cpu", "cuda"):
    # A cached lowering is a function of its own, which cannot see where its operands come from.
    mlir.register_lowering(_PRIMITIVE, _lowered, platform=_platform, cacheable=False)
