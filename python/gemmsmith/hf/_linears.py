"""A linear layer as a proof describes it, and the arguments that a recipe takes for it. Dynamo can trace these."""

from typing import Any, TypeAlias

import torch

from gemmsmith.hf._schemes import Inputs
from gemmsmith.torch._layers.lora import with_dropout

Path: TypeAlias = tuple[str, ...]
Adapter: TypeAlias = tuple[Path, str, float]
"""Where its LoRA layer is, its name there, and the probability of its dropout."""
Layer: TypeAlias = tuple[str, Path, Path | None, str, int, Adapter | None]
"""The kind of a `Product`; the attributes that lead to its weight and its bias; its entry in `quantize_inputs`, and how
many static tensors go with that; and its adapter."""
Layers: TypeAlias = tuple[Layer | None, ...]


def entry_of(inputs: Inputs | None) -> tuple[str, int]:
    """Those two parts of a `Layer`."""
    if inputs is None:
        return "", 0
    span = "tensor" if inputs.is_static or not inputs.block else "row" if inputs.block[1] == -1 else inputs.block[1]
    marks = ":power_of_two" * (inputs.power_of_two and not inputs.is_static) + ":zero_point" * (not inputs.is_symmetric)
    return f"{span}{marks}", inputs.is_static * (2 - inputs.is_symmetric)


def moved(layer: Layer, prefix: Path) -> Layer:
    """As seen from the module that `prefix` leads from."""
    kind, weight, bias, entry, statics, adapter = layer
    own = adapter and (prefix + adapter[0], adapter[1], adapter[2])
    return kind, prefix + weight, None if bias is None else prefix + bias, entry, statics, own


def at(module: Any, path: Path | None) -> Any:
    for name in path or ():
        module = getattr(module, name)
    return None if path is None else module


def tensors_of(module: Any, layer: Layer) -> tuple[Any, Any]:
    """The weight as (out_features, in_features), and the bias."""
    kind, weight, bias = layer[0], at(module, layer[1]), at(module, layer[2])
    return weight.quantized() if kind == "compressed" else weight.mT if kind == "transposed" else weight, bias


def field_of(layers: Layers) -> str:
    entries = [layer[3] if layer else "" for layer in layers]
    return "quantize_inputs=" + ",".join(entries) if any(entries) else ""


def has_extras(layers: Layers) -> bool:
    return any(layer is not None and (layer[4] > 0 or layer[5] is not None) for layer in layers)


def extras_of(module: Any, layers: Layers, x: torch.Tensor) -> tuple[Any, ...]:
    """A recipe's last arguments, for inputs with the leading axes of `x`. It draws the masks of dropout in order."""
    found: list[Any] = []
    for layer in layers:
        own: list[Any] = [None] * 6
        if layer is not None and layer[5] is not None:
            path, name, dropout = layer[5]
            owner = at(module, path)
            a, b = owner.lora_A[name].weight, owner.lora_B[name].weight
            own[:4] = a, b, *with_dropout(owner.scaling[name], dropout, x, a.shape[1])
        if layer is not None and layer[4] > 0:
            base = at(module, layer[1])
            own[4:] = base.input_scale, base.input_zero_point if layer[4] > 1 else None
        found += own
    return tuple(found)
