"""`gs.quantize`, on tensors and inside `gs.fuse`, and its inverse."""

from typing import Any

from gemmsmith import _dispatch, _mx, _native, _storage
from gemmsmith._dtypes import MX_FORMATS, DType, dtype_name, format_name
from gemmsmith._frameworks import Tensor
from gemmsmith._quantized import (
    Block,
    Quantized,
    checked_block,
    checked_scales,
    has_origin,
    note_origin,
    refuse_gradient,
)
from gemmsmith._quantized_outputs import result_of, written_parts
from gemmsmith._value import QuantizedValue, Value, node_of


def quantize(
    x: Tensor | Value,
    format: DType,
    *,
    block: Block | None = None,
    scale: Tensor | Value | float | None = None,
    power_of_two: bool = False,
    symmetric: bool = True,
    out: Quantized | Tensor | None = None,
) -> Any:
    """`x` in 8 or 4 bits, as a `gs.Quantized`. Each scale takes the greatest magnitude that it covers to the format's.

        xq = gs.quantize(x, "float8_e4m3fn", block=(1, 128))

    Inside `gs.fuse`, `x` is a traced value, the result can only be returned, and `out` belongs to the call. There is
    no derivative: if `x` requires grad, a backward pass that reaches the result raises.

    Args:
        x: A float tensor with any strides.
        format: "float8_e4m3fn", "float8_e5m2" or "int8", or such a dtype. Or "mxfp8", "mxfp8_e5m2" or "mxfp4", with
            a power of two for every 32 elements of the last axis, and no `scale`.
        block: The rows and columns that share a scale, where -1 is a whole axis: (1, -1) gives a scale per row.
            Without it, the whole tensor has one.
        scale: Scales to use, in place of finding them: a number, or a tensor that broadcasts against `x` or has an
            element per `block`. Values that do not fit saturate. The result holds these scales.
        power_of_two: Rounds each scale that is found up to a power of two.
        symmetric: If False, int8 also gets zero points, so that its range covers that of the values and 0.
        out: A `Quantized` of the same format and block to write to, which is also returned. With `scale`, it gets a
            copy of that, or may be the values alone.
    """
    format, block = format_name(format, "quantize"), checked_block("quantize", block)
    _check_flags(format, scale, power_of_two, symmetric)
    if format in MX_FORMATS:
        block = _mx.checked_block("quantize", format, block, may_transpose=False)
    if isinstance(x, (Value, QuantizedValue)):
        if out is not None:
            raise TypeError("quantize: 'out' was given inside gs.fuse. Pass it to the call of the fused function.")
        value = node_of(x, "quantize")
        if scale is None:
            return QuantizedValue(_native.quantize_value(value, format, block, power_of_two, symmetric))
        return QuantizedValue([_native.quantize_value_with(value, format, node_of(scale, "quantize's scale"), block)])

    if isinstance(x, Quantized):
        raise TypeError("quantize: 'x' is a Quantized already, but must be a float tensor. Pass x.dequantize().")
    if format in MX_FORMATS:
        _check_mx_shape(x, format)
    if scale is not None:
        scale = checked_scales("quantize", ("scale", "x"), scale, x, block)
    count = 1 if scale is not None else 2 if symmetric else 3
    targets = written_parts("quantize", "out", out, format, block, count, scale)
    refuse_gradient("quantize", "'out'", out)
    if _dispatch.is_traced(x, "quantize"):
        from gemmsmith._torch import quantize as operators

        tensors = operators.quantize(x, format, block, scale, power_of_two, targets)
    else:
        tensors = _native.quantize(x, format, block, scale, power_of_two, targets)
    return note_origin(result_of(tensors, format, block, scale, out), x)


def _check_flags(format: str, scale: Any, power_of_two: bool, symmetric: bool) -> None:
    for name, flag, default in (("power_of_two", power_of_two, False), ("symmetric", symmetric, True)):
        if not isinstance(flag, bool):
            raise TypeError(f"quantize: '{name}' is {flag!r}, but must be True or False.")
        if flag != default and scale is not None:
            raise ValueError(
                f"quantize: '{name}' is {flag}, but that is about finding scales, and 'scale' is given. Leave one out."
            )
    if scale is not None and format in MX_FORMATS:
        raise ValueError(f"quantize: 'scale' is given, but the scales of {format} are always found. Leave it out.")
    if not symmetric and format != "int8":
        raise ValueError(
            f"quantize: 'symmetric' is False for {format}, but only int8 has zero points. Leave it out, or use int8."
        )


def _check_mx_shape(x: Tensor, format: str) -> None:
    description = _storage.describe(x)
    if description is None:
        return
    shape = description[0]
    if not shape:
        raise ValueError(f"quantize: 'x' has no axes, but {format} needs one for its blocks. Reshape it.")
    if format == "mxfp4" and shape[-1] % 2:
        raise ValueError(f"quantize: 'x' is {shape}, but the last axis of mxfp4 must be even. Pad it with a zero.")


def dequantize(x: Quantized, dtype: DType) -> Tensor:
    name = dtype_name(dtype, "dequantize", "dtype")
    if name not in ("float32", "bfloat16", "float16"):
        raise TypeError(f"dequantize: 'dtype' is {name}, but must be float32, bfloat16 or float16. Convert the result.")
    refuse_gradient("dequantize", "the tensor", x)
    if has_origin(x):
        from gemmsmith._torch import origins

        return origins.tied("dequantize", lambda: _real_values(x, name), [x])
    return _real_values(x, name)


def _real_values(x: Quantized, name: str) -> Tensor:
    if _dispatch.is_traced(x.values, "dequantize"):
        from gemmsmith._torch import quantize as operators

        return operators.dequantize(x, name)
    return _native.dequantize(x, name)
