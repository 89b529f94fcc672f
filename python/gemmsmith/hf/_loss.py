"""A model's head. While that trains on `labels` it gives `Logits`, on which its own code and loss function then run."""

import inspect
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from gemmsmith.hf import _logits, _modules
from gemmsmith.hf._compressed import CompressedLinear
from gemmsmith.hf._recorder import is_genuine
from gemmsmith.torch import linear
from gemmsmith.torch._ops import modes

_COPIES_OF_LOGITS = 4
"""How many a plain loss holds. If they are smaller than the weight, a copy of that would cost more."""
_HEADS = torch.nn.Linear, CompressedLinear


def has_head(module: torch.nn.Module) -> bool:
    if not isinstance(module, PreTrainedModel) or "lm_head" not in module._modules:
        return False
    is_plain = type(inspect.getattr_static(module, "forward")) is FunctionType
    return is_plain and "labels" in inspect.signature(module.forward).parameters


def _own_obstacle(head: Any) -> str | None:
    if isinstance(head, CompressedLinear):
        return None if head.inputs is None and head.order is None else "it quantizes or reorders its input"
    is_patched = not is_genuine(torch.nn.Linear.forward) or not is_genuine(F.linear)
    return "PyTorch's linear layer is patched" if is_patched else None


def obstacle(head: Any, is_sharded: bool = False) -> str | None:
    """Why a call of `head` is not just a product, if it is not."""
    if _modules.class_before_swap(head) not in _HEADS or "forward" in vars(head):
        return "it is no plain linear layer"
    if _modules.has_hooks(head) or modes.has_global_hooks():
        return "it has a hook"
    is_plain = isinstance(head, CompressedLinear) or is_sharded or modes.is_plain(head.weight)
    return _own_obstacle(head) or (None if is_plain else "its weight is no plain tensor")


def head_forward(head: Any, input: Any) -> Any:
    x, own, trains = input, _modules.own_class(head), torch.is_grad_enabled()
    is_ours = not torch.compiler.is_compiling() and (_logits.IS_IN_MODEL.get() or not trains)
    if not is_ours or not _modules.is_served(x) or x.dim() < 2 or _own_obstacle(head):
        return own.forward(head, x)
    weight = head.quantized() if own is CompressedLinear else head.weight
    autocast, options = modes.autocast_type(x.device), _modules.options_of(head, x)
    tensors = [part for part in (weight, head.bias) if isinstance(part, torch.Tensor)]
    fits = all(modes.is_plain(y) and y.device == x.device and (autocast or y.dtype is x.dtype) for y in tensors)
    if (
        not fits
        or x.shape[-1] != weight.shape[1]
        or (trains and _COPIES_OF_LOGITS * x.shape[:-1].numel() < x.shape[-1])
    ):
        return own.forward(head, x)
    if trains:
        return _logits.deferred(x, weight, head.bias, autocast or x.dtype, options)
    return linear(x, weight, head.bias, **options)


def swap_head(model: Any) -> None:
    if type(head := model.lm_head) in _HEADS:
        _modules.set_forward(head, head_forward)
        _modules.set_settings(head, _modules.settings_of(model))


def forward(model: Any, *arguments: Any, **keywords: Any) -> Any:
    own = _modules.own_class(model).forward
    is_training = not torch.compiler.is_compiling() and model.training and keywords.get("labels") is not None
    if not is_training or obstacle(model.lm_head):
        return own(model, *arguments, **keywords)
    swap_head(model)  # Resizing the vocabulary may have made a new one.
    token = _logits.IS_IN_MODEL.set(True)
    try:
        return own(model, *arguments, **keywords)
    finally:
        _logits.IS_IN_MODEL.reset(token)
