"""PyTorch's pointwise operators as steps of an epilogue, where the two mean the same."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Node

import gemmsmith as gs
from gemmsmith._epilogue.value import Value, node_of
from gemmsmith.torch._compiler.aten_functions import COMPARISONS, LOGIC, POWERS, REAL, RING
from gemmsmith.torch._compiler.nodes import CONVERT, FLOATS, Unfit, arguments_of, aten, fake, name_of
from gemmsmith.torch._ops.operators import type_name

_READABLE = (*FLOATS, torch.bool, torch.int8, torch.int32)
_FILLS = {aten.full.default: "fill_value", aten.scalar_tensor.default: "s"}


def is_constant(node: Node) -> bool:
    """Whether it is a float tensor that is filled with one known number."""
    is_fill = node.target in _FILLS and fake(node).dtype in FLOATS
    return is_fill and isinstance(arguments_of(node)[_FILLS[node.target]], int | float)


def constant_of(node: Node) -> Value:
    return _rounded(arguments_of(node)[_FILLS[node.target]], fake(node).dtype)


def _rounded(value: Any, dtype: torch.dtype) -> Value:
    value = value if isinstance(value, Value) else Value(node_of(float(value), "cast"))
    return gs.cast(value, dtype)


def check(node: Node) -> None:
    """Raises `Unfit` unless `step` takes it."""
    target, result = node.target, fake(node)
    if not any(target in table for table in (REAL, COMPARISONS, LOGIC, (CONVERT, aten.where.self))):
        raise Unfit(f"{name_of(node)} is no step of an epilogue")
    operands = [fake(x) for x in node.all_input_nodes]
    if not all(isinstance(x, torch.Tensor) for x in (result, *operands)):
        raise Unfit("it takes a number that varies")
    for x in operands:
        if x.dtype not in _READABLE:
            raise Unfit(f"it reads {type_name(x)}")
        if x.device != result.device:
            raise Unfit(f"it reads a tensor on {x.device}")
    numbers = [x for x in arguments_of(node).values() if isinstance(x, int | float | complex)]
    if any(isinstance(x, complex) or (isinstance(x, int) and abs(x) >= 2**31) for x in numbers):
        raise Unfit("it takes a constant that is complex, or an integer past 32 bits")
    if target == aten.pow.Tensor_Scalar and node.args[1] not in POWERS:
        raise Unfit(f"its exponent is {node.args[1]}")
    if target in LOGIC:
        is_fit = all(x.dtype == torch.bool for x in operands) and not numbers
    elif target in COMPARISONS:
        is_fit = _common_type(node) in (*FLOATS, torch.int32)
    else:
        is_fit = result.dtype in FLOATS or (result.dtype == torch.int32 and target in RING)
    if not is_fit:
        raise Unfit(f"its rules for {type_name(result if target == CONVERT else operands[0])} are not an epilogue's")


def _common_type(comparison: Node) -> torch.dtype:
    return torch.result_type(*map(fake, comparison.args))


def step(node: Node, read: Callable[[Node], Value]) -> Value:
    """Its value, given those of its operands.

    As in Inductor's own kernels, 16-bit arithmetic stays in float32. Conversions and comparisons round, because their
    results would otherwise differ by more than a rounding.
    """
    target, dtype = node.target, fake(node).dtype
    given = list(arguments_of(node).values())

    def converted(x: Any, to: torch.dtype) -> Any:
        if not isinstance(x, Node):
            return x if x is None else float(x) if to in FLOATS else int(x)
        return read(x) if fake(x).dtype in FLOATS else gs.cast(read(x), to)

    if target == CONVERT:
        return gs.cast(read(given[0]), dtype)
    if target in LOGIC:
        value: Value = LOGIC[target](*map(read, given))
    elif target in COMPARISONS:
        common = _common_type(node)
        sides = [converted(x, common) for x in given]
        value = COMPARISONS[target](*[_rounded(x, common) if common in FLOATS else x for x in sides])
    elif target == aten.where.self:
        value = gs.where(read(given[0]), converted(given[1], dtype), converted(given[2], dtype))
    else:
        value = REAL[target](*[converted(x, dtype) for x in given])
    return gs.cast(value, dtype) if config.emulate_precision_casts and dtype in FLOATS else value
