"""What `linear` and `mlp` share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith import _dispatch, _native
from gemmsmith._epilogue.activations import Activation, activation_field
from gemmsmith._operands.storage import needs_gradient
from gemmsmith.torch._ops import calls, fp8_cache, modes

_ORDINARY = (torch.nn.Parameter, torch.Tensor, type(None))


def layer_text(kind: str, activation: str, *options: Any) -> str:
    if kind == "mlp" and not activation:
        raise TypeError("mlp: 'activation' is None, but must be a name or a function.")
    return f"{kind} {_dispatch.option_fields(kind, *options)} {activation}"


def _fp8_text(fp8: Any, is_dynamic: bool, kind: str, activation: str, *options: Any) -> str:
    fields = f"{_dispatch.fp8_field(kind, fp8)} dynamic_sizes={is_dynamic:d}"
    return f"{kind} {fields}{layer_text(kind, activation, *options).removeprefix(kind)}"


def in_fp8(fp8: Any, constants: tuple[Any, ...], arguments: tuple[Any, ...], main_grads: Sequence[str]) -> torch.Tensor:
    """`main_grads` are the `names` of `with_main_grad`, or none."""
    constants = fp8, modes.have_symbolic_sizes(arguments), *constants
    if not main_grads:
        return _dispatch.call_in_fp8(_fp8_text, constants, arguments)[0]  # type: ignore[no-any-return]
    if not torch.compiler.is_dynamo_compiling():
        arguments = fp8_cache.with_cache(_native.recipe_of(_fp8_text, constants), arguments)
    return with_main_grad(constants, arguments, main_grads, _fp8_text)


def is_ordinary(arguments: Sequence[Any]) -> bool:
    """False if a subclass of tensors or a mode would give PyTorch's own layers a meaning that ours lack."""
    for argument in arguments:
        if type(argument) not in _ORDINARY and modes.is_overridden(argument):
            return False
    return not modes.has_function_mode()


def activated(call: str, products: Sequence[torch.Tensor], activation: Activation) -> torch.Tensor:
    """A pass of its own over one product, or over those of a gate and an up."""
    for z in filter(modes.is_overridden, products):
        raise TypeError(
            f"{call}: a product's result is a {type(z).__name__}, whose meaning gemmsmith's activation would not "
            "follow. Use PyTorch's own layers for it."
        )
    z = products[0] if len(products) == 1 else torch.cat(tuple(products), -1)
    text = f"matmul version=1 name={call} gated={len(products) - 1} {activation_field(call, activation)}"
    return _dispatch.call(str, (text,), (z.detach()[..., :0], z.new_empty(0, z.shape[-1]), z))[0]  # type: ignore[no-any-return]


def with_main_grad(
    constants: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str], write: Callable[..., str] = layer_text
) -> torch.Tensor:
    """A layer whose weights, which follow x and have these `names`, get their gradients in their `.main_grad`."""
    facts = _dispatch.constant(calls.facts_for, write, *constants)
    sinks = [None, *[_sink(facts[2], name, weight) for name, weight in zip(names, arguments[1:], strict=False)]]
    return calls.call(facts, arguments, None, sinks)[0]  # type: ignore[no-any-return]


def _sink(call: str, name: str, weight: Any) -> Any:
    """A function that gives `weight.main_grad`, which may be replaced before the backward pass.

    Under Dynamo it is the tensor itself, and it is None if the weight gets no gradient.
    """
    if not needs_gradient(weight):
        return None
    buffer = _main_grad(call, name, weight)
    return buffer if torch.compiler.is_dynamo_compiling() else lambda: _main_grad(call, name, weight)


def _main_grad(call: str, name: str, weight: Any) -> torch.Tensor:
    buffer = getattr(weight, "main_grad", None)
    if not isinstance(buffer, torch.Tensor) or buffer.shape != weight.shape or buffer.device != weight.device:
        raise ValueError(
            f"{call}: 'main_grad' is True, but '{name}' has no .main_grad tensor of its own shape and device. "
            "Set weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)."
        )
    return buffer
