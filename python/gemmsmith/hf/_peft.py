"""Lets peft adapt compressed weights. It looks for parameters, and would pass over these without a word.

A LoRA on a linear layer only calls that layer. An adapter that needs a weight itself gets it expanded.
"""

import functools
from typing import Any

import torch
from transformers.quantizers.base import SequentialLlama4TextExperts

from gemmsmith.hf._compressed import CompressedLinear, agree_on_inputs, expand_stack, stacks_of
from gemmsmith.hf._llama4 import stack_experts
from gemmsmith.hf._weight import Compressed


class _StandIn(torch.nn.Parameter):
    """An empty parameter under a compressed weight's name. It holds a stack, which must not show as a module."""

    stack: Any = None
    is_read = False
    """Whether an adapter on this linear layer would need its weight."""


def _stand_ins(module: Any) -> dict[str, _StandIn]:
    return {name: x for name, x in module._parameters.items() if isinstance(x, _StandIn)}


def _add_stand_ins(module: Any, is_read: bool) -> None:
    own: dict[str, Any] = {"weight": module} if isinstance(module, CompressedLinear) else stacks_of(module)
    for name, weight in own.items():
        stand_in = _StandIn(weight.like.to(next(weight.buffers()).device), requires_grad=False)
        stand_in.stack, stand_in.is_read = module._modules.pop(name, None), is_read
        module._parameters[name] = stand_in
    # peft nests its wrappers in the order of the parameters, and the keys of a saved adapter follow from that.
    for name in vars(module).get("_gemmsmith_order", ()):
        if name in module._parameters:
            module._parameters[name] = module._parameters.pop(name)


def _remove_stand_ins(module: Any) -> None:
    for name, stand_in in _stand_ins(module).items():
        del module._parameters[name]
        if stand_in.stack is not None:
            module._modules[name] = stand_in.stack
    agree_on_inputs(module)


def _inject_adapter(tuner: Any, model: Any, adapter_name: str, *arguments: Any, **keywords: Any) -> Any:
    """While peft chooses its targets, the model has the names of modules and parameters that it has uncompressed."""
    config = tuner.peft_config[adapter_name]
    stack_experts(model, getattr(config, "target_parameters", None) or ())
    # DoRA and starts such as PiSSA compute with the weight, and an adapter of the head is saved with the head's weight.
    start = getattr(config, "init_lora_weights", True)
    reads = getattr(config, "use_dora", False) or start not in (True, False, "gaussian", "eva", "orthogonal")
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    owners = [x for x in model.modules() if isinstance(x, CompressedLinear) or stacks_of(x)]
    try:
        for module in owners:
            _add_stand_ins(module, reads or module is head)
        return type(tuner).inject_adapter(tuner, model, adapter_name, *arguments, **keywords)
    finally:
        for module in owners:
            _remove_stand_ins(module)


def _expand(module: Any, name: str) -> None:
    """Nothing happens unless the module has a compressed weight of that name."""
    if isinstance(module, CompressedLinear):
        if name == "weight":
            module.expand()
        return
    if name in _stand_ins(module):
        module._modules[name] = module._parameters[name].stack
    if name in stacks_of(module):
        expand_stack(module, name)


def _on_new_child(parent: Any, name: str, child: Any) -> None:
    """PyTorch calls this whenever a module takes a child, which is how each of peft's wrappers begins."""
    if child is None or name not in ("model", "base_layer", "original_module"):
        return
    if not any(kind.__module__.startswith("peft.") for kind in type(parent).__mro__):
        return
    if name == "model" and hasattr(type(parent), "inject_adapter"):
        if any(isinstance(x, Compressed | SequentialLlama4TextExperts) for x in child.modules()):
            parent.inject_adapter = functools.partial(_inject_adapter, parent)
    elif name == "base_layer" and "parameter_name" in vars(parent):  # Of `target_parameters`.
        _expand(child.get_base_layer() if hasattr(child, "get_base_layer") else child, parent.parameter_name)
    elif name == "base_layer" and any(x.is_read for x in _stand_ins(child).values()):
        _expand(child, "weight")
    elif name == "original_module":  # Of `modules_to_save`, which trains a copy.
        for module in list(child.modules()):
            for own in ("weight", *_stand_ins(module), *stacks_of(module)):
                _expand(module, own)


torch.nn.modules.module.register_module_module_registration_hook(_on_new_child)
