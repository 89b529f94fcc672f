"""8-bit operands in a backward pass. They get no gradient, and pass one on to the other operand."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith._options import Options
from gemmsmith._quantized import Quantized, assembled, refuse_gradient, tensors_of
from gemmsmith._torch import operators
from gemmsmith._torch.arguments import axis_of, joined, parts_of, values_of


def refuse_gradients(name: str, a: Any, b: Any, inputs: Sequence[Any]) -> None:
    for subject, arguments in (("'a'", [a]), ("'b'", [b]), ("an input", inputs)):
        for argument in arguments:
            for part in parts_of(argument):
                refuse_gradient(name, subject, part)


def gradient_type(a: Any, b: Any) -> torch.dtype:
    """The type of the product's gradient: that of an operand that can have one itself."""
    for operand in (a, b):
        dtype: torch.dtype = values_of(parts_of(operand)[0]).dtype
        if dtype.itemsize > 1:
            return dtype
    return torch.bfloat16


def widened(operand: Any, dtype: torch.dtype) -> Any:
    """An activation's real values, for the length of one step. Scales with an axis of groups stay with theirs."""
    if not isinstance(operand, Quantized):
        return operand if operand.dtype is dtype else operand.to(dtype)
    has_groups = any(tensor.dim() > operand.values.dim() for tensor in tensors_of(operand))
    return operand if has_groups else real_values(operand, dtype)


def real_values(operand: Quantized, dtype: torch.dtype) -> Any:
    """For a product in `dtype`. Scales may take them out of float16's range, so there they stay in float32."""
    return operand.dequantize(torch.float32 if dtype is torch.float16 else dtype)


def are_mixed(a: Any, b: Any) -> bool:
    """Whether one operand is float16 and the other is `real_values` for it."""
    first, second = getattr(a, "dtype", None), getattr(parts_of(b)[0], "dtype", None)
    return first is not second and {first, second} == {torch.float16, torch.float32}


def in_tf32(a: torch.Tensor, b: Any, options: Options) -> tuple[Any, Any, Options]:
    """tf32 has the precision of float16 and the range of float32."""
    return a.float(), joined([part.float() for part in parts_of(b)], axis_of(b)), options._replace(precision="tf32")


def _has_zero_points_along_k(weight: Quantized) -> bool:
    return weight.zero_point is not None and any(x.dim() > 1 and x.shape[-2] != 1 for x in tensors_of(weight)[1:])


def _terms(a: torch.Tensor, weight: Quantized) -> list[tuple[torch.Tensor, Quantized]]:
    """Products that add up to `a @ weight`. Zero points become a single column, which broadcasts."""
    if not _has_zero_points_along_k(weight):
        return [(a, weight)]
    values, scales, zero_point = tensors_of(weight)
    column = values.new_full((*values.shape[:-1], 1), -1), scales.float() * zero_point
    return [(a, assembled(*tensors, weight.block, None, "int8")) for tensors in (column, (values, scales))]


def multiply(
    product: Callable[..., Any], a: torch.Tensor, b: Any, dtype: str | None, options: Options, scale: Any
) -> torch.Tensor:
    """`a @ b * scale` for one or two transposed `Quantized` weights, whose zero points and joint may lie along K."""
    parts = parts_of(b)
    if len(parts) == 2 and axis_of(b) == -1:
        if any(map(_has_zero_points_along_k, parts)):
            return torch.cat([multiply(product, a, part, dtype, options, scale) for part in parts], -1)
        terms = [(a, b)]
    else:
        pieces = [a] if len(parts) == 1 else a.split_with_sizes([part.shape[-2] for part in parts], -1)
        each = [_terms(piece, part) for piece, part in zip(pieces, parts, strict=True)]
        terms = [term for own in each for term in own[:-1]] + [own[-1] for own in each]  # The columns come first.
    partial: tuple[torch.Tensor, ...] = ()
    for index, (left, right) in enumerate(terms, 1):
        text = ("acc" if scale is None else "acc * scale") + (" + partial" if partial else "")
        epilogue, inputs = operators.parse(text, "matmul"), partial if scale is None else (scale, *partial)
        partial = product(epilogue, left, right, inputs, dtype if index == len(terms) else "float32", options)
    return partial[0]
