"""The functions that an epilogue is written with. Most are made from the engine's table."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from gemmsmith import _native
from gemmsmith._dispatch import check_flag
from gemmsmith._dtypes import DType, dtype_name
from gemmsmith._epilogue.value import Value, ValueLike, apply, node_of
from gemmsmith._frameworks import as_number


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
        return apply("clamp_max", x, max)
    return apply("clamp_min", x, min) if max is None else apply("clamp", x, min, max)


def _seed_node(seed: object) -> _native.Node:
    number = as_number(seed)
    if isinstance(number, int):
        if not -(2**63) <= number < 2**64:
            raise ValueError(f"cast: 'seed' is {number}, but must fit in 64 bits. Pass seed % 2**64.")
        return _native.integer(number - 2**64 if number >= 2**63 else number)
    if isinstance(seed, bool):
        raise TypeError(f"cast: 'seed' is {seed}, but must be an integer, or an input that holds one.")
    return node_of(seed, "cast's seed")


def cast(
    v: ValueLike,
    dtype: DType,
    *,
    rounding: Literal["nearest", "stochastic"] = "nearest",
    seed: Value | int | None = None,
) -> Value:
    """Really rounds `v` to `dtype`. An output that is a cast has that type by default.

    The 8-bit types saturate. Stochastic rounding is to a float of 16 or 8 bits, and is keyed by the position and by
    `seed`: an integer of up to 64 bits, or an input that is such an integer or a tensor of one int32 or int64.
    """
    if not isinstance(rounding, str) or rounding not in ("nearest", "stochastic"):
        raise ValueError(f"cast: 'rounding' is {rounding!r}, but must be 'nearest' or 'stochastic'.")
    key = None if seed is None else _seed_node(seed)
    return Value(_native.cast(node_of(v, "cast"), dtype_name(dtype, "cast", "dtype"), rounding == "stochastic", key))


class Reduction(Protocol):
    def __call__(
        self,
        v: ValueLike,
        axis: int | tuple[int, ...] | None = ...,
        *,
        keepdims: bool = False,
        per_group: bool = False,
        initial: ValueLike | None = None,
    ) -> Value: ...


def _reduction(name: str, summary: str, default_axis: int | None = None) -> Reduction:
    def reduce(
        v: Any, axis: Any = default_axis, *, keepdims: Any = False, per_group: Any = False, initial: Any = None
    ) -> Value:
        """Over axes of the result: -1 gives a value per row, -2 one per column, and None a single one.

        It is computed in float32, in a fixed order. Using its result again takes another pass. `initial` is a number,
        or an input that broadcasts against the reduced shape, and may be the output itself.

        `per_group` reduces each group of a ragged product by itself, and adds a leading axis of groups. `axis` then
        counts the two axes of a matrix, and with `offsets` must include the rows.
        """
        axes: Sequence[Any] = () if axis is None else axis if isinstance(axis, tuple | list) else (axis,)
        if not all(isinstance(as_number(each), int) for each in axes):
            raise TypeError(
                f"{name}: 'axis' is {axis!r}, but must be None, or integers written in the function's body."
            )
        if (axis is not None and not axes) or any(abs(each) >= 2**31 for each in axes):
            raise ValueError(
                f"{name}: 'axis' is {axis!r}, but must name axes of the result. Pass None for all of them."
            )
        for keyword, flag in (("keepdims", keepdims), ("per_group", per_group)):
            check_flag(name, keyword, flag)
        start = None if initial is None else node_of(initial, f"{name}'s initial")
        return Value(_native.reduce(name, node_of(v, name), [int(each) for each in axes], keepdims, start, per_group))

    reduce.__name__ = reduce.__qualname__ = name
    reduce.__doc__ = f"{summary}\n\n{inspect.getdoc(reduce)}"
    return reduce


sum = _reduction("sum", "The sum of `v`.")
amax = _reduction("amax", "The greatest value of `v`, or NaN if there is one.")
absmax = _reduction("absmax", "The greatest absolute value of `v`, or NaN if there is one.")
logsumexp = _reduction("logsumexp", "`log(sum(exp(v)))`, with no overflow. By default it is of each row.", -1)
_argmax = _reduction("argmax", "")


def argmax(v: ValueLike, axis: int = -1, *, keepdims: bool = False) -> Value:
    """The int32 index of the greatest value along one of the last two axes: the lowest of a tie, or of any NaN."""
    return _argmax(v, axis, keepdims=keepdims)


def vjp(f: Callable[..., Any], *primals: ValueLike) -> tuple[Any, Callable[..., tuple[Value, ...]]]:
    """Gives `f(*primals)`, and a pullback from its cotangent to a tuple with one for each primal.

        h, pullback = gs.vjp(gs.swiglu, gate, up)
        d_gate, d_up = pullback(d_h)

    If `f` returns a tuple, the pullback takes a tuple too. Derivatives are with respect to `f`'s arguments, position
    by position: it does not matter how the primals are related, and nothing is summed for one that broadcasts.
    """
    if not callable(f):
        raise TypeError(f"vjp: 'f' is {f!r}, but must be a function, such as gs.gelu or a lambda.")
    returns_tuple = False

    def nodes_of(values: object, user: str) -> list[_native.Node]:
        return [node_of(value, user) for value in (values if isinstance(values, tuple | list) else [values])]

    def traced(arguments: Sequence[_native.Node]) -> list[_native.Node]:
        nonlocal returns_tuple
        result = f(*map(Value, arguments))
        returns_tuple = isinstance(result, tuple | list)
        return nodes_of(result, "vjp: the function's result")

    outputs, pull = _native.vjp(traced, nodes_of(primals, "vjp"))

    def pullback(cotangent: ValueLike | Sequence[ValueLike]) -> tuple[Value, ...]:
        return tuple(map(Value, pull(nodes_of(cotangent, "vjp's pullback"))))

    return tuple(map(Value, outputs)) if returns_tuple else Value(outputs[0]), pullback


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


def parts(acc: Value, n: int) -> tuple[Value, ...]:
    """The columns of `acc` that come from each of the `n` parts of `b`, a concat along N.

    Each output follows from one of them.
    """
    if isinstance(n, Value):
        raise TypeError("parts: 'n' is a traced value, but must be a constant. Write it in the function's body.")
    if not 0 <= operator.index(n) < 2**31:
        raise ValueError(f"parts: 'n' is {n}, but must be the number of the concat's parts.")
    return tuple(Value(node) for node in _native.parts(node_of(acc, "parts"), operator.index(n)))


def heads(v: Value, size: int) -> Value:
    """`v` with its last axis as two: heads, and the `size` columns of each. So (M, N) becomes (M, N / size, size)."""
    if isinstance(size, Value):
        raise TypeError("heads: 'size' is a traced value, but must be a constant. Write it in the function's body.")
    if not 0 < operator.index(size) < 2**31:
        raise ValueError(f"heads: 'size' is {size}, but must be from 1 to 2**31 - 1.")
    return Value(_native.heads(node_of(v, "heads"), operator.index(size)))


def join_heads(v: Value) -> Value:
    """The inverse of `heads`: `v` with its last two axes as one."""
    return Value(_native.join_heads(node_of(v, "join_heads")))
