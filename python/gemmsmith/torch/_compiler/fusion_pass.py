"""The pass over one graph, forward or backward, and its report."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, Node

from gemmsmith._dispatch import Precision
from gemmsmith.torch._compiler.contest import contest
from gemmsmith.torch._compiler.nodes import Unfit, are_equal, fake, name_of
from gemmsmith.torch._compiler.operators import COMPILED
from gemmsmith.torch._compiler.products import READERS, Product, product_of
from gemmsmith.torch._compiler.regions import Region, region_of
from gemmsmith.torch._compiler.rewrite import Rewrite
from gemmsmith.torch._ops import dynamo
from gemmsmith.torch._ops.modes import precision_of_switch
from gemmsmith.torch._ops.operators import type_name


def _title(node: Node) -> str:
    result = fake(node)
    return f"{node.name} {tuple(result.shape)} {type_name(result)}" if torch.is_tensor(result) else node.name


def _is_product(node: Node) -> bool:
    return node.target in READERS or node.target == COMPILED


def _best_region(product: Product, later: list[Node]) -> Region:
    """With a second product of the same `a`, if the consumers of the two meet as those of gate and up do."""
    for node in later:
        if node.target != product.node.target or not any(are_equal(product.a, x) for x in node.all_input_nodes):
            continue
        with contextlib.suppress(Unfit):
            if product.pairs_with(other := product_of(node)):
                region = region_of([product, other])
                if region.joins_its_products():
                    return region
    return region_of([product])


class FusionPass(CustomGraphPass):
    """Runs after Inductor's own passes, and after `earlier`, which is the pass whose place it takes."""

    def __init__(
        self,
        is_tuning: bool = False,
        report: Callable[[str], Any] | None = None,
        earlier: Any = None,
        options: tuple[Precision | None, bool, int | None] = (None, False, None),
    ) -> None:
        """`options` are the `precision`, `batch_invariant` and `max_sms` of its calls."""
        self._options = options
        self._is_tuning = is_tuning
        self._report = report
        self._earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] if earlier else []

    def uuid(self) -> Any:
        """None keeps a graph out of Inductor's caches. One that came from there would have no report."""
        earlier = [x.uuid() if isinstance(x, CustomGraphPass) else None for x in self._earlier]
        return (
            (dynamo.BUILD, self._is_tuning, self._options, *earlier) if self._report is None and all(earlier) else None
        )

    def __deepcopy__(self, memo: Any) -> "FusionPass":
        return self  # Inductor copies its settings, and a report must still reach the caller's own object.

    def __call__(self, graph: Graph) -> None:
        for earlier in self._earlier:
            earlier(graph)
        products = [node for node in graph.nodes if node.target in READERS]
        count, fused, lines = len(products), 0, []
        while products:
            node, notes = products[0], list[str]()
            taken = [node]
            try:
                region = _best_region(product_of(node), products[1:])
                taken = [product.node for product in region.products]
                notes = [
                    f"stops at {user.name}: {reason}" for user, reason in region.stops.items() if not _is_product(user)
                ]
                lines.append(f"  fused {' and '.join(map(_title, taken))}{self._fuse(region)}")
                fused += len(taken)
            except Unfit as reason:
                lines.append(f"  left {' and '.join(map(_title, taken))}: {reason}")
            lines += [f"    {note}" for note in notes]
            remaining = set(products).difference(taken)
            products = [node for node in graph.nodes if node in remaining]  # A fusion may have changed their order.
        if self._report is not None:
            self._report("\n".join([f"gemmsmith: fused {fused} of {count} products", *lines]))

    def _fuse(self, region: Region) -> str:
        """Replaces the region and says with what, or raises `Unfit`."""
        product, steps = region.products[0], [name_of(node) for node in region.steps()]
        a = fake(product.a)
        if not region.outputs():
            raise Unfit("nothing reads it")
        precision, batch_invariant, max_sms = self._options
        # Inductor's own products would follow none of the options.
        has_rival = product.has_rival and not batch_invariant and max_sms is None and precision is None
        precision = precision or (precision_of_switch() if a.is_cuda and a.dtype == torch.float32 else "default")
        if has_rival and not self._is_tuning:
            if not steps and product.bias is None and not product.scales and not product.blocks:
                raise Unfit("it has nothing to fuse")
            if product.blocks and product.blocks[0].layout == "swizzled":
                raise Unfit("PyTorch has tensor cores for its format, which are faster")
            if precision == "tf32":
                raise Unfit("PyTorch may round its operands to tf32, which is faster")
        has_ragged_k = product.ends is not None and not product.has_ragged_rows
        options = precision, batch_invariant and not has_ragged_k, max_sms
        rewrite, timing = Rewrite(region, options), ""
        if has_rival and self._is_tuning:
            try:
                ours, theirs = contest(rewrite)
                timing = f"{1000 * ours:.1f} us against Inductor's {1000 * theirs:.1f} us"
                if ours >= theirs:
                    raise Unfit(f"it takes {timing}")
            except Unfit:
                rewrite.discard()
                raise
        rewrite.commit()
        return (f" with {', '.join(steps)}" if steps else "") + (f": {timing}" if timing else "")
