"""`gs.Sparse24`: an operand that keeps two of every four k. Dynamo can trace all but pickling."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from gemmsmith import _storage
from gemmsmith._frameworks import Tensor
from gemmsmith._quantized import Block, Quantized, introduce, matrix_selector


class Sparse24:
    """A frozen 2:4 sparse operand, as `gs.sparse24` returns it. Pass it as `b`, or its transpose as `a`."""

    __slots__ = ("_block", "_depth", "_is_transposed", "_positions", "_scales", "_values")

    def __init__(
        self,
        values: Tensor,
        positions: Tensor,
        scales: Tensor | None,
        block: Block | None,
        depth: int,
        is_transposed: bool,
    ) -> None:
        # The tensors are a weight's, whichever way the operand lies. The values are (..., N, K / 2) with their padding,
        # so that both they and the positions are contiguous, and any copy of them keeps its layout.
        self._values = values
        self._positions = positions
        self._scales = scales
        self._block = block
        self._depth = depth
        self._is_transposed = is_transposed

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole operand."""
        *batch, lines, _ = _storage.shape_of(self._values)
        return (*batch, lines, self._depth) if self._is_transposed else (*batch, self._depth, lines)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """The type of the values, as their framework names it."""
        return self._values.dtype

    @property
    def format(self) -> str:
        """The name of that type."""
        return _storage.type_of(self._values)

    @property
    def device(self) -> Any:
        """As the framework of the values names it."""
        return _storage.device_of(self._values)

    @property
    def mT(self) -> Sparse24:
        """The same memory with the last two axes swapped."""
        return Sparse24(self._values, self._positions, self._scales, self._block, self._depth, not self._is_transposed)

    @property
    def T(self) -> Sparse24:
        """The transpose of a matrix."""
        if len(self.shape) != 2:
            raise ValueError(f"Sparse24: .T needs a matrix, but the shape is {self.shape}. Use .mT.")
        return self.mT

    def __getitem__(self, index: int | slice) -> Sparse24:
        """One matrix or a range of them, such as an expert's, along the first axis of a stack."""
        return sparse_mapped(self, matrix_selector("Sparse24", self.shape, index))

    def to(self, device: Any) -> Sparse24:
        """The same on another device, as the tensors' framework names it."""
        return sparse_mapped(self, lambda tensor: _storage.moved("Sparse24", tensor, device))

    def to_dense(self) -> Tensor | Quantized:
        """A new tensor with zeros between the kept values, or a `Quantized` if it was made from one."""
        from gemmsmith._sparsify import to_dense

        return to_dense(self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError("Sparse24: it is not an array, and only products read it. Use .to_dense().")

    def __repr__(self) -> str:
        fields = [f"shape={self.shape}", f"dtype={self.format}"]
        fields += [f"sparse_axis={-1 if self._is_transposed else -2}"]
        fields += [] if self._scales is None else ["with scales"]
        return f"<gemmsmith.Sparse24 {', '.join(fields)}, device='{self.device}'>"

    def __getstate__(self) -> dict[str, Any]:
        state = {name[1:]: getattr(self, name) for name in self.__slots__}
        dtype = self.format
        if _storage.is_torch(self._values):  # PyTorch cannot unpickle fp8 tensors outside torch.load.
            state["values"] = _storage.reinterpreted(self._values, "uint8" if dtype.startswith("float8") else dtype)
        return {**state, "dtype": dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in self.__slots__:
            setattr(self, name, state[name[1:]])
        if _storage.is_torch(self._values):
            self._values = _storage.reinterpreted(self._values, state["dtype"])
        introduce(self._values)


Sparse24.__module__ = "gemmsmith"


def sparse_tensors(sparse: Sparse24) -> tuple[Tensor, ...]:
    """The values, the positions, and the scales if there are any."""
    tensors = sparse._values, sparse._positions
    return tensors if sparse._scales is None else (*tensors, sparse._scales)


def sparse_mapped(sparse: Sparse24, function: Callable[[Tensor], Tensor]) -> Sparse24:
    """`function` applied to each of the tensors."""
    values, positions = function(sparse._values), function(sparse._positions)
    scales = None if sparse._scales is None else function(sparse._scales)
    return Sparse24(values, positions, scales, sparse._block, sparse._depth, sparse._is_transposed)


def stored_shapes(shape: tuple[int, ...], itemsize: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of the values and the positions of a weight, as the engine's `sparse24_layout` has them in memory."""
    *batch, depth, lines = shape
    unit = 16 // itemsize
    return (*batch, lines, (depth // 2 + unit - 1) // unit * unit), (
        *batch,
        (depth + 127) // 128 * 2,
        lines + lines % 2,
    )
