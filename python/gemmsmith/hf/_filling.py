"""Reads stored weights into the modules that keep them compressed, with one projection in flight at a time."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.hf._readers.scaled import one_number
from gemmsmith.hf._stored import Stored
from gemmsmith.hf._weight import Compressed

_STATIC = {"input_scale": torch.float32, "input_zero_point": torch.int32}


def fill_all(fills: list[Callable[[], None]]) -> None:
    """Empties the list. glibc would keep the pages of each weight's temporaries, which lie between the weights."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    while fills:
        fills.pop(0)()
        if trim is not None:
            trim(ctypes.c_size_t(0))


def fill_linear(layer: Compressed, stored: Stored) -> None:
    device = layer.storage.device
    layer.fill(stored.read(device))
    layer.order = None if stored.order is None else stored.order.to(device)
    for (name, dtype), (key, tensor) in zip(_STATIC.items(), stored.static, strict=False):
        if tensor is None:
            raise ValueError(
                f"load_model: the config asks for static inputs, but the checkpoint has no '{key}'. "
                "Check that all its shards are there, or pass quantize_activations=False."
            )
        layer.register_buffer(name, one_number(key, tensor).to(device, dtype))


def _stacked(tensors: Sequence[Any]) -> Any:
    """One of each expert, which may broadcast against its matrix."""
    if tensors[0] is None:
        return None
    return torch.stack(torch.broadcast_tensors(*map(torch.atleast_2d, tensors)))  # type: ignore[no-untyped-call]


def _read_experts(experts: Sequence[Stored], device: torch.device) -> gs.Quantized:
    values, others = None, []
    for index, stored in enumerate(experts):
        weight = stored.read(device)
        values = weight.values.new_empty(len(experts), *weight.values.shape) if values is None else values
        values[index] = weight.values
        others.append((weight.scales, weight.zero_point, weight.global_scale))
    scales, zero_point, outer = map(_stacked, zip(*others, strict=True))
    layout: Any = {"block": weight.block, "format": weight.format}
    return gs.Quantized(values, scales, zero_point=zero_point, global_scale=outer, **layout)


def fill_stack(part: Compressed, experts: Sequence[Stored], turn: bool) -> None:
    """`experts` is the whole stack, or has one for each. With `turn`, the whole stack is read as (E, K, N)."""
    device, first = part.storage.device, experts[0]
    if len(first.shape) == 3:
        part.fill(first.read(device).mT if turn else first.read(device))
        return
    part.fill(_read_experts(experts, device))
    if any(x.order is not None for x in experts):
        plain = torch.arange(first.shape[-1], dtype=torch.int32, device="cpu")
        part.order = torch.stack([plain if x.order is None else x.order for x in experts]).to(device)
