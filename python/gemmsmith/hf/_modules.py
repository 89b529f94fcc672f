"""What is done to a model's own modules: they keep their traces, and may get another `forward`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as every_module


def is_observed(module: torch.nn.Module) -> bool:
    """Whether some module inside it has a hook or a wrapper, which a fused call would leave out."""
    if len(every_module._global_forward_pre_hooks) or len(every_module._global_forward_hooks):
        return True
    for child in module.children():
        hooks = child._forward_pre_hooks, child._forward_hooks, child._backward_pre_hooks, child._backward_hooks
        if any(len(kind) for kind in hooks) or "forward" in child.__dict__ or is_observed(child):
            return True
    return False


def _state_of(module: Any) -> list[Any]:
    """Its numbers, functions and children, and those of the children that hold no weights."""
    own = [x for x in vars(module).values() if x is None or isinstance(x, (int, float, str)) or callable(x)]
    state = [id(x) if callable(x) else x for x in (*own, *module._modules.values())]
    return state + [_state_of(child) for child in module.children() if not child._parameters and not child._buffers]


def keep_trace(module: torch.nn.Module, found: Any, dtype: torch.dtype) -> Any:
    """Gives `found`, and so will `traced` while the module stays as it is."""
    vars(module)["_gemmsmith_trace"] = module.training, found, (dtype, _state_of(module))
    return found


def traced(module: torch.nn.Module, trace: Callable[[Any, torch.dtype], Any], dtype: torch.dtype) -> Any:
    """`trace(module, dtype)`, which the module keeps until its state changes. Nothing while it is observed."""
    if is_observed(module):
        return ()
    kept = getattr(module, "_gemmsmith_trace", None)
    if torch.compiler.is_dynamo_compiling():
        from gemmsmith._torch import dynamo

        is_usable = kept is not None and kept[0] == module.training
        return kept[1] if is_usable else dynamo.evaluate(trace, module, dtype)  # type: ignore[index]
    if kept is None or kept[2] != (dtype, _state_of(module)):
        return keep_trace(module, trace(module, dtype), dtype)
    return kept[1]


@functools.cache
def _subclass(original: type, forward: Callable[..., Any]) -> type:
    """It has the original's name, by which wrapping policies and device maps know a module."""

    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        return _blank, (original, forward), self.__getstate__()

    members = {"forward": forward, "own_forward": original.forward, "__reduce_ex__": reduce}  # type: ignore[attr-defined]
    return type(original.__name__, (original,), {**members, "__module__": original.__module__})


def _blank(original: type, forward: Callable[..., Any]) -> Any:
    return object.__new__(_subclass(original, forward))


def set_forward(module: Any, forward: Callable[..., Any]) -> None:
    """By its class, so that copies and `DataParallel`'s replicas call it on themselves. The old is `own_forward`."""
    if type(module).forward is not forward:
        module.__class__ = _subclass(module.__class__, forward)
