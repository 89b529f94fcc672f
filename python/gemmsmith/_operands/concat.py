"""`gs.concat`: two weights that a product reads as one."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from gemmsmith._frameworks import Tensor
from gemmsmith._operands.protocol import Operand, flatten, transposed
from gemmsmith._operands.quantized import Quantized
from gemmsmith._operands.sparse import Sparse24


class Concat(Operand):
    """Two weights joined along N (`axis` -1) or K (-2), as `gs.concat` returns them. Pass it as `b`."""

    __slots__ = ("axis", "parts")
    _fields = ()
    _as_array = "Only products read it. Use its .parts."

    def __init__(self, parts: tuple[Tensor, Tensor], axis: int) -> None:
        self.parts = parts
        self.axis = axis

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the joined weight."""
        sizes = list(self.parts[0].shape)
        sizes[self.axis] += self.parts[1].shape[self.axis]
        return tuple(sizes)

    def _children(self) -> tuple[Any, ...]:
        return tuple(self.parts)

    def _static(self) -> list[Any]:
        return [self.axis]

    @classmethod
    def _assemble(cls, children: Sequence[Any], static: Sequence[Any]) -> Concat:
        return Concat((children[0], children[1]), static[0])

    def _flatten(self) -> tuple[str, tuple[Any, ...]]:
        forms, leaves = flatten(self.parts)
        return f"concat:{operator.index(self.axis)},{forms}", leaves

    def _transposed(self) -> Concat:
        return Concat((transposed(self.parts[0]), transposed(self.parts[1])), -3 - self.axis)

    def __repr__(self) -> str:
        return f"gemmsmith.concat({self.parts!r}, axis={self.axis})"

    def __getstate__(self) -> dict[str, Any]:
        return {"parts": self.parts, "axis": self.axis}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.parts, self.axis = tuple(state["parts"]), state["axis"]


def concat(parts: Sequence[Tensor], axis: int) -> Concat:
    """Two weights as one `b`, joined along one of their last two axes when a product reads them.

        h = gs.matmul(x, gs.concat((w_gate, w_up), axis=0).T, activation="swiglu")

    They are read where they lie, except along N if they differ in width or the epilogue splits the product in pairs:
    then each call joins them in its workspace. Both may be `Quantized`, each with its own scales. Sparse ones
    join along N.
    """
    if not isinstance(parts, tuple | list):
        raise TypeError(f"concat: 'parts' is of type {type(parts).__name__}, but must be a tuple of two tensors.")
    if len(parts) != 2:
        raise ValueError(f"concat: 'parts' has {len(parts)} entries, but must have two. Join any others beforehand.")
    parts = [getattr(part, "_operand", part) for part in parts]  # A packed weight is read where it lies too.
    for part in parts:
        if isinstance(part, Concat) or not hasattr(part, "shape"):
            raise TypeError(f"concat: a part is of type {type(part).__name__}, but must be a tensor with a shape.")
    if isinstance(parts[0], Sparse24) != isinstance(parts[1], Sparse24):
        raise TypeError(
            "concat: one part is sparse and the other is not, but both or neither must be. Use .to_dense()."
        )
    if isinstance(parts[0], Quantized) != isinstance(parts[1], Quantized):
        raise TypeError(
            "concat: one part is a Quantized and the other is not, but they must be of one kind. "
            "Make the plain one a Quantized with a scale of 1, or dequantize the other."
        )
    if isinstance(axis, bool) or not (isinstance(axis, int) or hasattr(axis, "__index__")):
        raise TypeError(f"concat: 'axis' is {axis!r}, but must be an integer.")
    first, second = tuple(parts[0].shape), tuple(parts[1].shape)
    from_end = operator.index(axis) - (len(first) if axis >= 0 else 0)
    if len(first) < 2 or from_end not in (-1, -2):
        raise ValueError(
            f"concat: 'axis' is {axis} for the shape {first}, but weights join along one of their last two axes. "
            "Pass matrices, and -1 or -2."
        )
    if len(first) != len(second) or first[:-2] != second[:-2] or first[-3 - from_end] != second[-3 - from_end]:
        raise ValueError(f"concat: the shapes are {first} and {second}, but may differ only along axis {axis}.")
    return Concat((parts[0], parts[1]), from_end)
