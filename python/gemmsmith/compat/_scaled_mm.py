"""The product of two scaled 8-bit matrices, which vLLM and FlagGems both call `cutlass_scaled_mm`."""

import functools
import math
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith import Value
from gemmsmith._operands.quantized import assembled
from gemmsmith.compat._calls import Shape, require_shape, shape_of

Described: TypeAlias = tuple[Shape, torch.dtype]
Names: TypeAlias = tuple[str, str, str, str]
"""What the caller calls the function, the scales of a and b, and the argument that sets the result's type."""

_BLOCK = 128
_FORMATS = {torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2", torch.int8: "int8"}
_RESULT_TYPES = (torch.bfloat16, torch.float16, torch.float32, *_FORMATS)


@gs.fuse
def cutlass_scaled_mm(
    acc: Value,
    scale_a: Value | None,
    scale_b: Value | None,
    bias: Value | None,
    azp_adj: Value | None,
    azp: Value | None,
) -> Value:
    if azp_adj is not None:
        acc = acc - (azp_adj if azp is None else azp * azp_adj)
    for scale in (scale_b, scale_a):
        acc = acc if scale is None else acc * scale
    return acc if bias is None else acc + bias


class _Plan(NamedTuple):
    shape: Shape
    """Of the result."""
    has_blocks: tuple[bool, bool]
    """Whether the scales of a, and those of b, cover blocks."""
    views: tuple[tuple[int, Shape], ...]
    """The arguments that need another shape, by position."""


def _check_operands(call: str, a: Described, b: Described, has_zero_points: bool) -> None:
    if len(b[0]) != 2 or a[0][-1:] != b[0][:1]:
        raise ValueError(
            f"{call}: 'a' is {tuple(a[0])} and 'b' is {tuple(b[0])}, but they must be (..., K) and (K, N). "
            "Pass a linear layer's weight as w.T."
        )
    if a[1] not in _FORMATS or b[1] not in _FORMATS:
        raise TypeError(
            f"{call}: 'a' is {a[1]} and 'b' is {b[1]}, but each must be one of {', '.join(_FORMATS.values())}. "
            "For other types, use gs.matmul."
        )
    if has_zero_points and (a[1] != torch.int8 or b[1] != torch.int8):
        raise TypeError(
            f"{call}: 'a' is {a[1]} and 'b' is {b[1]}, but zero points need both to be int8. Use cutlass_scaled_mm."
        )


def _count(call: str, name: str, tensor: Described, *, is_real: bool) -> int:
    shape, dtype = tensor
    if not (dtype.is_floating_point if is_real else dtype in (torch.int32, torch.int64, torch.int8)):
        wanted = "of a float type. Convert it with .float()" if is_real else "int32. Convert it with .int()"
        raise TypeError(f"{call}: '{name}' is {dtype}, but must be {wanted}.")
    return math.prod(shape)


def _as_row(shape: Shape) -> Shape:
    return shape if len(shape) < 2 else (1, math.prod(shape))


def _as_column(shape: Shape, rows: Shape) -> Shape:
    return _as_row(shape) if math.prod(shape) == 1 else (*rows, 1)


def _vector_shape(call: str, name: str, tensor: Described | None, rows: Shape, n: int) -> Shape | None:
    """The shape in which bias, azp_adj or azp broadcasts against the product."""
    if tensor is None:
        return None
    count, m = _count(call, name, tensor, is_real=name == "bias"), math.prod(rows)
    if name == "azp" and count in (1, m):
        return _as_column(tensor[0], rows)
    if name != "azp" and count == n:
        return _as_row(tensor[0])
    wanted = (
        f"1 element, or {m}: one for each row of 'a'" if name == "azp" else f"{n} elements, one for each column of 'b'"
    )
    raise ValueError(f"{call}: '{name}' is {tuple(tensor[0])}, but must have {wanted}.")


def _plan(names: Names, flattens: bool, dtype: torch.dtype, *tensors: Any) -> _Plan:
    """Checks a call. Block scales of b may happen to number N, and then those of a decide what they are."""
    (call, a_name, b_name, result_name), (a, b, scale_a, scale_b, bias, azp_adj, azp) = names, tensors
    _check_operands(call, a, b, azp_adj is not None)
    if dtype not in _RESULT_TYPES:
        raise TypeError(f"{call}: '{result_name}' is {dtype}, but must be one of {', '.join(map(str, _RESULT_TYPES))}.")
    (k, n), m = b[0], math.prod(a[0][:-1])
    rows = (m,) if flattens or len(a[0]) == 1 else tuple(a[0][:-1])
    a_count, b_count = _count(call, a_name, scale_a, is_real=True), _count(call, b_name, scale_b, is_real=True)
    depth, width = (k + _BLOCK - 1) // _BLOCK, (n + _BLOCK - 1) // _BLOCK
    a_vector, b_vector = a_count in (1, m), b_count in (1, n)
    a_blocks = b_blocks = False
    if not (a_vector and b_vector):
        a_blocks = bool(len(scale_a[0]) > 1 and scale_a[0][-1] == depth and a_count == m * depth)
        b_blocks = bool(scale_b[0] == (depth, width))
        fits = (a_blocks or a_vector) and (b_blocks or b_vector)
        if not fits or azp_adj is not None:
            rule = (
                "which include block scales, but zero points need one scale for each whole row and column"
                if fits
                else f"but they must have 1 or {m} and 1 or {n} elements, or for blocks of {_BLOCK} be "
                f"{(m, depth)} and {(depth, width)}. For other layouts, pass gs.Quantized operands to gs.matmul"
            )
            raise ValueError(
                f"{call}: '{a_name}' is {tuple(scale_a[0])} and '{b_name}' is {tuple(scale_b[0])}, {rule}."
            )
    scales = [(*rows, depth) if a_blocks else _as_column(scale_a[0], rows), None if b_blocks else _as_row(scale_b[0])]
    vectors = [
        _vector_shape(call, name, x, rows, n) for name, x in (("bias", bias), ("azp_adj", azp_adj), ("azp", azp))
    ]
    shapes = enumerate([(*rows, k), None, *scales, *vectors])
    views = [(position, shape) for position, shape in shapes if shape is not None and shape != tensors[position][0]]
    return _Plan((*a[0][:-1], n), (a_blocks, b_blocks), tuple(views))


_remembered_plan = functools.lru_cache(maxsize=4096)(_plan)


def multiply(names: Names, tensors: list[Any], dtype: torch.dtype, c: Tensor | None = None) -> Tensor:
    """`tensors` are a, b and their scales, and then bias, azp_adj and azp, which may be None."""
    call, a_name, b_name, _ = names
    described = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in tensors]
    for position, name in enumerate(("a", "b", a_name, b_name, "bias", "azp_adj", "azp")):
        if described[position] is None and (position < 4 or tensors[position] is not None):
            shape_of(call, name, tensors[position])
    plan = (_plan if torch.compiler.is_dynamo_compiling() else _remembered_plan)(names, c is None, dtype, *described)
    for position, shape in plan.views:
        tensors[position] = tensors[position].reshape(*shape)
    for side, block in enumerate(((1, _BLOCK), (_BLOCK, _BLOCK))):
        if plan.has_blocks[side]:
            values, scales = tensors[side], tensors[side + 2]
            tensors[side], tensors[side + 2] = assembled(values, scales, block, None, _FORMATS[values.dtype]), None
    if c is None:
        result: Tensor = cutlass_scaled_mm(*tensors, out_dtype=dtype)
        return result if len(plan.shape) == 2 else result.view(plan.shape)
    require_shape(call, "c", c, plan.shape)
    cutlass_scaled_mm(*tensors, out=c if c.ndim > 1 else c.unsqueeze(0))
    return c
