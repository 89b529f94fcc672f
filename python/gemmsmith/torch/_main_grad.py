"""Finds the buffer in which a weight's gradients add up."""

from typing import Any

import torch

from gemmsmith._storage import needs_gradient


def main_grad_of(call: str, name: str, weight: Any) -> Any:
    """A function that gives `weight.main_grad`, which may be replaced before the backward pass.

    Under Dynamo it is the tensor itself, and it is None if the weight gets no gradient.
    """
    if weight is None or not needs_gradient(weight):
        return None
    buffer = _buffer(call, name, weight)
    return buffer if torch.compiler.is_dynamo_compiling() else lambda: _buffer(call, name, weight)


def _buffer(call: str, name: str, weight: Any) -> torch.Tensor:
    buffer = getattr(weight, "main_grad", None)
    if not isinstance(buffer, torch.Tensor) or buffer.shape != weight.shape or buffer.device != weight.device:
        raise ValueError(
            f"{call}: 'main_grad' is True, but '{name}' has no .main_grad tensor of its own shape and device. "
            "Set weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)."
        )
    return buffer
