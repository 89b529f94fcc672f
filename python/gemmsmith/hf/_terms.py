"""Stand-ins for tensors, with the part of PyTorch's interface that a pointwise activation may use.

A term has no data and no shape but its width. Whatever else is asked of it makes the code unfit, so code that runs to
its end computes the same formula for any input.
"""

import functools
import numbers
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
import torch.nn.functional as F

from gemmsmith.hf._formulas import COMPARISONS, LOGIC

INPUT, OUTPUT = "input", "output"
"""The sources of terms that no step may read. The others are "first", "second", "gate", "up" and steps' indices."""


class Record(Protocol):
    steps: list[tuple[str, list[Any]]]
    layout: str | None
    """How the first product was split, if it was."""
    has_matrices: bool
    is_autocast: bool
    product_type: torch.dtype

    def refuse(self, reason: str) -> NoReturn: ...


class Term:
    __array_ufunc__ = None  # A NumPy scalar then leaves its operators to the term.

    def __init__(self, record: Record, source: str | int, dtype: torch.dtype, width: int | None) -> None:
        self._record, self._source, self._dtype, self._width = record, source, dtype, width
        self._is_shared = False
        """Whether another term may have the same memory."""

    def _refuse(self, *_: Any) -> NoReturn:
        self._record.refuse("it looks at a tensor's values")

    __bool__ = __len__ = __iter__ = __float__ = __int__ = __index__ = __repr__ = __format__ = __setitem__ = _refuse
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            self._record.refuse(f"it uses a tensor's {name}")
        return functools.partial(_METHODS[name], self)

    @property
    def dtype(self) -> torch.dtype:
        if self._record.is_autocast and isinstance(self._source, int):
            self._record.refuse("it reads a type that autocast chooses")
        return self._dtype

    @property
    def shape(self) -> "Shape":
        return Shape(self)

    def __getitem__(self, index: Any) -> "Term":
        rows, columns = index if type(index) is tuple and len(index) == 2 else (None, None)
        takes_all_rows = rows is ... or (self._record.has_matrices and type(rows) is slice and rows == slice(None))
        if not takes_all_rows or type(columns) is not slice:
            self._record.refuse("it indexes a tensor")
        return _part(self, range(_size(self, -1))[columns])


class Shape:
    def __init__(self, term: Term) -> None:
        self._term = term

    def __getitem__(self, axis: Any) -> int:
        return _size(self._term, axis)

    def _refuse(self, *_: Any) -> NoReturn:
        self._term._record.refuse("it reads a tensor's shape")

    __getattr__ = __eq__ = __ne__ = __hash__ = __bool__ = __iter__ = __repr__ = __format__ = _refuse


def _size(x: Term, dim: Any) -> int:
    if x._width is None or type(dim) is not int or dim not in ((-1, 1) if x._record.has_matrices else (-1,)):
        x._record.refuse("it reads a tensor's shape")
    return x._width


def _part(x: Term, columns: range) -> Term:
    record, width = x._record, _size(x, -1)
    half, layout = width // 2, "halves" if columns.step == 1 else "pairs"
    places = (range(half), range(half, width)) if layout == "halves" else (range(0, width, 2), range(1, width, 2))
    if x._source != "first" or width != 2 * half or columns not in places or record.layout not in (None, layout):
        record.refuse("it splits other than the product into halves or pairs")
    record.layout = layout
    part = Term(record, "gate" if columns == places[0] else "up", x._dtype, half)
    part._is_shared = x._is_shared = True
    return part


def _split(x: Term, split_size: Any, dim: Any = 0) -> tuple[Term, Term]:
    width = _size(x, dim)
    if split_size not in (width // 2, [width // 2] * 2, (width // 2,) * 2):
        x._record.refuse("it splits other than the product into halves")
    return _part(x, range(width // 2)), _part(x, range(width // 2, width))


def _chunk(x: Term, chunks: Any, dim: Any = 0) -> tuple[Term, Term]:
    return _split(x, _size(x, dim) // 2 if chunks == 2 else None, dim)


def _step(name: str, *operands: Any) -> Term:
    terms = [x for x in operands if type(x) is Term]
    record = terms[0]._record
    if any(x._source in (INPUT, OUTPUT) or x._width != terms[0]._width for x in terms):
        record.refuse("it computes outside its activation")
    is_condition = [name in (*LOGIC, "real") or (name == "where" and i == 0) for i in range(len(operands))]
    types = [x._dtype for x in terms if x._dtype is not torch.bool]
    if not types and not all(is_condition):
        record.refuse(f"it applies {name} to no floats")
    encoded: list[Any] = []
    for x, wants_condition in zip(operands, is_condition, strict=True):
        if type(x) is Term and (x._dtype is torch.bool or not wants_condition):
            encoded.append([(_step("real", x) if x._dtype is torch.bool and not wants_condition else x)._source])
        elif not wants_condition and (isinstance(x, numbers.Real) or (x is None and name == "clamp")):
            encoded.append(None if x is None else float(x))
        else:
            record.refuse(f"it applies {name} to a tensor beside the product, or to one of another type")
    record.steps.append((name, encoded))
    dtype = (
        torch.bool if name in (*COMPARISONS, *LOGIC) else functools.reduce(torch.promote_types, types or [torch.float])
    )
    return Term(record, len(record.steps) - 1, dtype, terms[0]._width)


def _stored(x: Term, result: Term, inplace: Any = True) -> Term:
    if not inplace:
        return result
    if x._is_shared or (x._dtype is torch.bool) != (result._dtype is torch.bool):
        x._record.refuse("it writes to a view")
    x._source = result._source
    return x


def _copy(x: Term, dtype: torch.dtype) -> Term:
    if x._source in (INPUT, OUTPUT):
        x._record.refuse("it converts its input or its result")
    return Term(x._record, x._source, dtype, x._width)


def _to(x: Term, dtype: Any) -> Term:
    """An epilogue computes in float32, and rounds to the product's type at its end."""
    dtype = dtype.dtype if type(dtype) is Term else dtype
    is_known = not (x._record.is_autocast and isinstance(x._source, int))
    if dtype is x._dtype and is_known:
        return x
    if dtype is not torch.float32 and dtype is not x._record.product_type:
        x._record.refuse("it rounds to a type of its own")
    result = _copy(_step("real", x) if x._dtype is torch.bool else x, dtype)
    if not is_known:
        x._is_shared = result._is_shared = True
    return result


def _power(x: Term, exponent: Any) -> Term:
    if type(x) is not Term or type(exponent) is Term:
        exponent._record.refuse("it has a tensor as an exponent")
    return _step("pow", x, exponent)


def _gelu(x: Term, approximate: str = "none") -> Term:
    return _step({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x)


def _clamp(x: Term, min: Any = None, max: Any = None) -> Term:
    if type(min) is Term or type(max) is Term:
        x._record.refuse("it clamps to a tensor")
    return _step("clamp", x, min, max)


def _hardtanh(x: Term, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Term:
    return _stored(x, _step("hardtanh", x, min_val, max_val), inplace)


def _unary(name: str) -> Callable[..., Term]:
    return lambda x: _step(name, x)


def _binary(name: str) -> Callable[..., Term]:
    return lambda x, other: _step(name, x, other)


_UNARY = ("abs", "erf", "exp", "log", "neg", "relu", "rsqrt", "sigmoid", "sqrt", "tanh")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _unary(name) for name in _UNARY},
    **{name: _binary(name) for name in ("add", "sub", "mul", "maximum", "minimum", *COMPARISONS)},
    "chunk": _chunk,
    "clamp": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "clamp_min": lambda x, min: _clamp(x, min),
    "clip": _clamp,
    "clone": lambda x: _copy(x, x._dtype),
    "div": _binary("truediv"),
    "logical_and": _binary("and_"),
    "logical_not": _unary("invert"),
    "logical_or": _binary("or_"),
    "pow": _power,
    "reciprocal": lambda x: _step("truediv", 1, x),
    "split": _split,
    "square": lambda x: _step("mul", x, x),
}
_METHODS: dict[str, Callable[..., Any]] = {
    **_FUNCTIONS,
    "contiguous": lambda x: _copy(x, x._dtype) if x._source in ("gate", "up") else x,
    "float": lambda x: _to(x, torch.float32),
    "size": _size,
    "to": _to,
    "type_as": _to,
    "where": lambda x, condition, other: _step("where", condition, x, other),
}
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, name): function for name, function in _FUNCTIONS.items()},
    torch.where: lambda condition, x, other: _step("where", condition, x, other),
    F.gelu: _gelu,
    F.hardtanh: _hardtanh,
    F.leaky_relu: lambda x, negative_slope=0.01, inplace=False: _stored(
        x, _step("leaky_relu", x, negative_slope), inplace
    ),
    F.relu: lambda x, inplace=False: _stored(x, _step("relu", x), inplace),
    F.relu6: lambda x, inplace=False: _hardtanh(x, 0.0, 6.0, inplace),
    F.silu: lambda x, inplace=False: _stored(x, _step("silu", x), inplace),
}
"""Of PyTorch's functions."""


def _define_operator(symbol: str, function: Callable[..., Term]) -> None:
    setattr(Term, f"__{symbol}__", function)
    setattr(Term, f"__r{symbol}__", lambda x, other: function(other, x))
    setattr(Term, f"__i{symbol}__", lambda x, other: _stored(x, function(x, other)))


for _name in ("add", "sub", "mul", "truediv", "and_", "or_"):
    _define_operator(_name.rstrip("_"), _binary(_name))
_define_operator("pow", _power)
for _name in COMPARISONS:
    setattr(Term, f"__{_name}__", _binary(_name))
for _name in ("abs", "neg", "invert"):
    setattr(Term, f"__{_name}__", _unary(_name))
