"""Finds the buffer in which a weight's gradients add up."""

from typing import Any

import torch

from gemmsmith._storage import needs_gradient


def main_grad_of(call: str, name: str, weight: Any) -> torch.Tensor | None:
    """`weight.main_grad`, or None if the weight gets no gradient."""
    if weight is None or not needs_gradient(weight):
        return None
    buffer = getattr(weight, "main_grad", None)
    if not isinstance(buffer, torch.Tensor) or buffer.shape != weight.shape or buffer.device != weight.device:
        raise ValueError(
            f"{call}: 'main_grad' is True, but '{name}' has no .main_grad tensor of its own shape and device. "
            "Set weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)."
        )
    return buffer
