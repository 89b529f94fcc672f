"""Describes calls to the engine, which takes no symbolic sizes, by small sizes that stand for the real ones.

Each axis of batches, groups or rows gets an odd size of its own, and the product gets `COLUMNS` columns. So a size in
the engine's answer says which real size it stands for, and one answer serves every M.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from gemmsmith import _native
from gemmsmith._dtypes import MX_FORMATS
from gemmsmith._epilogue_text import read_elementwise, without_blocks, without_initial_values
from gemmsmith._mx import stored_shape
from gemmsmith._options import Options, per_output
from gemmsmith._per_group import PerGroup
from gemmsmith._quantized import Block, Quantized, assembled, block_counts
from gemmsmith._sparse import Sparse24
from gemmsmith._torch.arguments import (
    DTypeNames,
    axis_of,
    joined,
    leaves_of,
    marked,
    parts_of,
    scales_of,
    values_of,
    with_each_tensor,
)

COLUMNS = 64
_DEPTH = 8
_ROW_GROUPS = 21
"""Stands for the groups of ragged rows. Those of a ragged K are the result's first axis."""

Size: TypeAlias = Any
"""An int or a SymInt."""
Spec: TypeAlias = tuple[tuple[int, ...], str]
"""A shape and the name of a type."""


class Sketch(NamedTuple):
    """A call's arguments, with a number in place of each input whose shape does not matter."""

    leading: int
    """How many batch and row axes the result has."""
    a: Spec
    b: Spec
    inputs: tuple[Spec | int | float, ...]
    per_group: tuple[bool, ...]
    is_scaled: tuple[bool, bool]
    """Whether a and b have scales."""
    offsets: Spec | None
    k_offsets: Spec | None

    def varies_by_row_and_group(self, index: int) -> bool:
        """Whether an input has all the ragged rows for each group. Its gradient is then no sum over a group."""
        spec: Any = self.inputs[index]
        return self.offsets is not None and self.per_group[index] and len(spec[0]) == 3 and spec[0][1] != 1


def _holds(condition: Any) -> bool:
    """Whether a comparison of sizes is known to be true. A symbolic one is guarded."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import, and eager mode can do without.

    return guard_or_false(condition)


def is_one(size: Size) -> bool:
    return _holds(size == 1)


def is_zero(size: Size) -> bool:
    return _holds(size == 0)


def type_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _sketch_type(operand: Any) -> str:
    """MX values act on a result's shape and type as fp8 with one scale does."""
    is_mx = isinstance(operand, Quantized) and operand.format in MX_FORMATS
    return "float8_e4m3fn" if is_mx else type_name(values_of(operand))


def shape_of(operand: Any) -> list[Size]:
    first, *others = parts_of(operand)
    shape = list(first.shape)
    for part in others:
        shape[axis_of(operand)] += part.shape[axis_of(operand)]
    return shape


def scale_layout(shape: Sequence[Size], block: Block | None) -> tuple[list[Size], list[Size]]:
    """The engine's `scale_layout`, for sizes that may be symbolic."""
    if block is None:
        return [], []
    counts = list(block_counts(tuple(shape), block))
    order = list(range(len(counts)))
    if block[0] == 1 and block[1] != -1:
        order[-2:] = order[-1], order[-2]
    strides, size = [1] * len(counts), 1
    for axis in reversed(order):
        strides[axis], size = size, size * torch.sym_max(counts[axis], 1)  # type: ignore[no-untyped-call]
    return counts, strides


@functools.lru_cache(maxsize=1024)
def _infer(epilogue: _native.Epilogue, sketch: Sketch) -> list[Spec]:
    def describe(spec: Spec | int | float | None) -> Any:
        return (
            _native.Buffer.borrow(None, 0, spec[1], spec[0], [0] * len(spec[0]), None) if type(spec) is tuple else spec
        )

    # Initial values have no say in any shape, and a sketch of one would not fit the reduced shape.
    text = without_initial_values(without_blocks(epilogue))
    epilogue = _native.Epilogue.parse(text.encode(), epilogue.name)
    a, b = (
        assembled(describe(spec), describe(((), "float32")), None, None, spec[1]) if is_scaled else describe(spec)
        for spec, is_scaled in zip((sketch.a, sketch.b), sketch.is_scaled, strict=True)
    )
    inputs = marked(map(describe, sketch.inputs), sketch.per_group)
    options = Options(offsets=describe(sketch.offsets), k_offsets=describe(sketch.k_offsets))
    return _native.infer_outputs(epilogue, a, b, inputs, options)


def _as_dense(name: str, a: list[Size], b: list[Size], options: Options) -> tuple[list[Size], list[Size], Size | None]:
    """The shapes of a dense product with the same result as one of the shapes `a` and `b`, and the number of groups."""
    offsets, k_offsets, gather = options.indices()
    if gather is not None:
        (a[-2 if k_offsets is None else -1],) = gather.shape
    if offsets is None and k_offsets is None:
        return a, b, None
    (boundaries,) = (k_offsets if offsets is None else offsets).shape  # type: ignore[union-attr]
    groups = boundaries - 1
    if len(a) != 2 or len(b) != (2 if offsets is None else 3) or (offsets is not None and _holds(b[0] != groups)):
        raise ValueError(f"{name}: the operands must be matrices, with a 'b' for each group of rows.")
    return (a, [groups, *b], groups) if offsets is None else (a, b[1:], groups)


class Shapes:
    """The shapes of one call: the real ones, and their sketch."""

    def __init__(self, epilogue: _native.Epilogue, a: Any, b: Any, inputs: Sequence[Any], options: Options) -> None:
        self.packings = epilogue.packings
        try:
            self._sketch(epilogue, a, b, inputs, options)
            self._outputs = _infer(epilogue, self.sketch)
            for format, block, first, _, _, _ in self.packings:
                if block is not None and len(self._outputs[first][0]) < (1 if format in MX_FORMATS else 2):
                    raise ValueError(f"{epilogue.name}: blocks need two axes.")
        except (IndexError, TypeError, ValueError):
            _raise_with_real_sizes(epilogue, a, b, inputs, options)
            raise

    def _sketch(self, epilogue: _native.Epilogue, a: Any, b: Any, inputs: Sequence[Any], options: Options) -> None:
        a_shape, b_shape, self.groups = _as_dense(epilogue.name, list(a.shape), shape_of(b), options)
        self.has_ragged_rows = options.offsets is not None
        self.has_rows, self.has_columns = len(a_shape) > 1, len(b_shape) > 1
        self.n: Size = b_shape[-1] if self.has_columns else 1
        if _holds(a_shape[-1] != b_shape[-1 - self.has_columns]):
            raise ValueError(f"{epilogue.name}: a's columns must equal b's rows.")
        is_read = read_elementwise(epilogue)
        per_group = tuple([read and isinstance(x, PerGroup) for x, read in zip(inputs, is_read, strict=True)])
        inputs = leaves_of(*inputs)
        shapes = [
            x.shape[grouped:] if read and torch.is_tensor(x) else None
            for x, read, grouped in zip(inputs, is_read, map(int, per_group), strict=True)
        ]

        leading = [a_shape[:-1], b_shape[:-2] + [1] * self.has_rows]
        leading += [list(shape[:-1] if self.has_columns else shape) for shape in shapes if shape is not None]
        self.leading: list[Size] = [1] * max(map(len, leading))
        """The result's batch axes and rows."""
        for shape in leading:
            for axis in range(-len(shape), 0):
                if is_one(self.leading[axis]):
                    self.leading[axis] = shape[axis]
                elif not is_one(shape[axis]) and _holds(shape[axis] != self.leading[axis]):
                    raise ValueError(f"{epilogue.name}: the arguments' rows and batch axes must broadcast.")

        rows = self._sketch_leading(self.leading)
        batch = rows[: len(rows) - self.has_rows]
        groups = _ROW_GROUPS if self.has_ragged_rows else 3
        if self.has_ragged_rows:
            batch = (groups,)
        elif self.groups is not None:
            rows, batch = rows[1:], ()
        first = parts_of(b)[0]
        specs = [self._sketch_input(x, shape) for x, shape in zip(inputs, shapes, strict=True)]
        self.sketch = Sketch(
            len(self.leading),
            ((*rows, _DEPTH) if self.has_rows else (_DEPTH,), _sketch_type(a)),
            ((*batch, _DEPTH, COLUMNS) if self.has_columns else (_DEPTH,), _sketch_type(first)),
            tuple([self._in_groups(x, groups, shapes[i] or ()) if per_group[i] else x for i, x in enumerate(specs)]),
            per_group,
            (scales_of(a) is not None, scales_of(first) is not None),
            *[None if x is None else ((groups + 1,), type_name(x)) for x in (options.offsets, options.k_offsets)],
        )

    def _in_groups(self, spec: Any, groups: int, shape: Sequence[Size]) -> Spec:
        """The sketch of a per-group input, from that of one group's, whose shape is `shape`."""
        matrix = spec[0][-2:]
        if matrix and self.has_ragged_rows and (len(shape) < 2 or is_one(shape[-2])):
            matrix = (1, matrix[1])  # Even a single row has to find its group.
        return (groups, *matrix), spec[1]

    def _sketch_leading(self, sizes: Sequence[Size]) -> tuple[int, ...]:
        """Only an axis that really broadcasts stays 1, so that no gradient is summed over a single element."""
        padded = [1] * (len(self.leading) - len(sizes)) + list(sizes)
        return tuple(
            1 if is_one(size) and not is_one(self.leading[axis]) else 3 + 2 * axis for axis, size in enumerate(padded)
        )

    def _sketch_input(self, value: Any, shape: Sequence[Size] | None) -> Spec | int | float:
        if shape is None:
            return 0.0 if isinstance(value, float | torch.SymFloat) else 0
        if not shape:
            return (), type_name(value)
        if not self.has_columns:
            return self._sketch_leading(shape), type_name(value)
        columns = 1 if is_one(shape[-1]) else COLUMNS if self.n == 0 else int(4 * shape[-1] // self.n) * COLUMNS // 4
        return (*self._sketch_leading(shape[:-1]), columns), type_name(value)

    def real_size(self, size: int) -> Size:
        if size == _ROW_GROUPS:
            return self.groups
        if size % 2:
            return 1 if size == 1 else self.leading[(size - 3) // 2]
        return self.n * (size // COLUMNS) if size >= COLUMNS else self.n // (COLUMNS // size)

    def output_layouts(self) -> list[tuple[list[Size], list[Size] | None]]:
        """Shapes, with the strides of any that may not be row-major."""
        layouts: list[Any] = [([self.real_size(size) for size in shape], None) for shape, _ in self._outputs]
        for format, block, first, count, _, _ in self.packings:
            shape = tuple(layouts[first][0])
            if format in MX_FORMATS:
                layouts[first : first + 2] = (stored_shape(shape, format), None), (block_counts(shape, block), None)
            else:
                layouts[first + 1 : first + count] = [scale_layout(shape, block)] * (count - 1)
        return layouts

    def output_types(self, name: str, dtypes: DTypeNames) -> tuple[str, ...]:
        given = per_output(name, "out_dtype", dtypes, len(self._outputs))
        defaults = [dtype for _, dtype in self._outputs]
        for format, _, first, _, _, _ in self.packings:
            if format in MX_FORMATS:
                defaults[first : first + 2] = MX_FORMATS[format], "uint8"
        return tuple(dtype or default for dtype, default in zip(given, defaults, strict=True))


def _raise_with_real_sizes(epilogue: _native.Epilogue, a: Any, b: Any, inputs: Sequence[Any], options: Options) -> None:
    def on_meta(value: Any) -> Any:
        if isinstance(value, PerGroup):
            return PerGroup(on_meta(value.tensor))
        if isinstance(value, (Quantized, Sparse24)):
            return with_each_tensor(value, on_meta)
        if not isinstance(value, torch.Tensor):
            return 0.0 if isinstance(value, float | torch.SymFloat) else 0
        return torch.empty([int(size) for size in value.shape], dtype=value.dtype, device="meta")

    with torch.utils._python_dispatch._disable_current_modes():
        described = on_meta(a), joined([on_meta(x) for x in parts_of(b)], axis_of(b)), tuple(map(on_meta, inputs))
        offsets, k_offsets, gather = (None if x is None else on_meta(x) for x in options.indices())
    try:
        _native.infer_outputs(epilogue, *described, Options(offsets=offsets, k_offsets=k_offsets, gather=gather))
    except (TypeError, ValueError) as error:
        raise error from None
