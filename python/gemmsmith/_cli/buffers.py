"""Moves NumPy arrays to and from the engine's buffers."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gemmsmith._dtypes import STORED_DTYPES
from gemmsmith._frameworks import NumPy
from gemmsmith._native import Buffer
from gemmsmith._operands.packed import laid_out_like, pack, unpacked
from gemmsmith._operands.protocol import mapped
from gemmsmith._operands.quantized import Quantized

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


def upload(array: Array, gpu: int | None) -> Buffer:
    """A copy of `array` on the device. Column-major matrices stay column-major."""
    if array.ndim >= 2 and not array.flags.c_contiguous and array.swapaxes(-1, -2).flags.c_contiguous:
        return upload(array.swapaxes(-1, -2), gpu).transposed()
    return NumPy().export(np.asarray(array, order="C"), "read").copy(gpu)


def upload_operand(operand: Array | Quantized, gpu: int | None, *, packs: bool = False) -> Any:
    uploaded = mapped(operand, lambda array: upload(array, gpu))
    return unpacked(pack(uploaded)) if packs else uploaded


def packed_placeholder(weight: Any, gpu: int | None) -> Any:
    """What `gs.pack` would make of a weight that has no memory."""
    return laid_out_like(weight, lambda dtype, shape, strides, _: Buffer.borrow(None, 0, dtype, shape, strides, gpu))


def download(buffer: Buffer) -> Array:
    """The elements of a buffer of row-major or column-major matrices."""
    if len(buffer.shape) >= 2 and min(buffer.shape[-2:]) > 1 and buffer.strides[-2] < buffer.strides[-1]:
        return download(buffer.transposed()).swapaxes(-1, -2)
    return np.frombuffer(buffer.to_bytes(), STORED_DTYPES[buffer.dtype]).reshape(buffer.shape)


def placeholder(shape: Sequence[int], dtype: str, gpu: int | None, layout: str = "row") -> Buffer:
    """A buffer with no memory, which can only be described."""
    if layout == "column" and len(shape) >= 2:
        return placeholder((*shape[:-2], shape[-1], shape[-2]), dtype, gpu).transposed()
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    if step >= 2**60:
        raise ValueError(f"a tensor of shape {tuple(shape)} has more elements than 64-bit offsets can reach.")
    return Buffer.borrow(None, 0, dtype, shape, strides[::-1], gpu)
