"""The pass over Dynamo's graph that puts in the recipes of whole layers, and its report."""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from gemmsmith.torch._compiler import calls
from gemmsmith.torch._compiler.contest import layer_contest
from gemmsmith.torch._compiler.layers import Layer, Options, loss_layer, norm_layer
from gemmsmith.torch._compiler.nodes import Unfit, fake, same
from gemmsmith.torch._compiler.rotations import rotated_layer
from gemmsmith.torch._ops.modes import is_served


def _inputs(layer: Layer) -> list[Node]:
    return [x for x in layer.arguments if isinstance(x, Node)]


def _place(layer: Layer) -> Node:
    """The first member after all the inputs. Checks that one call there means what the members do."""
    inside, first, last = set(layer.members), layer.members[0], layer.members[-1]
    for node in inside.difference(layer.results):
        for user in (x for x in node.users if x not in inside):
            raise Unfit(f"{user.name} also reads {node.name}")
    for node in inside.intersection(_inputs(layer)):
        raise Unfit(f"{node.name} is also a weight or a bias")
    device = fake(last).device
    if not all(calls.is_plain(x) and fake(x).device == device for x in (*_inputs(layer), *layer.results)):
        raise Unfit("an argument is no plain tensor on the result's device")
    if not is_served(device):
        raise Unfit(f"{device} is neither the CPU nor an NVIDIA GPU from sm_80 on")
    span, node = [first], first
    while node is not last:
        span.append(node := node.next)
        if node not in inside and not calls.is_pure(node):
            raise Unfit(f"nothing may move across {node.name}")
    for node in _inputs(layer) if any(fake(x).requires_grad for x in layer.results) else ():
        if fake(node)._version and not fake(node).is_leaf:  # The model's own steps may have saved only a copy of it.
            raise Unfit(f"{node.name} is written to")
    start = max((index + 1 for index, node in enumerate(span) if node in _inputs(layer)), default=0)
    for node in span[:start]:
        if node not in inside and not inside.isdisjoint(node.all_input_nodes):
            raise Unfit(f"{node.name} needs a result before all the arguments are there")
    return span[start]


def _check_call(layer: Layer) -> None:
    like = fake(layer.results[0])
    try:
        with like.fake_mode, torch.no_grad(), torch.autocast(like.device.type, enabled=False):
            values = layer.function(*map_arg(layer.arguments, fake))
    except (TypeError, ValueError, torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode) as error:
        raise Unfit(f"the call is refused: {str(error).splitlines()[0]}") from error
    for value, own in zip(values, map(fake, layer.results), strict=True):
        if value.dtype != own.dtype or not same(value.shape, own.shape):
            raise Unfit("the call's result would have another type or shape")


def _replace(graph: Graph, layer: Layer, place: Node) -> None:
    with graph.inserting_before(place):
        call = graph.call_function(layer.function, layer.arguments)
        call.meta["example_value"] = tuple(map(fake, layer.results))
        for index, result in enumerate(layer.results):
            result.replace_all_uses_with(graph.call_function(operator.getitem, (call, index)), propagate_meta=True)
    for node in reversed(layer.members):
        graph.erase_node(node)


def _fuse(graph: Graph, layer: Layer, rivals: dict[str, Any] | None) -> str:
    place, timing = _place(layer), ""
    _check_call(layer)
    if rivals is not None:
        ours, theirs = layer_contest(layer, rivals)
        timing = f"{1000 * ours:.1f} us against {1000 * theirs:.1f} us apart"
        if ours >= theirs:
            raise Unfit(f"it takes {timing}")
    _replace(graph, layer, place)
    return f" as {layer.kind}" + (f": {timing}" if timing else "")


def fuse_layers(module: GraphModule, options: Options, rivals: dict[str, Any] | None) -> str:
    """Gives its report. With `rivals`, each layer must beat its own nodes under those settings of Inductor's."""
    lines = []
    for own in [x for x in module.modules() if isinstance(x, GraphModule)]:  # A checkpoint has one of its own.
        if any("dual" in str(node.target) for node in own.graph.nodes if node.op == "call_function"):
            return "gemmsmith: fused no layer under forward-mode differentiation"
        # A head is worth more to its loss than to its norm.
        for find in (loss_layer, rotated_layer, norm_layer):
            done: set[Node] = set()
            for node in list(own.graph.nodes):
                try:
                    if node not in done and (layer := find(node, options)):
                        done.update(layer.members)
                        lines.append(f"  fused {node.name}{_fuse(own.graph, layer, rivals)}")
                except Unfit as reason:
                    lines.append(f"  left {node.name}: {reason}")
        own.recompile()
    fused = sum(line.startswith("  fused") for line in lines)
    return "\n".join([f"gemmsmith: fused {fused} of {len(lines)} layers", *lines]) if lines else ""
