"""Chooses the nodes that one call replaces.

Every value in a region has the product's elements in the product's order, and its last axis. So each can be computed
in the product's own shape, and reshaped afterwards.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.fx import Node

from gemmsmith.torch._compiler import pointwise
from gemmsmith.torch._compiler.nodes import (
    CONVERT,
    RESHAPES,
    Unfit,
    are_ones,
    aten,
    fake,
    is_barrier,
    is_row_major,
    is_view,
    name_of,
    same,
)
from gemmsmith.torch._compiler.products import Product

_MOST_INPUTS, _MOST_OUTPUTS, _MOST_STEPS = 16, 8, 96
_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "argmax", "var", "var_mean", "prepare_softmax_online"}

Form = Literal["as it is", "one row", "all rows", "one column"]
"""How an input is reshaped to broadcast against the product."""


@dataclass(frozen=True)
class Region:
    products: Sequence[Product]
    members: Sequence[Node]
    """The products and the consumers that are taken, in the graph's order."""
    producers: Sequence[Node]
    """Steps that do not depend on the products, and are computed in the epilogue too."""
    stops: dict[Node, str]
    """Why each other consumer is left."""

    def escaping(self) -> list[Node]:
        """The members that the rest of the graph reads."""
        inside = set(self.members)
        return [node for node in self.members if not inside.issuperset(node.users)]

    def outputs(self) -> list[Node]:
        return list(dict.fromkeys(map(unshaped, self.escaping())))

    def steps(self) -> list[Node]:
        """The consumers that compute something."""
        products = [product.node for product in self.products]
        return [node for node in self.members if node.target not in RESHAPES and node not in products]

    def joins_its_products(self) -> bool:
        sources = {product.node: {product.node} for product in self.products}
        for node in self.members:
            sources.setdefault(node, {source for x in node.all_input_nodes for source in sources.get(x, ())})
        return any(len(found) == len(self.products) for found in sources.values())


def unshaped(node: Any) -> Node:
    """The member of which it is a reshape."""
    return unshaped(node.args[0]) if node.target in RESHAPES else node


def form_of(operand: Node, user: Node, product: Product) -> Form:
    own, met = fake(operand).shape, fake(user).shape
    if same(met, fake(product.node).shape):
        return "as it is"
    if are_ones(own[:-1]):
        return "one row"
    if same(own[:-1], met[:-1]):
        return "all rows"
    raise Unfit(f"{operand.name} broadcasts along only some of the axes that make the product's rows")


def _operands(node: Node) -> Sequence[Any]:
    return node.args[:1] if node.target in RESHAPES else node.all_input_nodes


def _check_step(node: Node, product: Product) -> None:
    def check_shape(tensor: torch.Tensor | None) -> None:
        if tensor is None:
            raise Unfit("its shape is not known")
        own, full = tensor.shape, fake(product.node).shape
        if not same([*own[-1:], math.prod(own)], [full[-1], math.prod(full)]):
            raise Unfit("it changes the number of rows or columns")

    if node.target in RESHAPES:
        check_shape(fake(node.args[0]))
        return check_shape(fake(node))
    pointwise.check(node)
    check_shape(fake(node))
    for operand in node.all_input_nodes:
        form_of(operand, node, product)


def _check_consumer(node: Node, product: Product, members: dict[Node, None], dependents: set[Node]) -> None:
    _check_step(node, product)
    for operand in _operands(node):
        if operand in dependents and operand not in members:
            raise Unfit(f"it also needs {operand.name}, which comes after the product")
        if operand in members and node.target not in RESHAPES and not same(fake(operand).shape, fake(node).shape):
            raise Unfit("it adds axes")
    if not is_row_major(fake(node)):
        raise Unfit("its result is not contiguous")
    # Those rows are undefined, and stay so through arithmetic, which spreads NaN.
    if product.has_ragged_rows and (node.target == aten.where.self or fake(node).dtype == torch.bool):
        raise Unfit("it may give values to rows past the last group, which an epilogue does not reach")
    if len(members) >= _MOST_STEPS:
        raise Unfit("the epilogue is full")


def _consumers(products: Sequence[Product]) -> tuple[list[Node], dict[Node, str]]:
    """All that an epilogue could take, after the products. They are in the graph's order, as `products` must be."""
    seeds = [product.node for product in products]
    members: dict[Node, None] = {}
    dependents: set[Node] = set()
    stops: dict[Node, str] = {}
    node, waiting = seeds[0], set(seeds)
    while waiting and node.op != "output" and not is_barrier(node):
        if not dependents.isdisjoint(node.all_input_nodes):
            if node in seeds:
                raise Unfit("one product needs the other")
            dependents.add(node)
        if node in waiting:
            waiting.remove(node)
            try:
                if node not in seeds:
                    _check_consumer(node, products[0], members, dependents)
                members[node] = None
                dependents.add(node)
                waiting.update(node.users)
            except Unfit as reason:
                stops[node] = str(reason)
        node = node.next
    if not waiting.isdisjoint(seeds):
        raise Unfit(f"{node.name} lies between the products")
    stops.update({x: f"nothing may move across {node.name}" for x in waiting if x.op != "output"})
    return [*seeds, *[x for x in members if x not in seeds]], stops


def _producers(members: Sequence[Node], products: Sequence[Product], order: dict[Node, int]) -> list[Node]:
    """The steps that only the region reads, such as an activation's derivative, and conversions, which cost nothing.

    Inductor would have to store any that is left. `order` holds the nodes since the last barrier.
    """
    inside, found = set(members), list[Node]()
    pending = {x for node in members[len(products) :] for x in _operands(node)} - inside
    while pending := {x for x in pending if x in order}:
        node = max(pending, key=order.__getitem__)
        pending.remove(node)
        is_widening = node.target == CONVERT and fake(node).dtype == torch.float32
        is_private = inside.issuperset(node.users) and not any(product.node in node.users for product in products)
        if len(found) == _MOST_STEPS or not (is_private or is_widening):
            continue
        try:
            _check_step(node, products[0])
        except Unfit:
            continue
        if is_private:
            inside.add(node)
        found.append(node)
        pending.update(_operands(node))
    return found[::-1]


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if is_view(user) else (user,)


def _is_inlined_into(user: Node) -> bool:
    """Whether Inductor computes an operand inside this node's kernel, with no trip through memory."""
    tags = getattr(user.target, "tags", ())
    return torch.Tag.pointwise in tags or user.target == CONVERT or name_of(user) in _REDUCTIONS


def _traffic(region: Region) -> int:
    """The bytes for each element that are written and read only because the region ends where it does."""
    total, inside = 0, set(region.members)
    for output in region.outputs():
        inlined = [_is_inlined_into(user) for user in _readers(output) if user not in inside]
        total += fake(output).dtype.itemsize * (all(inlined) + any(inlined))
    return total


def _input_count(region: Region) -> int:
    """No fewer than the epilogue will have."""
    inside = {*region.members, *region.producers}
    steps = [*region.members[len(region.products) :], *region.producers]
    reads = {(x, str(fake(node).shape)) for node in steps for x in _operands(node) if x not in inside}
    return len(reads) + sum(len(product.scales) + (product.bias is not None) for product in region.products)


def region_of(products: Sequence[Product]) -> Region:
    """Of the regions that end at some consumer, the largest with the least traffic."""
    members, stops = _consumers(products)
    node = products[0].node
    while node.prev.op != "root" and not is_barrier(node.prev):
        node = node.prev
    order: dict[Node, int] = {}
    ahead = set(members)
    while ahead:
        order[node] = len(order)
        ahead.discard(node)
        node = node.next

    counts = range(len(members), len(products) - 1, -1)
    by_traffic = sorted(counts, key=lambda count: _traffic(Region(products, members[:count], (), {})))
    for count in by_traffic:
        taken = members[:count]
        reason = "storing its result would cost more" if count == by_traffic[0] else "the epilogue is full"
        left = {**dict.fromkeys(members[count:], reason), **stops}
        next_stops = {user: left[user] for node in taken for user in node.users if user in left}
        region = Region(products, taken, _producers(taken, products, order), next_stops)
        if len(region.outputs()) <= _MOST_OUTPUTS and _input_count(region) <= _MOST_INPUTS:
            return region
    raise AssertionError("products alone are within the limits")
