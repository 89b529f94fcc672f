"""A quantized weight as a module, whose buffers are the memory that `gs.pack` has laid out."""

from collections.abc import Callable
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith._operands.packed import unpacked
from gemmsmith._operands.quantized import assembled
from gemmsmith.hf._schemes import Scheme
from gemmsmith.hf._stored import real_values

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BUFFERS = ("values", "fragments", "scales", "zero_point", "global_scale", "order")


def _packed(weight: gs.Quantized) -> Any:
    """Both are (..., N, K)."""
    return unpacked(gs.pack(weight.mT)).mT


class Compressed(torch.nn.Module):
    """A weight of (..., N, K). Its buffers follow `.to` to a device, but never to another type.

    It has `values`, or else `fragments`, whose order is private. So a state dict copies nothing, and is never mistaken.
    """

    values: torch.Tensor | None
    fragments: torch.Tensor | None
    scales: torch.Tensor | None
    zero_point: torch.Tensor | None
    global_scale: torch.Tensor | None
    order: torch.Tensor | None
    """The input that each column belongs to, if they are not in order: (K,), or (E, K) for a stack."""

    def __init__(self, scheme: Scheme, elements: int) -> None:
        """Until `fill`, `values` only has the weight's size, by which transformers chooses its device."""
        torch.nn.Module.__init__(self)
        self.format, self.block = scheme.format, scheme.block
        self._buffers |= dict.fromkeys(_BUFFERS)
        room = torch.empty(scheme.bytes_for(elements), dtype=torch.uint8, device="meta")
        self.register_buffer("values", room, persistent=False)
        self._is_hf_initialized = True

    @property
    def storage(self) -> Any:
        """The buffer with the weight's elements."""
        return self.values if self.fragments is None else self.fragments

    def free_room(self) -> None:
        self.register_buffer("values", self.storage.new_empty(0))

    def fill(self, weight: gs.Quantized) -> None:
        own = _packed(weight)
        self.values, self.fragments = (None, own.values) if own._fragment_order else (own.values, None)
        self.block, self.scales = own.block, own.scales
        self.zero_point, self.global_scale = own.zero_point, own.global_scale

    def quantized(self) -> gs.Quantized:
        """With its columns in `order`."""
        own = self._buffers  # Each call asks, and attributes take ten times as long.
        fragments = own["fragments"]
        values = own["values"] if fragments is None else fragments
        parts = values, own["scales"], self.block, own["zero_point"], self.format, own["global_scale"]
        return assembled(*parts, fragments is not None)

    def real(self, dtype: torch.dtype) -> torch.Tensor:
        return real_values(self.quantized(), self.order, dtype)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        own, device = {id(buffer) for buffer in self.buffers(recurse=False)}, self.storage.device

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in own:
                return fn(tensor)
            result = fn(bits := tensor.view(_SAME_SIZE[tensor.itemsize]))
            # `Module.type` converts integers too.
            return result.view(tensor.dtype) if result.dtype == bits.dtype else tensor.to(result.device)

        super()._apply(moved, recurse)  # type: ignore[no-untyped-call]
        # A move closes the gaps between packed lines.
        if self.storage.device != device and self.scales is not None and not self.storage.is_meta:
            self.fill(self.quantized())
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """It also takes `values` in plain order where it has `fragments`."""
        plain = state_dict.get(prefix + "values")
        if self.fragments is not None and plain is not None and plain.shape == self.fragments.shape:
            values = state_dict.pop(prefix + "values").to(self.fragments.device)
            weight = assembled(values, self.scales, self.block, self.zero_point, self.format, self.global_scale, False)
            state_dict[prefix + "fragments"] = _packed(weight).values
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __getstate__(self) -> dict[str, Any]:
        """PyTorch cannot unpickle fp8 tensors outside `torch.load`, so buffers of bytes travel as uint8."""
        narrow = {name: x for name, x in self._buffers.items() if x is not None and x.itemsize == 1}
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state["_buffers"] = self._buffers | {name: x.view(torch.uint8) for name, x in narrow.items()}
        return state | {"types": {name: x.dtype for name, x in narrow.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name, dtype in vars(self).pop("types", {}).items():
            self._buffers[name] = getattr(self, name).view(dtype)
        for name in _BUFFERS:  # A stored module may have fewer.
            self._buffers.setdefault(name, None)

    def extra_repr(self) -> str:
        shape = None if self.scales is None else self.quantized().shape
        return f"shape={shape}, format={self.format!r}, block={self.block}"
