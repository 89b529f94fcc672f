"""`swap_mlps`: finds the modules that are an MLP by running their own `forward` on stand-ins."""

import copy
import functools
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from gemmsmith.hf._compressed import CompressedLinear
from gemmsmith.hf._formulas import Recorder, Unfit, activation_of
from gemmsmith.hf._modules import is_observed, keep_trace, set_forward, traced
from gemmsmith.torch import mlp

_FORWARDS = (torch.nn.Linear.forward, Conv1D.forward, CompressedLinear.forward)
_TOKENS = (2, 3)


def _weight(layer: Any) -> Any:
    """As (out_features, in_features)."""
    if isinstance(layer, CompressedLinear):
        return layer.quantized()
    return layer.weight.mT if isinstance(layer, Conv1D) else layer.weight


def _is_linear(layer: Any) -> bool:
    return type(layer).forward in _FORWARDS and getattr(layer, "inputs", None) is None


class _Probe:
    """Stands for the children of a module, and notes the order in which it calls them."""

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        self.module, self.recorder = module, Recorder(dtype)
        self.shapes = {name: _weight(x).shape for name, x in module.named_children() if _is_linear(x)}
        self.x: torch.Tensor | None = None
        self.first: list[str] = []
        self.last: list[str] = []
        """The second product's layer, and then any dropout."""
        self.h = self.y = self.recorder.blank()

    def linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        if self.last or name in self.first or (x is self.x and len(self.first) == 2):
            raise Unfit("it has more than two stages")
        if x is self.x:
            self.first.append(name)
            return self.recorder.argument(*_TOKENS, self.shapes[name][0])
        self.last, self.h = [name], x
        self.y = self.recorder.blank(*_TOKENS, self.shapes[name][0])
        return self.y

    def dropout(self, name: str, x: torch.Tensor) -> torch.Tensor:
        if x is not self.y:
            raise Unfit("it has a dropout before its last layer")
        self.last.append(name)
        self.y = self.recorder.blank(*x.shape)
        return self.y

    def run(self, width: int) -> Any:
        stand_in = copy.copy(self.module)
        stand_in._modules = children = dict(self.module._modules)
        for name, child in self.module.named_children():
            if name in self.shapes or type(child) is torch.nn.Dropout:
                children[name] = copy.copy(child)
                children[name].forward = functools.partial(self.linear if name in self.shapes else self.dropout, name)
        self.x = self.recorder.blank(*_TOKENS, width)
        with self.recorder.watching():
            return getattr(stand_in, "own_forward", stand_in.forward)(self.x)


def _trace(module: Any, dtype: torch.dtype) -> tuple[str, bool, tuple[str, ...], tuple[str, ...]] | tuple[()]:
    """The activation's formula, whether it is gated, and the children before and after it. Nothing if it is no MLP."""
    probe = _Probe(module, dtype)
    if len(probe.shapes) not in (2, 3):
        return ()
    try:
        result = probe.run(next(iter(probe.shapes.values()))[1])
        formula = probe.recorder.formula(probe.h)
    except Exception:  # Most modules are no MLP, and fail on stand-ins in any way.
        return ()
    first = [module._modules[name] for name in probe.first]
    are_alike = len({(type(layer), _weight(layer).shape) for layer in first}) == 1
    is_mlp = result is probe.y and are_alike and probe.recorder.layout != "pairs"
    return (*formula, tuple(probe.first), tuple(probe.last)) if is_mlp else ()


def _forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
    is_plain = len(arguments) == 1 and not keywords
    found = traced(module, _trace, arguments[0].dtype) if is_plain else ()
    if not found:
        return module.own_forward(*arguments, **keywords)
    formula, is_gated, first, last = found
    gate = getattr(module, first[0]) if len(first) == 2 else None
    up, down = getattr(module, first[-1]), getattr(module, last[0])
    y = mlp(
        arguments[0],
        None if gate is None else _weight(gate),
        _weight(up),
        _weight(down),
        activation=activation_of(formula, is_gated),
        gate_bias=None if gate is None else gate.bias,
        up_bias=up.bias,
        down_bias=down.bias,
    )
    for name in last[1:]:
        y = getattr(module, name)(y)
    return y


def _align(module: torch.nn.Module) -> None:
    """A weight that is mapped from a file may start at any byte, and every call would then copy it."""
    for parameter in module.parameters():
        if type(parameter) is torch.nn.Parameter and parameter.data_ptr() % parameter.element_size():
            parameter.data = parameter.data.clone()


def swap_mlps(model: torch.nn.Module) -> list[str]:
    """Makes every dense MLP of `model` run as `gemmsmith.torch.mlp`, in place, and returns their names.

    An MLP is any module whose `forward` is one or two linear layers, a pointwise function of their results, another
    linear layer, and perhaps dropout. Its parameters and their names stay as they are. While one of its layers has a
    hook or a wrapper, such as a LoRA adapter, it runs its own `forward`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"swap_mlps: 'model' is of type {type(model).__name__}, but must be a torch.nn.Module.")
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.get_default_dtype())
    names = []
    for name, module in model.named_modules():
        if "forward" not in vars(module) and not is_observed(module) and (found := _trace(module, dtype)):
            set_forward(module, _forward)
            keep_trace(module, found, dtype)
            _align(module)
            names.append(name)
    return names
