"""`gs.Sparse24`: an operand that keeps two of every four k. Dynamo can trace all but pickling."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from gemmsmith import _dispatch
from gemmsmith._frameworks import Tensor, hooks_for
from gemmsmith._native import Buffer
from gemmsmith._operands import storage
from gemmsmith._operands.protocol import Operand
from gemmsmith._operands.quantized import Block, Quantized, assembled, block_form


class Sparse24(Operand):
    """A frozen 2:4 sparse operand, as `gs.sparse24` returns it. Pass it as `b`, or its transpose as `a`."""

    __slots__ = ("_block", "_depth", "_is_transposed", "_positions", "_scales", "_values")
    _fields = ("_values", "_positions", "_scales")
    _as_array = "Only products read it. Use .to_dense()."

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
        *batch, lines, _ = storage.shape_of(self._values)
        return (*batch, lines, self._depth) if self._is_transposed else (*batch, self._depth, lines)

    @property
    def dtype(self) -> Any:
        """The type of the values, as their framework names it."""
        return getattr(self._values, "dtype", self.format)

    @property
    def format(self) -> str:
        """The name of that type."""
        return storage.type_of(self._values)

    def _static(self) -> list[Any]:
        return [self._depth, self._is_transposed, *(self._block or ())]

    @classmethod
    def _assemble(cls, children: Sequence[Any], static: Sequence[Any]) -> Sparse24:
        block = (static[2], static[3]) if len(static) > 2 else None
        return Sparse24(children[0], children[1], children[2], block, static[0], static[1])

    def _flatten(self) -> tuple[str, tuple[Any, ...]]:
        form = f"sparse:{operator.index(self._depth)}:{int(self._is_transposed)}:{block_form(self._block)},"
        return form, (self._values, self._positions, self._scales)

    def _transposed(self) -> Sparse24:
        return Sparse24(self._values, self._positions, self._scales, self._block, self._depth, not self._is_transposed)

    def to_dense(self) -> Tensor | Quantized:
        """A new tensor with zeros between the kept values, or a `Quantized` if it was made from one."""
        if self._scales is not None and self._is_transposed:
            return self.mT.to_dense().mT
        (dense,) = _dispatch.call(str, ("to_dense version=1",), (self,))
        dense = dense.share() if isinstance(dense, Buffer) else dense
        return dense if self._scales is None else assembled(dense, self._scales, self._block, None, self.format)

    def __repr__(self) -> str:
        fields = [f"shape={self.shape}", f"dtype={self.format}"]
        fields += [f"sparse_axis={-1 if self._is_transposed else -2}"]
        fields += [] if self._scales is None else ["with scales"]
        return f"<gemmsmith.Sparse24 {', '.join(fields)}, device='{self.device}'>"

    def __getstate__(self) -> dict[str, Any]:
        state = {name[1:]: getattr(self, name) for name in self.__slots__}
        dtype = self.format
        if storage.is_torch(self._values):  # PyTorch cannot unpickle fp8 tensors outside torch.load.
            state["values"] = storage.reinterpreted(self._values, "uint8" if dtype.startswith("float8") else dtype)
        return {**state, "dtype": dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in self.__slots__:
            setattr(self, name, state[name[1:]])
        if storage.is_torch(self._values):
            self._values = storage.reinterpreted(self._values, state["dtype"])
        hooks_for(self._values)
