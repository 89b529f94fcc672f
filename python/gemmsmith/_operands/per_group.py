"""`gs.per_group`: an input with one entry for each group of a ragged product."""

from typing import Any

from gemmsmith._epilogue.value import Value
from gemmsmith._frameworks import Tensor
from gemmsmith._operands.concat import Concat
from gemmsmith._operands.protocol import Composite, flatten


class PerGroup(Composite):
    """A tensor whose first axis is the group, as `gs.per_group` returns it. Pass it as an input."""

    __slots__ = _fields = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def _flatten(self) -> tuple[str, tuple[Any, ...]]:
        form, leaves = flatten((self.tensor,))
        return f"group,{form}", leaves

    def __repr__(self) -> str:
        return f"gemmsmith.per_group({self.tensor!r})"


def per_group(tensor: Tensor) -> PerGroup:
    """Marks an input of a call with `offsets` or `k_offsets`: `tensor[e]` broadcasts against group e's result.

        y = scaled(x, w, gs.per_group(scales), offsets=offsets)

    So (E,) is a number for each group, and (E, N) a row vector for each.
    """
    if isinstance(tensor, Value):
        raise TypeError("per_group: 'tensor' is a traced value. Mark the argument of the call, not the function's own.")
    if isinstance(tensor, Concat) or not (hasattr(tensor, "shape") or hasattr(tensor, "__dlpack__")):
        raise TypeError(
            f"per_group: 'tensor' is of type {type(tensor).__name__}, but must be a tensor with an axis of groups. "
            "Pass a value that all groups share as it is."
        )
    return PerGroup(tensor)
