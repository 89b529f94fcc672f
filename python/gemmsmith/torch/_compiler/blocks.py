"""Scales that vary along k, from the layouts in which PyTorch's products take them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from gemmsmith._operands.quantized import Quantized, assembled
from gemmsmith.torch._compiler.nodes import Size, Unfit, aten, fake, is_row_major, sizes_of
from gemmsmith.torch._ops.operators import define, type_name

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FP4 = getattr(torch, "float4_e2m1fn_x2", None)
_GROUPED = {
    ("BlockWise1x32", "float8_e4m3fn", "float8_e8m0fnu"): ("mxfp8", 32),
    ("BlockWise1x32", "float8_e5m2", "float8_e8m0fnu"): ("mxfp8_e5m2", 32),
    ("BlockWise1x32", "float4_e2m1fn_x2", "float8_e8m0fnu"): ("mxfp4", 32),
    ("BlockWise1x16", "float4_e2m1fn_x2", "float8_e4m3fn"): ("nvfp4", 16),
}
"""By the recipe and the types of values and scales: the format, and the length of its groups."""


def _unswizzled(scales: torch.Tensor, across: int) -> torch.Tensor:
    """The bytes of cuBLAS's tiles of 128 by 4 as a matrix, with their padding. Inductor cannot load MX scales."""
    tiles = scales.view(torch.uint8).reshape(-1, across, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.clone(memory_format=torch.contiguous_format).view(-1, 4 * across)


_UNSWIZZLE = define("unswizzle(Tensor scales, int across) -> Tensor", _unswizzled, _unswizzled)


@dataclass(frozen=True)
class Blocks:
    """One operand's. Its lines are a's rows or b's columns."""

    scales: Node
    format: str
    lines: int
    depth: int
    """With `lines`, the size of a block."""
    layout: Literal["by line", "by k", "swizzled"]
    """What the scales' first axis counts. There may be more of them along k than there are blocks."""

    def operand(self, values: Node, is_b: bool, add: Callable[..., Node]) -> Quantized:
        """It holds nodes in place of tensors, which `add` makes."""
        scales, count = self.scales, _count(values, is_b, self.depth)
        if self.layout == "swizzled":
            scales = add(aten.slice.Tensor, add(_UNSWIZZLE, scales, -(-int(count) // 4)), 0, 0, sizes_of(values)[is_b])
            values = add(aten.view.dtype, values, torch.uint8)
        axis = int(self.layout != "by k")
        if not _equal([fake(scales).shape[axis]], [count]):
            scales = add(aten.slice.Tensor, scales, axis, 0, int(count))
        if is_b != (self.layout == "by k"):
            scales = add(aten.permute.default, scales, [1, 0])
        block = (self.depth, self.lines) if is_b else (self.lines, self.depth)
        return assembled(values, scales, block, None, self.format)


def _count(values: Node, is_b: bool, depth: int) -> Any:
    """Of the blocks along k."""
    return (fake(values).shape[not is_b] * (2 if fake(values).dtype == FP4 else 1) + depth - 1) // depth


def _equal(left: Any, right: list[Size]) -> bool:
    """Scales are often an input of their own, with other symbols than their values, so this adds guards."""
    return len(left) == len(right) and all(guard_or_false(x == y) for x, y in zip(left, right, strict=True))


def blocks_of(values: Node, is_b: bool, scales: Node, recipe: str, is_swizzled: bool) -> Blocks:
    """As `F.scaled_mm` takes them."""
    own, lines, types = fake(scales), fake(values).shape[is_b], (type_name(fake(values)), type_name(fake(scales)))
    if (recipe, *types) in _GROUPED and is_swizzled:
        format, depth = _GROUPED[(recipe, *types)]
        count = int(_count(values, is_b, depth))
        if is_row_major(own) and _equal([own.numel()], [(lines + 127) // 128 * 128 * ((count + 3) // 4 * 4)]):
            return Blocks(scales, format, 1, depth, "swizzled")
    elif fake(values).dtype in FP8 and own.dtype == torch.float32 and not is_swizzled:
        count = int(_count(values, is_b, 128))
        if recipe == "BlockWise1x128" and _equal(own.shape, [lines, count]):
            return Blocks(scales, types[0], 1, 128, "by line")
        if recipe == "BlockWise128x128" and _equal(own.shape, [(count + 3) // 4 * 4, (lines + 127) // 128]):
            return Blocks(scales, types[0], 128, 128, "by k")
    described = f"{'swizzled ' * is_swizzled}{types[1]} {tuple(own.shape)}"
    raise Unfit(f"the scales of its {'ab'[is_b]} are {described}, which is not {recipe} for {types[0]}")
