"""PyTorch's pointwise operators as functions of traced values. Each takes all the arguments of its schema, in order."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith._epilogue.value import Value

aten: Any = torch.ops.aten

POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1.0 / x,
    -2: lambda x: 1.0 / (x * x),
    0.5: gs.sqrt,
    -0.5: gs.rsqrt,
}


def _overloads(**functions: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
    packets = {getattr(aten, name): function for name, function in functions.items()}
    return {
        getattr(packet, overload): function
        for packet, function in packets.items()
        for overload in ("default", "Tensor", "Scalar")
        if overload in packet.overloads() and torch.Tag.pointwise in getattr(packet, overload).tags
    }


def _times(alpha: Any, x: Any) -> Any:
    return x if alpha == 1 else alpha * x


RING = _overloads(
    add=lambda x, y, alpha: x + _times(alpha, y),
    sub=lambda x, y, alpha: x - _times(alpha, y),
    mul=operator.mul,
    neg=operator.neg,
)
REAL = {
    **RING,
    **_overloads(
        div=operator.truediv,
        reciprocal=POWERS[-1],
        clamp=gs.clamp,
        clamp_min=gs.maximum,
        clamp_max=gs.minimum,
        **{
            name: getattr(gs, name)
            for name in ("abs", "erf", "exp", "log", "maximum", "minimum", "relu", "rsqrt", "sigmoid", "sqrt", "tanh")
        },
    ),
    aten.pow.Tensor_Scalar: lambda x, exponent: POWERS[exponent](x),
}
COMPARISONS = _overloads(**{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")})
LOGIC = _overloads(
    logical_and=operator.and_,
    logical_or=operator.or_,
    logical_not=operator.invert,
    bitwise_and=operator.and_,
    bitwise_or=operator.or_,
    bitwise_not=operator.invert,
)


def bound_arguments(target: Any, positional: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """By the names in the operator's schema, with the defaults."""
    schema = target._schema.arguments
    given = dict(zip([argument.name for argument in schema], positional, strict=False))
    return {**{argument.name: argument.default_value for argument in schema}, **given, **keywords}
