"""The description of one test problem, and the seeded data that it stands for."""

import zlib
from dataclasses import dataclass, field, replace

import numpy as np

from support import reference
from support.memory import Guarded, Layout
from support.ranges import numpy_dtype

BF16, FP16, FP32 = "bfloat16", "float16", "float32"

ROW_MAJOR = Layout()
COLUMN_MAJOR = Layout(column_major=True)
# Rows or columns start at multiples of 16 bytes whatever their length, with poison between them.
PADDED = Layout(pitch=8)
PADDED_COLUMNS = Layout(pitch=8, column_major=True)
SHIFTED = Layout(offset=1)
SHIFTED_COLUMNS = Layout(offset=1, column_major=True)
SPREAD = Layout(step=2)


@dataclass(frozen=True)
class Tensor:
    """An operand or an input. `shape` is Python in m, n and k, such as "3, m, 2 * n". `values` replace random ones."""

    shape: str
    dtype: str = BF16
    layout: Layout = ROW_MAJOR
    values: object = field(default=None, repr=False)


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
    # "exact": small multiples of 1/16, whose sums need no rounding. "normal": random normal values.
    data: str = "exact"
    # How the library is called: "function" or "text" for gs.fuse, or else gs.matmul's keywords as a dict.
    call: object = "function"
    precision: str = "default"
    # These two apply on the GPU. The CPU back ends run the same problem without them.
    config: str | None = None
    max_sms: int | None = None
    # Whether the planner's own choice may stand in if it refuses `config`, as it may for one drawn at random.
    config_is_optional: bool = False
    # Whether the GPU runs it only under --long, because its kernels add little to the others'.
    long_on_gpu: bool = False

    @property
    def weights(self):
        return (self.b.first, self.b.second) if isinstance(self.b, Concat) else (self.b,)

    @property
    def runs_on_gpu(self):
        tensors = [self.a, *self.weights, *self.inputs.values(), *self.outputs]
        # PyTorch has no negative strides.
        return self.a.dtype != FP32 and not any(x.layout.flipped for x in tensors if isinstance(x, Tensor | Output))

    def describe(self):
        lines = [f"{self.name}: {self.why}", f"M, N, K = {self.mnk}, config={self.config}, max_sms={self.max_sms}"]
        tensors = {"a": self.a, "b": self.b, **self.inputs, **{f"output {i}": x for i, x in enumerate(self.outputs)}}
        return "\n".join([*lines, self.epilogue, *(f"{name}: {tensor}" for name, tensor in tensors.items())])

    def variant(self, suffix, **changes):
        return replace(self, name=f"{self.name}-{suffix}", **changes)


class Data:
    """The tensors of a case, in guarded host memory. The same case always gives the same values."""

    def __init__(self, case):
        self.case = case
        self._random = np.random.default_rng(zlib.crc32(case.name.encode()))
        # b is scaled so that the product stays where activations bend.
        depth = max(case.mnk[2], 1)
        self.a = self._make(case.a, scale=1)
        self.weights = [self._make(x, depth**-0.5 if case.data == "normal" else 1 / 16) for x in case.weights]
        self.inputs = {name: self._make(x, 1) if isinstance(x, Tensor) else x for name, x in case.inputs.items()}

    def expected(self):
        inputs = {name: x.view() if isinstance(x, Guarded) else x for name, x in self.inputs.items()}
        dtypes = [output.dtype for output in self.case.outputs]
        fast = self.case.precision == "fast"
        b = self.b(Guarded.view, np.concatenate)
        return reference.evaluate(self.case.epilogue, self.a.view(), b, inputs, dtypes, fast=fast)

    def b(self, tensor_of, concat):
        parts = tuple(map(tensor_of, self.weights))
        return concat(parts, self.case.b.axis) if len(parts) > 1 else parts[0]

    def outputs(self, expected):
        """Poisoned memory for each output, or None where the library allocates it."""

        def make(output, shape):
            if output.allocated:
                return None
            return self.inputs[output.into] if output.into else Guarded(shape, output.dtype, output.layout)

        return [make(output, allowed.shape) for output, allowed in zip(self.case.outputs, expected, strict=True)]

    def _make(self, tensor, scale):
        sizes = dict(zip("mnk", self.case.mnk, strict=True))
        shape = eval(f"[{tensor.shape}]", sizes)
        guarded = Guarded(shape, tensor.dtype, tensor.layout)
        values = self._draw(shape, tensor.dtype, scale) if tensor.values is None else tensor.values
        with np.errstate(all="ignore"):
            guarded.view()[...] = np.asarray(values).astype(numpy_dtype(tensor.dtype))
        return guarded

    def _draw(self, shape, dtype, scale):
        if dtype == "bool":
            return self._random.integers(0, 2, shape)
        if dtype.startswith("int"):
            return self._random.integers(-9, 10, shape)
        if self.case.data == "normal":
            return self._random.standard_normal(shape) * scale
        return self._random.integers(-2, 3, shape) * scale
