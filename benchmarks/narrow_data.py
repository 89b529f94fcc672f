"""Random narrow weights as checkpoints hold them, (..., N, K), and their real values by PyTorch alone."""

import copy
import statistics
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import eight_bit_data
import torch
from torch import Tensor
from workloads import normal

import gemmsmith as gs

SIZE = 0.02
# The greatest of a group's values is about this many deviations.
REACH = 2.7
# It brings NVFP4's scales into e4m3's normal range.
GLOBAL_SCALE = 2.0**-14


def _normal_float_levels() -> tuple[float, ...]:
    """NormalFloat4: 7 and 8 evenly spaced quantiles on the two sides of zero, over the greatest."""
    quantile, last = statistics.NormalDist().inv_cdf, 1 - (1 / 30 + 1 / 32) / 2
    steps = [*(i / 7 for i in range(-7, 0)), *(i / 8 for i in range(9))]
    return tuple(quantile(0.5 + step * (last - 0.5)) / quantile(last) for step in steps)


# The value of each nibble.
E2M1_LEVELS = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
LEVELS = {"int4": tuple(range(-8, 8)), "mxfp4": E2M1_LEVELS, "nvfp4": E2M1_LEVELS, "nf4": _normal_float_levels()}


@dataclass(frozen=True, eq=False)
class FourBitWeight:
    format: str
    group: int
    # The even element is a byte's low half.
    values: Tensor
    scales: Tensor
    zero_points: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[-2], 2 * self.values.shape[-1]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.values, self.scales, self.zero_points) if part is not None)

    @cached_property
    def quantized(self) -> gs.Quantized:
        if self.format == "mxfp4":
            return gs.Quantized(self.values, self.scales, format=self.format)
        if self.format == "nvfp4":
            global_scale = torch.tensor(GLOBAL_SCALE, device=self.values.device)
            return gs.Quantized(self.values, self.scales, format=self.format, global_scale=global_scale)
        block = 1, self.group
        return gs.Quantized(self.values, self.scales, block=block, zero_point=self.zero_points, format=self.format)

    @cached_property
    def real(self) -> Tensor:
        levels = torch.tensor(LEVELS[self.format], dtype=torch.float32, device=self.values.device)
        pairs = torch.cartesian_prod(levels, levels).flip(-1)
        groups = pairs[self.values.int()].view(*self.scales.shape, self.group)
        if self.zero_points is not None:
            groups -= self.zero_points[..., None]
        scales = (self.scales - 127.0).exp2() if self.format == "mxfp4" else self.scales.float()
        return groups.mul_(scales[..., None] * (GLOBAL_SCALE if self.format == "nvfp4" else 1)).flatten(-2)


@dataclass(frozen=True)
class FourBit:
    format: str
    group: int
    scale_dtype: torch.dtype
    has_zero_points: bool = False

    def draw(self, *shape: int) -> FourBitWeight:
        """Normal values at their nearest levels, and scales that give them a deviation of about SIZE."""
        *stack, n, k = shape
        deviation = max(LEVELS[self.format]) / REACH
        values = self._values(n, k, deviation)
        if stack:
            values = torch.stack([values, *(self._values(n, k, deviation) for _ in range(stack[0] - 1))])
        scales = (torch.rand(*stack, n, k // self.group, device=values.device) + 0.5) * (SIZE / deviation)
        if self.format == "mxfp4":
            scales = scales.log2().round() + 127
        elif self.format == "nvfp4":
            scales /= GLOBAL_SCALE
        zero_points = torch.randint_like(scales, -2, 3, dtype=torch.int8) if self.has_zero_points else None
        return FourBitWeight(self.format, self.group, values, scales.to(self.scale_dtype), zero_points)

    def _values(self, n: int, k: int, deviation: float) -> Tensor:
        wide = normal(n * k, dtype=torch.float32, scale=deviation)
        levels, codes = wide.new_tensor(LEVELS[self.format]).sort()
        ranks = torch.bucketize(wide, (levels[1:] + levels[:-1]) / 2, out_int32=True)
        nibbles = codes.to(torch.uint8).index_select(0, ranks).view(n, k)
        return nibbles[:, ::2] | nibbles[:, 1::2] << 4


@dataclass(frozen=True, eq=False)
class EightBitWeight:
    quantized: gs.Quantized

    @property
    def nbytes(self) -> int:
        return int(self.quantized.values.nbytes + self.quantized.scales.nbytes)

    @cached_property
    def real(self) -> Tensor:
        return eight_bit_data.real(self.quantized)


@dataclass(frozen=True)
class EightBit:
    dtype: torch.dtype
    block: eight_bit_data.Block

    def draw(self, *shape: int) -> EightBitWeight:
        return EightBitWeight(gs.Quantized(*eight_bit_data.draw(shape, self.dtype, self.block, SIZE), block=self.block))


Format = FourBit | EightBit
Weight = FourBitWeight | EightBitWeight

INT4 = FourBit("int4", 128, torch.bfloat16)
MXFP4 = FourBit("mxfp4", 32, torch.uint8)
NVFP4 = FourBit("nvfp4", 16, eight_bit_data.FP8)
NF4 = FourBit("nf4", 64, torch.float32)
INT8_BY_CHANNEL = EightBit(torch.int8, eight_bit_data.ROW)
FP8_IN_BLOCKS = EightBit(eight_bit_data.FP8, eight_bit_data.SQUARE)


def our_copy(weight: Weight, is_packed: bool) -> Any:
    """As gemmsmith's `b`, in memory of its own."""
    return gs.pack(weight.quantized.mT) if is_packed else copy.deepcopy(weight.quantized).mT
