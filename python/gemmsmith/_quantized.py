"""`gs.Quantized`: an 8-bit or 4-bit tensor with its scales."""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from gemmsmith import _mx, _storage
from gemmsmith._dtypes import FORMATS, MX_FORMATS, DType, format_name
from gemmsmith._frameworks import Tensor, as_number

Block: TypeAlias = tuple[int, int]

_SCALE_TYPES = ("float32", "bfloat16", "float16", "float64", "float8_e4m3fn", "float8_e5m2")
_SCALES = "a tensor or a number"
_ZERO_POINT_TYPES = ("int32", "int8", "int64")
_origins_by_values: dict[int, tuple[Any, ...] | None] = {}


class Quantized:
    """A narrow tensor whose real values are `(values - zero_point) * scales`. It can be an operand, input or `out`.

        w = gs.Quantized(checkpoint["weight"], checkpoint["weight_scale_inv"], block=(128, 128))
        y = gs.matmul(x, w.T)

    It holds the tensors that it is given, and copies nothing.

    The MX formats have a scale byte b, which stands for 2^(b - 127), for every 32 elements of the last axis. The values
    of "mxfp4" are uint8 (..., N, K/2) or (..., N, K/32, 16), its scales are (..., N, K/32), and `.mT` makes a weight.

    Args:
        values: float8_e4m3fn, float8_e5m2 or int8, with any strides; or uint8 storage, with a `format`.
        scales: A number, or a float tensor. Without a `block` it broadcasts against `values`: (), (M, 1), (1, N),
            (E, 1, 1). For a ragged product, a matrix's scales may have a leading axis of groups.
        block: The rows and columns that share a scale, where -1 is a whole axis. The last two axes of `scales` then
            count blocks, and the last block of an axis may be short.
        zero_point: Of int8 only: an integer, or a tensor of them that is laid out by the rule of the scales.
        format: The values' type, by name or as a framework's dtype; or "mxfp8", "mxfp8_e5m2" or "mxfp4". Scales
            of uint8 or float8_e8m0fnu imply one of those, which for uint8 values is "mxfp4".
    """

    __slots__ = ("_origin", "block", "format", "scales", "values", "zero_point")

    values: Tensor
    scales: Tensor
    block: Block | None
    zero_point: Tensor | None
    format: str
    _origin: tuple[Any, ...] | None
    """Set if it was quantized from tensors that require grad. See `_torch/origins.py`."""

    def __init__(
        self,
        values: Tensor,
        scales: Tensor | float,
        *,
        block: Block | None = None,
        zero_point: Tensor | int | None = None,
        format: DType | None = None,
    ) -> None:
        shape, dtype = described("Quantized", "values", values, "a tensor")
        is_number = not _storage.is_torch(scales) and as_number(scales) is not None
        scales_shape, scales_type = ((), "") if is_number else described("Quantized", "scales", scales, _SCALES)
        self.format = _format_of(dtype, scales_type, format)
        self.block = checked_block("Quantized", block)
        if self.format in MX_FORMATS:
            self.block = _mx.checked_block("Quantized", self.format, self.block, may_transpose=len(shape) > 1)
            self.values = _mx.stored_values(values, shape, dtype, self.format, scales_shape)
            self.scales = _checked_bytes(self, scales, scales_type)
        else:
            self.values = values if dtype == self.format else _storage.reinterpreted(values, self.format)
            names = "scales", "values"
            self.scales = _checked("Quantized", names, scales, self.values, shape, self.block, _SCALE_TYPES)
        self.zero_point, self._origin = None, origin_of_values(values)
        if zero_point is not None:
            if self.format != "int8":
                raise TypeError(
                    f"Quantized: 'values' is {self.format}, but only int8 has a 'zero_point'. Leave it out."
                )
            self.zero_point = _checked(
                "Quantized", ("zero_point", "values"), zero_point, self.values, shape, self.block, _ZERO_POINT_TYPES
            )
        introduce(values)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the real values."""
        return _mx.real_shape(_storage.shape_of(self.values), self.format, self.block)

    @property
    def ndim(self) -> int:
        """The number of axes of the real values."""
        return len(self.shape)

    @property
    def device(self) -> Any:
        """As the framework of the values names it."""
        return _storage.device_of(self.values)

    @property
    def mT(self) -> Quantized:
        """The same memory with the last two axes swapped."""
        if len(self.shape) < 2:
            raise ValueError(f"Quantized: .mT needs two axes, but the shape is {self.shape}. Pass a vector as it is.")
        return self._transposed()

    @property
    def T(self) -> Quantized:
        """The transpose of a matrix."""
        if len(self.shape) != 2:
            raise ValueError(f"Quantized: .T needs a matrix, but the shape is {self.shape}. Use .mT.")
        return self._transposed()

    def _transposed(self) -> Quantized:
        return mapped(self, _storage.transposed, None if self.block is None else (self.block[1], self.block[0]))

    def __getitem__(self, index: int | slice) -> Quantized:
        """One matrix or a range of them, such as an expert's, along the first axis of a stack."""
        result: Quantized = selected_matrices("Quantized", self, index)
        return result

    def to(self, device: Any) -> Quantized:
        """The same on another device, as the tensors' framework names it."""
        return mapped(self, lambda tensor: _storage.moved("Quantized", tensor, device), self.block)

    def dequantize(self, dtype: DType = "float32") -> Tensor:
        """The real values, computed in float32 and rounded once to `dtype`."""
        from gemmsmith._quantize import dequantize

        return dequantize(self, dtype)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError("Quantized: it is not an array. Use .dequantize() for its real values, or .values.")

    def __repr__(self) -> str:
        fields = [f"shape={self.shape}", f"format={self.format!r}", f"scales={_shown(self.scales)}"]
        fields += [] if self.block is None else [f"block={self.block}"]
        fields += [] if self.zero_point is None else [f"zero_point={_shown(self.zero_point)}"]
        fields += [f"device='{self.values.device}'"] if hasattr(self.values, "device") else []
        return f"<gemmsmith.Quantized {', '.join(fields)}>"

    def __copy__(self) -> Quantized:
        return mapped(self, lambda tensor: tensor, self.block)

    def __getstate__(self) -> dict[str, Any]:
        # PyTorch cannot unpickle fp8 tensors outside torch.load, so values travel as their bytes.
        values = _storage.reinterpreted(self.values, "uint8") if _storage.is_torch(self.values) else self.values
        return {**{name: getattr(self, name) for name in self.__slots__[1:]}, "values": values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An epilogue's input may have become the scales, and there a vector is always a row.
        if _fits_either_axis(_storage.shape_of(state["scales"]), _storage.shape_of(state["values"])):
            state = {**state, "scales": state["scales"][None]}
        Quantized.__init__(self, **state)


Quantized.__module__ = "gemmsmith"


def introduce(values: Tensor) -> None:
    """PyTorch has to know the class before it meets one, as an argument of torch.export, say."""
    if _storage.is_torch(values):
        import gemmsmith._pytree  # noqa: F401


def assembled(values: Tensor, scales: Tensor, block: Block | None, zero_point: Tensor | None, format: str) -> Quantized:
    """A `Quantized` of parts that are known to fit."""
    result = object.__new__(Quantized)
    result.values = values
    result.scales = scales
    result.block = block
    result.zero_point = zero_point
    result.format = format
    result._origin = None
    return result


def tensors_of(quantized: Quantized) -> tuple[Tensor, ...]:
    """The values, the scales, and the zero points if there are any."""
    tensors = quantized.values, quantized.scales
    return tensors if quantized.zero_point is None else (*tensors, quantized.zero_point)


def mapped(quantized: Quantized, function: Callable[[Tensor], Tensor], block: Block | None) -> Quantized:
    """`function` applied to each of the tensors."""
    zero_point = None if quantized.zero_point is None else function(quantized.zero_point)
    result = assembled(function(quantized.values), function(quantized.scales), block, zero_point, quantized.format)
    result._origin = quantized._origin
    return result


def live_origins(quantized: Quantized) -> list[Tensor]:
    """Those that exist and need a gradient now."""
    origins = [x if _storage.is_torch(x) else x() for x in quantized._origin or ()]
    return [x for x in origins if _storage.needs_gradient(x)]


def has_origin(argument: Any) -> bool:
    return isinstance(argument, Quantized) and len(live_origins(argument)) > 0


def origin_of_values(values: Tensor) -> tuple[Any, ...] | None:
    """So that a `Quantized` that is taken apart and put together again keeps its origins."""
    if not _storage.is_torch(values) or sys.modules["torch"].compiler.is_dynamo_compiling():
        return None
    return _origins_by_values.get(id(values))


def note_origin(result: Quantized, *arguments: Any) -> Quantized:
    """`result`, which has just been computed from `arguments`."""
    result._origin = None
    is_recorded = _storage.is_torch(result.values) and sys.modules["torch"].is_grad_enabled()
    if is_recorded and not all(_storage.is_torch(x) and not x.requires_grad for x in arguments if x is not None):
        from gemmsmith._torch import origins

        result._origin = origins.origins_for(*arguments)
    if _storage.is_torch(result.values) and not sys.modules["torch"].compiler.is_dynamo_compiling():
        key = id(result.values)
        if result._origin is not None and key not in _origins_by_values:
            weakref.finalize(result.values, _origins_by_values.pop, key)
        if result._origin is not None or key in _origins_by_values:
            _origins_by_values[key] = result._origin
    return result


def selected_matrices(call: str, stack: Any, index: int | slice) -> Any:
    """`stack[index]`, of a tensor or a `Quantized`."""
    select = matrix_selector(call, tuple(stack.shape), index)
    return mapped(stack, select, stack.block) if isinstance(stack, Quantized) else select(stack)


def matrix_selector(call: str, shape: tuple[int, ...], index: int | slice) -> Callable[[Tensor], Tensor]:
    """What `index` makes of each tensor of a stack of `shape`, which may broadcast along the first axis."""
    if isinstance(index, bool) or not (isinstance(index, slice) or hasattr(index, "__index__")):
        raise TypeError(f"{call}: the index is {index!r}, but must be an integer or a slice of the first axis.")
    if len(shape) < 3:
        raise TypeError(
            f"{call}: the shape is {shape}, but only a stack of matrices can be indexed. "
            f"Slice the tensors that it was made from, and make a {call} of those."
        )
    if not isinstance(index, slice):
        index = operator.index(index)
        if not -shape[0] <= index < shape[0]:
            raise IndexError(f"{call}: the index is {index}, but the first axis has {shape[0]} entries.")

    def select(tensor: Tensor) -> Tensor:
        own = _storage.shape_of(tensor)
        if len(own) < len(shape):
            return tensor
        if own[0] == shape[0]:
            return _storage.selected(tensor, index)
        return tensor if isinstance(index, slice) else _storage.selected(tensor, 0)

    return select


def refuse_gradient(call: str, subject: str, argument: Any) -> None:
    """Raises if PyTorch wants a gradient for a part of a `Quantized`, or for an 8-bit tensor."""
    is_quantized = isinstance(argument, Quantized)
    for tensor in tensors_of(argument) if is_quantized else (argument,):
        if _storage.needs_gradient(tensor) and (is_quantized or tensor.dtype.itemsize == 1):
            kind = "is a Quantized with a tensor that" if is_quantized else f"is {tensor.dtype} and"
            raise RuntimeError(
                f"{call}: {subject} {kind} requires grad, but 8-bit values and their scales get no gradient. "
                "Freeze it with .requires_grad_(False) or .detach(), or make the call under torch.no_grad()."
            )


def checked_scales(call: str, names: tuple[str, str], scales: Any, values: Any, block: Block | None) -> Tensor:
    """`scales` as a tensor that fits `values`. `names` are those of the two arguments."""
    shape, _ = described(call, names[1], values, "a tensor")
    return _checked(call, names, scales, values, shape, block, _SCALE_TYPES)


def _checked_bytes(owner: Quantized, scales: Any, dtype: str) -> Tensor:
    """The scales of an MX format, as uint8."""
    if dtype not in _mx.SCALE_TYPES:
        raise TypeError(
            f"Quantized: 'scales' is {dtype or repr(scales)}, but those of {owner.format} must be uint8 or "
            "float8_e8m0fnu. Pass the byte e + 127 for a scale of 2^e."
        )
    scales = scales if dtype == "uint8" else _storage.reinterpreted(scales, "uint8")
    names = "scales", "values"
    try:
        return _checked("Quantized", names, scales, owner.values, owner.shape, owner.block, _mx.SCALE_TYPES)
    except ValueError as error:
        if owner.format != "mxfp4":
            raise
        raise ValueError(
            f"{error} That counts two values in each of the {_storage.shape_of(owner.values)} bytes of mxfp4, whose "
            "values of (..., K/32, 16) need scales of (..., K/32). If the bytes are fp8, pass 'format'."
        ) from None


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
    if block is not None and len(values_shape) < 2 and types != _mx.SCALE_TYPES:
        raise ValueError(f"{call}: '{owner}' is {values_shape}, but a 'block' needs two axes. Leave 'block' out.")
    counts, is_real = block_counts(values_shape, block), types[0] == "float32"
    if _storage.is_torch(given):
        if _storage.is_torch(values) and given.device != values.device:
            raise ValueError(
                f"{call}: '{name}' is on {given.device} and '{owner}' is on {values.device}, but they must be on one "
                f"device. Move it with .to({owner}.device)."
            )
    elif (number := as_number(given)) is not None and (is_real or (isinstance(number, int) and abs(number) < 2**31)):
        if is_real and (0 < abs(number) < 2.0**-149 or 3.4028235e38 < abs(number) < math.inf):
            raise ValueError(f"{call}: '{name}' is {number}, but float32 cannot hold that. Rescale it.")
        return _storage.filled(values, () if block is None else counts[-2:], number, types[0])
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
    if len(shape) == 1:  # Only an MX vector has blocks.
        return (last,)
    return *shape[:-2], 1 if rows == -1 else (shape[-2] + rows - 1) // rows, last


def _is_integer(value: object) -> bool:
    return not isinstance(value, bool) and (isinstance(value, int) or hasattr(value, "__index__"))


def described(call: str, name: str, value: Any, wanted: str) -> tuple[tuple[int, ...], str]:
    try:
        description = _storage.describe(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{call}: '{name}' {error}") from None
    if description is None:
        got = repr(value) if as_number(value) is not None else f"of type {type(value).__name__}"
        raise TypeError(f"{call}: '{name}' is {got}, but must be {wanted}.")
    return description


def _format_of(dtype: str, scales_type: str, format: DType | None) -> str:
    name = (_mx.implied_format(dtype, scales_type) or dtype) if format is None else format_name(format, "Quantized")
    if name in MX_FORMATS or (name in FORMATS and dtype in (name, "uint8")):
        return name
    if dtype in FORMATS:
        raise TypeError(f"Quantized: 'values' is {dtype}, but 'format' is '{name}'. Leave 'format' out.")
    remedy = "Say what its bytes hold with 'format'." if dtype == "uint8" else "Use gs.quantize to make 8-bit values."
    raise TypeError(f"Quantized: 'values' is {dtype}, but must be one of {', '.join(FORMATS)}. {remedy}")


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
    description = _storage.describe(tensor)
    return repr(tensor) if description is None else f"{description[1]}{list(description[0])}"
