"""A quantized weight that a reader has found in a checkpoint, and that is yet to be read."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import gemmsmith as gs
from gemmsmith.hf._schemes import Scheme


class Stored(NamedTuple):
    keys: tuple[str, ...]
    """Its own, and then those of all that belongs to it."""
    scheme: Scheme
    shape: tuple[int, ...]
    read: Callable[[torch.device], gs.Quantized]
    """Reads the files, and converts the weight on that device."""
    is_out_by_in: bool = False
    """Whether `read` gives (..., N, K) even where the model has (..., K, N). Otherwise it has the model's axes."""
    order: torch.Tensor | None = None
    """The input that each of its columns belongs to, if they are not in order."""
    is_unrounded: bool = False
    """Whether it is stored in floats, which `read` rounds."""
    static: tuple[tuple[str, torch.Tensor | None], ...] = ()
    """The key and the tensor of its inputs' static scale, and then of their zero point, where the scheme has those."""


def real_values(weight: gs.Quantized, order: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """With its columns where the model has them. `order` is (K,), or (E, K) for a stack."""
    real: torch.Tensor = weight.dequantize(dtype)
    return real if order is None else real.take_along_dim(order.argsort().unsqueeze(-2), -1)


def real_scales(scales: torch.Tensor) -> torch.Tensor:
    """In float32. Bytes are exponents."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
