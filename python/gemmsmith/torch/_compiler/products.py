"""PyTorch's products, each read as two operands and the first steps of an epilogue."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from gemmsmith._operands.quantized import block_counts
from gemmsmith.torch._compiler import scaled_mm
from gemmsmith.torch._compiler.blocks import FP4, FP8, Blocks, blocks_of
from gemmsmith.torch._compiler.nodes import (
    FLOATS,
    Unfit,
    are_equal,
    are_ones,
    arguments_of,
    aten,
    fake,
    is_row_major,
    same,
)
from gemmsmith.torch._ops.modes import is_served
from gemmsmith.torch._ops.operators import type_name

_LONGEST_INT8_SUM = 131_071
_NO_GPU = 10_000
_BLOCKS = (((1, 128), (128, 128)), ((1, 128), (128, 1)), ((128, 128), (128, 1)))


@dataclass(frozen=True)
class Product:
    """`alpha * (a @ b) * scales + beta * bias`."""

    node: Node
    a: Node
    b: Node
    scales: tuple[Node, ...] = ()
    bias: Node | None = None
    alpha: Any = 1
    beta: Any = 1
    ends: Node | None = None
    """Where each group ends: of rows if `b` has three axes, and otherwise of k."""
    meta: Node | None = None
    """With it, `a` is 2:4 sparse in CUTLASS's form, and the bias has an element for each row."""
    blocks: tuple[Blocks, Blocks] | None = None
    """Scales that vary along k, and so belong to the operands."""
    rivals: range | None = None
    """The only GPUs for which PyTorch has a kernel, with 90 for sm_90."""

    @property
    def has_rival(self) -> bool:
        a = fake(self.a)
        if self.rivals is None or not a.is_cuda:
            return self.rivals is None
        major, minor = torch.cuda.get_device_capability(a.device)
        return 10 * major + minor in self.rivals

    @property
    def has_ragged_rows(self) -> bool:
        return self.ends is not None and fake(self.b).dim() == 3

    def pairs_with(self, other: "Product") -> bool:
        """Whether one call can compute both, from a `concat` of their weights."""
        b, other_b = fake(self.b), fake(other.b)
        if not are_equal(self.a, other.a) or self.ends is not other.ends or self.meta or other.meta:
            return False
        is_alike = same(b.shape, other_b.shape) and same(b.stride(), other_b.stride()) and b.dtype == other_b.dtype
        return is_alike and b.dtype in FLOATS and (self.ends is None or self.has_ragged_rows)


def _require_types(product: Product, operands: tuple[Any, ...], results: tuple[torch.dtype, ...]) -> Product:
    for role, node, allowed in (
        ("a", product.a, operands),
        ("b", product.b, operands),
        ("result", product.node, results),
    ):
        if fake(node).dtype not in allowed:
            raise Unfit(f"its {role} is {type_name(fake(node))}")
    return product


def _with_bias(product: Product, bias: Node, given: dict[str, Any]) -> Product:
    alpha, beta = given["alpha"], given["beta"]
    if not isinstance(alpha, int | float) or not isinstance(beta, int | float) or alpha == 0:
        raise Unfit("alpha and beta must be constants, and alpha not 0")
    return replace(product, bias=None if beta == 0 else bias, alpha=alpha, beta=beta)


def _mm(node: Node, given: dict[str, Any]) -> Product:
    return _require_types(Product(node, given["self"], given["mat2"]), FLOATS, FLOATS)


def _addmm(node: Node, given: dict[str, Any]) -> Product:
    bias, a, b = list(given.values())[:3]
    return _with_bias(_require_types(Product(node, a, b), FLOATS, FLOATS), bias, given)


def _int_mm(node: Node, given: dict[str, Any]) -> Product:
    if not statically_known_true(fake(given["mat2"]).shape[0] <= _LONGEST_INT8_SUM):
        raise Unfit(f"K may pass {_LONGEST_INT8_SUM}, the limit of an int8 product")
    return _require_types(Product(node, given["self"], given["mat2"]), (torch.int8,), (torch.int32,))


def _with_scales(product: Product, scales: tuple[Node, Node]) -> Product:
    (m, n), shapes = fake(product.node).shape, [fake(scale).shape for scale in scales]
    if all(fake(scale).dtype == torch.float32 for scale in scales):
        if all(are_ones(shape) or same(shape, line) for shape, line in zip(shapes, ((m, 1), (1, n)), strict=True)):
            return replace(product, scales=scales)
        for blocks in _BLOCKS:
            counts = map(block_counts, (fake(product.a).shape, fake(product.b).shape), blocks)
            if all(map(same, shapes, counts)):
                a = Blocks(scales[0], type_name(fake(product.a)), blocks[0][0], 128, "by line")
                b = Blocks(scales[1], type_name(fake(product.b)), blocks[1][1], 128, "by k")
                return replace(product, blocks=(a, b))
    raise Unfit("its scales are not float32 for each tensor, row, column or block of 128")


def _check_vector(bias: Node | None, node: Node) -> None:
    if bias is not None and not same(fake(bias).shape, fake(node).shape[1:]):
        raise Unfit("its bias is not a vector")


def _scaled_mm(node: Node, given: dict[str, Any]) -> Product:
    if given["scale_result"] is not None:
        raise Unfit("it has a scale_result")
    _check_vector(given["bias"], node)
    product = Product(node, given["self"], given["mat2"], bias=given["bias"])
    return _require_types(_with_scales(product, (given["scale_a"], given["scale_b"])), FP8, FLOATS)


def _scaled_by_recipe(node: Node, given: dict[str, Any]) -> Product:
    """`F.scaled_mm`. Each operand has at most one scale that varies along k, and the others are for the epilogue."""
    operands, (m, n) = list(given.values())[:2], fake(node).shape
    if list(given["contraction_dim"] or ()) not in ([], [1, 0]):
        raise Unfit("it sums over other axes than a's last and b's first")
    _check_vector(given["bias"], node)
    scales, blocks = [], list[Blocks]()
    for is_b, (side, values, line) in enumerate(zip("ab", operands, ((m, 1), (1, n)), strict=True)):
        own, recipes, swizzles = (given[f"{name}_{side}"] for name in ("scale", "recipe", "swizzle"))
        if not own or len(own) != len(recipes):
            raise Unfit(f"its {side} does not have a recipe for each scale")
        for level, (scale, number) in enumerate(zip(own, recipes, strict=True)):
            recipe, shape = torch.nn.functional.ScalingType(number).name, fake(scale).shape
            is_swizzled = level < len(swizzles) and swizzles[level] != 0
            if level == 0 and recipe not in ("TensorWise", "RowWise"):
                blocks.append(blocks_of(values, bool(is_b), scale, recipe, is_swizzled))
                continue
            is_line = len(shape) == 2 and all(guard_or_false(x == y) for x, y in zip(shape, line, strict=True))
            fits = are_ones(shape) if recipe == "TensorWise" else recipe == "RowWise" and is_line
            if not fits or is_swizzled or fake(scale).dtype != torch.float32:
                raise Unfit(f"a scale of its {side} is not float32 in the shape of {recipe}")
            scales.append(scale)
    if len(blocks) == 1:
        raise Unfit("only one of its operands has blocks")
    product = Product(node, operands[0], operands[1], tuple(scales), given["bias"], rivals=range(89, _NO_GPU))
    if not blocks:
        return _require_types(product, FP8, FLOATS)
    rivals = range(100, _NO_GPU) if blocks[0].layout == "swizzled" else range(90, 91)
    return _require_types(replace(product, blocks=(blocks[0], blocks[1]), rivals=rivals), (*FP8, FP4), FLOATS)


def _grouped_mm(node: Node, given: dict[str, Any]) -> Product:
    if given["bias"] is not None:
        raise Unfit("it has a bias")
    if given["offs"] is not None and fake(given["self"]).dim() != 2:
        raise Unfit("its groups are of columns")
    return replace(_mm(node, given), ends=given["offs"])


def _sparse_mm(node: Node, given: dict[str, Any]) -> Product:
    product = Product(node, given["mat1"], given["mat2"], meta=given["mat1_meta"], rivals=range(80, 90))
    if not all(isinstance(size, int) for size in fake(product.a).shape):
        raise Unfit("the shape of its sparse operand is dynamic")
    _require_types(product, FLOATS[1:], FLOATS)
    return _with_bias(product, given["input"], given) if "input" in given else product


READERS: dict[Any, Callable[[Node, dict[str, Any]], Product]] = {
    aten.mm.default: _mm,
    aten.bmm.default: _mm,
    aten.addmm.default: _addmm,
    aten.baddbmm.default: _addmm,
    aten._int_mm.default: _int_mm,
    aten._scaled_mm.default: _scaled_mm,
    **dict.fromkeys(scaled_mm.OPERATORS, _scaled_by_recipe),
    aten._grouped_mm.default: _grouped_mm,
    aten._sparse_semi_structured_mm.default: _sparse_mm,
    aten._sparse_semi_structured_addmm.default: _sparse_mm,
}


def product_of(node: Node) -> Product:
    """Reads a node whose target is one of `READERS`."""
    result = fake(node)
    if not all(isinstance(fake(x), torch.Tensor) for x in (node, *node.all_input_nodes)):
        raise Unfit("an argument is a number that varies, or has no known shape")
    device = result.device
    if not is_served(device):
        raise Unfit(f"{device} is neither the CPU nor an NVIDIA GPU from sm_80 on")
    if any(fake(x).device != device or fake(x).layout != torch.strided for x in node.all_input_nodes):
        raise Unfit(f"an argument is not a strided tensor on {device}")
    if any(same([fake(x).numel()], [0]) for x in (node, *node.all_input_nodes)):
        raise Unfit("it is empty")
    if not is_row_major(result):
        raise Unfit("its result is not contiguous")
    return READERS[node.target](node, arguments_of(node))
