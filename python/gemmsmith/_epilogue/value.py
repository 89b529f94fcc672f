"""The values that stand in for tensors while a function is traced."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from gemmsmith import _native
from gemmsmith._frameworks import as_number, is_tensor
from gemmsmith._operands.protocol import Operand

# NumPy turns `np.float32(2) * value` into one of these ufuncs.
_UFUNC_SYMBOLS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "floor_divide": "//",
    "remainder": "%",
    "power": "**",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
}
_INT64 = range(-(2**63), 2**63)
_ONLY_AN_OUTPUT = (
    "a result of gs.quantize can only be returned, as it is, from a function under gs.fuse. "
    "To go on with rounded values, use gs.cast."
)


def _operator(symbol: str) -> Callable[[Value, ValueLike], Value]:
    return lambda self, other: apply(symbol, self, other)


def _reflected(symbol: str) -> Callable[[Value, ValueLike], Value]:
    return lambda self, other: apply(symbol, other, self)


def _not_a_tensor(use: str) -> str:
    return (
        f"{use} cannot take a traced value, which has no data. Inside gs.fuse, use operators and "
        "gemmsmith's own functions, such as gs.exp, gs.where, gs.clamp, gs.gelu and gs.cast."
    )


class Value:
    """One value of an epilogue, at every position of the result, as a function under `gs.fuse` sees it.

    Operators and gemmsmith's functions build new values from it. It holds no data.
    """

    __slots__ = ("_node",)

    def __init__(self, node: _native.Node) -> None:
        self._node = node

    __add__, __radd__ = _operator("+"), _reflected("+")
    __sub__, __rsub__ = _operator("-"), _reflected("-")
    __mul__, __rmul__ = _operator("*"), _reflected("*")
    __truediv__, __rtruediv__ = _operator("/"), _reflected("/")
    __floordiv__, __rfloordiv__ = _operator("//"), _reflected("//")
    __mod__, __rmod__ = _operator("%"), _reflected("%")
    __pow__, __rpow__ = _operator("**"), _reflected("**")
    __and__, __rand__ = _operator("&"), _reflected("&")
    __or__, __ror__ = _operator("|"), _reflected("|")
    __xor__, __rxor__ = _operator("^"), _reflected("^")
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    __eq__ = _operator("==")  # type: ignore[assignment]
    __ne__ = _operator("!=")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Value:
        return apply("-", self)

    def __pos__(self) -> Value:
        return self

    def __invert__(self) -> Value:
        return apply("~", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __repr__(self) -> str:
        return "<traced gemmsmith.Value>"

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A traced value has no single truth value, so `if`, `and`, `or`, `not`, `min`, `max` and chained "
            "comparisons cannot use it. Use gs.where(condition, a, b), the operators &, | and ~, or gs.minimum and "
            "gs.maximum. To branch on an argument, pass it as a bool, a str or None."
        )

    if not TYPE_CHECKING:  # These exist to explain mistakes, which a type checker should go on reporting.

        def __array_ufunc__(self, ufunc, method, *inputs, **options):
            if method != "__call__" or options or ufunc.__name__ not in _UFUNC_SYMBOLS:
                raise TypeError(_not_a_tensor(f"numpy.{ufunc.__name__}"))
            # A scalar on the left of a comparison arrives as an array with no axes.
            operands = [x[()] if isinstance(x, np.ndarray) and x.ndim == 0 else x for x in inputs]
            return apply(_UFUNC_SYMBOLS[ufunc.__name__], *operands)

        def __array_function__(self, function, types, args, kwargs):
            raise TypeError(_not_a_tensor(f"numpy.{function.__name__}"))

        def __array__(self, dtype=None, copy=None):
            raise TypeError(_not_a_tensor("An array's constructor"))

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            raise TypeError(_not_a_tensor(f"PyTorch's {getattr(function, '__name__', 'function')}"))

        def __float__(self):
            raise TypeError(_not_a_tensor("float(), int() or the math module"))

        __int__ = __float__

        def __getitem__(self, index):
            raise TypeError(
                "A traced value cannot be indexed or unpacked. Split its columns with gs.halves or gs.pairs, "
                "and give an input its axes before the call, as in f(a, b, scale[:, None])."
            )

        def __getattr__(self, name):
            raise AttributeError(_not_a_tensor(f"The tensor attribute '.{name}'"))


class QuantizedValue:
    """What `gs.quantize` gives inside `gs.fuse`. It can only be returned."""

    __slots__ = ("nodes",)

    def __init__(self, nodes: list[_native.Node]) -> None:
        self.nodes = nodes

    def __repr__(self) -> str:
        return "<traced gemmsmith.Quantized>"

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(_ONLY_AN_OUTPUT)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __neg__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"'.{name}': {_ONLY_AN_OUTPUT}")


ValueLike: TypeAlias = Value | float | np.number[Any] | np.bool_
"""A traced value, or a number that becomes a constant."""


on_constant: contextvars.ContextVar[Callable[[float], _native.Node | None] | None] = contextvars.ContextVar(
    "on_constant", default=None
)
"""Sees each number of the function that is being traced, and may give a node to stand for it."""


def node_of(value: object, user: str) -> _native.Node:
    """The engine's form of `value`, which is an operand of `user`."""
    if isinstance(value, Value):
        return value._node
    if isinstance(value, bool | np.bool_):
        return _native.boolean(bool(value))
    number = as_number(value)
    if number is not None:
        if (intercept := on_constant.get()) and (node := intercept(number)) is not None:
            return node
        return _native.integer(number) if isinstance(number, int) and number in _INT64 else _native.real(float(number))
    if isinstance(value, QuantizedValue):
        raise TypeError(f"{user}: {_ONLY_AN_OUTPUT}")
    if is_tensor(value) or isinstance(value, Operand):
        raise TypeError(
            f"{user}: got a real tensor ({type(value).__name__}), but works on the traced values inside a function "
            "under gs.fuse. Such a function cannot capture a tensor: add a parameter for it, and pass it in the call."
        )
    raise TypeError(f"{user}: got {value!r}, but needs a traced value or a real number.")


def apply(function: str, *arguments: object) -> Value:
    """Applies one of the engine's functions by its name, or an operator by its symbol."""
    user = function if function.isidentifier() else f"operator {function}"
    return Value(_native.call(function, [node_of(argument, user) for argument in arguments]))
