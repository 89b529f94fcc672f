"""`gs.pack`: a weight in the layout that products read fastest."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, overload

from gemmsmith import _native
from gemmsmith._frameworks import Tensor, hooks_for
from gemmsmith._operands import storage
from gemmsmith._operands.concat import Concat
from gemmsmith._operands.protocol import Operand, flatten, mapped, tensors_of, transposed, untracked
from gemmsmith._operands.quantized import Quantized
from gemmsmith._operands.sparse import Sparse24


class Packed(Operand):
    """A frozen copy of a weight, as `gs.pack` returns it. Pass it as `b`. Its layout may change between releases."""

    __slots__ = ("_is_transposed", "_operand")
    _fields = ("_operand",)
    _as_array = "Only products read it. Keep the original for other uses."

    def __init__(self, operand: Any, is_transposed: bool = False) -> None:
        self._operand = operand
        self._is_transposed = is_transposed

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the real values."""
        return tuple(self._operand.shape)

    @property
    def format(self) -> str:
        """That of a `Quantized`, or else the name of the elements' type."""
        first = _parts(self._operand)[0]
        return first.format if isinstance(first, Quantized) else str(first.dtype).removeprefix("torch.")

    def _static(self) -> list[Any]:
        return [self._is_transposed]

    def _flatten(self) -> tuple[str, tuple[Any, ...]]:
        return flatten((self._operand,))

    def _transposed(self) -> Packed:
        return Packed(transposed(self._operand), not self._is_transposed)

    def to(self, device: Any) -> Packed:
        """The same on another device, where it is packed again."""
        moved = super().to(device)
        return self if tensors_of(moved)[0] is tensors_of(self)[0] else _repacked(moved._operand, self._is_transposed)

    def __repr__(self) -> str:
        return f"<gemmsmith.Packed shape={self.shape}, format={self.format!r}, device='{self.device}'>"

    def __getstate__(self) -> dict[str, Any]:
        axis = self._operand.axis if isinstance(self._operand, Concat) else None
        return {"parts": _parts(self._operand), "axis": axis, "is_transposed": self._is_transposed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        operand = state["parts"][0] if state["axis"] is None else Concat(tuple(state["parts"]), state["axis"])
        self._is_transposed = state["is_transposed"]
        self._operand = _repacked(operand, self._is_transposed)._operand


def unpacked(weight: Any) -> Any:
    """The tensor, `Quantized` or `Concat` that views a packed weight's memory. Anything else stays as it is."""
    return weight._operand if isinstance(weight, Packed) else weight


@overload
def pack(b: Sparse24) -> Sparse24: ...
@overload
def pack(b: Tensor | Quantized | Concat | Packed) -> Packed: ...
def pack(b: Any) -> Any:
    """A copy of the weight `b`, (..., K, N), in the layout that products read fastest. It goes wherever `b` goes.

        w = gs.pack(gs.Quantized(checkpoint["blocks"], checkpoint["scales"], format="mxfp4").mT)

    Every value keeps its bits and its size, but 4-bit ones change places. The copy gets no gradient, and passes one on
    to `a`. A sparse weight has that layout already, and is returned as it is.
    """
    if isinstance(_parts(b)[0], Sparse24):
        return b
    if isinstance(b, Packed):
        return pack(b._operand) if b._is_transposed else b
    tensors = tensors_of(b)
    if any(storage.needs_gradient(x) for x in tensors):
        raise RuntimeError(
            "pack: 'b' requires grad, but a packed weight is a frozen copy. "
            "Pass b.detach(), or make the call under torch.no_grad()."
        )
    hooks_for(tensors[0])
    # A graph chooses its own tensors' layouts, and one with no memory has none to choose.
    if storage.is_abstract(tensors[0]):
        return Packed(b)
    parts = [_laid_out(part) for part in _parts(b)]
    return Packed(Concat._assemble(parts, [b.axis]) if isinstance(b, Concat) else parts[0])


def laid_out_like(part: Any, make: Callable[[str, tuple[int, ...], tuple[int, ...], int], Tensor]) -> Any:
    """A weight in the packed layout, of the tensors that `make` gives for a type, shape, strides and count of bytes."""
    described: tuple[Any, ...] = (part,)
    if isinstance(part, Quantized):
        described = part.values, part.scales, part.zero_point, part.global_scale, part.block, part.format
    found, fragment_order = _native.packed_layout(described)
    layouts = iter(found)
    out = mapped(part, lambda _: make(*next(layouts)))
    if isinstance(out, Quantized):
        out._fragment_order = fragment_order
    return out


def _laid_out(part: Any) -> Any:
    out = laid_out_like(part, functools.partial(storage.aligned_zeros, tensors_of(part)[0]))
    recipe = _native.Recipe(b"pack fragment_order=%d" % (isinstance(out, Quantized) and out._fragment_order))
    _native.launch(recipe, *untracked((part,)), tuple(tensors_of(out)))
    return out


def _repacked(operand: Any, is_transposed: bool) -> Packed:
    result: Packed = pack(transposed(operand)).mT if is_transposed else pack(operand)
    return result


def _parts(operand: Any) -> tuple[Any, ...]:
    return tuple(operand.parts) if isinstance(operand, Concat) else (operand,)
