"""A block's shared expert is added in the combine of its routed ones, in each call that provably takes their sum.

Its router, its shared expert and that one's gate are called as they are, in the block's own order.
"""

from typing import Any, NamedTuple

import torch

from gemmsmith._epilogue.sandbox import StandIn, known, sandbox_of
from gemmsmith.hf import _experts, _modules
from gemmsmith.hf._trees import INPUT, Node, Tree, TreeRun, is_rows


class _Block(NamedTuple):
    """Modules are given by their names."""

    calls: tuple[tuple[str, bool], ...]
    """Each module but the experts, and whether its input is a matrix."""
    router: str
    experts: str
    shared: str
    gate: str | None
    """Its sigmoid scales the shared expert's result."""


class _Run(TreeRun):
    """A child's result is the tree ("call", name), and an item of that ("item", name, index)."""

    def __init__(self, root_count: int) -> None:
        super().__init__(root_count)
        self.inputs: dict[str, Any] = {}
        """By the name of each child that is called: the trees of its arguments."""

    def call(self, callee: StandIn, /, *arguments: Any, **keywords: Any) -> Any:
        value, variable, path = known(callee)
        if not isinstance(value, torch.nn.Module) or path is None or len(path) != 1:
            return super().call(callee, *arguments, **keywords)
        if keywords or path[0] in self.inputs:
            self.refuse("it calls a module twice, or with keywords")
        self.require_uncast(arguments[0])
        self.inputs[path[0]] = tuple(x._tree for x in arguments)
        if len(arguments) > 1:
            self._require_no_hooks(value, variable)
            if self.has(callee, "forward") or "_gemmsmith_class" not in vars(type(value)):
                self.refuse("the forward of its experts has been replaced")
        return _Result(self, ("call", path[0]), arguments[0].dtype, arguments[0].ndim)


class _Result(Node):
    def __iter__(self) -> Any:
        """A router's logits, weights and ids."""
        return iter([Node(self._run, ("item", self._tree[1], i), torch.float32, 2) for i in range(3)])


def _terms(tree: Tree, ndim: int) -> tuple[Tree, Tree] | None:
    """The routed and the shared term, if it is their sum in the input's shape."""
    shape = tuple(("size", INPUT, axis) for axis in range(ndim))
    match tree:
        case "view", ("add", routed, shared), sizes if sizes == shape:
            return routed, shared
        case "add", ("view", routed, sizes), shared if sizes == shape:
            return routed, shared
    return None


def _trace(module: Any, forward: Any, dtype: Any, autocast: Any, device: Any, ndim: int, width: int) -> _Block | None:
    """Takes stand-ins."""
    run = sandbox_of(module)
    assert isinstance(run, _Run)
    result = forward(module, run.begin(dtype, autocast, device, ndim))
    if type(result) is not Node or result.dtype is not dtype:
        return None
    match _terms(result._tree, ndim):
        case ("call", experts), ("call", shared):
            gate = None
        case ("call", experts), ("mul", ("sigmoid", ("call", gate)), ("call", shared)):
            pass
        case _:
            return None
    match run.inputs.pop(experts):
        case rows, ("item", router, 2), weights if weights == ("item", router, 1) and is_rows(rows, width, ndim):
            pass
        case _:
            return None
    like = (rows,) if result._tree[0] == "view" else (INPUT,)
    is_alike = all(run.inputs.get(name) == like for name in (shared, gate) if name)
    if (
        not is_alike
        or run.inputs.keys() != {router, shared, gate} - {None}
        or run.inputs[router] not in [(rows,), (INPUT,)]
    ):
        return None
    calls = tuple((name, trees != (INPUT,)) for name, trees in run.inputs.items())
    return _Block(calls, router, experts, shared, gate)


def _prove(module: Any, *constants: Any) -> tuple[Any, ...]:
    block = _modules.traced(_Run, _trace, module, *constants)
    return tuple(block or ())


def is_candidate(module: torch.nn.Module) -> bool:
    return len(module._modules) > 2 and any(map(_experts.is_candidate, module.children()))


def obstacle(module: Any) -> str | None:
    """Why a call as a model makes it is not fused, if it is not."""
    experts = next((x for x in module.modules() if _modules.has_forward(x, _experts.swapped_forward)), module)
    like = next(x for x in module.parameters() if x.dim() == 2)
    is_fused = _prove(module, like.dtype, None, like.device, 3, like.shape[-1]) and _experts.is_plain(experts)
    return None if is_fused else "its experts have a hook or other kernels, or it does not just add a shared expert"


def forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
    x, found = _modules.proof_of_call(_prove, module, arguments, keywords)
    block = _Block(*found) if found else None
    if block is None or not _experts.is_plain(experts := module._modules[block.experts]):
        return _modules.own_class(module).forward(module, *arguments, **keywords)
    rows = x.reshape(-1, x.shape[-1])
    results = {name: module._modules[name](rows if is_matrix else x) for name, is_matrix in block.calls}
    _, weights, ids = results[block.router]
    shared = results[block.shared] if block.gate is None else results[block.gate].sigmoid() * results[block.shared]
    shape = rows.shape if dict(block.calls)[block.shared] else x.shape
    if shared.shape == shape and torch.promote_types(x.dtype, shared.dtype) is x.dtype:
        return _experts.experts_forward(experts, rows, ids, weights, shared.reshape(rows.shape)).view(x.shape)
    return (_experts.experts_forward(experts, rows, ids, weights).view(shape) + shared).view(x.shape)
