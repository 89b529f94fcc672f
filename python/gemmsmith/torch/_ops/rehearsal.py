"""Lists the calls that a program would make on a GPU, by running it on the meta device."""

from collections.abc import Callable
from typing import Any

import torch

from gemmsmith.torch._ops import modes, operators


def calls_of(program: Callable[[], object]) -> tuple[Any, ...]:
    """Each is a recipe's text, and then the other arguments of `_native.describe`. Only one thread may rehearse."""
    meta, calls, autocast = torch.device("meta"), list[Any](), torch.autocast

    def on_any_device(device_type: str, *others: Any, **options: Any) -> Any:
        """PyTorch refuses even to turn it off for the meta device."""
        return autocast("cpu" if device_type == "meta" else device_type, *others, **options)

    operators.listeners.append(calls.append)
    modes.served[meta], vars(torch)["autocast"] = True, on_any_device
    try:
        program()
    finally:
        modes.served[meta], vars(torch)["autocast"] = False, autocast
        operators.listeners.pop()
    return tuple(calls)
