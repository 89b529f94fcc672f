"""Stand-ins for the values that pass through a decoder layer, which note what is done to them as a list of steps.

A symbol has no data and no truth value, so code that runs to its end takes the same steps for any input.
"""

import dataclasses
import dis
import functools
import sys
from collections.abc import Iterator
from typing import Any, NoReturn, Protocol

METHODS = frozenset(
    (
        "chunk",
        "contiguous",
        "float",
        "mean",
        "pow",
        "reshape",
        "split",
        "to",
        "transpose",
        "type_as",
        "unsqueeze",
        "view",
    )
)
"""Of a tensor. None changes anything."""
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//"}


@dataclasses.dataclass(frozen=True)
class Place:
    """An object that outlives the call: where attributes lead from the layer, or else from a Python module."""

    path: tuple[str, ...]
    module: str | None = None


@dataclasses.dataclass(eq=False)
class Step:
    name: str
    """An operator's, ".method", "torch.function", or one of: argument, attribute, item, unpack, dict, same, call."""
    operands: tuple[Any, ...]
    """Steps, places and constants, also within tuples, lists and slices."""
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_pure: bool = True
    meaning: Any = None
    """What the module that it calls is proven to compute."""

    def inputs(self) -> list["Step"]:
        return list(steps_in((self.operands, tuple(self.keywords.values()))))


def steps_in(value: Any) -> Iterator[Step]:
    if type(value) is Step:
        yield value
    elif type(value) in (tuple, list, slice):
        for item in (value.start, value.stop, value.step) if type(value) is slice else value:
            yield from steps_in(item)


class Record(Protocol):
    def add(self, name: str, operands: Any, keywords: Any = None, *, is_pure: bool = True) -> "Symbol": ...

    def shape_of(self, symbol: "Symbol") -> Any: ...

    def refuse(self, reason: str) -> NoReturn: ...


class Symbol:
    __array_ufunc__ = None
    _record: Record
    _source: Any

    def __init__(self, record: Record, source: Any) -> None:
        vars(self).update(_record=record, _source=source)

    def _refuse(self, *_: Any) -> NoReturn:
        self._record.refuse("it looks at a value or a size, or changes a tensor in place")

    __bool__ = __len__ = __float__ = __int__ = __index__ = __repr__ = __format__ = __contains__ = __hash__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __setitem__ = __setattr__ = __call__ = _refuse
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = _refuse

    def __getattr__(self, name: str) -> Any:
        record: Record = vars(self)["_record"]
        if name == "shape":
            return record.shape_of(self)
        if name in ("dtype", "device"):
            return record.add("attribute", (self, name))
        if name not in METHODS and name != "update":  # That is a cache's.
            record.refuse(f"it uses a value's {name}")
        return lambda *given, **keywords: record.add(f".{name}", (self, *given), keywords, is_pure=name in METHODS)

    def __getitem__(self, index: Any) -> Any:
        return self._record.add("item", (self, index))

    def __neg__(self) -> Any:
        return self._record.add("neg", (self,))

    def __iter__(self) -> Iterator[Any]:
        """Only an assignment to so many names tells how many items there are."""
        frame = sys._getframe(1)
        now = next(x for x in dis.get_instructions(frame.f_code) if x.offset >= frame.f_lasti)
        if now.opname != "UNPACK_SEQUENCE":
            self._record.refuse("it goes through a value of unknown length")
        items = self._record.add("unpack", (self, now.argval))
        return iter([items[index] for index in range(now.argval)])


def _apply(x: Symbol, other: Any, name: str, is_reflected: bool) -> Any:
    return x._record.add(name, (other, x) if is_reflected else (x, other))


for _name in OPERATORS:
    setattr(Symbol, f"__{_name}__", functools.partialmethod(_apply, name=_name, is_reflected=False))
    setattr(Symbol, f"__r{_name}__", functools.partialmethod(_apply, name=_name, is_reflected=True))
