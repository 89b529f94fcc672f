"""`matmul`, `fuse` and `moe` for JAX."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from gemmsmith import _native
from gemmsmith._dispatch import Precision
from gemmsmith._dtypes import DType
from gemmsmith._epilogue.activations import Activation, activation_field
from gemmsmith._operands.concat import Concat
from gemmsmith._operands.per_group import PerGroup
from gemmsmith._operands.protocol import Composite, untracked
from gemmsmith._operands.quantized import Quantized
from gemmsmith._ops.experts import moe_text
from gemmsmith._ops.fuse import Fused, product_text
from gemmsmith._ops.matmul import matmul_text
from gemmsmith._ops.quantized_outputs import regrouped
from gemmsmith.jax._calls import Call

_PYTREES = Quantized, Concat, PerGroup
_OPTIONS = {"out_dtype": None, "offsets": None, "k_offsets": None, "gather": None}
_OPTIONS |= {"precision": "default", "batch_invariant": False, "max_sms": None, "config": None}  # type: ignore[dict-item]

for _kind in _PYTREES:
    jax.tree_util.register_pytree_node(
        _kind,
        lambda x: (x._children(), (type(x), *x._static())),
        lambda static, children: static[0]._assemble(children, static[1:]),
    )


def _refuse_narrowing(name: str, array: np.ndarray) -> None:
    """Unless jax_enable_x64 is set, JAX has only 32 bits."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype) if array.dtype != object else np.dtype(np.int32)
    if dtype == array.dtype or array.size == 0:
        return
    with np.errstate(over="ignore"):
        is_lost = (
            np.isinf(array.astype(dtype)) != np.isinf(array)
            if dtype.kind == "f"
            else (array > np.iinfo(dtype).max) | (array < np.iinfo(dtype).min)
        )
    if np.any(is_lost):
        raise ValueError(
            f"{name}: an argument has {array[is_lost].flat[0]}, but JAX would narrow it to {dtype}. "
            "Rescale it, or set jax_enable_x64."
        )


def _arrays(name: str, arguments: Sequence[Any]) -> list[Any]:
    def array(leaf: Any) -> jax.Array:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise TypeError(
                f"{name}: an argument is of type {type(leaf).__name__}, but in JAX each must be an array, a number, or "
                "a gs.Quantized, gs.concat or gs.per_group of arrays."
            )
        if not isinstance(leaf, jax.Array):
            _refuse_narrowing(name, np.asarray(leaf))
        return jnp.asarray(leaf)

    return [jax.tree.map(array, x, is_leaf=lambda x: isinstance(x, list | tuple | dict)) for x in arguments]


def _call(recipe: _native.Recipe, arguments: Sequence[Any], mappable: set[int], **batching: Any) -> tuple[Call, Any]:
    """The call and its leaves. `mappable` has positions among the arguments."""
    frozen, plain, position = [], set(), 0
    for index, (argument, (name, _)) in enumerate(zip(arguments, recipe.parameters, strict=True)):
        forms, leaves = untracked((argument,))
        if index in mappable and not isinstance(argument, Composite):
            plain.add(position)
        for leaf in leaves:
            if "quantized" in forms or (isinstance(leaf, jax.Array) and leaf.dtype.itemsize == 1):
                frozen.append((position, name))
            position += 1
    forms, leaves = untracked(arguments)
    return Call(recipe.text, forms, frozenset(plain), frozen=tuple(frozen), **batching), leaves


def _options(name: str, given: dict[str, Any]) -> list[Any]:
    for keyword in given.keys() - _OPTIONS:
        raise TypeError(f"{name}: '{keyword}' is not an option. In JAX the options are {', '.join(_OPTIONS)}.")
    return list((_OPTIONS | given).values())


def _product(
    recipe: _native.Recipe, operands: Any, inputs: Any, indices: Any, is_elementwise: bool, is_read: Sequence[bool]
) -> tuple[Any, ...]:
    """An input that `is_read` element by element may be one of Python's integers, which then keeps its 64 bits."""
    (a, b), indices = _arrays(recipe.name, operands), _arrays(recipe.name, indices)
    pairs = zip(inputs, is_read, strict=True)
    inputs = [x if type(x) is int and read else _arrays(recipe.name, [x])[0] for x, read in pairs]
    call, leaves = _call(recipe, (a, b, *inputs, *indices), set())
    vectors = [x for x in (a, b) if getattr(x, "ndim", 0) == 1]
    has_odd_vector = vectors and any(isinstance(x, Composite) for x in (*vectors, *inputs))
    if not is_elementwise or has_odd_vector or any(x is not None for x in indices):
        return tuple(call(leaves))
    results = call.work(leaves).results
    # Only matrices can take another leading axis.
    inputs = [x[..., None] if b.ndim == 1 and np.ndim(x) else x for x in inputs]
    inputs = [x[..., None, :] if a.ndim == 1 and np.ndim(x) else x for x in inputs]
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    mappable = {0, 1, *(2 + i for i, read in enumerate(is_read) if read)}
    call, leaves = _call(recipe, (a, b, *inputs, *indices), mappable, has_mappable_backward=True)
    return tuple(x.reshape(like.shape) for x, like in zip(call(leaves), results, strict=True) if like)


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: Activation | None = None,
    gate_layout: Literal["halves", "pairs"] = "halves",
    **options: Any,
) -> jax.Array:
    """`gs.matmul` on JAX arrays, with all its options but `out` and `accumulate`."""
    out_dtype, *indices = (settings := _options("matmul", options))[:4]
    field = activation_field("matmul", activation)
    constants = field, gate_layout, False, indices[0] is not None, None, out_dtype, *settings[4:]
    formula = field.partition("epilogue=")[2]
    is_elementwise = not formula or _native.Epilogue.parse(formula.encode(), "matmul").is_elementwise
    return _product(_native.recipe_of(matmul_text, constants), (a, b), [bias], indices, is_elementwise, [True])[0]


def fuse(epilogue: Callable[..., Any] | str) -> Callable[..., Any]:
    """`gs.fuse` for JAX arrays. It also takes a result of `gs.fuse`. Calls have all the options but `out`."""
    fused = epilogue if isinstance(epilogue, Fused) else Fused(epilogue)

    def call(a: Any, b: Any, /, *inputs: Any, **options: Any) -> Any:
        out_dtype, *indices = (settings := _options(fused.__name__, options))[:4]
        trace, inputs = fused._specialise(inputs, literally=True)
        constants, _ = fused._results(trace, inputs, None, out_dtype, indices[0])
        recipe = _native.recipe_of(product_text, (*constants, *settings[4:]))
        epilogue = _native.Epilogue.parse(trace.text.encode(), fused.__name__)
        is_read = [epilogue.reads_elementwise(i) for i in range(len(inputs))]
        outputs = _product(recipe, (a, b), inputs, indices, epilogue.is_elementwise, is_read)
        if trace.packings:
            packings = tuple((*x[:5], x[5] and jnp.float32(x[5])) for x in trace.packings)
            outputs = regrouped(packings, outputs, (None, None), tuple(_arrays(fused.__name__, inputs)), None)
        return outputs if trace.returns_tuple else outputs[0]

    call.__name__ = call.__qualname__ = fused.__name__
    call.__doc__ = fused.__doc__ if callable(epilogue) else None
    return call


def moe(
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    w_in: Any,
    w_out: Any,
    *,
    activation: Activation = "swiglu",
    gate_layout: Literal["halves", "pairs"] = "halves",
    bias_in: jax.Array | None = None,
    bias_out: jax.Array | None = None,
    residual: jax.Array | None = None,
    quantize_activations: DType | None = None,
    precision: Precision = "default",
    batch_invariant: bool = False,
    max_sms: int | None = None,
    out_dtype: DType | None = None,
) -> jax.Array:
    """`gs.moe` on JAX arrays, without `fp8`."""
    field = activation_field("moe", activation)
    constants = field, gate_layout, quantize_activations, None, out_dtype, precision, batch_invariant, max_sms
    arguments = _arrays("moe", (x, ids, weights, w_in, w_out, bias_in, bias_out, residual, None))
    by_token = frozenset({0, 1, 2} if residual is None else {0, 1, 2, 7})
    call, leaves = _call(_native.recipe_of(moe_text, constants), arguments, set(by_token), together=by_token)
    return call(leaves)[0]
