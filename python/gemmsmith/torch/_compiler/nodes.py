"""What can be known about a node of a graph, and how new ones are made."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gemmsmith.torch._compiler.aten_functions import bound_arguments

Size: TypeAlias = int | torch.SymInt

aten: Any = torch.ops.aten
CONVERT: Any = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Unfit(Exception):
    """Says why a node stays with Inductor."""


def fake(argument: Any) -> Any:
    """A node's value, which has a shape but no data. Any other argument is its own value."""
    if not isinstance(argument, Node):
        return argument
    return argument.meta.get("val", argument.meta.get("example_value"))  # The latter is in Dynamo's graphs.


def same(left: Sequence[Size], right: Sequence[Size]) -> bool:
    """Whether sizes are equal in every call of the graph. It adds no guard."""
    return len(left) == len(right) and all(statically_known_true(x == y) for x, y in zip(left, right, strict=True))


def are_ones(sizes: Sequence[Size]) -> bool:
    return same(sizes, [1] * len(sizes))


def is_row_major(tensor: torch.Tensor) -> bool:
    step: Size = 1
    for size, stride in reversed(list(zip(tensor.shape, tensor.stride(), strict=True))):
        if not are_ones([size]) and not same([stride], [step]):
            return False
        step = step * size
    return True


def arguments_of(node: Node) -> dict[str, Any]:
    return bound_arguments(node.target, node.args, node.kwargs)


def name_of(node: Node) -> str:
    """Its operator's, without namespace or overload."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def is_barrier(node: Node) -> bool:
    """Whether its place among the other nodes may matter: it writes to a tensor, or draws from a generator."""
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._schema.is_mutable or torch.Tag.nondeterministic_seeded in node.target.tags
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def is_view(node: Node) -> bool:
    return node.target in RESHAPES or getattr(node.target, "is_view", False)


def are_equal(left: Any, right: Any) -> bool:
    """Whether two arguments are the same views and conversions of one tensor."""
    if left is right or not isinstance(left, Node) or not isinstance(right, Node):
        return left is right
    if left.target != right.target or not (is_view(left) or left.target == CONVERT):
        return False
    return (left.args[1:], left.kwargs) == (right.args[1:], right.kwargs) and are_equal(left.args[0], right.args[0])


def add_node(graph: Graph, target: Any, *arguments: Any, **keywords: Any) -> Node:
    """A call with its value, under the graph's fake mode."""
    value = target(*map_arg(arguments, fake), **keywords)
    node = graph.call_function(target, arguments, keywords)
    node.meta["val"] = value
    return node


def sizes_of(node: Node) -> list[int | Node]:
    """As arguments for a new node."""
    return [
        size if isinstance(size, int) else add_node(node.graph, aten.sym_size.int, node, axis)
        for axis, size in enumerate(fake(node).shape)
    ]
