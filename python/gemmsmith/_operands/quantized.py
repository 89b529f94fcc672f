"""`gs.Quantized`: an 8-bit or 4-bit tensor with its scales."""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gemmsmith import _dispatch
from gemmsmith._dtypes import FORMATS, GROUPED_FORMATS, PLAIN_FORMATS, DType, dtype_name, format_name
from gemmsmith._frameworks import Tensor, as_number, hooks_for
from gemmsmith._operands import groups, storage
from gemmsmith._operands.protocol import TRACKED, Operand, tensors_of

Block: TypeAlias = tuple[int, int]

_SCALE_TYPES = ("float32", "bfloat16", "float16", "float64", "float8_e4m3fn", "float8_e5m2")
_SCALES = "a tensor or a number"
_ZERO_POINT_TYPES = ("int32", "int8", "int64")
_origins_by_values: dict[int, tuple[Any, ...] | None] = {}


class Quantized(Operand):
    """A narrow tensor whose real values are `(values - zero_point) * scales`. It can be an operand, input or `out`.

        w = gs.Quantized(checkpoint["weight"], checkpoint["weight_scale_inv"], block=(128, 128))
        y = gs.matmul(x, w.T)

    It holds the tensors that it is given, and copies nothing.

    The MX formats have a scale byte b, which stands for 2^(b - 127), for every 32 elements of the last axis. The values
    of "mxfp4" are uint8 (..., N, K/2) or (..., N, K/32, 16), its scales are (..., N, K/32), and `.mT` makes a weight.

    The values of "int4", "nf4" and "nvfp4" are uint8 (..., N, K/2) too, with the even element in a byte's low half. A
    nibble n of int4 is n - 8. That and nf4 have float scales in `block=(1, g)`, where g is a multiple of 32 or -1.
    nvfp4 has a float8_e4m3fn scale for every 16 elements, and a `global_scale` that multiplies those.

    Args:
        values: float8_e4m3fn, float8_e5m2 or int8, with any strides; or uint8 storage, with a `format`.
        scales: A number, or a float tensor. Without a `block` it broadcasts against `values`: (), (M, 1), (1, N),
            (E, 1, 1). For a ragged product, a matrix's scales may have a leading axis of groups.
        block: The rows and columns that share a scale, where -1 is a whole axis. The last two axes of `scales` then
            count blocks, and the last block of an axis may be short.
        zero_point: Of int8 and int4: an integer, or a tensor of them that is laid out by the rule of the scales.
            Those of int4 are from -8 to 7.
        format: The values' type, by name or as a framework's dtype; or "mxfp8", "mxfp8_e5m2", "mxfp4", "int4", "nvfp4"
            or "nf4". Scales of uint8 or float8_e8m0fnu imply an MX format, which for uint8 values is "mxfp4".
        global_scale: Of nvfp4 only: a number, or a float tensor that broadcasts over matrices and rows, as () and
            (E, 1, 1) and (N, 1) do.
    """

    __slots__ = ("_fragment_order", "_origin", "block", "format", "global_scale", "scales", "values", "zero_point")
    _fields = ("values", "scales", "zero_point")
    _as_array = "Use .dequantize() for its real values, or .values."

    values: Tensor
    scales: Tensor
    block: Block | None
    zero_point: Tensor | None
    global_scale: Tensor | None
    format: str
    _fragment_order: bool
    """Whether `gs.pack` has put its 4-bit values in the order that tensor cores take them."""
    _origin: tuple[Any, ...] | None
    """Set if it was quantized from tensors that require grad. See `torch/_ops/origins.py`."""

    def __init__(
        self,
        values: Tensor,
        scales: Tensor | float,
        *,
        block: Block | None = None,
        zero_point: Tensor | int | None = None,
        format: DType | None = None,
        global_scale: Tensor | float | None = None,
    ) -> None:
        shape, dtype = described("Quantized", "values", values, "a tensor")
        is_number = not storage.is_torch(scales) and as_number(scales) is not None
        scales_shape, scales_type = ((), "") if is_number else described("Quantized", "scales", scales, _SCALES)
        self.format = _format_of(dtype, scales_type, format)
        self.block = checked_block("Quantized", block)
        if self.format in GROUPED_FORMATS:
            self.block = groups.checked_block("Quantized", self.format, self.block, may_transpose=len(shape) > 1)
            self.values = groups.stored_values(values, shape, dtype, self.format, scales_shape)
            self.scales = _checked_group_scales(self, scales, scales_type)
        else:
            self.values = values if dtype == self.format else storage.reinterpreted(values, self.format)
            self.scales = _checked_part(self, "scales", scales, _SCALE_TYPES)
        self.zero_point, self._origin, self._fragment_order = None, origin_of_values(values), False
        if zero_point is not None:
            if not FORMATS[self.format].has_zero_points:
                raise TypeError(
                    f"Quantized: 'values' is {self.format}, but only int8 and int4 have a 'zero_point'. Leave it out."
                )
            if self.format == "int4" and isinstance(zero_point, int) and not -8 <= zero_point <= 7:
                raise ValueError(
                    f"Quantized: 'zero_point' is {zero_point}, but those of int4 are from -8 to 7, since a nibble n is "
                    "n - 8 already. Subtract 8 from one that counts from 0."
                )
            self.zero_point = _checked_part(self, "zero_point", zero_point, _ZERO_POINT_TYPES)
        self.global_scale = None if global_scale is None else _checked_global_scale(self, global_scale)
        hooks_for(values)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the real values."""
        return groups.real_shape(storage.shape_of(self.values), self.format, self.block)

    def _names(self) -> tuple[str, ...]:
        return ("values", "scales", "global_scale") if FORMATS[self.format].has_global_scale else self._fields

    def _static(self) -> list[Any]:
        return [self.format, *(self.block or ()), *([True] if self._fragment_order else [])]

    @classmethod
    def _assemble(cls, children: Sequence[Any], static: Sequence[Any]) -> Quantized:
        block = (static[1], static[2]) if len(static) > 1 else None
        result = of_parts(children, block, static[0])
        result._origin, result._fragment_order = origin_of_values(children[0]), len(static) > 3
        return result

    def _flatten(self) -> tuple[str, tuple[Any, ...]]:
        mark = TRACKED if self._origin is not None and self._origins() else ""
        form = f"{mark}quantized:{block_form(self.block)}:{self.format}{':fragments' if self._fragment_order else ''}"
        if self.global_scale is None:
            return form + ",", (self.values, self.scales, self.zero_point)
        return form + ":global,", (self.values, self.scales, self.zero_point, self.global_scale)

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> Quantized:
        result = of_parts([None if x is None else function(x) for x in self._children()], self.block, self.format)
        result._fragment_order = self._fragment_order
        result._origin = self._origin
        return result

    def _origins(self) -> list[Tensor]:
        """Those that exist and need a gradient now."""
        origins = [x if storage.is_torch(x) else x() for x in self._origin or ()]
        return [x for x in origins if storage.needs_gradient(x)]

    def _transposed(self) -> Quantized:
        result = self._mapped(storage.transposed)
        result.block = None if self.block is None else (self.block[1], self.block[0])
        return result

    def dequantize(self, dtype: DType = "float32") -> Tensor:
        """The real values, computed in float32 and rounded once to `dtype`."""
        refuse_gradient("dequantize", "the tensor", self)
        return _dispatch.call(_dequantize_text, (dtype,), (self,))[0]

    def __repr__(self) -> str:
        fields = [f"shape={self.shape}", f"format={self.format!r}", f"scales={_shown(self.scales)}"]
        fields += [] if self.block is None else [f"block={self.block}"]
        fields += [] if self.zero_point is None else [f"zero_point={_shown(self.zero_point)}"]
        fields += [] if self.global_scale is None else [f"global_scale={_shown(self.global_scale)}"]
        fields += [f"device='{self.values.device}'"] if hasattr(self.values, "device") else []
        return f"<gemmsmith.Quantized {', '.join(fields)}>"

    def __copy__(self) -> Quantized:
        return self._mapped(lambda tensor: tensor)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("block", "format", *self._names())}
        # PyTorch cannot unpickle fp8 tensors outside torch.load, so they travel as their bytes.
        if storage.is_torch(self.values):
            state["values"] = storage.reinterpreted(self.values, "uint8")
        for name in "scales", "global_scale":
            own = storage.describe(state[name]) if storage.is_torch(state.get(name)) else None
            if own is not None and own[1] in PLAIN_FORMATS:
                state[name] = storage.reinterpreted(state[name], "uint8")
                state.setdefault("types", {})[name] = own[1]
        return {**state, "fragment_order": True} if self._fragment_order else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        for name, dtype in state.pop("types", {}).items():
            state[name] = storage.reinterpreted(state[name], dtype)
        # An epilogue's input may have become the scales, and there a vector is always a row.
        if _fits_either_axis(storage.shape_of(state["scales"]), storage.shape_of(state["values"])):
            state["scales"] = state["scales"][None]
        fragment_order = state.pop("fragment_order", False)
        Quantized.__init__(self, **state)
        self._fragment_order = fragment_order


def _dequantize_text(dtype: DType) -> str:
    name = dtype_name(dtype, "dequantize", "dtype")
    if name not in ("float32", "bfloat16", "float16"):
        raise TypeError(f"dequantize: 'dtype' is {name}, but must be float32, bfloat16 or float16. Convert the result.")
    return f"dequantize version=1 out_dtype={name}"


def block_form(block: Block | None) -> str:
    """Dynamo may have made the sizes symbols."""
    return "0:0" if block is None else f"{operator.index(block[0])}:{operator.index(block[1])}"


def assembled(
    values: Tensor,
    scales: Tensor,
    block: Block | None,
    zero_point: Tensor | None,
    format: str,
    global_scale: Tensor | None = None,
    fragment_order: bool = False,
) -> Quantized:
    """A `Quantized` of parts that are known to fit."""
    result = object.__new__(Quantized)
    result.values = values
    result.scales = scales
    result.block = block
    result.zero_point = zero_point
    result.global_scale = global_scale
    result.format = format
    result._fragment_order = fragment_order
    result._origin = None
    return result


def of_parts(parts: Sequence[Any], block: Block | None, format: str) -> Quantized:
    """The same of values, scales and perhaps a third part: zero points, or the global scale of a format with one."""
    third = parts[2] if len(parts) > 2 else None
    if FORMATS[format].has_global_scale:
        return assembled(parts[0], parts[1], block, None, format, third)
    return assembled(parts[0], parts[1], block, third, format)


def origin_of_values(values: Tensor) -> tuple[Any, ...] | None:
    """So that a `Quantized` that is taken apart and put together again keeps its origins."""
    if not storage.is_torch(values) or sys.modules["torch"].compiler.is_dynamo_compiling():
        return None
    return _origins_by_values.get(id(values))


def note_origin(result: Quantized, *arguments: Any) -> Quantized:
    """`result`, which has just been computed from `arguments`."""
    result._origin = None
    hooks = hooks_for(result.values)
    if hooks is not None:
        result._origin = hooks.origins_for(arguments)
    if storage.is_torch(result.values) and not sys.modules["torch"].compiler.is_dynamo_compiling():
        key = id(result.values)
        if result._origin is not None and key not in _origins_by_values:
            weakref.finalize(result.values, _origins_by_values.pop, key)
        if result._origin is not None or key in _origins_by_values:
            _origins_by_values[key] = result._origin
    return result


def refuse_gradient(call: str, subject: str, argument: Any) -> None:
    """Raises if PyTorch wants a gradient for a part of a `Quantized`, or for an 8-bit tensor."""
    is_quantized = isinstance(argument, Quantized)
    for tensor in tensors_of(argument) if is_quantized else (argument,):
        if storage.needs_gradient(tensor) and (is_quantized or tensor.dtype.itemsize == 1):
            kind = "is a Quantized with a tensor that" if is_quantized else f"is {tensor.dtype} and"
            raise RuntimeError(
                f"{call}: {subject} {kind} requires grad, but 8-bit values and their scales get no gradient. "
                "Freeze it with .requires_grad_(False) or .detach(), or make the call under torch.no_grad()."
            )


def checked_scales(call: str, names: tuple[str, str], scales: Any, values: Any, block: Block | None) -> Tensor:
    """`scales` as a tensor that fits `values`. `names` are those of the two arguments."""
    shape, _ = described(call, names[1], values, "a tensor")
    _require_matrix(call, names[1], shape, block)
    return _checked(call, names, scales, values, shape, block, _SCALE_TYPES)


def _checked_part(owner: Quantized, name: str, given: Any, types: tuple[str, ...]) -> Tensor:
    """Scales or zero points. A vector can only have blocks if they are groups."""
    shape = owner.shape
    if owner.format not in GROUPED_FORMATS:
        _require_matrix("Quantized", "values", shape, owner.block)
    try:
        return _checked("Quantized", (name, "values"), given, owner.values, shape, owner.block, types)
    except ValueError as error:
        own = FORMATS[owner.format]
        if own.packing == 1 or "blocks of" not in str(error):
            raise
        text = f"{error} That counts two values in each of the {storage.shape_of(owner.values)} bytes of {own.name}"
        if own.group:
            text += (
                f", whose values of (..., K/{own.group}, {own.group // 2}) need scales of (..., K/{own.group}). "
                "If the bytes hold another format, pass 'format'"
            )
        raise ValueError(text + ".") from None


def _checked_group_scales(owner: Quantized, scales: Any, dtype: str) -> Tensor:
    if not FORMATS[owner.format].group:
        return _checked_part(owner, "scales", scales, _SCALE_TYPES)
    scales = groups.stored_scales(scales, dtype, owner.format)
    return _checked_part(owner, "scales", scales, (groups.scales_type(owner.format),))


def _checked_global_scale(owner: Quantized, given: Any) -> Tensor:
    if not FORMATS[owner.format].has_global_scale:
        raise TypeError(
            f"Quantized: 'values' is {owner.format}, but only nvfp4 has a 'global_scale'. Multiply it into the scales."
        )
    assert owner.block is not None
    lines = block_counts(owner.shape, (1, -1) if owner.block[0] == 1 else (-1, 1))
    if storage.is_torch(given) or as_number(given) is None:
        shape, _ = described("Quantized", "global_scale", given, _SCALES)
        if not _fits(shape, lines, False):
            raise ValueError(
                f"Quantized: 'global_scale' is {shape} and 'values' is {owner.shape}, but it must broadcast to "
                f"{lines}, since it cannot vary along the axis of the groups. Reshape it."
            )
    return _checked("Quantized", ("global_scale", "values"), given, owner.values, lines, None, _SCALE_TYPES)


def _require_matrix(call: str, name: str, shape: tuple[int, ...], block: Block | None) -> None:
    if block is not None and len(shape) < 2:
        raise ValueError(f"{call}: '{name}' is {shape}, but a 'block' needs two axes. Leave 'block' out.")


def _checked(
    call: str,
    names: tuple[str, str],
    given: Any,
    values: Tensor,
    values_shape: tuple[int, ...],
    block: Block | None,
    types: tuple[str, ...],
) -> Tensor:
    """Scales or zero points. A number becomes a tensor of the first of `types`."""
    name, owner = names
    counts, is_real = block_counts(values_shape, block), types[0] == "float32"
    if storage.is_torch(given):
        if storage.is_torch(values) and given.device != values.device:
            raise ValueError(
                f"{call}: '{name}' is on {given.device} and '{owner}' is on {values.device}, but they must be on one "
                f"device. Move it with .to({owner}.device)."
            )
    elif (number := as_number(given)) is not None and (is_real or (isinstance(number, int) and abs(number) < 2**31)):
        if is_real and (0 < abs(number) < 2.0**-149 or 3.4028235e38 < abs(number) < math.inf):
            raise ValueError(f"{call}: '{name}' is {number}, but float32 cannot hold that. Rescale it.")
        return storage.filled(values, () if block is None else counts[-2:], number, types[0])
    shape, dtype = described(call, name, given, _SCALES if is_real else "a tensor or a 32-bit integer")
    if dtype not in types:
        raise TypeError(f"{call}: '{name}' is {dtype}, but must be one of {', '.join(types)}. Convert it first.")
    if not _fits(shape, counts, block is not None):
        rule = _misfit(shape, values_shape, block)
        raise ValueError(f"{call}: '{name}' is {shape} and '{owner}' is {values_shape}, but {rule}")
    if block is None and _fits_either_axis(shape, values_shape):
        raise ValueError(
            f"{call}: '{name}' is {shape} and '{owner}' is {values_shape}, but beside square matrices a vector could "
            f"be meant for either axis. Pass {name}[:, None] for one per row, or {name}[None] for one per column."
        )
    return given


def checked_block(call: str, block: Any) -> Block | None:
    if block is None:
        return None
    if not isinstance(block, (tuple, list)) or len(block) != 2 or not all(_is_integer(size) for size in block):
        raise TypeError(f"{call}: 'block' is {block!r}, but must be None or two integers, such as (1, 128).")
    rows, columns = operator.index(block[0]), operator.index(block[1])
    if not all(size == -1 or 0 < size < 2**31 for size in (rows, columns)):
        raise ValueError(f"{call}: 'block' is {block!r}, but each size must be from 1 to 2**31 - 1, or -1 for an axis.")
    return rows, columns


def block_counts(shape: tuple[int, ...], block: Block | None) -> tuple[int, ...]:
    """`shape` with its last two axes counted in blocks."""
    if block is None:
        return shape
    rows, columns = block
    last = 1 if columns == -1 else (shape[-1] + columns - 1) // columns
    if len(shape) == 1:  # Only a vector with groups has blocks.
        return (last,)
    return *shape[:-2], 1 if rows == -1 else (shape[-2] + rows - 1) // rows, last


def _is_integer(value: object) -> bool:
    return not isinstance(value, bool) and (isinstance(value, int) or hasattr(value, "__index__"))


def described(call: str, name: str, value: Any, wanted: str) -> tuple[tuple[int, ...], str]:
    try:
        description = storage.describe(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{call}: '{name}' {error}") from None
    if description is None:
        got = repr(value) if as_number(value) is not None else f"of type {type(value).__name__}"
        raise TypeError(f"{call}: '{name}' is {got}, but must be {wanted}.")
    return description


def _format_of(dtype: str, scales_type: str, format: DType | None) -> str:
    name = (groups.implied_format(dtype, scales_type) or dtype) if format is None else format_name(format, "Quantized")
    if name in GROUPED_FORMATS or (name in PLAIN_FORMATS and dtype in (name, "uint8")):
        return name
    if dtype in PLAIN_FORMATS:
        raise TypeError(f"Quantized: 'values' is {dtype}, but 'format' is '{name}'. Leave 'format' out.")
    remedy = "Say what its bytes hold with 'format'." if dtype == "uint8" else "Use gs.quantize to make 8-bit values."
    raise TypeError(f"Quantized: 'values' is {dtype}, but must be one of {', '.join(PLAIN_FORMATS)}. {remedy}")


def _fits(shape: tuple[int, ...], counts: tuple[int, ...], has_block: bool) -> bool:
    if len(shape) == 3 and len(counts) == 2:  # An axis of groups, which only a call can check.
        shape = shape[1:]
    if len(shape) > len(counts) or (has_block and shape[-2:] != counts[-2:]):
        return False
    return all(shape[axis] == counts[axis] or shape[axis] == 1 for axis in range(-len(shape), 0))


def _fits_either_axis(shape: tuple[int, ...], values: tuple[int, ...]) -> bool:
    return len(shape) == 1 and len(values) > 1 and shape[0] > 1 and values[-2] == values[-1]


def _misfit(shape: tuple[int, ...], values: tuple[int, ...], block: Block | None) -> str:
    if block is not None:
        counts = block_counts(values, block)
        remedy = "Transpose it." if shape[-2:] == counts[-2:][::-1] else "Pass that shape, or another 'block'."
        return f"blocks of {block} need {counts}, whose leading axes may broadcast. {remedy}"
    if len(values) < 2:
        return f"it must broadcast against the values. Pass () or {values}."
    *batch, rows, columns = values
    fitting = ["()", f"{(*batch, rows, 1)} per row", f"{(*batch, 1, columns)} per column"]
    fitting += [f"{(*batch, 1, 1)} per matrix"] if batch else []
    return f"without a 'block' it must broadcast against the values. Pass {', '.join(fitting)}, or a 'block'."


def _shown(tensor: Tensor) -> str:
    description = storage.describe(tensor)
    return repr(tensor) if description is None else f"{description[1]}{list(description[0])}"
