"""`gs.quantize`, on tensors and inside `gs.fuse`."""

from typing import Any

from gemmsmith import _dispatch, _native
from gemmsmith._dtypes import FORMATS, GROUPED_FORMATS, DType, format_name
from gemmsmith._epilogue.value import QuantizedValue, Value, node_of
from gemmsmith._frameworks import Tensor
from gemmsmith._operands import groups
from gemmsmith._operands.quantized import Block, Quantized, checked_block, checked_scales, note_origin, refuse_gradient
from gemmsmith._ops.quantized_outputs import result_of, written_parts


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
            a power of two for every 32 elements of the last axis. Or "int4", "nf4" or "nvfp4", with groups along the
            last axis too. nvfp4 gets a global scale for each matrix, so `gs.fuse` cannot give it. Those six take no
            `scale`.
        block: The rows and columns that share a scale, where -1 is a whole axis: (1, -1) gives a scale per row.
            Without it, the whole tensor has one, but int4 has (1, 128) and nf4 (1, 64).
        scale: Scales to use, in place of finding them: a number, or a tensor that broadcasts against `x` or has an
            element per `block`. Values that do not fit saturate. The result holds these scales.
        power_of_two: Rounds each scale that is found up to a power of two.
        symmetric: If False, int8 and int4 also get zero points, so that their range covers that of the values and 0.
        out: A `Quantized` of the same format and block to write to, which is also returned. With `scale`, it gets a
            copy of that, or may be the values alone.
    """
    format, block = _dispatch.constant(format_name, format, "quantize"), checked_block("quantize", block)
    _check_flags(format, scale, power_of_two, symmetric)
    if format in GROUPED_FORMATS:
        if block is None and FORMATS[format].default_group:
            block = 1, FORMATS[format].default_group
        block = groups.checked_block("quantize", format, block, may_transpose=False)
    if isinstance(x, (Value, QuantizedValue)):
        if out is not None:
            raise TypeError("quantize: 'out' was given inside gs.fuse. Pass it to the call of the fused function.")
        value = node_of(x, "quantize")
        if scale is None:
            return QuantizedValue(_native.quantize_value(value, format, block, power_of_two, symmetric))
        return QuantizedValue([_native.quantize_value_with(value, format, node_of(scale, "quantize's scale"), block)])

    if isinstance(x, Quantized):
        raise TypeError("quantize: 'x' is a Quantized already, but must be a float tensor. Pass x.dequantize().")
    if scale is not None:
        scale = checked_scales("quantize", ("scale", "x"), scale, x, block)
    count = 1 if scale is not None else 2 if symmetric and not FORMATS[format].has_global_scale else 3
    targets = written_parts("quantize", "out", out, format, block, count, scale)
    refuse_gradient("quantize", "'out'", out)
    constants = format, block, power_of_two, symmetric
    tensors = _dispatch.call(_text, constants, (x, scale), None if out is None else targets)
    return note_origin(result_of(tensors, format, block, scale, out), x)


def _check_flags(format: str, scale: Any, power_of_two: bool, symmetric: bool) -> None:
    for name, flag, default in (("power_of_two", power_of_two, False), ("symmetric", symmetric, True)):
        _dispatch.check_flag("quantize", name, flag)
        if flag != default and scale is not None:
            raise ValueError(
                f"quantize: '{name}' is {flag}, but that is about finding scales, and 'scale' is given. Leave one out."
            )
    if scale is not None and format in GROUPED_FORMATS:
        raise ValueError(f"quantize: 'scale' is given, but the scales of {format} are always found. Leave it out.")


def quantizing_fields(format: str, block: Block | None, symmetric: bool) -> str:
    return f"format={format} zero_point={not symmetric:d}" + (f" block=[{block[0]},{block[1]}]" if block else "")


def _text(format: str, block: Block | None, power_of_two: bool, symmetric: bool) -> str:
    return f"quantize version=1 {quantizing_fields(format, block, symmetric)} power_of_two={power_of_two:d}"
