"""`matmul`, `fuse` and `moe` for JAX."""

import re
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from gemmsmith import _native
from gemmsmith._activations import Activation, formula_of, function_of
from gemmsmith._dispatch import dtype_names, parse
from gemmsmith._dtypes import STORED_NAMES, DType
from gemmsmith._epilogue_text import read_elementwise, sees_axes
from gemmsmith._experts import layer_options
from gemmsmith._fuse import Fused
from gemmsmith._layer import traced_activation
from gemmsmith._matmul import matmul_epilogue, ragged_bias
from gemmsmith._moe_epilogues import epilogue_texts
from gemmsmith._options import Precision, options_of, per_output
from gemmsmith._quantized import Quantized
from gemmsmith._quantized_outputs import flattened, regrouped
from gemmsmith.jax._calls import described
from gemmsmith.jax._experts import Experts, Tensors
from gemmsmith.jax._products import Arguments, Product, array_of

_OPTIONS = ("out_dtype", "offsets", "k_offsets", "gather", "precision", "batch_invariant", "max_sms", "config")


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


def _with_literals(epilogue: _native.Epilogue, inputs: tuple[Any, ...]) -> tuple[_native.Epilogue, tuple[Any, ...]]:
    """Python's integers become constants of the epilogue, where they keep 64 bits."""
    if len(inputs) != len(epilogue.inputs):
        return epilogue, inputs
    given = list(zip(epilogue.inputs, inputs, read_elementwise(epilogue), strict=True))
    literals = {name: x for name, x, is_read in given if type(x) is int and is_read}
    if not literals:
        return epilogue, inputs
    kept = {name: x for name, x, _ in given if name not in literals}
    head = [f"inputs {', '.join(kept)}"] * bool(kept) + [f"{name} = {x}" for name, x in literals.items()]
    text = re.sub(r"(?m)^inputs .*$", "\n".join(head), epilogue.text)
    return parse(text, epilogue.name), tuple(kept.values())


def _arrays(name: str, tree: Any) -> Any:
    def array(leaf: Any) -> jax.Array:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise TypeError(
                f"{name}: an argument is of type {type(leaf).__name__}, but in JAX each must be an array, a number, or "
                "a gs.Quantized or gs.per_group of arrays."
            )
        if not isinstance(leaf, jax.Array):
            _refuse_narrowing(name, np.asarray(leaf))
        return jnp.asarray(leaf)

    return tuple(jax.tree.map(array, x, is_leaf=lambda x: isinstance(x, list | tuple | dict)) for x in tree)


def _run(epilogue: _native.Epilogue, a: Any, b: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    epilogue, inputs = _with_literals(epilogue, inputs)
    name, count, packings = epilogue.name, epilogue.output_count, epilogue.packings
    for keyword in options.keys() - _OPTIONS:
        raise TypeError(f"{name}: '{keyword}' is not an option. In JAX the options are {', '.join(_OPTIONS)}.")
    if any(isinstance(array_of(x), Quantized) for x in inputs):
        raise TypeError(f"{name}: an input is a Quantized, which in JAX only an operand may be. Pass its parts.")
    a, b, *indices = _arrays(name, (a, b, *map(options.get, _OPTIONS[1:4])))
    inputs, out_dtype = _arrays(name, inputs), options.get("out_dtype")
    precision, invariant = options.get("precision", "default"), options.get("batch_invariant", False)
    given = options_of(
        name, precision, options.get("max_sms"), options.get("config"), *described(name, indices), invariant
    )  # type: ignore[call-arg]
    shapes = _native.infer_outputs(epilogue, *described(name, (a, b, inputs)), given)  # type: ignore[call-arg]
    out_dtype = flattened(name, packings, count, inputs, None, out_dtype)[1] if packings else out_dtype
    dtypes = per_output(name, "out_dtype", None if out_dtype is None else dtype_names(out_dtype, name), count)

    if min(a.ndim, b.ndim) == 1:
        if sees_axes(epilogue.text) or isinstance(a if a.ndim == 1 else b, Quantized):
            raise ValueError(f"{name}: in JAX this call needs operands of two axes or more. Reshape the vector.")
        inputs = tuple(x[..., None] if b.ndim == 1 and x.ndim else x for x in inputs)
        inputs = tuple(x[..., None, :] if a.ndim == 1 and x.ndim else x for x in inputs)
        a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    call = Product(
        name=name,
        text=epilogue.text,
        dtypes=dtypes,
        precision=given.precision,
        max_sms=given.max_sms,
        batch_invariant=given.batch_invariant,
        config=given.config,
    )
    results = call(Arguments(a, b, inputs, *indices))
    outputs = tuple(x.reshape(shape) for x, (shape, _) in zip(results, shapes, strict=True))
    constants = [(*x[:5], x[5] and jnp.float32(x[5])) for x in packings]
    return regrouped(tuple(constants), outputs, (None, None), inputs, None)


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
    inputs = () if bias is None else (bias if options.get("offsets") is None else ragged_bias(bias),)
    return _run(matmul_epilogue(activation, bias is not None, gate_layout, False), a, b, inputs, options)[0]


def fuse(epilogue: Callable[..., Any] | str) -> Callable[..., Any]:
    """`gs.fuse` for JAX arrays. It also takes a result of `gs.fuse`. Calls have all the options but `out`."""
    fused = epilogue if isinstance(epilogue, Fused) else Fused(epilogue)

    def call(a: Any, b: Any, /, *inputs: Any, **options: Any) -> Any:
        trace, inputs = fused._specialise(inputs, literally=True)
        outputs = _run(trace.epilogue, a, b, inputs, options)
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
    quantize_activations: DType | None = None,
    precision: Precision = "default",
    batch_invariant: bool = False,
    max_sms: int | None = None,
    out_dtype: DType | None = None,
) -> jax.Array:
    """`gs.moe` on JAX arrays."""
    options = layer_options(x, gate_layout, precision, max_sms, out_dtype, quantize_activations, batch_invariant)
    tensors = Tensors(*_arrays("moe", (x, ids, weights, w_in, w_out, bias_in, bias_out)))
    call = Experts(
        name="moe",
        activation=traced_activation(activation),
        texts=epilogue_texts(activation, options[0], bias_in is not None, None, STORED_NAMES.get(tensors.x.dtype, ""))[
            2:
        ],
        formula=formula_of(function_of(activation)),
        in_pairs=options[0],
        dtype=options[3],
        format=options[4],
        precision=precision,
        max_sms=max_sms,
        batch_invariant=batch_invariant,
    )
    return call(tensors)[0]
