"""Random 8-bit operands, and their real values by PyTorch alone."""

from dataclasses import dataclass

import torch
from torch import Tensor
from workloads import normal

import gemmsmith as gs

FP8 = torch.float8_e4m3fn
Block = tuple[int, int]
ROW, STRIP, SQUARE = (1, -1), (1, 128), (128, 128)
# About three deviations fill int8.
INT8_DEVIATION = 40


@dataclass(frozen=True)
class Scheme:
    """The type of two K-major operands, and the blocks of an (M, K) activation and of an (N, K) weight."""

    dtype: torch.dtype
    a_block: Block
    w_block: Block

    def draw(self, m: int, n: int, k: int, *experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """a, its scales with the rows contiguous, w, and its scales."""
        a, a_scales = draw((m, k), self.dtype, self.a_block)
        return a, a_scales.T.contiguous().T, *draw((*experts, n, k), self.dtype, self.w_block)

    def operands(self, a: Tensor, a_scales: Tensor, w: Tensor, w_scales: Tensor) -> tuple[gs.Quantized, gs.Quantized]:
        return gs.Quantized(a, a_scales, block=self.a_block), gs.Quantized(w, w_scales, block=self.w_block).mT


def draw(shape: tuple[int, ...], dtype: torch.dtype, block: Block, size: float = 1.0) -> tuple[Tensor, Tensor]:
    """Normal values, and scales that give them a deviation of about `size`."""
    deviation = INT8_DEVIATION if dtype == torch.int8 else 1
    values = normal(*shape, scale=deviation)
    counts = [1 if length == -1 else -(-extent // length) for extent, length in zip(shape[-2:], block, strict=True)]
    scales = (torch.rand(*shape[:-2], *counts, device=values.device) + 0.5) * (size / deviation)
    return (values.round_().clamp_(-127, 127) if dtype == torch.int8 else values).to(dtype), scales


def _spread(entries: Tensor, quantized: gs.Quantized) -> Tensor:
    for axis, length in zip((-2, -1), quantized.block or (), strict=False):
        if length > 1:
            entries = entries.repeat_interleave(length, axis).narrow(axis, 0, quantized.shape[axis])
    return entries


def real(quantized: gs.Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    values: Tensor = quantized.values.to(dtype)
    if quantized.zero_point is not None:
        values -= _spread(quantized.zero_point, quantized)
    return values.mul_(_spread(quantized.scales, quantized))
