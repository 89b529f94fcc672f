"""What every argument that is made of tensors can do: be taken apart, and put together again. Dynamo can trace it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, TypeVar

from gemmsmith._frameworks import Tensor
from gemmsmith._operands import storage

Self = TypeVar("Self", bound="Composite")
Matrix = TypeVar("Matrix", bound="Operand")

TRACKED = "!"
"""In a form, it has the tensors' framework see the call. See `torch/_ops/origins.py`."""


class Composite:
    """A kind of it says what its children and its static facts are. Frameworks' trees and the engine use only those."""

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]]
    """The attributes that hold its children: tensors, other composites, or None."""

    def _names(self) -> tuple[str, ...]:
        """Its `_fields`, or as many others."""
        return self._fields

    def _children(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self._names()])

    def _static(self) -> list[Any]:
        """The rest of it, in values that JSON holds."""
        return []

    @classmethod
    def _assemble(cls: type[Self], children: Sequence[Any], static: Sequence[Any]) -> Self:
        return cls(*children, *static)

    def _flatten(self) -> tuple[str, tuple[Any, ...]]:
        """Its form, as docs/recipes.md has them, and its leaves."""
        raise NotImplementedError

    def _mapped(self: Self, function: Callable[[Tensor], Tensor]) -> Self:
        """The same over `function` of each tensor."""
        return self._assemble([mapped(child, function) for child in self._children()], self._static())

    def _origins(self) -> list[Tensor]:
        return [origin for x in self._children() if isinstance(x, Composite) for origin in x._origins()]


def mapped(argument: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(argument, Composite):
        return argument._mapped(function)
    return None if argument is None else function(argument)


def flatten(arguments: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    forms = ""
    leaves: list[Any] = []
    for argument in arguments:
        if isinstance(argument, tuple):
            raise TypeError("An argument is a tuple, but must be a tensor. Join two weights with gs.concat.")
        form, own = argument._flatten() if isinstance(argument, Composite) else ("t,", (argument,))
        forms += form
        leaves += own
    return forms, tuple(leaves)


def untracked(arguments: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """The same for the engine itself."""
    forms, leaves = flatten(arguments)
    return forms.replace(TRACKED, ""), leaves


def tensors_of(*arguments: Any) -> list[Any]:
    return [leaf for leaf in flatten(arguments)[1] if leaf is not None]


class Operand(Composite):
    """One that stands for a matrix, or a stack of them."""

    __slots__ = ()
    _as_array: ClassVar[str]
    """What to do in place of converting it to an array."""

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _transposed(self: Matrix) -> Matrix:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        """The number of axes of the real values."""
        return len(self.shape)

    @property
    def device(self) -> Any:
        """As the framework of its tensors names it."""
        return storage.device_of(tensors_of(self)[0])

    @property
    def mT(self: Matrix) -> Matrix:
        """The same memory with the last two axes swapped."""
        if len(self.shape) < 2:
            name = type(self).__name__
            raise ValueError(f"{name}: .mT needs two axes, but the shape is {self.shape}. Pass a vector as it is.")
        return self._transposed()

    @property
    def T(self: Matrix) -> Matrix:
        """The transpose of a matrix."""
        if len(self.shape) != 2:
            raise ValueError(f"{type(self).__name__}: .T needs a matrix, but the shape is {self.shape}. Use .mT.")
        return self._transposed()

    def to(self: Matrix, device: Any) -> Matrix:
        """The same on another device, as the tensors' framework names it."""
        return self._mapped(lambda tensor: storage.moved(type(self).__name__, tensor, device))

    def __getitem__(self: Matrix, index: int | slice) -> Matrix:
        """One matrix or a range of them, such as an expert's, along the first axis of a stack."""
        name, shape = type(self).__name__, self.shape
        if isinstance(index, bool) or not (isinstance(index, slice) or hasattr(index, "__index__")):
            raise TypeError(f"{name}: the index is {index!r}, but must be an integer or a slice of the first axis.")
        if len(shape) < 3:
            raise TypeError(
                f"{name}: the shape is {shape}, but only a stack of matrices can be indexed. "
                f"Slice the tensors that it was made from, and make a {name} of those."
            )
        if not isinstance(index, slice):
            index = operator.index(index)
            if not -shape[0] <= index < shape[0]:
                raise IndexError(f"{name}: the index is {index}, but the first axis has {shape[0]} entries.")

        def select(tensor: Tensor) -> Tensor:
            own = storage.shape_of(tensor)  # Scales may broadcast along the first axis.
            if len(own) < len(shape) or (own[0] != shape[0] and isinstance(index, slice)):
                return tensor
            return storage.selected(tensor, index if own[0] == shape[0] else 0)

        return self._mapped(select)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError(f"{type(self).__name__}: it is not an array. {self._as_array}")


def transposed(operand: Any) -> Any:
    return operand.mT if isinstance(operand, Operand) else storage.transposed(operand)
