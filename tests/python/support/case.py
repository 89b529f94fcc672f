"""The description of one test problem, and the seeded data that it stands for."""

import zlib
from dataclasses import dataclass, field, replace

import numpy as np

from support import reference
from support.four_bit import INT4, NVFP4, NVFP4_GROUP
from support.grouping import Grouping, PerGroup
from support.memory import POISON, Guarded, Layout
from support.microscaling import BLOCKS, BYTE, MXFP4, SCALE_OF_ONE, STORED_TYPES
from support.quantized import WHOLE_AXIS, Operand, QuantizedOutput
from support.ranges import E4M3, INT8, numpy_dtype

BF16, FP16, FP32 = "bfloat16", "float16", "float32"

ROW_MAJOR = Layout()
COLUMN_MAJOR = Layout(column_major=True)
# Rows or columns start at multiples of 16 bytes whatever their length, with poison between them.
PADDED = Layout(pitch=8)
PADDED_COLUMNS = Layout(pitch=8, column_major=True)
SHIFTED = Layout(offset=1)
SHIFTED_COLUMNS = Layout(offset=1, column_major=True)
SPREAD = Layout(step=2)

EXACT_SCALES = (0.5, 0.75, 1, 1.25, 1.5, 2)


@dataclass(frozen=True)
class Tensor:
    """An argument. `shape` is Python in m, n, k and the number of groups e, such as "3, m, 2 * n"."""

    shape: str
    dtype: str = BF16
    layout: Layout = ROW_MAJOR
    # In place of random ones.
    values: object = field(default=None, repr=False)
    per_group: bool = False
    # With scales, which may be a number, it is a gs.Quantized.
    scales: "Tensor | float | None" = None
    block: tuple | None = None
    zero_point: "Tensor | None" = None
    global_scale: "Tensor | None" = None
    # An MX or 4-bit format, under which the other fields describe the stored bytes.
    format: str | None = None
    # A weight that goes through gs.pack. The reference takes it as it is.
    is_packed: bool = False
    # An operand that is 2:4 along K, and goes through gs.sparse24. The reference takes it as it is.
    is_sparse: bool = False

    def scaled(self, shape, dtype=FP32, layout=ROW_MAJOR, values=None):
        return replace(self, scales=Tensor(shape, dtype, layout, values), block=None)

    def in_blocks(self, block, dtype=FP32, layout=ROW_MAJOR, values=None):
        *batch, rows, columns = self.shape.split(", ")
        sizes = zip((rows, columns), block, strict=True)
        counts = ["1" if size == WHOLE_AXIS else f"({axis} + {size - 1}) // {size}" for axis, size in sizes]
        return replace(self, scales=Tensor(", ".join([*batch, *counts]), dtype, layout, values), block=block)

    def in_mx(self, format, axis, layout=None, values=None):
        """With blocks along `axis`. By default their scales are adjacent and unpadded, as in a checkpoint."""
        sizes = self.shape.split(", ")
        sizes[axis] = f"({sizes[axis]}) // {2 if format == MXFP4 else 1}"
        blocked = self.in_blocks(BLOCKS[axis], BYTE, layout or Layout(column_major=axis == -2), values)
        return replace(blocked, shape=", ".join(sizes), dtype=STORED_TYPES[format], format=format)

    def in_groups(self, format, axis, length=NVFP4_GROUP, dtype=FP32, layout=None):
        """In int4, nvfp4 or nf4, with groups along `axis`."""
        sizes = self.shape.split(", ")
        sizes[axis] = f"({sizes[axis]}) // 2"
        block, layout = (1, length) if axis == -1 else (length, 1), layout or Layout(column_major=axis == -2)
        blocked = self.in_blocks(block, E4M3 if format == NVFP4 else dtype, layout)
        return replace(blocked, shape=", ".join(sizes), dtype=BYTE, format=format)

    def with_zero_points(self, dtype="int32", layout=ROW_MAJOR):
        """One for each scale."""
        return self.shifted_by(self.scales.shape, dtype, layout)

    def times(self, shape, dtype=FP32, layout=ROW_MAJOR):
        return replace(self, global_scale=Tensor(shape, dtype, layout))

    def packed(self):
        return replace(self, is_packed=True)

    def shifted_by(self, shape, dtype="int32", layout=ROW_MAJOR, values=None):
        return replace(self, zero_point=Tensor(shape, dtype, layout, values))


def offsets_of(lengths, dtype="int32", layout=ROW_MAJOR):
    return Tensor("e + 1", dtype, layout, np.cumsum([0, *lengths]))


@dataclass(frozen=True)
class Concat:
    """A weight in two parts, joined along `axis`."""

    first: Tensor
    second: Tensor
    axis: int


@dataclass(frozen=True)
class Output:
    """An output, whose shape the reference knows. It may be `into` an input, or `allocated` by the library."""

    dtype: str = BF16
    layout: Layout = ROW_MAJOR
    into: str = ""
    allocated: bool = False
    # Of the scales and zero points that a `quantize` finds.
    scales_layout: Layout = COLUMN_MAJOR


@dataclass(frozen=True)
class Scaling:
    """What makes a tensor in guarded memory a gs.Quantized."""

    scales: Guarded | float
    block: tuple | None
    zero_point: Guarded | None
    format: str | None
    global_scale: Guarded | None = None


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    why: str
    mnk: tuple
    epilogue: str = "return acc"
    # Each is a Tensor or a number.
    inputs: dict = field(default_factory=dict)
    outputs: tuple = (Output(),)
    a: Tensor = Tensor("m, k", layout=PADDED)
    b: Tensor | Concat = Tensor("k, n", layout=PADDED_COLUMNS)
    # Whatever these leave unused of a and b is NaN. Random indices repeat, and some are out of range.
    offsets: Tensor | None = None
    k_offsets: Tensor | None = None
    gather: Tensor | None = None
    # Groups whose parts of a and b are NaN, which must not reach their neighbours.
    nan_groups: tuple = ()
    # "exact": small multiples of 1/16, whose sums need no rounding. "normal": random normal values.
    data: str = "exact"
    # How the library is called: "function" or "text" for gs.fuse, or else gs.matmul's keywords as a dict.
    call: object = "function"
    precision: str = "default"
    batch_invariant: bool = False
    # These two apply on the GPU. The CPU back ends run the same problem without them.
    config: str | None = None
    max_sms: int | None = None
    # Whether the planner's own choice may stand in if it refuses `config`, as it may for one drawn at random.
    config_is_optional: bool = False
    # Whether the GPU runs it only under --long, because its kernels add little to the others'.
    long_on_gpu: bool = False
    # False where only the config sets it apart from another case.
    runs_on_cpu: bool = True

    @property
    def indices(self):
        return {name: x for name in ("offsets", "k_offsets", "gather") if (x := getattr(self, name))}

    @property
    def bounds(self):
        """The offsets of either axis."""
        return getattr(self.offsets or self.k_offsets, "values", ())

    @property
    def weights(self):
        return (self.b.first, self.b.second) if isinstance(self.b, Concat) else (self.b,)

    @property
    def runs_on_gpu(self):
        tensors = [self.a, *self.weights, *self.indices.values(), *self.inputs.values(), *self.outputs]
        tensors += [part for x in tensors if isinstance(x, Tensor) for part in (x.scales, x.zero_point, x.global_scale)]
        # PyTorch has no negative strides.
        return not any(x.layout.flipped for x in tensors if isinstance(x, Tensor | Output))

    def describe(self):
        lines = [f"{self.name}: {self.why}", f"M, N, K = {self.mnk}, config={self.config}, max_sms={self.max_sms}"]
        lines += [f"groups end at {self.bounds[1:]}"] if len(self.bounds) else []
        tensors = {"a": self.a, "b": self.b, **self.indices, **self.inputs}
        tensors |= {f"output {i}": x for i, x in enumerate(self.outputs)}
        return "\n".join([*lines, self.epilogue, *(f"{name}: {tensor}" for name, tensor in tensors.items())])

    def variant(self, suffix, **changes):
        return replace(self, name=f"{self.name}-{suffix}", **changes)


class Data:
    """The tensors of a case, in guarded host memory. The same case always gives the same values."""

    def __init__(self, case):
        self.case = case
        self._random = np.random.default_rng(zlib.crc32(case.name.encode()))
        self.scalings = {}
        # b is scaled so that the product stays where activations bend.
        depth = max(case.mnk[2], 1)
        self.a = self._make(case.a, scale=1)
        self.weights = [self._make(x, depth**-0.5 if case.data == "normal" else 1 / 16) for x in case.weights]
        self.inputs = {name: self._make(x, 1) if isinstance(x, Tensor) else x for name, x in case.inputs.items()}
        self.indices = {name: self._make(x, 1) for name, x in case.indices.items()}
        if case.gather and case.gather.values is None:
            self._draw_gather()
        self.grouping = Grouping(**{name: x.view() for name, x in self.indices.items()})
        if case.indices:
            self._poison_operands()
        self.packed = {guarded for tensor, guarded in zip(case.weights, self.weights, strict=True) if tensor.is_packed}
        self.sparse_axes = {}
        for tensor, guarded in zip((case.a, *case.weights), (self.a, *self.weights), strict=True):
            if tensor.is_sparse:
                self.sparse_axes[guarded] = -1 if guarded is self.a else -2
                if tensor.values is None:
                    self._keep_two_of_four(guarded)

    def expected(self, *, on_tensor_cores=True):
        tensor_of = self.with_scales(Guarded.view, Operand.of)

        def operand(guarded):
            dense = tensor_of(guarded) if guarded in self.scalings else Operand(guarded.view())
            return replace(dense, is_sparse=guarded in self.sparse_axes)

        a, b, inputs = operand(self.a), self.b(operand, Operand.concat), self.arguments(tensor_of, PerGroup)
        dtypes = [output.dtype for output in self.case.outputs]
        model = {"fast": self.case.precision == "fast", "on_tensor_cores": on_tensor_cores}
        return reference.evaluate(self.case.epilogue, a, b, inputs, dtypes, grouping=self.grouping, **model)

    def with_scales(self, tensor_of, quantized):
        """Extend `tensor_of` to the tensors that have scales."""

        def extended(guarded):
            if guarded not in self.scalings:
                return tensor_of(guarded) if isinstance(guarded, Guarded) else guarded
            scaling = self.scalings[guarded]
            scales, zero_point = extended(scaling.scales), extended(scaling.zero_point)
            options = {"block": scaling.block, "zero_point": zero_point, "format": scaling.format}
            options["global_scale"] = extended(scaling.global_scale)
            return quantized(tensor_of(guarded), scales, **options)

        return extended

    def arguments(self, tensor_of, per_group):
        """The epilogue's inputs, by name."""
        given = {name: tensor_of(x) if isinstance(x, Guarded) else x for name, x in self.inputs.items()}
        marked = [name for name, x in self.case.inputs.items() if isinstance(x, Tensor) and x.per_group]
        return given | {name: per_group(given[name]) for name in marked}

    def b(self, tensor_of, concat):
        parts = tuple(map(tensor_of, self.weights))
        return concat(parts, self.case.b.axis) if len(parts) > 1 else parts[0]

    def outputs(self, expected):
        """Poisoned memory for each output, or None where the library allocates it."""

        def make(output, allowed):
            if output.allocated:
                return None
            guarded = self.inputs[output.into] if output.into else Guarded(allowed.shape, output.dtype, output.layout)
            if isinstance(allowed, QuantizedOutput):
                rule, types = allowed.rule, (BYTE if allowed.rule.format else FP32, "int32")
                scales, zeros = (Guarded(allowed.scales.shape, x, output.scales_layout) for x in types)
                self.scalings[guarded] = Scaling(scales, rule.block, None if rule.symmetric else zeros, rule.format)
            return guarded

        return [make(output, allowed) for output, allowed in zip(self.case.outputs, expected, strict=True)]

    def _make(self, tensor, scale):
        if tensor.scales is None:
            return self._fill(tensor, self._draw, scale)
        # The values use more of their type's range, and the scales bring them back.
        is_exact = self.case.data == "exact"
        size = {INT8: 4 if is_exact else 64, BYTE: 2}.get(tensor.dtype, 1 if is_exact else 16)
        size = 8 if tensor.format == INT4 else size
        guarded, scales = self._fill(tensor, self._draw, size), tensor.scales
        scales = self._fill(scales, self._draw_scales, scale / size) if isinstance(scales, Tensor) else scales
        zero_point = tensor.zero_point and self._make(tensor.zero_point, 1)
        if zero_point and tensor.format == INT4:
            zero_point.view()[...] = (zero_point.view().astype(int) + 8) % 16 - 8
        global_scale = tensor.global_scale and self._fill(tensor.global_scale, self._draw_scales, 1)
        self.scalings[guarded] = Scaling(scales, tensor.block, zero_point, tensor.format, global_scale)
        return guarded

    def _fill(self, tensor, draw, scale):
        sizes = dict(zip("mnk", self.case.mnk, strict=True), e=len(self.case.bounds) - 1)
        shape = eval(f"[{tensor.shape}]", sizes)
        guarded = Guarded(shape, tensor.dtype, tensor.layout)
        values = draw(shape, tensor.dtype, scale) if tensor.values is None else tensor.values
        with np.errstate(all="ignore"):
            guarded.view()[...] = np.asarray(values).astype(numpy_dtype(tensor.dtype))
        return guarded

    def _keep_two_of_four(self, guarded):
        lines = np.moveaxis(guarded.view(), self.sparse_axes[guarded], -1)
        ranks = self._random.random((*lines.shape[:-1], lines.shape[-1] // 4, 4)).argsort(-1)
        lines[ranks.reshape(lines.shape) >= 2] = 0

    def _lines_of_a(self):
        """a, with the axis that is grouped or gathered first."""
        return np.moveaxis(self.a.view(), -1 if self.case.k_offsets else -2, 0)

    def _draw_gather(self):
        indices, count = self.indices["gather"].view(), len(self._lines_of_a())
        limits = np.iinfo(indices.dtype)
        # Cut to 32 bits, the last two would be in range.
        outside = [
            -1,
            -1,
            count,
            count + 1,
            -count - 1,
            limits.max,
            limits.min,
            limits.min // 2 + 1,
            limits.max // 2 + 1,
        ]
        inside = self._random.integers(0, max(count, 1), len(indices))
        is_inside = self._random.random(len(indices)) < 0.85
        indices[...] = np.where(is_inside, inside, self._random.choice(outside, len(indices)))

    def _poison_operands(self):
        case, a = self.case, self._lines_of_a()
        is_used = np.full(case.mnk[2 if case.k_offsets else 0], not len(case.bounds))
        for group, span in enumerate(self.grouping.spans if len(case.bounds) else ()):
            is_used[span] = group not in case.nan_groups
        if not case.a.layout.repeated:
            lines = self.grouping.gather if case.gather else np.arange(len(a))
            is_unread = ~np.isin(np.arange(len(a)), lines[is_used].tolist())
            _poison(a, is_unread)
            if not case.k_offsets:
                self._poison_scales(self.a, -2, is_unread)
        start = 0
        for tensor, weight in zip(case.weights, self.weights, strict=True):
            if case.k_offsets:
                _poison(weight.view(), ~is_used[start:][: weight.shape[0]])
                start += weight.shape[0] if getattr(case.b, "axis", -1) == -2 else 0
            elif case.offsets and not tensor.layout.repeated:
                _poison(weight.view(), np.diff(case.bounds) == 0)
                self._poison_scales(weight, -3, np.diff(case.bounds) == 0)

    def _poison_scales(self, guarded, axis, is_unread):
        """Where each index of `axis` has scales of its own."""
        scales = getattr(self.scalings.get(guarded), "scales", None)
        is_own = isinstance(scales, Guarded) and len(scales.shape) >= -axis and scales.strides[axis] != 0
        if is_own and scales.shape[axis] == len(is_unread) > 1:
            _poison(np.moveaxis(scales.view(), axis, 0), is_unread)

    def _draw_scales(self, shape, dtype, scale):
        if dtype == BYTE:
            return SCALE_OF_ONE + np.rint(np.log2(scale)) + self._random.integers(-2, 2, shape)
        is_exact = self.case.data == "exact"
        return (self._random.choice(EXACT_SCALES, shape) if is_exact else self._random.uniform(0.5, 2, shape)) * scale

    def _draw(self, shape, dtype, scale):
        if dtype == INT8 and self.case.data == "normal":
            return self._random.integers(-128, 128, shape)
        if dtype in ("bool", BYTE):
            return self._random.integers(0, 256 if dtype == BYTE else 2, shape)
        if dtype.startswith("int"):
            return self._random.integers(-9, 10, shape)
        if self.case.data == "normal":
            return self._random.standard_normal(shape) * scale
        return self._random.integers(-2, 3, shape) * scale


def _poison(array, mask):
    """A type that has no NaN gets a value that would spoil any sum."""
    array[mask] = {INT8: 127, BYTE: POISON}.get(array.dtype.name, np.nan)
