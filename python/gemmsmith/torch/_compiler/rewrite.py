"""Turns a region into a call of `gemmsmith::compiled`."""

import operator
from typing import Any

import torch
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node

import gemmsmith as gs
from gemmsmith import _native
from gemmsmith._dispatch import Precision
from gemmsmith._epilogue.value import Value
from gemmsmith._operands.concat import Concat
from gemmsmith._operands.protocol import untracked
from gemmsmith._operands.sparse import Sparse24
from gemmsmith._ops.fuse import product_text
from gemmsmith.torch._compiler import pointwise
from gemmsmith.torch._compiler.nodes import FLOATS, RESHAPES, Unfit, add_node, aten, fake, sizes_of
from gemmsmith.torch._compiler.operators import COMPILED
from gemmsmith.torch._compiler.products import Product
from gemmsmith.torch._compiler.regions import Form, Region, form_of, unshaped

_NAME = "compiled"


class Rewrite:
    """Adds a region's call to its graph. Then `commit` makes the graph use it, or `discard` takes it out again."""

    def __init__(self, region: Region, options: tuple[Precision, bool, int | None]) -> None:
        """`options` are the call's `precision`, `batch_invariant` and `max_sms`."""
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
        for scale in product.scales:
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
        return _native.Epilogue([x._node for x in self._inputs.values()], outputs, _NAME).text

    def _add(self, target: Any, *arguments: Any, **keywords: Any) -> Node:
        return add_node(self._graph, target, *arguments, **keywords)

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

    def _from_cutlass(self, packed: Node, meta: Node) -> Sparse24:
        words = self._add(
            aten.view.dtype, self._add(aten.clone.default, meta, memory_format=torch.contiguous_format), torch.int32
        )
        stored = self._add(
            torch.ops.gemmsmith.sparse24.default, "sparse24 version=1", "", "t,t", [packed, words], [], [], ""
        )
        values, positions = (self._add(operator.getitem, stored, index) for index in range(2))
        return Sparse24(values, positions, None, None, 2 * fake(packed).shape[1], True)

    def _call(self) -> list[Node]:
        """The operands hold nodes in place of tensors."""
        product, outputs = self.region.products[0], self.region.outputs()
        a: Any = product.a if product.meta is None else self._from_cutlass(product.a, product.meta)
        b: Any = product.b if len(self.region.products) == 1 else Concat((product.b, self.region.products[1].b), -1)
        if product.blocks:
            a, b = product.blocks[0].operand(a, False, self._add), product.blocks[1].operand(b, True, self._add)
        offsets = product.ends and self._add(aten.constant_pad_nd.default, product.ends, [1, 0], 0)
        ragged = (offsets, None) if product.has_ragged_rows else (None, offsets)
        inputs = [self._reshaped(node, form) for node, form in self._inputs]
        zeroed = 0 if ragged[0] is None else 2 ** len(outputs) - 1
        dtypes = [fake(node).dtype for node in outputs]
        text = product_text(self.text, _NAME, len(outputs), zeroed, dtypes, *self._options)
        forms, leaves = untracked((a, b, *inputs, *ragged, None))
        call = self._add(COMPILED, text, forms, list(leaves))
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
