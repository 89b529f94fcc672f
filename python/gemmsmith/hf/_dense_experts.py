"""A block that runs every expert on every token, as Llama 4's does, runs only the chosen ones as `gs.moe`.

Such a block scales each expert's input by a score, which is 0 unless the router chose it. So it must be proven that the
router gives at most so many scores, and that an expert makes nothing of zeros. The router and the shared expert are
called as they are.
"""

import math
from typing import Any

import numpy as np
import torch

import gemmsmith as gs
from gemmsmith._epilogue.sandbox import MODULE_HOOKS, StandIn, known, sandbox_of
from gemmsmith.hf import _linears, _modules
from gemmsmith.hf._formulas import activation_of
from gemmsmith.hf._recorder import is_genuine
from gemmsmith.hf._terms import Term
from gemmsmith.hf._tracer import captures
from gemmsmith.hf._trees import Node, Tree, TreeRun, first_step, is_rows
from gemmsmith.torch._ops import modes


def _has_stacks(module: torch.nn.Module) -> bool:
    return [x.dim() for x in module.parameters(recurse=False)] == [3, 3] and not hasattr(type(module), "_apply_gate")


class _Run(TreeRun):
    """The block's first module must be the router. A call after the experts' is the shared expert's."""

    router: Any = None
    """Its path, its input and its results."""
    first_product: Any = None
    gate: Any = None
    """The activation's formula, whether it is gated, and the gate's layout."""
    shared: Any = None
    """Its path and its input."""

    def replacement(self, function: Any, is_root: bool) -> Any:
        return self._bmm if function is torch.bmm and is_genuine(function) else super().replacement(function, is_root)

    def _bmm(self, x: Any, stack: Node) -> Any:
        if type(x) is Node and self.first_product is None and (self.is_autocast or x.dtype is stack.dtype):
            self.first_product = x._tree, stack._tree
            z = self.start("first", x.dtype, self.autocast, stack._tree[2][2])
            self.has_matrices = False
            return z
        if type(x) is not Term or self.gate or not (self.is_autocast or x._dtype is stack.dtype is self.product_type):
            self.refuse("its experts are not two products")
        self.gate = *self.formula(x._source), self.layout or "halves"
        return Node(self, ("experts", *self.first_product, stack._tree), self.product_type, 3)

    def call(self, callee: StandIn, /, *arguments: Any, **keywords: Any) -> Any:
        value, _, path = known(callee)
        if not isinstance(value, torch.nn.Module) or path is None or len(path) != 1:
            return super().call(callee, *arguments, **keywords)
        (x,) = arguments
        if keywords or self.shared:
            self.refuse("it calls more than a router, experts and a shared expert")
        if self.gate or self.router is None:
            self.require_uncast(x)
        if self.gate:
            self.shared = path, x._tree
            return Node(self, ("shared",), self.product_type, x.ndim)
        is_router, self.router = self.router is None, self.router or (path, x._tree, ())
        results = super().call(callee, x)
        if is_router:
            self.router = path, x._tree, tuple(y._tree for y in results)
        return results

    def _require_no_hooks(self, module: Any, variable: str, kinds: tuple[str, ...] = MODULE_HOOKS) -> None:
        """The router is called, so transformers' own hooks on it still collect its logits."""
        if not self.router[2]:
            self.reads.depend_on(f"{self.reads.constant(captures)}({variable})", captures(module))
            if captures(module) is not None and not module._modules:
                kinds = tuple(x for x in kinds if x != "_forward_hooks")
        super()._require_no_hooks(module, variable, kinds)


def _top_k(scores: Tree, logits: Tree) -> int | None:
    """If all other scores are 0."""
    k: int = first_step("which", scores)[2]
    sparse = "scatter", ("full", logits, -math.inf), 1, ("which", logits, k, 1), ("top", logits, k, 1)
    return k if scores == ("sigmoid", sparse) else None


def _sum_of_experts(rows: Tree, scores: Tree, w_in: Tree, w_out: Tree, width: int) -> Tree:
    count = "size", scores, 1
    scaled = "mul", ("repeat", rows, (count, 1)), ("view", ("transpose", scores, (0, 1)), (-1, 1))
    each = "view", ("experts", ("view", scaled, (("size", w_in, 0), -1, width)), w_in, w_out), (-1, width)
    return "sum", ("view", each, (count, -1, ("size", each, 1))), 0, False


def _keeps_zeros(formula: str, is_gated: bool) -> bool:
    zero, activation = np.zeros((1, 1), np.float32), activation_of(formula, is_gated)
    return not gs.fuse(lambda acc: activation(*[acc] * (1 + is_gated)))(zero, zero).any()


def _trace(module: Any, forward: Any, dtype: Any, autocast: Any, device: Any, ndim: int, width: int) -> Any:
    """Takes stand-ins. Gives the paths of the router, the shared expert and both stacks, `top_k` and the gate."""
    run = sandbox_of(module)
    assert isinstance(run, _Run)
    results = forward(module, run.begin(dtype, autocast, device, ndim))
    (router, rows, (scores, logits)), (shared, shared_rows) = run.router, run.shared
    if type(results) is not tuple or not is_rows(rows, width, ndim) or shared_rows != rows:
        return None
    trees = tuple(x._tree for x in results)
    *_, w_in, w_out = first_step("experts", trees)
    if trees != (("add", ("shared",), _sum_of_experts(rows, scores, w_in, w_out, width)), logits):
        return None
    if logits[:2] != ("linear", rows) or {logits[2][0], w_in[0], w_out[0]} != {"tensor"}:
        return None
    (_, _, router_shape), (_, in_path, in_shape), (_, out_path, out_shape) = logits[2], w_in, w_out
    top_k = _top_k(scores, logits)
    if not (top_k and router_shape == in_shape[:2] == out_shape[::2] and _keeps_zeros(*run.gate[:2])):
        return None
    return router, shared, in_path, out_path, top_k, *run.gate


def _prove(module: Any, *constants: Any) -> tuple[Any, ...]:
    found = _modules.traced(_Run, _trace, module, *constants)
    return found if found and _modules.is_steady(module, found[5]) else ()


def is_candidate(module: torch.nn.Module) -> bool:
    return any(map(_has_stacks, module.children()))


def obstacle(module: Any) -> str | None:
    """Why a call as a model makes it is not fused, if it is not."""
    like = next(x for x in module.parameters() if x.dim() == 3)
    is_fused = _prove(module, like.dtype, modes.autocast_type(like.device), like.device, 3, like.shape[1])
    return None if is_fused else "it has a hook or other weights, or its experts are not provably idle unless chosen"


def forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
    x, found = _modules.proof_of_call(_prove, module, arguments, keywords)
    if not found:
        return _modules.own_class(module).forward(module, *arguments, **keywords)
    router, shared, w_in, w_out = (_linears.at(module, path) for path in found[:4])
    top_k, formula, is_gated, layout = found[4:]
    rows = x.reshape(-1, x.shape[-1])
    scores, logits = router(rows)
    ids, weights = (y.unsqueeze(-1) for y in gs.route(scores, top_k, softmax=None))
    base = shared(rows)
    # Each choice has an input of its own, and so counts as a token.
    y = gs.moe(
        rows.unsqueeze(1) * weights.to(scores.dtype),
        ids,
        torch.ones_like(weights),
        w_in,
        w_out,
        activation=activation_of(formula, is_gated),
        gate_layout=layout,
        residual=base.unsqueeze(1) if top_k == 1 else None,
        fp8=_modules.fp8_of(module),
        **_modules.options_of(module, x),
    )
    return (y.squeeze(1) if top_k == 1 else base + y.sum(1)).to(base.dtype), logits
