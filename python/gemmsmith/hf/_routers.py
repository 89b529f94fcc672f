"""A router runs as one product and `gs.route` in each call in which that is provably what it computes.

It stays a module with the same results, so hooks on it still collect its logits for an auxiliary loss.
"""

import math
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith._epilogue.sandbox import sandbox_of
from gemmsmith.hf import _linears, _modules
from gemmsmith.hf._trees import Node, Tree, TreeRun, first_step, is_rows
from gemmsmith.torch._ops import modes

_DEEPSEEKS_EPSILON = 1e-20


def _within_groups(scores: Tree, experts: int, groups: int, top_groups: int) -> Tree:
    """The scores, with -inf outside the groups whose two best have the greatest sums."""
    sizes = -1, groups, experts // groups
    sums = "sum", ("top", ("view", scores, sizes), 2, 2), 2, False
    is_chosen = "scatter", ("full", sums, 0), 1, ("which", sums, top_groups, 1), 1
    by_expert = "view", ("expand", ("unsqueeze", is_chosen, 2), sizes), (-1, experts)
    return "masked_fill", scores, ("not", ("bool", by_expert)), -math.inf


def _steering(ranked: Tree, scores: Tree, experts: int) -> dict[str, Any] | None:
    """The options by which the choice goes by `ranked`. A bias is given by its path."""
    options: dict[str, Any] = {}
    if ranked[0] == "masked_fill":
        options = {"groups": first_step("expand", ranked[2])[2][1], "top_groups": first_step("which", ranked[2])[2]}
        if ranked != _within_groups(ranked[1], experts, **options):
            return None
        ranked = ranked[1]
    match ranked:
        case "add", inner, ("tensor", path, shape) if shape == (experts,):
            ranked, options = inner, options | {"bias": path}
    return options if ranked == scores else None


def _options(logits: Tree, weights: Tree, ids: Tree, experts: int) -> dict[str, Any] | None:
    """Those with which `gs.route` gives the `ids` and the `weights`."""
    if ids[0] != "which" or ids[3] != 1:
        return None
    ranked, options, top = ids[1], {"top_k": ids[2]}, ("top", *ids[1:])
    match weights:
        case "mul", inner, int(scale) | float(scale):
            weights, options = inner, options | {"scale": scale}
    match weights:
        case "div", inner, divisor:
            if divisor not in (total := ("sum", inner, 1, True), ("add", total, _DEEPSEEKS_EPSILON)):
                return None
            weights, options = inner, options | {"renormalize": True}
    if ranked == logits and weights in (("softmax", top, 1), ("sigmoid", top)):
        return options | {"sigmoid": weights[0] == "sigmoid"}
    for scores, own in (("softmax", logits, 1), {"softmax": "before"}), (("sigmoid", logits), {"sigmoid": True}):
        if weights == ("gather", scores, 1, ids) or (weights == top and ranked == scores):
            steering = _steering(ranked, scores, experts)
            return None if steering is None else options | own | steering
    return None


def _trace(module: Any, forward: Any, dtype: Any, autocast: Any, device: Any, ndim: int, width: int) -> Any:
    """Takes stand-ins. Gives the paths of the weight and the bias, `gs.route`'s options, and the results' types."""
    run = sandbox_of(module)
    assert isinstance(run, TreeRun)
    results = forward(module, run.begin(dtype, autocast, device, ndim))
    if (
        type(results) is not tuple
        or [type(x) for x in results] != [Node] * 3
        or results[0].dtype is not run.product_type
    ):
        return None
    logits, weights, ids = (x._tree for x in results)
    match logits:
        case "linear", rows, ("tensor", weight, (experts, depth)), bias if depth == width and is_rows(
            rows, width, ndim
        ):
            options = _options(logits, weights, ids, experts)
        case _:
            return None
    if options is None or not (bias is None or (bias[0], bias[2:]) == ("tensor", ((experts,),))):
        return None
    empty: dict[str, Any] = {"bias": torch.empty(experts, device="meta")} if "bias" in options else {}
    gs.route(torch.empty(1, experts, device="meta"), **options | empty)  # It raises past the engine's limits.
    return weight, bias and bias[1], tuple(options.items()), results[0].dtype, results[1].dtype


def _prove(module: Any, *constants: Any) -> tuple[Any, ...]:
    return _modules.traced(TreeRun, _trace, module, *constants) or ()


def candidates_in(block: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules beside experts that have a matrix, and are more than a linear layer."""
    if not any(hasattr(type(x), "_apply_gate") for x in block.children()):
        return []
    leaves = [x for x in block.children() if not x._modules and type(x) is not torch.nn.Linear]
    return [x for x in leaves if getattr(x._parameters.get("weight"), "ndim", 0) == 2]


def obstacle(module: Any) -> str | None:
    """Why a call as a model makes it is not fused, if it is not."""
    like = module.weight
    is_fused = _prove(module, like.dtype, modes.autocast_type(like.device), like.device, 2, like.shape[1])
    return None if is_fused else "its weight is no plain tensor, or gs.route has no such routing"


def forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
    x, found = _modules.proof_of_call(_prove, module, arguments, keywords)
    if not found:
        return _modules.own_class(module).forward(module, *arguments, **keywords)
    weight_path, bias_path, entries, logits_type, weights_type = found
    weight, bias = (path and _linears.at(module, path) for path in (weight_path, bias_path))
    dtype = modes.autocast_type(x.device) or torch.promote_types(x.dtype, weight.dtype)
    rows, settings = x.reshape(-1, x.shape[-1]).to(dtype), _modules.options_of(module, x)
    logits = gs.matmul(rows, weight.to(dtype).mT, bias=bias, out_dtype=logits_type, **settings)
    options = {name: _linears.at(module, value) if name == "bias" else value for name, value in entries}
    ids, weights = gs.route(logits, **options)
    return logits, weights.to(weights_type), ids.long()
