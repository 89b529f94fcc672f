"""peft's LoRA layers run as `gemmsmith.torch.lora_linear`, in each call in which that is what they compute."""

import inspect
from typing import Any

import torch

from gemmsmith.hf import _modules
from gemmsmith.hf._compressed import CompressedLinear
from gemmsmith.hf._modules import MARK
from gemmsmith.torch import lora_linear
from gemmsmith.torch._ops import modes

_PEFT = "peft.tuners.lora.layer"
_KNOWN_NAMES = {
    *("_check_forward_args", "pop", "VARIANT_KWARG_KEYS", "disable_adapters", "merged", "unmerge", "base_layer"),
    *("_mixed_batch_forward", "dtype", "lora_A", "keys", "active_adapters", "lora_B", "lora_dropout", "scaling"),
    *("_cast_input_dtype", "weight", "lora_variant", "forward", "to"),
}
"""All that peft's `forward` is known to read. A version that reads anything else keeps its own."""


def _is_lora(module: Any) -> bool:
    """Subclasses, such as those for other libraries' quantized layers, compute something else."""
    kind = _modules.own_class(module)
    if (kind.__module__, kind.__qualname__) != (_PEFT, "Linear"):
        return False
    forward = inspect.getattr_static(kind, "forward")
    is_pefts = inspect.isfunction(forward) and forward.__globals__.get("__name__") == _PEFT
    return is_pefts and "lora_variant" in forward.__code__.co_names and set(forward.__code__.co_names) <= _KNOWN_NAMES


def _is_bare(module: Any, kind: Any) -> bool:
    """Whether a call of it is that class's `forward`, and nothing else."""
    return (
        _modules.class_before_swap(module) is kind
        and "forward" not in module.__dict__
        and not _modules.has_hooks(module)
    )


def _can_multiply(base: Any, x: torch.Tensor) -> bool:
    if _is_bare(base, CompressedLinear):
        return bool(base.storage.device == x.device)
    if not _is_bare(base, torch.nn.Linear) or not _is_here(base.weight, x):
        return False
    return base.weight.dtype is x.dtype or modes.autocast_type(x.device) is not None


def _is_here(tensor: Any, x: torch.Tensor) -> bool:
    return modes.is_plain(tensor) and tensor.device == x.device


STATE_NAMES = (*_KNOWN_NAMES, "_disable_adapters", "_active_adapter", "merged_adapters", "p", "training", "[]")
"""What `plain_adapter` depends on, besides modules and their hooks."""


def is_swapped(module: Any) -> bool:
    return _modules.has_forward(module, _forward) and "_gemmsmith_class" in vars(type(module))


def plain_adapter(layer: Any) -> tuple[str, float] | tuple[()] | None:
    """The name and the dropout of the one plain adapter that a call adds to the base layer's result.

    It is () if a call adds nothing, and None if it does anything else.
    """
    is_off, is_merged = layer.disable_adapters, layer.merged
    if (is_off and is_merged) or "forward" in layer.__dict__:
        return None
    down, up = layer.lora_A, layer.lora_B
    names = [] if is_off or is_merged else [name for name in layer.active_adapters if name in down]
    if len(names) != 1 or names[0] in layer.lora_variant:
        return None if names else ()
    name: str = names[0]
    for factor in down[name], up[name]:
        if not _is_bare(factor, torch.nn.Linear) or factor.bias is not None:
            return None
    dropout = layer.lora_dropout[name]
    if not isinstance(layer.scaling[name], (int, float)):
        return None
    if _is_bare(dropout, torch.nn.Dropout) and not dropout.inplace and 0 <= dropout.p <= 1:
        return name, float(dropout.p) if dropout.training else 0.0
    return (name, 0.0) if _is_bare(dropout, torch.nn.Identity) else None


def _adapter(layer: Any, x: torch.Tensor) -> tuple[str, float] | None:
    """`plain_adapter`, if this call adds that to a plain product."""
    adapter = plain_adapter(layer)
    if not adapter or not _can_multiply(layer.base_layer, x):
        return None
    down, up, bias = layer.lora_A[adapter[0]].weight, layer.lora_B[adapter[0]].weight, layer.base_layer.bias
    is_here = _is_here(down, x) and _is_here(up, x) and (bias is None or _is_here(bias, x))
    return adapter if is_here and x.shape[-1] == down.shape[1] else None


def _weight_and_bias(base: Any, x: torch.Tensor) -> tuple[Any, Any]:
    """A layer that quantizes or reorders its input runs by itself, since the adapter sees the input as it is."""
    if not isinstance(base, CompressedLinear):
        return base.weight, base.bias
    return (base.quantized(), base.bias) if base.inputs is None and base.order is None else (None, base(x))


def _forward(layer: Any, *arguments: Any, **keywords: Any) -> Any:
    x: Any = arguments[0] if len(arguments) == 1 and not keywords else None
    is_served = _modules.is_served(x) and not modes.has_global_hooks()
    adapter = _modules.as_in_forward(layer, _adapter(layer, x) if is_served else None)
    if adapter is None:
        return _modules.own_class(layer).forward(layer, *arguments, **keywords)
    base, (name, dropout) = layer.base_layer, adapter
    precision, batch_invariant, max_sms = base.__dict__.get(MARK, (None, False, None))
    weight, bias = _weight_and_bias(base, x)
    return lora_linear(
        x,
        weight,
        layer.lora_A[name].weight,
        layer.lora_B[name].weight,
        bias,
        scale=layer.scaling[name],
        dropout=dropout,
        precision=precision,
        batch_invariant=batch_invariant,
        max_sms=max_sms,
    )


def swap_adapters(model: torch.nn.Module, settings: _modules.Settings | None) -> list[str]:
    """Fuses the LoRA layers that `model` has, and those that peft gives it later. Returns the names of the former.

    With None for `settings` it undoes that, and returns the names of the layers that have their own class again.
    """
    names = []
    for name, module in model.named_modules():
        vars(module).pop(MARK, None)
        if settings is not None and _modules.class_before_swap(module) in (torch.nn.Linear, CompressedLinear):
            vars(module)[MARK] = settings
        if settings is not None and _is_lora(module):
            _modules.set_forward(module, _forward)
            names.append(name)
        elif settings is None and _modules.has_forward(module, _forward):
            _modules.reset_forward(module)
            names.append(name)
    return names


def _on_new_child(parent: Any, name: str, child: Any) -> None:
    if name == "base_layer" and child is not None and MARK in vars(child) and _is_lora(parent):
        _modules.set_forward(parent, _forward)


torch.nn.modules.module.register_module_module_registration_hook(_on_new_child)
