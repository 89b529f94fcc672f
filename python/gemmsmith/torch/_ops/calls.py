"""A call in which PyTorch has some say: under autocast, a tracer or the compiler. Dynamo can trace `call`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from gemmsmith import _native
from gemmsmith._frameworks import as_number
from gemmsmith._operands.protocol import Composite, flatten, untracked
from gemmsmith._operands.quantized import Quantized, refuse_gradient
from gemmsmith._operands.sparse import Sparse24
from gemmsmith._operands.storage import needs_gradient
from gemmsmith.torch import _autograd
from gemmsmith.torch._ops import modes, operators, origins

Facts: TypeAlias = tuple[str, str, str, bool, tuple[tuple[str, bool], ...]]
"""A recipe's text, kind, name, `has_backward` and parameters, as constants that Dynamo can hold."""


@functools.lru_cache(maxsize=4096)
def facts_of(recipe: _native.Recipe) -> Facts:
    return recipe.text, recipe.kind, recipe.name, recipe.has_backward, tuple(recipe.parameters)


def facts_for(write: Callable[..., str], *constants: Any) -> Facts:
    return facts_of(_native.recipe_of(write, constants))


def autocast(operand: Any) -> Any:
    """In the type that `torch.matmul` would multiply. One with scales stays as it is."""
    if isinstance(operand, Quantized) or (isinstance(operand, Sparse24) and operand._scales is not None):
        return operand
    if isinstance(operand, Composite):
        return operand._assemble([autocast(child) for child in operand._children()], operand._static())
    if not isinstance(operand, torch.Tensor) or operand.dtype not in modes.FLOATS:
        return operand
    dtype = modes.autocast_type(operand.device)
    if dtype is None:
        return operand
    if operand.is_cuda and operand.requires_grad and not torch.is_grad_enabled() and not torch.compiler.is_compiling():
        operand = torch.einsum("...", operand)  # It gives autocast's cached copy of a weight, which decoding reuses.
    return operand.to(dtype)


def _refuse_frozen(call: str, name: str, argument: Any) -> None:
    if isinstance(argument, Composite) and not isinstance(argument, Quantized):
        for child in argument._children():
            _refuse_frozen(call, name, child)
    else:
        refuse_gradient(call, f"'{name}'", argument)


def _is_torchs(leaf: Any) -> bool:
    """Whether an operator can carry it."""
    return leaf is None or isinstance(leaf, (torch.Tensor, torch.SymInt, torch.SymFloat)) or as_number(leaf) is not None


def _on_device(leaf: Any, device: torch.device, is_compiling: bool) -> Any:
    """A scalar on the host is read as a number. That has no gradient, and a CUDA graph would not read it again."""
    is_host_scalar = isinstance(leaf, torch.Tensor) and leaf.dim() == 0 and leaf.device.type == "cpu" != device.type
    if is_host_scalar and (is_compiling or needs_gradient(leaf)):
        return torch.ones((), dtype=leaf.dtype, device=device) * leaf  # A copy would wait for the GPU.
    if is_compiling and isinstance(leaf, float) and not torch.fx.experimental.symbolic_shapes.has_static_value(leaf):
        return torch.ones((), dtype=torch.float64, device=device) * leaf  # An operator's float would be compiled in.
    return leaf


def _foreign(facts: Facts, arguments: Sequence[Any], out: Any) -> tuple[Any, ...]:
    """A call with tensors of other frameworks in it, or with something that is no argument at all."""
    forms, leaves = untracked(arguments)
    recipe = operators.recipe_in(facts[0])
    if facts[3] and any(map(needs_gradient, leaves)):
        _native.describe(recipe, forms, leaves, out)
        raise TypeError(
            f"{facts[2]}: an argument requires grad, so all the others must be PyTorch tensors or numbers. "
            "Convert them with torch.from_dlpack, or make the call under torch.no_grad()."
        )
    return _native.launch(recipe, forms, leaves, out)[1]


def call(facts: Facts, arguments: Sequence[Any], out: Any, sinks: Sequence[Any] = ()) -> tuple[Any, ...]:
    """`sinks` has for each argument None, or what `main_grad_of` gives."""
    text, kind, name, has_backward, parameters = facts
    is_compiling = torch.compiler.is_dynamo_compiling()
    if out is None:
        arguments = [autocast(x) if own[1] else x for x, own in zip(arguments, parameters, strict=False)]
    forms, leaves = untracked(arguments)
    if not is_compiling:
        modes.refuse_jit(name)
        modes.refuse_tangents(name, (*leaves, *(out or ())))
    if out is not None:
        modes.refuse_out(name, (*(leaves if has_backward else ()), *out))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    if (
        not tensors
        or not all(_is_torchs(x) for x in leaves)
        or not all(x is None or isinstance(x, torch.Tensor) for x in out or ())
    ):
        return (torch.compiler.disable(_foreign) if is_compiling else _foreign)(facts, arguments, out)  # type: ignore[no-untyped-call]
    if has_backward and any(needs_gradient(x) for x in tensors):
        for argument, own in zip(arguments, parameters, strict=False):
            _refuse_frozen(name, own[0], argument)

    leaves = tuple([_on_device(x, tensors[0].device, is_compiling) for x in leaves])
    by_leaf: list[Any] = []
    for argument, sink in zip(arguments, sinks, strict=False):
        by_leaf += [sink] * len(flatten((argument,))[1])
    by_leaf = by_leaf + [None] * (len(leaves) - len(by_leaf)) if any(x is not None for x in sinks) else []

    def run() -> tuple[Any, ...]:
        if is_compiling:
            return tuple(operators.call(kind, text, forms, operators.pack(text, leaves, by_leaf), out))
        return _autograd.run(operators.recipe_in(text), forms, leaves, out, by_leaf)  # type: ignore[no-any-return]

    return origins.tied(name, run, arguments, out)
