"""Tells PyTorch what the package's operands are made of, for torch.export and torch.load. Just import it."""

from typing import Any

import torch
from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree as pytree

from gemmsmith._concat import Concat
from gemmsmith._packed import Packed
from gemmsmith._quantized import Quantized, assembled, origin_of_values, tensors_of
from gemmsmith._sparse import Sparse24, sparse_tensors


def _flatten(quantized: Quantized) -> tuple[list[Any], list[Any]]:
    """The context is made of lists, which is how a saved program gives it back."""
    return list(tensors_of(quantized)), [quantized.format, *(quantized.block or ())]


def _flatten_with_keys(quantized: Quantized) -> tuple[list[tuple[Any, Any]], list[Any]]:
    tensors, context = _flatten(quantized)
    keys = map(pytree.GetAttrKey, ("values", "scales", "zero_point"))
    return list(zip(keys, tensors, strict=False)), context


def _unflatten(tensors: Any, context: list[Any]) -> Quantized:
    values, scales, *zero_point = tensors
    block = (context[1], context[2]) if len(context) > 1 else None
    result = assembled(values, scales, block, zero_point[0] if zero_point else None, context[0])
    result._origin = origin_of_values(values)
    return result


def _flatten_packed(packed: Packed) -> tuple[list[Any], list[Any]]:
    return [packed._operand], [packed._is_transposed]


def _flatten_sparse(sparse: Sparse24) -> tuple[list[Any], list[Any]]:
    return list(sparse_tensors(sparse)), [sparse._depth, sparse._is_transposed, *(sparse._block or ())]


def _flatten_sparse_with_keys(sparse: Sparse24) -> tuple[list[tuple[Any, Any]], list[Any]]:
    tensors, context = _flatten_sparse(sparse)
    return list(zip(map(pytree.GetAttrKey, ("_values", "_positions", "_scales")), tensors, strict=False)), context


def _unflatten_sparse(tensors: Any, context: list[Any]) -> Sparse24:
    values, positions, *scales = tensors
    block = (context[2], context[3]) if len(context) > 2 else None
    return Sparse24(values, positions, scales[0] if scales else None, block, context[0], context[1])


pytree.register_pytree_node(
    Sparse24,
    _flatten_sparse,
    _unflatten_sparse,
    serialized_type_name="gemmsmith.Sparse24",
    flatten_with_keys_fn=_flatten_sparse_with_keys,
)
pytree.register_pytree_node(
    Packed,
    _flatten_packed,
    lambda operand, context: Packed(*operand, *context),
    serialized_type_name="gemmsmith.Packed",
    flatten_with_keys_fn=lambda packed: ([(pytree.GetAttrKey("_operand"), packed._operand)], [packed._is_transposed]),
)
pytree.register_pytree_node(
    Concat,
    lambda concat: (list(concat.parts), [concat.axis]),
    lambda parts, context: Concat(tuple(parts), *context),
    serialized_type_name="gemmsmith.Concat",
    flatten_with_keys_fn=lambda concat: (
        [*zip(map(pytree.SequenceKey, (0, 1)), concat.parts, strict=True)],
        [concat.axis],
    ),
)
pytree.register_pytree_node(
    Quantized, _flatten, _unflatten, serialized_type_name="gemmsmith.Quantized", flatten_with_keys_fn=_flatten_with_keys
)
fx_pytree.register_pytree_flatten_spec(Quantized, lambda quantized, _: list(tensors_of(quantized)))
fx_pytree.register_pytree_flatten_spec(Packed, lambda packed, _: [packed._operand])
fx_pytree.register_pytree_flatten_spec(Concat, lambda concat, _: list(concat.parts))
fx_pytree.register_pytree_flatten_spec(Sparse24, lambda sparse, _: list(sparse_tensors(sparse)))
torch.serialization.add_safe_globals([Quantized, Packed, Sparse24, Concat])
