"""Times a fusion against what Inductor makes of the same nodes."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch import config as aot_config
from torch._guards import tracing
from torch._inductor.compile_fx import compile_fx
from torch._inductor.runtime.benchmarking import benchmarker
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes

from gemmsmith.torch._compiler.blocks import FP4
from gemmsmith.torch._compiler.layers import Layer
from gemmsmith.torch._compiler.nodes import Unfit, fake
from gemmsmith.torch._compiler.rewrite import Rewrite

HOOK = "post_grad_custom_post_pass"
_ROUNDS = 3
_ALONE = {"triton.cudagraphs": False, "freezing": False}
_MILLISECONDS_A_ROUND = 20
_FIRST_TWO_OF_EACH_FOUR = 0x4444
_times: dict[str, tuple[float, float]] = {}
"""So that a model's layers, which are alike, are timed once."""


def _hint(size: Any) -> Any:
    """The value in the call that is being compiled."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _extracted(nodes: Sequence[Node], outputs: Sequence[Node]) -> tuple[GraphModule, list[Node]]:
    """A module of its own with constant sizes, and the nodes that its arguments stand for."""
    graph, inside = Graph(), set(nodes)
    outer = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))
    if any(has_free_unbacked_symbols(fake(x)) for x in outer):
        raise Unfit("its sizes depend on data, so it cannot be timed")
    tensors = [x for x in outer if isinstance(fake(x), torch.Tensor)]
    copies: dict[Node, Any] = {x: _hint(fake(x)) for x in outer}
    copies.update({x: graph.placeholder(f"x{index}") for index, x in enumerate(tensors)})
    for node in nodes:
        arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, arguments, keywords)
    graph.output([copies[node] for node in outputs])
    return GraphModule(torch.nn.Module(), graph), tensors


def _layout(node: Node) -> tuple[list[int], list[int]]:
    return [*map(_hint, fake(node).shape)], [*map(_hint, fake(node).stride())]


def _random(node: Node) -> torch.Tensor:
    like, (shape, strides) = fake(node), _layout(node)
    length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    values = torch.randn(length, device=like.device, generator=torch.Generator(like.device))
    values = (64 * values).to(torch.int8).view(FP4) if like.dtype == FP4 else values.to(like.dtype)
    return values.as_strided(shape, strides)


def _example(node: Node, rewrite: Rewrite) -> torch.Tensor:
    product, like, (shape, _) = rewrite.region.products[0], fake(node), _layout(node)
    if node is product.ends:
        total = _hint(fake(product.a).shape[0 if product.has_ragged_rows else 1])
        ends = [total * (group + 1) // shape[0] // 16 * 16 for group in range(shape[0] - 1)]
        return torch.tensor([*ends, total], dtype=like.dtype, device=like.device)
    if node is product.meta:
        return torch.full(shape, _FIRST_TWO_OF_EACH_FOUR, dtype=like.dtype, device=like.device)
    return _random(node)


def _milliseconds(run: Callable[[], Any], device: torch.device) -> float:
    if device.type == "cpu":
        return float(benchmarker.benchmark_cpu(run, warmup=1, rep=_MILLISECONDS_A_ROUND))
    with torch.cuda.device(device):
        return float(benchmarker.benchmark_gpu(run))


def _raced(
    theirs: GraphModule, inputs: Sequence[Node], prepare: Callable[[], Sequence[Callable[[], Any]]], *settings: Any
) -> tuple[float, float]:
    """The milliseconds of the two functions that `prepare` gives, ours first."""
    device = next(fake(x) for x in inputs if fake(x).dim()).device
    described = [(_layout(x), fake(x).dtype, fake(x).requires_grad) for x in inputs]
    key = repr((theirs.code, described, device, settings, torch._inductor.config.save_config_portable()))
    if key not in _times:
        devices = [device] if device.type == "cuda" else []
        with _disable_current_modes(), tracing(None), torch.no_grad(), torch.random.fork_rng(devices):
            runs = prepare()
            for run in runs:
                run()
            rounds = [[_milliseconds(run, device) for run in runs] for _ in range(_ROUNDS)]
        _times[key] = min(times[0] for times in rounds), min(times[1] for times in rounds)
    return _times[key]


def contest(rewrite: Rewrite) -> tuple[float, float]:
    """The milliseconds of the call, and those of Inductor's code under the settings of this compilation."""
    region = rewrite.region
    ours, our_inputs = _extracted(rewrite.added, rewrite.results)
    theirs, their_inputs = _extracted([*region.producers, *region.members], region.outputs())

    def prepare() -> Sequence[Callable[[], Any]]:
        examples = {x: _example(x, rewrite) for x in {*our_inputs, *their_inputs}}
        arguments = [examples[x] for x in their_inputs]
        compiled: Any = compile_fx(theirs, arguments, config_patches={HOOK: None, **_ALONE})
        return functools.partial(ours, *[examples[x] for x in our_inputs]), functools.partial(compiled, *arguments)

    return _raced(theirs, their_inputs, prepare)


def layer_contest(layer: Layer, settings: dict[str, Any]) -> tuple[float, float]:
    """The same for a layer and its backward pass, if it has one. Both sides are compiled with these `settings`."""
    theirs, inputs = _extracted(layer.members, layer.results)
    trains = any(fake(x).requires_grad for x in layer.results)
    device = fake(layer.results[0]).device

    def step(compiled: Any, arguments: list[torch.Tensor], cotangents: list[torch.Tensor]) -> None:
        with torch.set_grad_enabled(trains):
            pairs = [pair for pair in zip(compiled(*arguments), cotangents, strict=True) if pair[0].requires_grad]
        if pairs:
            results, given = zip(*pairs, strict=True)
            torch.autograd.grad(results, [x for x in arguments if x.requires_grad], given, allow_unused=True)

    def prepare() -> Sequence[Callable[[], Any]]:
        # Integers are classes, and 0 is always one.
        examples = {x: _random(x) if fake(x).is_floating_point() else _random(x).zero_() for x in inputs}
        graph = Graph()
        places = {x: graph.placeholder(f"x{index}") for index, x in enumerate(inputs)}
        call = graph.call_function(layer.function, torch.fx.map_arg(layer.arguments, places.__getitem__))  # type: ignore[arg-type,unused-ignore]
        graph.output([graph.call_function(operator.getitem, (call, index)) for index in range(len(layer.results))])
        arguments = [examples[x].requires_grad_(trains and fake(x).requires_grad) for x in inputs]
        cotangents, patches = [_random(x) for x in layer.results], {**settings, **_ALONE}
        autocast = torch.autocast(device.type, layer.autocast, layer.autocast is not None)
        # Dynamo does not let a backward graph compile on its first run while another compilation is under way.
        with torch.set_grad_enabled(trains), autocast, aot_config.patch(force_non_lazy_backward_lowering=True):
            sides = [compile_fx(x, arguments, config_patches=patches) for x in (GraphModule({}, graph), theirs)]
        return [functools.partial(step, side, arguments, cotangents) for side in sides]

    return _raced(theirs, inputs, prepare, trains, layer.arguments[0], settings | {HOOK: settings[HOOK].uuid()})
