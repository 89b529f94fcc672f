"""Turns a region into a call of `gemmsmith::compiled`."""

import operator
from typing import Any

import torch
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

import gemmsmith as gs
from gemmsmith import _native
from gemmsmith._compiler import pointwise
from gemmsmith._compiler.nodes import FLOATS, RESHAPES, Unfit, add_node, aten, fake, sizes_of
from gemmsmith._compiler.operators import COMPILED, FROM_CUTLASS
from gemmsmith._compiler.products import Product
from gemmsmith._compiler.regions import Form, Region, form_of, unshaped
from gemmsmith._options import Options
from gemmsmith._quantized import assembled
from gemmsmith._sparse import Sparse24
from gemmsmith._torch import operators
from gemmsmith._torch.arguments import joined
from gemmsmith._torch.shapes import type_name
from gemmsmith._value import Value

_NAME = "compiled"


class Rewrite:
    """Adds a region's call to its graph. Then `commit` makes the graph use it, or `discard` takes it out again."""

    def __init__(self, region: Region, options: Options) -> None:
        self.region, self._options = region, options
        self._inputs: dict[tuple[Node, Form], Value] = {}
        first = region.products[0].node
        self._graph: Graph = first.graph
        self.added: list[Node] = []
        self.results: list[Node] = []
        """One for each of the region's outputs, in the product's shape."""
        before = first.prev
        try:
            with fake(first).fake_mode, self._graph.inserting_before(first):
                try:
                    self.text = self._epilogue()
                    self.results = self._call()
                finally:
                    while (before := before.next) is not first:
                        self.added.append(before)
        except (TypeError, ValueError, torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode) as error:
            self.discard()
            raise Unfit(f"the call is refused: {str(error).splitlines()[0]}") from error

    def _input(self, node: Node, form: Form) -> Value:
        if pointwise.is_constant(node):
            return pointwise.constant_of(node)
        if (node, form) not in self._inputs:
            self._inputs[node, form] = Value(_native.input(f"x{len(self._inputs)}"))
        return self._inputs[node, form]

    def _finished(self, product: Product, acc: Value) -> Value:
        """The product's result, rounded as PyTorch stores it."""
        for scale in () if product.blocks else product.scales:
            acc = acc * self._input(scale, "one row" if fake(scale).dim() > 2 else "as it is")
        if product.alpha != 1:
            acc = acc * float(product.alpha)
        if product.bias is not None:
            bias = self._input(product.bias, "as it is" if product.meta is None else "one column")
            acc = acc + (bias if product.beta == 1 else float(product.beta) * bias)
        dtype = fake(product.node).dtype
        return gs.cast(acc, dtype) if dtype in FLOATS[1:] else acc

    def _epilogue(self) -> str:
        products, acc = self.region.products, Value(_native.acc())
        parts = gs.halves(acc) if len(products) == 2 else (acc,)
        values = {product.node: self._finished(product, part) for product, part in zip(products, parts, strict=True)}
        for node in (*self.region.producers, *self.region.members[len(products) :]):

            def read(operand: Any, user: Node = node) -> Value:
                if operand in values:
                    return values[operand]
                is_reshape = user.target in RESHAPES
                return self._input(operand, form_of(operand, operand if is_reshape else user, products[0]))

            values[node] = read(node.args[0]) if node.target in RESHAPES else pointwise.step(node, read)
        outputs = [values[node]._node for node in self.region.outputs()]
        return _native.Epilogue.build([x._node for x in self._inputs.values()], outputs, _NAME).text

    def _add(self, target: Any, *arguments: Any) -> Node:
        return add_node(self._graph, target, *arguments)

    def _reshaped(self, node: Node, form: Form) -> Node:
        if form == "as it is" or fake(node).dim() == 0:
            return node
        if form == "all rows":
            product = self.region.products[0]
            groups = sizes_of(product.ends) if product.ends and not product.has_ragged_rows else []
            shape = [*groups, *sizes_of(product.a)[:-1], sizes_of(node)[-1]]
        else:
            shape = [-1] if form == "one row" else [-1, 1]
        return self._add(aten.reshape.default, node, shape)

    def _call(self) -> list[Node]:
        product, outputs = self.region.products[0], self.region.outputs()
        nodes: dict[int, tuple[Node, torch.Tensor]] = {}

        def tensor(node: Node) -> Any:
            """A stand-in by which the node is found again among the packed arguments."""
            value = fake(node).detach()
            nodes[id(value)] = node, value
            return value

        a, options = tensor(product.a), self._options
        if product.meta is not None:
            stored = self._add(FROM_CUTLASS, product.a, product.meta)
            values, positions = (tensor(self._add(operator.getitem, stored, index)) for index in range(2))
            a = Sparse24(values, positions, None, None, 2 * a.shape[1], True)
        if product.ends is not None:
            offsets = tensor(self._add(aten.constant_pad_nd.default, product.ends, [1, 0], 0))
            options = options._replace(**{"offsets" if product.has_ragged_rows else "k_offsets": offsets})
        b = joined([tensor(part.b) for part in self.region.products], -1)
        if product.blocks:
            a, b = (
                assembled(values, tensor(scales), block, None, type_name(values))
                for values, scales, block in zip((a, b), product.scales, product.blocks, strict=True)
            )
        inputs = [tensor(self._reshaped(node, form)) for node, form in self._inputs]
        dtypes = ",".join(type_name(fake(node)) for node in outputs)
        packed = (*operators.pack(_NAME, self.text, a, b, inputs, options), dtypes, *options[3:])
        arguments = map_aggregate(packed, lambda x: nodes[id(x)][0] if isinstance(x, torch.Tensor) else x)
        call = self._add(COMPILED, *arguments)
        return [self._add(operator.getitem, call, index) for index in range(len(outputs))]

    def discard(self) -> None:
        for node in reversed(self.added):
            self._graph.erase_node(node)

    def commit(self) -> None:
        region, graph = self.region, self._graph
        results = dict(zip(region.outputs(), self.results, strict=True))
        inside = set(region.members)
        last_reshapes: dict[Node, Node | None] = dict.fromkeys(product.node for product in region.products)
        for node in region.members[len(region.products) :]:
            source = next(x for x in node.all_input_nodes if x in inside)
            last_reshapes[node] = node if node.target in RESHAPES else last_reshapes[source]
        for node in region.escaping():
            new, reshape = results[unshaped(node)], last_reshapes[node]
            if reshape is not None:
                with fake(new).fake_mode, graph.inserting_before(node):
                    new = self._add(aten.reshape.default, new, reshape.args[1])
            node.replace_all_uses_with(new, lambda user: user not in inside)
        for node in (*reversed(region.members), *reversed(region.producers)):
            if not node.users:
                graph.erase_node(node)
        stable_topological_sort(graph)
