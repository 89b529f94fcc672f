"""`gs.matmul`: a product with the epilogue of a linear layer."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Literal

from gemmsmith import _dispatch, _native
from gemmsmith._activations import Activation, is_gated, name_of, remembered
from gemmsmith._dtypes import MX_FORMATS, DType
from gemmsmith._epilogue_text import quantizing
from gemmsmith._frameworks import Foreign, Tensor
from gemmsmith._functions import halves, pairs
from gemmsmith._options import Options, Precision, options_of
from gemmsmith._per_group import PerGroup
from gemmsmith._quantized import Quantized, note_origin
from gemmsmith._quantized_outputs import Packing, flattened
from gemmsmith._value import Value, node_of


def _trace(has_bias: bool, activation: Callable[..., Value], gate_layout: str, accumulate: bool) -> _native.Epilogue:
    bias, out = _native.input("bias"), _native.input("out")
    z = Value(_native.acc()) + Value(bias) if has_bias else Value(_native.acc())
    if is_gated(activation):
        z = activation(*(pairs(z) if gate_layout == "pairs" else halves(z)))
    elif gate_layout == "pairs":
        raise ValueError("matmul: 'gate_layout' is 'pairs', but the activation is not a function of (gate, up).")
    else:
        z = activation(z)
    z = Value(node_of(z, "matmul: the activation's result"))
    result = node_of(z + Value(out) if accumulate else z, "matmul")
    return _native.Epilogue.build([bias] * has_bias + [out] * accumulate, [result], "matmul")


@remembered
def matmul_epilogue(
    activation: Activation | None, has_bias: bool, gate_layout: str, accumulate: bool
) -> _native.Epilogue:
    """The epilogue that `matmul` runs. Its inputs are the bias if there is one, then `out` if it accumulates."""
    if gate_layout not in ("halves", "pairs"):
        raise ValueError(f"matmul: 'gate_layout' is {gate_layout!r}, but must be 'halves' or 'pairs'.")
    if accumulate not in (False, True):
        raise TypeError(f"matmul: 'accumulate' is {accumulate!r}, but must be True or False.")
    if callable(activation):
        if (name := name_of(activation)) is None:
            return _trace(has_bias, activation, gate_layout, bool(accumulate))
        activation = name
    if not isinstance(activation, str | None):
        raise TypeError(f"matmul: 'activation' is {activation!r}, but must be a name, a function or None.")
    return _native.Epilogue.for_matmul(has_bias, activation or None, gate_layout == "pairs", bool(accumulate))


def matmul_text(activation: Activation | None, has_bias: bool, gate_layout: str, accumulate: bool) -> str:
    return matmul_epilogue(activation, has_bias, gate_layout, accumulate).text


def ragged_bias(bias: Any) -> Any:
    """With ragged rows, a matrix has a row for each group."""
    is_opaque = not hasattr(bias, "shape") and hasattr(bias, "__dlpack__")
    described = Foreign().export(bias, "describe") if is_opaque else bias
    return PerGroup(bias) if len(getattr(described, "shape", ())) == 2 else bias


def _accumulating(inputs: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
    if isinstance(out, tuple | list) and out:
        out = out[0]
    if out is None:
        raise ValueError("matmul: 'accumulate' is True, but there is no 'out' to add into. Pass one.")
    return (*inputs, out)


@remembered
def _quantizing(
    activation: Activation | None,
    has_bias: bool,
    gate_layout: str,
    format: str,
    rows: int,
    columns: int,
    symmetric: bool,
) -> tuple[str, int, tuple[Packing, ...]]:
    text = quantizing(matmul_text(activation, has_bias, gate_layout, False), format, (rows, columns), symmetric)
    epilogue = _dispatch.parse(text, "matmul")
    return text, epilogue.output_count, epilogue.packings


def _form_of(out: Quantized, accumulate: bool) -> tuple[str, int, int, bool]:
    if accumulate:
        raise TypeError("matmul: 'out' is a Quantized, but 'accumulate' needs a plain tensor. Use gs.fuse.")
    if out.block is None:
        raise TypeError(
            "matmul: 'out' is a Quantized with no block, whose scales could be meant as given or as found. Give it a "
            "block, such as (1, -1), to have them found, or return gs.quantize(...) from a function under gs.fuse."
        )
    rows, columns = operator.index(out.block[0]), operator.index(out.block[1])  # Dynamo may have made them symbols.
    if out.format in MX_FORMATS and rows != 1:
        raise ValueError(
            f"matmul: 'out' is a transposed {out.format}, but a result's MX blocks lie along its rows. "
            "Pass out.mT, and swap the operands."
        )
    return out.format, rows, columns, out.zero_point is None


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | float | None = None,
    activation: Activation | None = None,
    gate_layout: Literal["halves", "pairs"] = "halves",
    accumulate: bool = False,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    offsets: Tensor | None = None,
    k_offsets: Tensor | None = None,
    gather: Tensor | None = None,
    precision: Precision = "default",
    batch_invariant: bool = False,
    max_sms: int | None = None,
    config: str | None = None,
) -> Tensor:
    """Computes `activation(a @ b + bias)` in one pass, summing in float32, or for int8 operands exactly.

    Shapes and broadcasting are `numpy.matmul`'s. The result is the same kind of tensor as `a`, on the same device,
    and ordered on that framework's current stream. With PyTorch, the call is differentiable, follows autocast and
    can be compiled.

    Args:
        a: (..., M, K), with any strides. Like `b`, it may be fp8 or int8, plain or as a `gs.Quantized`.
        b: (..., K, N), with any strides. Pass a linear layer's weight as `w.T`. Either operand may be 2:4 sparse: see
            `gs.sparse24`.
        bias: A number, or a tensor that broadcasts against the product. With `offsets`, a matrix is (E, N).
        activation: A name such as "gelu", or a function of (x) or of (gate, up). A gated one halves the width.
            Numbers that a function reads from its surroundings are compiled in, anew whenever they change.
        gate_layout: Whether gate and up are the left and right halves, or the even and odd columns.
        accumulate: Adds the result into `out`.
        out: Where to write the result. It is also returned. A `gs.Quantized` with a block gets its scales found.
        out_dtype: The result's type, by default `a`'s. For an 8-bit `a` it is bfloat16, but for plain int8 it is
            int32, or float32 once the value has met a float.
        offsets: Ragged rows: E + 1 integers from 0, on the operands' device. Rows from `offsets[e]` up to
            `offsets[e + 1]` meet `b[e]`, of (E, K, N). Later rows are zero in a new result, and untouched in `out`.
        k_offsets: Ragged K, likewise: `a` is (M, K), `b` is (K, N), and the result is (E, M, N).
        gather: Indices into `a`'s rows, or with `k_offsets` into its columns. One out of range stands for zeros.
        precision: "tf32" lets a GPU round float32 operands to tf32. "fast" also allows its coarser tanh, and fp8 sums
            that are not promoted to float32.
        batch_invariant: A row's bits depend on nothing but that row: not on M, its position or its neighbours. It is
            refused with `k_offsets`.
        max_sms: A speed hint: use at most this many of the GPU's SMs. The CPU ignores it.
        config: A speed hint: force a config, by the name that `explain` prints.
    """
    options = options_of("matmul", precision, max_sms, config, offsets, k_offsets, gather, batch_invariant)
    inputs = () if bias is None else (bias if offsets is None else ragged_bias(bias),)
    if isinstance(out, Quantized):
        form = activation, bias is not None, gate_layout, *_form_of(out, accumulate)
        return _run_quantizing(form, a, b, inputs, out, out_dtype, options)
    if _dispatch.is_compiling(a):
        from gemmsmith._torch import dynamo

        text = dynamo.evaluate(matmul_text, activation, bias is not None, gate_layout, accumulate)
        inputs = _accumulating(inputs, out) if accumulate else inputs
        return dynamo.run("matmul", text, 1, a, b, inputs, out, out_dtype, options)[0]
    epilogue = matmul_epilogue(activation, bias is not None, gate_layout, accumulate)
    if accumulate:
        inputs = _accumulating(inputs, out)
    return _dispatch.run(epilogue, a, b, inputs, out, out_dtype, options)[0]


def _run_quantizing(
    form: tuple[Any, ...],
    a: Tensor,
    b: Tensor,
    inputs: tuple[Any, ...],
    out: Quantized,
    out_dtype: Any,
    options: Options,
) -> Quantized:
    if _dispatch.is_compiling(a):
        from gemmsmith._torch import dynamo

        text, count, packings = dynamo.evaluate(_quantizing, *form)
        run = functools.partial(dynamo.run, "matmul", text, count)
    else:
        text, count, packings = _quantizing(*form)
        run = functools.partial(_dispatch.run, _dispatch.parse(text, "matmul"))
    run(a, b, inputs, *flattened("matmul", packings, count, inputs, out, out_dtype), options)
    return note_origin(out)


def explain(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | float | None = None,
    activation: Activation | None = None,
    gate_layout: Literal["halves", "pairs"] = "halves",
    accumulate: bool = False,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    offsets: Tensor | None = None,
    k_offsets: Tensor | None = None,
    gather: Tensor | None = None,
    precision: Precision = "default",
    batch_invariant: bool = False,
    max_sms: int | None = None,
    config: str | None = None,
    arch: str | None = None,
) -> _native.Explanation:
    """Describes the steps, configs and kernel source of the same call of `matmul`, without running it.

    `arch`, such as "sm_90" or "cpu", plans for that architecture in place of the operands' device, and needs no GPU.
    Kernels are compiled, and cached, if NVRTC is there.
    """
    epilogue = matmul_epilogue(activation, bias is not None, gate_layout, accumulate)
    options = options_of("matmul", precision, max_sms, config, offsets, k_offsets, gather, batch_invariant)
    inputs = () if bias is None else (bias if offsets is None else ragged_bias(bias),)
    if isinstance(out, Quantized):
        text, count, packings = _quantizing(activation, bias is not None, gate_layout, *_form_of(out, accumulate))
        epilogue = _dispatch.parse(text, "matmul")
        out, out_dtype = flattened("matmul", packings, count, inputs, out, out_dtype)
    elif accumulate:
        inputs = _accumulating(inputs, out)
    return _dispatch.explain(epilogue, a, b, inputs, out, out_dtype, options, arch)
