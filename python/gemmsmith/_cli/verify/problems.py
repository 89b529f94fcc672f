"""What a case computes, and its tensors.

Values are small integers and scales have a bit or two, so every sum is exact in whatever order a kernel adds. Two back
ends then round the same number, and must agree to the bit.
"""

import argparse
from typing import Any, NamedTuple

import numpy as np

from gemmsmith import _native
from gemmsmith._cli import quantized, ragged
from gemmsmith._cli.buffers import Array, upload, upload_operand
from gemmsmith._cli.random_data import in_layout
from gemmsmith._dtypes import STORED_DTYPES
from gemmsmith._operands.concat import concat
from gemmsmith._operands.per_group import PerGroup
from gemmsmith._ops.fuse import product_text
from gemmsmith._ops.sparsify import sparse24

_LAYOUTS = {"r": "row", "c": "column"}
# By their type. Those of uint8 are e8m0, and those of int32 are zero points.
_SCALES: dict[str, tuple[float, ...]] = {
    "uint8": (126, 127, 128),
    "float8_e4m3fn": (0.5, 0.75, 1, 1.5),
    "float32": (0.5, 1, 2),
    "int32": tuple(range(-8, 8)),
}


def _drawn(choices: Any, shape: tuple[int, ...], dtype: str, generator: np.random.Generator) -> Array:
    table = np.array(choices).astype(STORED_DTYPES[dtype])
    return np.asarray(table[generator.integers(len(table), size=shape, dtype=np.uint16)])


def _integers(shape: tuple[int, ...], dtype: str, generator: np.random.Generator, largest: int = 4) -> Array:
    """No float is zero, so that every term of a sum counts. Bytes take their whole range."""
    whole = {"uint8": range(256), "int8": range(-128, 128)}
    return _drawn(whole.get(dtype) or [*range(-largest, 0), *range(1, largest + 1)], shape, dtype, generator)


def _uneven_offsets(total: int) -> Array:
    """Five groups, of which one is empty and one has a single entry. The last three entries are in none."""
    return np.array([0, total // 5, total // 5, total // 5 + 1, 3 * total // 4, total - 3], np.int32)


class Product(NamedTuple):
    """The inputs that its epilogue may have are `bias`, for each column of each group, `weight` and `residual`."""

    types: tuple[quantized.Described, quantized.Described]
    m: int
    n: int
    k: int
    epilogue: str = "acc"
    layouts: str = "rcr"
    """Whether a, b and the first output are row-major or column-major."""
    largest: int = 4
    """Of the values of a."""
    batch: int | None = None
    ragged: str = ""
    """The axis that has groups, m or k."""
    gather: int | None = None
    """The number of lines from which those of a are drawn."""
    b_form: str = ""
    """packed, sparse, or concat for two halves along N."""
    precision: str = "default"
    max_sms: int | None = None

    def _parsed(self) -> _native.Epilogue:
        return _native.Epilogue.parse(self.epilogue.encode(), "verify")

    def recipe(self, config: str | None) -> _native.Recipe:
        parsed, options = self._parsed(), (self.precision, False, self.max_sms, config)
        return _native.recipe_of(product_text, (parsed.text, parsed.name, parsed.output_count, 0, None, *options))

    @property
    def out_layout(self) -> str:
        return _LAYOUTS[self.layouts[2]]

    def _operand(self, side: int, shape: tuple[int, ...], generator: np.random.Generator) -> Any:
        def values(shape: tuple[int, ...], dtype: str, layout: str) -> Array:
            return in_layout(_integers(shape, dtype, generator, (self.largest, 4)[side]), layout)

        def scales(shape: tuple[int, ...], dtype: str, layout: str) -> Array:
            return in_layout(_drawn(_SCALES[dtype], shape, dtype, generator), layout)

        return self.types[side].operand(shape, _LAYOUTS[self.layouts[side]], values, scales)

    def _weight(self, shape: tuple[int, ...], gpu: int | None, generator: np.random.Generator) -> Any:
        if self.b_form == "concat":
            halves = [self._operand(1, (*shape[:-1], self.n // 2), generator) for _ in range(2)]
            return concat([upload_operand(half, gpu) for half in halves], -1)
        weight = upload_operand(self._operand(1, shape, generator), gpu, packs=self.b_form == "packed")
        return sparse24(weight, prune=True) if self.b_form == "sparse" else weight

    def arguments(self, gpu: int | None, generator: np.random.Generator) -> tuple[Any, ...]:
        sizes = argparse.Namespace(**self._asdict())
        offsets = [_uneven_offsets(getattr(self, axis)) if axis == self.ragged else None for axis in "mk"]
        indices = ragged.Indices(offsets[0], offsets[1], None).with_random_gather(sizes, generator)
        if indices.gather is not None:
            indices.gather[5::37] = -1  # It reads zeros.

        def input_of(name: str) -> Any:
            shape = {"bias": (self.n,), "weight": (self.m, 1), "residual": (self.m, self.n)}[name]
            groups = (indices.groups,) if name == "bias" and indices.groups else ()
            tensor = upload(_integers((*groups, *shape), quantized.wide_type(*self.types), generator, 16), gpu)
            return PerGroup(tensor) if groups else tensor

        a_shape, b_shape = indices.operand_shapes(sizes)
        a, b = upload_operand(self._operand(0, a_shape, generator), gpu), self._weight(b_shape, gpu, generator)
        return a, b, *map(input_of, self._parsed().inputs), *indices.uploaded(gpu)


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "bfloat16"
    largest: int = 4
    layout: str = "row"

    def array(self, generator: np.random.Generator) -> Array:
        if self.dtype == "int32":  # These are indices, of which -1 is skipped.
            return _drawn(range(-1, self.largest + 1), self.shape, self.dtype, generator)
        return in_layout(_integers(self.shape, self.dtype, generator, self.largest), self.layout)


class Routine(NamedTuple):
    """Any other recipe, with its first arguments."""

    text: str
    tensors: tuple[Tensor, ...]
    out_layout: str = "row"

    def recipe(self, config: str | None) -> _native.Recipe:
        return _native.Recipe(self.text.encode())

    def arguments(self, gpu: int | None, generator: np.random.Generator) -> tuple[Any, ...]:
        left_out = len(self.recipe(None).parameters) - len(self.tensors)
        return *(upload(tensor.array(generator), gpu) for tensor in self.tensors), *[None] * left_out
