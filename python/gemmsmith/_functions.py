"""The functions that an epilogue is written with. Most are made from the engine's table."""

import inspect
import operator
from collections.abc import Callable
from typing import Protocol

from gemmsmith import _native
from gemmsmith._dtypes import DType, dtype_name
from gemmsmith._value import Value, ValueLike, apply, node_of


class Unary(Protocol):
    def __call__(self, x: ValueLike, /) -> Value: ...


class Binary(Protocol):
    def __call__(self, a: ValueLike, b: ValueLike, /) -> Value: ...


class Select(Protocol):
    def __call__(self, condition: ValueLike, a: ValueLike, b: ValueLike, /) -> Value: ...


class LimitedGate(Protocol):
    def __call__(self, gate: ValueLike, up: ValueLike, *, limit: ValueLike, alpha: ValueLike = ...) -> Value: ...


def _define(info: _native.FunctionInfo) -> Callable[..., Value]:
    name, parameter = info.name, inspect.Parameter
    signature = inspect.Signature(
        [
            parameter(
                key,
                parameter.POSITIONAL_OR_KEYWORD if index < info.positional else parameter.KEYWORD_ONLY,
                default=parameter.empty if default is None else default,
            )
            for index, (key, default) in enumerate(info.parameters)
        ]
    )

    def function(*args: ValueLike, **kwargs: ValueLike) -> Value:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}{signature}: {error}") from None
        bound.apply_defaults()
        return apply(name, *bound.arguments.values())

    function.__name__ = function.__qualname__ = name
    function.__module__ = "gemmsmith"
    function.__doc__ = info.summary
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


TABLE = {info.name: _define(info) for info in _native.functions()}
ACTIVATION_NAMES = {TABLE[info.name]: info.name for info in _native.functions() if info.is_activation}


def clamp(x: ValueLike, min: ValueLike | None = None, max: ValueLike | None = None) -> Value:
    """`x`, kept between `min` and `max`. Either may be None, for no bound on that side."""
    if min is None and max is None:
        raise ValueError("clamp: 'min' and 'max' are both None. Give at least one bound.")
    if min is None:
        return apply("minimum", x, max)
    return apply("maximum", x, min) if max is None else apply("clamp", x, min, max)


def cast(v: ValueLike, dtype: DType) -> Value:
    """Really rounds `v` to `dtype`. An output that is a cast has that type by default."""
    return Value(_native.cast(node_of(v, "cast"), dtype_name(dtype, "cast", "dtype")))


def row() -> Value:
    """The index of the row within one matrix of the result, as an integer."""
    return Value(_native.row())


def column() -> Value:
    """The index of the column within one matrix of the result, as an integer."""
    return Value(_native.column())


def halves(v: Value) -> tuple[Value, Value]:
    """The left and right halves of `v`'s columns."""
    left, right = _native.halves(node_of(v, "halves"))
    return Value(left), Value(right)


def pairs(v: Value, n: int = 2) -> tuple[Value, ...]:
    """`n` values, 2 or 4, of which the i-th has columns i, i + n, i + 2n and so on."""
    if isinstance(n, Value):
        raise TypeError("pairs: 'n' is a traced value, but must be a constant. Write it in the function's body.")
    if operator.index(n) not in (2, 4):
        raise ValueError(f"pairs: 'n' is {n}, but must be 2 or 4.")
    return tuple(Value(node) for node in _native.pairs(node_of(v, "pairs"), operator.index(n)))


def join_halves(a: ValueLike, b: ValueLike) -> Value:
    """A value twice as wide, with `a` on the left and `b` on the right."""
    return Value(_native.join_halves(node_of(a, "join_halves"), node_of(b, "join_halves")))


def join_pairs(a: ValueLike, b: ValueLike) -> Value:
    """A value twice as wide, with `a` in the even columns and `b` in the odd ones."""
    return Value(_native.join_pairs(node_of(a, "join_pairs"), node_of(b, "join_pairs")))
