"""Tells PyTorch what the package's operands are made of, for torch.export and torch.load. Just import it."""

import functools
from typing import Any

import torch
from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree as pytree

from gemmsmith._operands.concat import Concat
from gemmsmith._operands.packed import Packed
from gemmsmith._operands.protocol import Operand
from gemmsmith._operands.quantized import Quantized
from gemmsmith._operands.sparse import Sparse24


def _flatten(operand: Operand) -> tuple[list[Any], list[Any]]:
    return [child for child in operand._children() if child is not None], operand._static()


def _flatten_with_keys(operand: Operand) -> tuple[list[tuple[Any, Any]], list[Any]]:
    children, static = _flatten(operand)
    keys: list[Any] = [*map(pytree.GetAttrKey, operand._names())] or [*map(pytree.SequenceKey, range(len(children)))]
    return list(zip(keys, children, strict=False)), static


def _unflatten(kind: type[Operand], given: Any, static: list[Any]) -> Operand:
    children = list(given)
    return kind._assemble(children + [None] * (len(kind._fields) - len(children)), static)


for _kind in Quantized, Packed, Sparse24, Concat:
    pytree.register_pytree_node(
        _kind,
        _flatten,
        functools.partial(_unflatten, _kind),
        serialized_type_name=f"gemmsmith.{_kind.__name__}",
        flatten_with_keys_fn=_flatten_with_keys,
    )
    fx_pytree.register_pytree_flatten_spec(_kind, lambda operand, _: _flatten(operand)[0])
    torch.serialization.add_safe_globals([_kind])
