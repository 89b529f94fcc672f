"""`gs.sparse24`, from dense weights and from PyTorch's sparse ones."""

import sys
from typing import Any

import numpy as np

from gemmsmith import _dispatch
from gemmsmith._dtypes import GROUPED_FORMATS, PLAIN_FORMATS, STORED_DTYPES
from gemmsmith._frameworks import Tensor
from gemmsmith._operands import storage
from gemmsmith._operands.packed import unpacked
from gemmsmith._operands.protocol import tensors_of
from gemmsmith._operands.quantized import Quantized, described
from gemmsmith._operands.sparse import Sparse24

_TYPES = ("bfloat16", "float16", *PLAIN_FORMATS)
_SCALED_DEPTH = 128


def sparse24(b: Tensor | Quantized | tuple[Tensor, Tensor], *, prune: bool = False) -> Sparse24:
    """A copy of the weight `b`, (..., K, N), that keeps two of every four k. It goes wherever `b` goes.

        w = gs.sparse24(linear.weight.detach().T, prune=True)

    A sparse left operand is a transposed weight, `gs.sparse24(a.T).T`. The copy gets no gradient, and passes one on to
    the other operand.

    Args:
        b: bfloat16, float16, fp8 or int8, with any strides, and a K that is a multiple of 4. A `Quantized` keeps its
            scales. It may also be PyTorch's `SparseSemiStructuredTensor` with the CUTLASS back end, or the pair
            `(packed, meta)` of one. Those stand for a matrix (M, K), so a weight is the transpose of either.
        prune: Keeps the two greatest magnitudes of every four, and of equal ones the lower k. NaN is the greatest.
            Without it, a weight that is not 2:4 sparse is refused, and on a GPU the call waits for that check.
    """
    _dispatch.check_flag("sparse24", "prune", prune)
    b = unpacked(b)
    if isinstance(b, Sparse24):
        if b._is_transposed:
            raise ValueError(
                f"sparse24: 'b' is {b.shape} and sparse along its last axis, but a weight is so along the one before. "
                "Pass its transpose, or its .to_dense()."
            )
        return b
    if isinstance(b, tuple):
        if len(b) != 2:
            raise ValueError(f"sparse24: 'b' is a tuple of {len(b)}, but must be the pair (packed, meta).")
        return _from_cutlass(*b)
    if storage.is_torch(b) and isinstance(b, sys.modules["torch"].sparse.SparseSemiStructuredTensor):
        return _from_semi_structured(b)

    values, scales, block = b, None, None
    if isinstance(b, Quantized):
        _check_scales(b)
        values, scales, block = b.values, b.scales, b.block
    shape, _ = _checked("b", values)
    _refuse_gradient(*tensors_of(b), *(b._origins() if isinstance(b, Quantized) else ()))
    stored = _dispatch.call(str, (f"sparse24 version=1 prune={int(prune)}",), (values,))
    return Sparse24(stored[0], stored[1], None if scales is None else storage.copied(scales), block, shape[-2], False)


def _checked(name: str, tensor: Any) -> tuple[tuple[int, ...], str]:
    shape, dtype = described("sparse24", name, tensor, "a tensor")
    if storage.is_torch(tensor) and tensor.layout != sys.modules["torch"].strided:
        raise TypeError(f"sparse24: '{name}' has the layout {tensor.layout}, but must be strided. Use .to_dense().")
    if dtype not in _TYPES:
        raise TypeError(f"sparse24: '{name}' is {dtype}, but must be one of {', '.join(_TYPES)}. Convert it first.")
    if len(shape) < 2:
        raise ValueError(f"sparse24: '{name}' is {shape}, but a sparse operand needs two axes. Reshape it to (K, 1).")
    return shape, dtype


def _refuse_gradient(*tensors: Tensor) -> None:
    if any(storage.needs_gradient(tensor) for tensor in tensors):
        raise RuntimeError(
            "sparse24: 'b' requires grad, but a sparse operand is a frozen copy. "
            "Pass b.detach(), or make the call under torch.no_grad()."
        )


def _check_scales(b: Quantized) -> None:
    if b.format in GROUPED_FORMATS:
        raise TypeError(
            f"sparse24: 'b' is {b.format}, but a sparse operand has no MX format and no 4-bit one. Use fp8 or int8."
        )
    if b.zero_point is not None:
        raise ValueError("sparse24: 'b' has a zero_point, but a sparse operand cannot. Quantize it symmetrically.")
    scales = storage.shape_of(b.scales)
    depth = 1 if b.block is None else b.block[0]
    if len(scales) > 1 and scales[-2] > 1 and depth % _SCALED_DEPTH:
        raise ValueError(
            f"sparse24: the scales of 'b' are {scales} and change every {depth} k, but in a sparse operand that must "
            f"be a multiple of {_SCALED_DEPTH}. Quantize it per tensor, per column, or in blocks such as (128, 1)."
        )


def _from_semi_structured(b: Any) -> Sparse24:
    if b.BACKEND != "cutlass":
        raise TypeError(
            f"sparse24: 'b' is a {type(b).__name__}, but the layout of cuSPARSELt is opaque, and only CUTLASS's can be "
            "read. Pass the dense weight, or a SparseSemiStructuredTensorCUTLASS."
        )
    _refuse_gradient(b)
    return _from_cutlass(b.packed, b.meta) if b.packed_t is None else _from_cutlass(b.packed_t, b.meta_t).mT


def _from_cutlass(packed: Tensor, meta: Tensor) -> Sparse24:
    if meta is None:
        raise TypeError(
            "sparse24: 'meta' is None, as in the form of cuSPARSELt, but that is opaque, and only CUTLASS's can be "
            "read. Pass the dense weight."
        )
    shape, dtype = _checked("packed", packed)
    _refuse_gradient(packed)
    itemsize = STORED_DTYPES[dtype].itemsize
    rows, run = 16 * itemsize, 64 // itemsize
    if len(shape) != 2 or shape[0] % rows or 2 * shape[1] % run:
        raise ValueError(
            f"sparse24: 'packed' is {shape}, but CUTLASS's form of {dtype} is (M, K / 2), for multiples of {rows} rows "
            f"and {run} k. Pass the dense matrix."
        )
    depth = 2 * shape[1]
    word, count = ("int32", depth // 32) if itemsize == 1 else ("int16", depth // 16)
    meta_shape, meta_type = described("sparse24", "meta", meta, "a tensor")
    if meta_type != word:
        raise TypeError(f"sparse24: 'meta' is {meta_type}, but beside {dtype} values it must be {word}. View it so.")
    if meta_shape != (shape[0], count):
        raise ValueError(
            f"sparse24: 'meta' is {meta_shape}, but 'packed' of {shape} needs {(shape[0], count)}. "
            "Pass the two tensors of one matrix, as to_sparse_semi_structured makes them."
        )
    stored = _dispatch.call(str, ("sparse24 version=1",), (packed, _as_int32(meta)))
    return Sparse24(stored[0], stored[1], None, None, depth, True)


def _as_int32(meta: Tensor) -> Tensor:
    if storage.is_torch(meta):
        return meta.clone(memory_format=sys.modules["torch"].contiguous_format).view(sys.modules["torch"].int32)
    return meta.copy(order="C").view(np.int32) if hasattr(meta, "view") else meta
