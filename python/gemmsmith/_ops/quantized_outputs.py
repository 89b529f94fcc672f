"""Between the engine's outputs, where a `quantize` is up to three tensors, and the caller's. Dynamo can trace it."""

import contextlib
from typing import Any

from gemmsmith._dispatch import constant, per_output
from gemmsmith._dtypes import FORMATS, format_name
from gemmsmith._epilogue.tracing import Packing
from gemmsmith._frameworks import Tensor, as_number
from gemmsmith._operands import storage
from gemmsmith._operands.per_group import PerGroup
from gemmsmith._operands.protocol import tensors_of
from gemmsmith._operands.quantized import Block, Quantized, assembled, note_origin, of_parts


def packing_of_each(packings: tuple[Packing, ...], count: int) -> list[Packing | None]:
    """For each of the caller's outputs, out of the engine's `count`."""
    result: list[Packing | None] = []
    position = 0
    for packing in packings:
        result += [*[None] * (packing[2] - position), packing]
        position = packing[2] + packing[3]
    return result + [None] * (count - position)


def output_count(packings: tuple[Packing, ...], count: int) -> int:
    return len(packing_of_each(packings, count))


def _given_scale(packing: Packing, inputs: tuple[Any, ...]) -> Any:
    _, block, _, _, source, number = packing
    scale: Any = number if source is None or source >= len(inputs) else inputs[source]
    is_per_group = isinstance(scale, PerGroup)
    scale = scale.tensor if isinstance(scale, PerGroup) else scale
    scale = scale.dequantize() if isinstance(scale, Quantized) else scale
    if is_per_group and block is None and len(storage.shape_of(scale)) < 3:
        return scale[:, None] if len(scale.shape) == 2 else scale[:, None, None]
    return scale


def flattened(
    name: str, packings: tuple[Packing, ...], count: int, inputs: tuple[Any, ...], out: Any, out_dtype: Any
) -> tuple[Any, Any]:
    """`out` and `out_dtype` for the engine's `count` outputs. A single `out_dtype` is for those without scales."""
    if out is None and out_dtype is None:
        return None, None
    each = packing_of_each(packings, count)
    is_shared = not isinstance(out_dtype, (tuple, list)) and None in each
    targets: list[Any] = []
    dtypes: list[Any] = []
    for index, (packing, target, dtype) in enumerate(
        zip(
            each,
            per_output(name, "out", out, len(each)),
            per_output(name, "out_dtype", out_dtype, len(each)),
            strict=True,
        )
    ):
        if packing is None:
            targets.append(target)
            dtypes.append(dtype)
            continue
        format, block, _, parts, _, _ = packing
        if dtype is not None and not is_shared:
            constant(check_quantized_type, name, dtype, format)
        scale = _given_scale(packing, inputs) if parts == 1 else None
        argument = "out" if len(each) == 1 else f"out[{index}]"
        targets += written_parts(name, argument, target, format, block, parts, scale)
        dtypes += [None] * parts
    return None if out is None else tuple(targets), tuple(dtypes)


def check_quantized_type(call: str, dtype: Any, format: str) -> None:
    """That an `out_dtype` which is meant for a quantized output is its format."""
    with contextlib.suppress(TypeError, ValueError):
        if dtype is None or format_name(dtype, "") == format:
            return
    raise TypeError(f"{call}: 'out_dtype' is {dtype!r} for an output quantized to {format}. Pass None for it.")


def regrouped(
    packings: tuple[Packing, ...],
    outputs: tuple[Any, ...],
    operands: tuple[Any, Any],
    inputs: tuple[Any, ...],
    out: Any,
) -> tuple[Any, ...]:
    """The caller's outputs."""
    each = packing_of_each(packings, len(outputs))
    results = []
    position = 0
    for packing, target in zip(each, per_output("", "out", out, len(each)), strict=True):
        if packing is None:
            results.append(outputs[position])
            position += 1
            continue
        format, block, _, parts, _, _ = packing
        scale = _given_scale(packing, inputs) if parts == 1 else None
        result = result_of(outputs[position : position + parts], format, block, scale, target)
        results.append(note_origin(result, *operands, *inputs))
        position += parts
    return tuple(results)


def written_parts(
    call: str, argument: str, out: Any, format: str, block: Block | None, count: int, scale: Any
) -> tuple[Tensor | None, ...]:
    """The `count` tensors of `out` that one `quantize` writes. With a given `scale` those are its values alone."""
    if out is None:
        return (None,) * count
    if not isinstance(out, Quantized):
        description = storage.describe(out) if count == 1 else None
        if description is not None and description[1] == format:
            return (out,)
        raise TypeError(
            f"{call}: '{argument}' is {f'of type {type(out).__name__}' if description is None else description[1]}, "
            f"but the result is quantized. Pass a gs.Quantized of {format}, such as an earlier result."
        )
    if out.format != format:
        raise TypeError(f"{call}: '{argument}' is {out.format}, but the result is {format}. Pass one of that format.")
    if [*(out.block or ())] != [*(block or ())]:  # Dynamo cannot compare a traced tuple with a constant one.
        raise ValueError(
            f"{call}: '{argument}' has block={out.block}, but the result has block={block}. Pass one with that block."
        )
    if out._fragment_order:
        raise ValueError(f"{call}: '{argument}' is a part of a packed weight, which is frozen. Pass another.")
    if FORMATS[format].has_global_scale:
        if out.global_scale is None:
            raise ValueError(f"{call}: '{argument}' has no global scale, but the result has. Pass an earlier result.")
    elif (out.zero_point is not None) != (count == 3):
        raise ValueError(
            f"{call}: '{argument}' has {'no ' if count == 3 else ''}zero points, but the result has "
            f"{'them' if count == 3 else 'none'}. Pass one that agrees with 'symmetric'."
        )
    if count == 1 and scale is not out.scales:
        _check_room_for_scale(call, argument, out, scale)
    return tuple(tensors_of(out)[:count])


def _check_room_for_scale(call: str, argument: str, out: Quantized, scale: Any) -> None:
    shape, dtype = storage.describe(scale) or ((), "float32")
    own_shape, own_dtype = storage.describe(out.scales) or ((), "")
    has_room = len(shape) <= len(own_shape) and all(shape[i] in (1, own_shape[i]) for i in range(-len(shape), 0))
    if not has_room or own_dtype not in (dtype, "float32") or not storage.can_assign(out.scales, scale):
        raise ValueError(
            f"{call}: the scales of '{argument}' are {own_dtype} {own_shape}, but must be able to take a copy of the "
            f"given scale, {dtype} {shape}. Pass its .values alone."
        )


def result_of(tensors: tuple[Tensor, ...], format: str, block: Block | None, scale: Any, out: Any) -> Quantized:
    """What one `quantize` returns, given the tensors that it wrote."""
    if isinstance(out, Quantized):
        if len(tensors) == 1 and scale is not out.scales:
            storage.assign(out.scales, scale)
        return out
    if len(tensors) > 1:
        return of_parts(tensors, block, format)
    values = tensors[0]
    if storage.is_torch(scale) and storage.is_torch(values):
        scale = scale if scale.device == values.device else scale.to(values.device)  # A scalar may be on the host.
    elif as_number(scale) is not None:
        scale = storage.filled(values, (), scale, "float32")
    return assembled(values, scale, block, None, format)
