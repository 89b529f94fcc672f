"""Strided tensors inside poisoned buffers, so that a stray read spoils a result and a stray write is seen."""

import contextlib
import sys
from dataclasses import dataclass
from unittest import mock

import numpy as np

from gemmsmith._frameworks import NumPy, hooks_for
from support.checker import runs
from support.ranges import numpy_dtype

POISON = 0xFF  # NaN in every float type.
INDEX_POISON = 0x7F  # As an index, the other is -1, which is legal and means "skipped".
ALIGNMENT = 256
GUARD_BYTES = 4096


def round_up(value, multiple):
    return -(-value // multiple) * multiple


@contextlib.contextmanager
def poisoned_allocations(poison=POISON):
    """Fills every result and workspace that calls within it get from NumPy or PyTorch, and yields a list of them."""
    allocated = []

    def poisoning(empty):
        def poisoned(*arguments):
            tensor = empty(*arguments)
            if isinstance(tensor, np.ndarray):
                tensor.ravel("K").view(np.uint8).fill(poison)
            elif tensor.numel():
                tensor.untyped_storage().fill_(poison)
            allocated.append(tensor)
            return tensor

        return poisoned

    torch = sys.modules.get("torch")
    with contextlib.ExitStack() as patches:
        for adapter in NumPy, *([type(hooks_for(torch.empty(0)))] if torch else []):
            patches.enter_context(mock.patch.object(adapter, "empty", poisoning(adapter.empty)))
        yield allocated


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie. All distances count elements."""

    column_major: bool = False
    # Pad each row, or column, by at least one element and up to a multiple of this.
    pitch: int = 0
    # From an aligned address to the first element.
    offset: int = 0
    # Between neighbours along the fastest axis.
    step: int = 1
    # Added to the stride of each batch axis, which keeps the axes from merging.
    batch_gap: int = 0
    # The batch axes lie between the rows and the columns, as attention heads do.
    batch_inside: bool = False
    # Axes with a stride of zero, and axes with a negative one.
    repeated: tuple = ()
    flipped: tuple = ()

    def __repr__(self):
        changes = [f"{name}={value}" for name, value in vars(self).items() if value != getattr(Layout, name)]
        return f"Layout({', '.join(changes)})"

    def strides(self, shape):
        axes = list(reversed(range(len(shape))))
        matrix, batch = (axes[:2][::-1] if self.column_major else axes[:2]), axes[2:]
        order = [*matrix[:1], *batch, *matrix[1:]] if self.batch_inside else [*matrix, *batch]
        strides, stride = [0] * len(shape), self.step
        for axis in order:
            if axis - len(shape) in self.repeated:
                continue
            stride += self.batch_gap if axis in batch else 0
            strides[axis] = -stride if axis - len(shape) in self.flipped else stride
            stride *= max(shape[axis], 1)
            if self.pitch and axis == order[0]:
                stride = round_up(stride + 1, self.pitch)
        return tuple(strides)


class Guarded:
    """A tensor between two guard bands. Every byte that is not one of its elements is poison."""

    def __init__(self, shape, dtype, layout):
        self.shape, self.dtype, self.strides = tuple(shape), dtype, layout.strides(shape)
        self.itemsize = numpy_dtype(dtype).itemsize
        reaches = [max(size - 1, 0) * stride for size, stride in zip(shape, self.strides, strict=True)]
        self.start = GUARD_BYTES // self.itemsize + layout.offset - sum(reach for reach in reaches if reach < 0)
        end = self.start + sum(reach for reach in reaches if reach > 0) + 1
        size = round_up(end * self.itemsize, ALIGNMENT) + GUARD_BYTES
        spare = np.full(size + ALIGNMENT, POISON, np.uint8)
        self.bytes = spare[-spare.ctypes.data % ALIGNMENT :][:size]

    def view(self, buffer=None, dtype=None):
        """The tensor as a NumPy array, over its own bytes or a copy of them."""
        elements = (self.bytes if buffer is None else buffer).view(dtype or numpy_dtype(self.dtype))
        strides = [stride * self.itemsize for stride in self.strides]
        return np.ndarray(self.shape, elements.dtype, elements, self.start * self.itemsize, strides)

    def assert_unchanged(self, before, label, *, except_elements=False):
        """`except_elements` is a mask of the elements that may change, or a bool for all of them."""
        __tracebackhide__ = True
        word = f"u{self.itemsize}"
        changed = (self.bytes.view(word) != before.view(word)).astype(word)
        if np.any(except_elements):
            self.view(changed, word)[except_elements] = 0
        if changed.any():
            raise AssertionError(
                f"{label}, of shape {self.shape} and strides {self.strides}: {changed.sum()} stray writes, "
                f"at these distances from its first element: {runs(np.flatnonzero(changed) - self.start)}"
            )
