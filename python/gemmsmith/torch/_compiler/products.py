"""PyTorch's products, each read as two operands and the first steps of an epilogue."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gemmsmith._operands.quantized import Block, block_counts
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

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_LONGEST_INT8_SUM = 131_071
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
    blocks: tuple[Block, Block] | None = None
    """With them, the scales vary along k, and so belong to the operands."""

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


def _require_types(product: Product, operands: tuple[torch.dtype, ...], results: tuple[torch.dtype, ...]) -> Product:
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


def _blocks_of(product: Product) -> tuple[Block, Block] | None:
    (m, n), shapes = fake(product.node).shape, [fake(scale).shape for scale in product.scales]
    if all(fake(scale).dtype == torch.float32 for scale in product.scales):
        if all(are_ones(shape) or same(shape, line) for shape, line in zip(shapes, ((m, 1), (1, n)), strict=True)):
            return None
        for blocks in _BLOCKS:
            counts = map(block_counts, (fake(product.a).shape, fake(product.b).shape), blocks)
            if all(map(same, shapes, counts)):
                return blocks
    raise Unfit("its scales are not float32 for each tensor, row, column or block of 128")


def _scaled_mm(node: Node, given: dict[str, Any]) -> Product:
    product = Product(node, given["self"], given["mat2"], (given["scale_a"], given["scale_b"]), given["bias"])
    if given["scale_result"] is not None:
        raise Unfit("it has a scale_result")
    if given["bias"] is not None and not same(fake(given["bias"]).shape, fake(node).shape[1:]):
        raise Unfit("its bias is not a vector")
    return _require_types(replace(product, blocks=_blocks_of(product)), _FP8, FLOATS)


def _grouped_mm(node: Node, given: dict[str, Any]) -> Product:
    if given["bias"] is not None:
        raise Unfit("it has a bias")
    if given["offs"] is not None and fake(given["self"]).dim() != 2:
        raise Unfit("its groups are of columns")
    return replace(_mm(node, given), ends=given["offs"])


def _sparse_mm(node: Node, given: dict[str, Any]) -> Product:
    product = Product(node, given["mat1"], given["mat2"], meta=given["mat1_meta"])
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
