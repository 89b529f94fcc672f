"""`gs.concat`: several matrices that a product reads as one."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from gemmsmith._frameworks import Tensor
from gemmsmith._operands.protocol import Operand, flatten, transposed
from gemmsmith._operands.quantized import Quantized
from gemmsmith._operands.sparse import Sparse24


class Concat(Operand):
    """Matrices joined along `axis`, -1 or -2, as `gs.concat` returns them. Pass it as `b`, or along K as `a`."""

    __slots__ = ("axis", "parts")
    _fields = ()
    _as_array = "Only products read it. Use its .parts."

    def __init__(self, parts: tuple[Tensor, ...], axis: int) -> None:
        self.parts = parts
        self.axis = axis

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the joined matrix."""
        sizes = list(self.parts[0].shape)
        for part in self.parts[1:]:
            sizes[self.axis] += part.shape[self.axis]
        return tuple(sizes)

    def _children(self) -> tuple[Any, ...]:
        return tuple(self.parts)

    def _static(self) -> list[Any]:
        return [self.axis]

    @classmethod
    def _assemble(cls, children: Sequence[Any], static: Sequence[Any]) -> Concat:
        return Concat(tuple(children), static[0])

    def _flatten(self) -> tuple[str, tuple[Any, ...]]:
        forms, leaves = flatten(self.parts)
        count = "" if len(self.parts) == 2 else f":{len(self.parts)}"
        return f"concat:{operator.index(self.axis)}{count},{forms}", leaves

    def _transposed(self) -> Concat:
        return Concat(tuple([transposed(part) for part in self.parts]), -3 - self.axis)

    def __repr__(self) -> str:
        return f"gemmsmith.concat({self.parts!r}, axis={self.axis})"

    def __getstate__(self) -> dict[str, Any]:
        return {"parts": self.parts, "axis": self.axis}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.parts, self.axis = tuple(state["parts"]), state["axis"]


def concat(parts: Sequence[Tensor], axis: int) -> Concat:
    """Matrices as one operand, joined along one of their last two axes when a product reads them.

        h = gs.matmul(x, gs.concat((w_gate, w_up), axis=0).T, activation="swiglu")
        y = gs.matmul(gs.concat((x, low), axis=1), gs.concat((w, lora_b), axis=1).T)

    As `b` there may be any number of any widths. Along N they may all be sparse, or all `Quantized`, each with its own
    scales. As `a` they are plain tensors, joined along K. They are read where they lie, but for the few cases that
    docs/epilogues.md lists, which `gs.explain` shows.
    """
    if not isinstance(parts, tuple | list):
        raise TypeError(f"concat: 'parts' is of type {type(parts).__name__}, but must be a tuple of tensors.")
    if not parts:
        raise ValueError("concat: 'parts' is empty, but must have at least one tensor.")
    parts = [getattr(part, "_operand", part) for part in parts]  # A packed weight is read where it lies too.
    for part in parts:
        if isinstance(part, Concat) or not hasattr(part, "shape"):
            raise TypeError(f"concat: a part is of type {type(part).__name__}, but must be a tensor with a shape.")
    if any(isinstance(parts[0], Sparse24) != isinstance(part, Sparse24) for part in parts):
        raise TypeError(
            "concat: one part is sparse and the other is not, but both or neither must be. Use .to_dense()."
        )
    if any(isinstance(parts[0], Quantized) != isinstance(part, Quantized) for part in parts):
        raise TypeError(
            "concat: one part is a Quantized and the other is not, but they must be of one kind. "
            "Make the plain one a Quantized with a scale of 1, or dequantize the other."
        )
    if isinstance(axis, bool) or not (isinstance(axis, int) or hasattr(axis, "__index__")):
        raise TypeError(f"concat: 'axis' is {axis!r}, but must be an integer.")
    first = tuple(parts[0].shape)
    from_end = operator.index(axis) - (len(first) if axis >= 0 else 0)
    if len(first) < 2 or from_end not in (-1, -2):
        raise ValueError(
            f"concat: 'axis' is {axis} for the shape {first}, but weights join along one of their last two axes. "
            "Pass matrices, and -1 or -2."
        )
    for part in parts[1:]:
        other = tuple(part.shape)
        if len(first) != len(other) or first[:-2] != other[:-2] or first[-3 - from_end] != other[-3 - from_end]:
            raise ValueError(f"concat: the shapes are {first} and {other}, but may differ only along axis {axis}.")
    return Concat(tuple(parts), from_end)
