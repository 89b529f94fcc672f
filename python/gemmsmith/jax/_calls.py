"""The primitive behind every call. Its one parameter is a `Call`, which knows its own shapes, gradients and batching.

The rule of differentiation sits on the primitive, and not around it, so that `grad` of a `vmap` sees one large product.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gemmsmith import _native
from gemmsmith._dtypes import MX_FORMATS, STORED_NAMES, unsupported
from gemmsmith._per_group import PerGroup
from gemmsmith._quantized import Quantized, assembled, tensors_of
from gemmsmith.jax._handlers import TARGET

# In the order of gemmsmith.h.
_C_TYPES = ("", "float32", "bfloat16", "float16", "float64", "int32", "int64", "bool", "float8_e4m3fn", "float8_e5m2")
_C_TYPES += ("int8", "uint8", "float8_e8m0fnu", "float4_e2m1fn_x2")  # type: ignore[assignment]

jax.tree_util.register_pytree_node(
    Quantized,
    lambda x: ((x.values, x.scales, x.zero_point), (x.block, x.format)),
    lambda static, parts: assembled(parts[0], parts[1], static[0], parts[2], static[1]),
)
jax.tree_util.register_pytree_node(PerGroup, lambda x: ((x.tensor,), None), lambda _, parts: PerGroup(*parts))

Role = tuple[str, str | None]
"""Of one buffer: the letter by which handlers.cpp knows it, and its type if that is not the array's own."""


def mx_types(format: str) -> tuple[str | None, str | None]:
    """Of the values and the scales of a format, where these are stored as plain bytes."""
    return "float4_e2m1fn_x2" if format == "mxfp4" else None, "float8_e8m0fnu" if format in MX_FORMATS else None


def roles_of(argument: Any, letters: str) -> list[Role]:
    """An operand has a letter each for its values, scales and zero points."""
    if not isinstance(argument, Quantized):
        return [] if argument is None else [(letters[0], None)]
    return list(zip(letters, (*mx_types(argument.format), None), strict=True))[: len(tensors_of(argument))]


def blocks_of(*operands: Any) -> np.ndarray:
    return np.array([size for x in operands for size in getattr(x, "block", None) or (0, 0)], np.int64)


def described(name: str, tree: Any) -> Any:
    """The same with a stand-in that the engine can check in place of each array."""

    def stand_in(array: Any) -> _native.Buffer:
        if array.dtype not in STORED_NAMES:
            raise TypeError(f"{name}: an argument {unsupported(array.dtype)}")
        return _native.Buffer.borrow(None, 0, STORED_NAMES[array.dtype], array.shape, [0] * len(array.shape), None)

    return jax.tree.map(stand_in, tree)


def is_float(array: Any) -> bool:
    """Whether it can have a gradient."""
    return bool(jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize > 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call(abc.ABC):
    """All of a call but its arrays. Its methods take those as a tree."""

    primitive: ClassVar[Primitive] = Primitive("gemmsmith")
    name: str
    precision: str = "default"
    max_sms: int | None = None
    batch_invariant: bool = False
    config: str | None = None

    def __call__(self, arguments: Any) -> list[jax.Array]:
        arrays, tree = jax.tree.flatten(arguments)
        # Under shard_map, the gradient of an array that all devices share is the sum of theirs.
        own = [jax.typeof(x).manual_axis_type.varying for x in arrays]
        varying = frozenset().union(*own)
        pairs = zip(arrays, own, strict=True)
        arrays = [x if axes == varying else jax.lax.pcast(x, tuple(varying - axes), to="varying") for x, axes in pairs]
        return list(self.primitive.bind(*arrays, call=self, tree=tree))

    @abc.abstractmethod
    def results(self, arguments: Any) -> list[tuple[tuple[int, ...], Any]]:
        """Their shapes and types. It refuses what the call would."""

    @abc.abstractmethod
    def description(self, arguments: Any) -> tuple[list[Role], dict[str, Any]]:
        """The roles of the arrays and then of the results, and the handler's other attributes."""

    @abc.abstractmethod
    def batched(self, arguments: Any, axes: Any) -> list[jax.Array] | None:
        """One call for all the examples, which lie along axis 0 where `axes` is True. None if there is no such."""

    @abc.abstractmethod
    def linearized(self, arguments: Any, wanted: Any) -> tuple[list[jax.Array], Any]:
        """The results, and what `gradients` needs."""

    @abc.abstractmethod
    def gradients(self, arguments: Any, wanted: Any, saved: Any, cotangents: Sequence[Any]) -> Any:
        """A tree like `arguments`, which may have None for a whole branch that gets none."""


def _abstract(*arrays: Any, call: Call, tree: Any) -> list[Any]:
    like = arrays[0].update(weak_type=False, sharding=arrays[0].sharding.update(spec=jax.P()))
    return [like.update(shape=shape, dtype=dtype) for shape, dtype in call.results(tree.unflatten(arrays))]


@functools.partial(jax.jit, static_argnames=("call", "tree"))
def _eager(*arrays: Any, call: Call, tree: Any) -> Any:
    return Call.primitive.bind(*arrays, call=call, tree=tree)


def _without_jit_disabled(*arrays: Any, call: Call, tree: Any) -> Any:
    with jax.disable_jit(False):
        return _eager(*arrays, call=call, tree=tree)


def _is_transpose(value: Any, rank: int) -> bool:
    owner = getattr(value.owner, "operation", None)
    is_transpose = owner is not None and owner.name == "stablehlo.transpose"
    return is_transpose and list(owner.attributes["permutation"]) == [*range(rank - 2), rank - 1, rank - 2]  # type: ignore[union-attr]


def _lowered(context: Any, *values: Any, call: Call, tree: Any) -> Any:
    """XLA's buffers have no strides. To spare `w.T` a copy, the handler gets `w` and exchanges the axes itself."""
    roles, attributes = call.description(tree.unflatten(context.avals_in))
    operands, avals, turned = list(values), list(context.avals_in), np.zeros(len(roles), np.int64)
    for i, aval in enumerate(context.avals_in):
        while _is_transpose(operands[i], aval.ndim):
            operands[i], turned[i] = operands[i].owner.operands[0], 1 - turned[i]
        if turned[i]:
            avals[i] = jax.core.ShapedArray((*aval.shape[:-2], *aval.shape[:-3:-1]), aval.dtype)
    types = [own or STORED_NAMES[x.dtype] for (_, own), x in zip(roles, (*avals, *context.avals_out), strict=True)]
    return jax.ffi.ffi_lowering(TARGET)(
        context.replace(avals_in=avals),
        *operands,
        roles="".join(letter for letter, _ in roles),
        types=np.array([_C_TYPES.index(name) for name in types], np.int64),
        turned=turned,
        precision=np.int32(("default", "fast", "tf32").index(call.precision)),
        max_sms=np.int32(call.max_sms or 0),
        batch_invariant=np.int32(call.batch_invariant),
        config=call.config or "",
        **attributes,
    )


def _batched(arrays: Sequence[Any], axes: Sequence[int | None], *, call: Call, tree: Any) -> Any:
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
    is_mapped = [axis is not None for axis in axes]
    results = call.batched(tree.unflatten(arrays), tree.unflatten(is_mapped))
    if results is None:
        one = _with_only(is_mapped, arrays, lambda *own: call(tree.unflatten(own)))
        results = jax.lax.map(lambda mapped: one(*mapped), _only(is_mapped, arrays))
    return results, [0] * len(results)


def _only(chosen: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    return [x for x, is_chosen in zip(values, chosen, strict=True) if is_chosen]


def _with_only(chosen: Sequence[bool], values: Sequence[Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one of the chosen values, with the others fixed."""

    def partial(*given: Any) -> Any:
        rest = iter(given)
        return function(*(next(rest) if is_chosen else x for x, is_chosen in zip(values, chosen, strict=True)))

    return partial


def _differentiated(arrays: Sequence[Any], tangents: Sequence[Any], *, call: Call, tree: Any) -> Any:
    is_wanted = [not isinstance(x, ad.Zero) for x in tangents]
    wanted = tree.unflatten(is_wanted)

    def forward(*own: Any) -> Any:
        results, saved = call.linearized(tree.unflatten(own), wanted)
        return results, (own, saved)

    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        given = [None if isinstance(x, jax.custom_derivatives.SymbolicZero) else x for x in cotangents]
        arguments, saved, given = jax.tree.map(jnp.asarray, (tree.unflatten(residuals[0]), residuals[1], given))
        found = call.gradients(arguments, wanted, saved, given)
        spread = jax.tree.map(lambda x, branch: [x] * len(jax.tree.leaves(branch)), found, arguments, is_leaf=_is_none)
        flat = [x for branch in jax.tree.leaves(spread, is_leaf=lambda x: isinstance(x, list)) for x in branch]
        pairs = zip(flat, residuals[0], strict=True)
        return tuple(None if x is None else x.reshape(like.shape).astype(like.dtype) for x, like in pairs)

    function = jax.custom_vjp(lambda *own: call(tree.unflatten(own)))
    function.defvjp(lambda *own: forward(*(x.value for x in own)), backward, symbolic_zeros=True)
    partial = _with_only(is_wanted, arrays, function)
    return jax.jvp(partial, _only(is_wanted, arrays), _only(is_wanted, tangents))


def _is_none(value: Any) -> bool:
    return value is None


def refuse_gradient(name: str, subject: str, argument: Any, wanted: Any) -> None:
    if any(jax.tree.leaves(wanted)) and (isinstance(argument, Quantized) or not is_float(argument)):
        raise TypeError(
            f"{name}: a gradient of {subject} is asked for, but 8-bit values and their scales get none. "
            "Pass it through jax.lax.stop_gradient."
        )


Call.primitive.multiple_results = True
Call.primitive.def_impl(_without_jit_disabled)
Call.primitive.def_abstract_eval(_abstract)
batching.primitive_batchers[Call.primitive] = _batched
ad.primitive_jvps[Call.primitive] = _differentiated
for _platform in ("cpu", "cuda"):
    # A cached lowering is a function of its own, which cannot see where its operands come from.
    mlir.register_lowering(Call.primitive, _lowered, platform=_platform, cacheable=False)
