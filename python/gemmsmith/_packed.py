"""`gs.pack`: a weight in the layout that products read fastest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, overload

from gemmsmith import _native, _storage
from gemmsmith._concat import Concat
from gemmsmith._frameworks import Tensor
from gemmsmith._quantized import Quantized, assembled, introduce, selected_matrices, tensors_of
from gemmsmith._sparse import Sparse24


class Packed:
    """A frozen copy of a weight, as `gs.pack` returns it. Pass it as `b`. Its layout may change between releases."""

    __slots__ = ("_is_transposed", "_operand")

    def __init__(self, operand: Any, is_transposed: bool = False) -> None:
        self._operand = operand
        self._is_transposed = is_transposed

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the real values."""
        return tuple(self._operand.shape)

    @property
    def ndim(self) -> int:
        """The number of axes of the real values."""
        return len(self.shape)

    @property
    def format(self) -> str:
        """That of a `Quantized`, or else the name of the elements' type."""
        first = _parts(self._operand)[0]
        return first.format if isinstance(first, Quantized) else str(first.dtype).removeprefix("torch.")

    @property
    def device(self) -> Any:
        """As the framework of the original weight names it."""
        return _storage.device_of(_tensors(self._operand)[0])

    @property
    def mT(self) -> Packed:
        """The same memory with the last two axes swapped, as `gemmsmith.torch.linear` takes a weight."""
        if len(self.shape) < 2:
            raise ValueError(f"Packed: .mT needs two axes, but the shape is {self.shape}. Pass a vector as it is.")
        return Packed(_transposed(self._operand), not self._is_transposed)

    @property
    def T(self) -> Packed:
        """The transpose of a matrix."""
        if len(self.shape) != 2:
            raise ValueError(f"Packed: .T needs a matrix, but the shape is {self.shape}. Use .mT.")
        return self.mT

    def __getitem__(self, index: int | slice) -> Packed:
        """One matrix or a range of them, such as an expert's, along the first axis of a stack."""
        return Packed(_each(self._operand, lambda part: selected_matrices("Packed", part, index)), self._is_transposed)

    def to(self, device: Any) -> Packed:
        """The same on another device, where it is packed again."""
        operand = self._operand
        is_tensor = not isinstance(operand, (Quantized, Concat))
        moved = _storage.moved("Packed", operand, device) if is_tensor else operand.to(device)
        return self if _tensors(moved)[0] is _tensors(self._operand)[0] else _repacked(moved, self._is_transposed)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError("Packed: it is not an array, and only products read it. Keep the original for other uses.")

    def __repr__(self) -> str:
        return f"<gemmsmith.Packed shape={self.shape}, format={self.format!r}, device='{self.device}'>"

    def __getstate__(self) -> dict[str, Any]:
        axis = self._operand.axis if isinstance(self._operand, Concat) else None
        return {"parts": _parts(self._operand), "axis": axis, "is_transposed": self._is_transposed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        operand = state["parts"][0] if state["axis"] is None else Concat(tuple(state["parts"]), state["axis"])
        self._is_transposed = state["is_transposed"]
        self._operand = _repacked(operand, self._is_transposed)._operand


Packed.__module__ = "gemmsmith"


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

    Every value keeps its bits and its size. The copy gets no gradient, and passes one on to `a`. A sparse weight has
    that layout already, and is returned as it is.
    """
    if isinstance(_parts(b)[0], Sparse24):
        return b
    if isinstance(b, Packed):
        return pack(b._operand) if b._is_transposed else b
    tensors = _tensors(b)
    if any(_storage.needs_gradient(x) for x in tensors):
        raise RuntimeError(
            "pack: 'b' requires grad, but a packed weight is a frozen copy. "
            "Pass b.detach(), or make the call under torch.no_grad()."
        )
    # A graph chooses its own tensors' layouts, and one with no memory has none to choose.
    result = Packed(b if _storage.is_abstract(tensors[0]) else _each(b, _laid_out))
    introduce(tensors[0])
    return result


def _laid_out(part: Any) -> Any:
    like = _tensors(part)[0]
    values, *others = [_storage.aligned_zeros(like, *layout) for layout in _native.packed_layout(part)]
    out = values
    if isinstance(part, Quantized):
        out = assembled(values, others[0], part.block, others[1] if len(others) == 2 else None, part.format)
        out._origin = part._origin
    _native.pack(part, out)
    return out


def _repacked(operand: Any, is_transposed: bool) -> Packed:
    result: Packed = pack(_transposed(operand)).mT if is_transposed else pack(operand)
    return result


def _parts(operand: Any) -> tuple[Any, ...]:
    return tuple(operand.parts) if isinstance(operand, Concat) else (operand,)


def _tensors(operand: Any) -> list[Tensor]:
    return [x for part in _parts(operand) for x in (tensors_of(part) if isinstance(part, Quantized) else (part,))]


def _each(operand: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(operand, Concat):
        return Concat((function(operand.parts[0]), function(operand.parts[1])), operand.axis)
    return function(operand)


def _transposed(operand: Any) -> Any:
    return operand.mT if isinstance(operand, (Quantized, Concat)) else _storage.transposed(operand)
