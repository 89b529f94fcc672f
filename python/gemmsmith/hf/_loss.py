"""While a model trains on `labels`, its head gives `Logits`, on which its own code and loss function then run."""

import functools
import inspect
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from gemmsmith.hf import _logits, _modules
from gemmsmith.hf._compressed import CompressedLinear
from gemmsmith.hf._recorder import is_genuine
from gemmsmith.torch._ops import modes

_COPIES_OF_LOGITS = 4
"""How many a plain loss holds. If they are smaller than the weight, a copy of that would cost more."""


def has_head(module: torch.nn.Module) -> bool:
    if not isinstance(module, PreTrainedModel) or "lm_head" not in module._modules:
        return False
    is_plain = type(inspect.getattr_static(module, "forward")) is FunctionType
    return is_plain and "labels" in inspect.signature(module.forward).parameters


def obstacle(head: Any, is_sharded: bool = False) -> str | None:
    """Why a call of `head` is not just a product, if it is not."""
    if type(head) not in (torch.nn.Linear, CompressedLinear) or "forward" in vars(head):
        return "it is no plain linear layer"
    if _modules.has_hooks(head) or modes.has_global_hooks():
        return "it has a hook"
    if type(head) is CompressedLinear:
        return None if head.inputs is None and head.order is None else "it quantizes or reorders its input"
    if torch.nn.Linear.forward.__code__.co_filename != torch.nn.modules.linear.__file__ or not is_genuine(F.linear):
        return "PyTorch's linear layer is patched"
    return None if is_sharded or modes.is_plain(head.weight) else "its weight is no plain tensor"


def _head_forward(model: Any, head: Any, input: Any) -> Any:
    x, is_compressed = input, type(head) is CompressedLinear
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or not _modules.is_served(x) or x.dim() < 2:
        return type(head).forward(head, x)
    weight, autocast = head.quantized() if is_compressed else head.weight, modes.autocast_type(x.device)
    tensors = [part for part in (weight, head.bias) if isinstance(part, torch.Tensor)]
    fits = all(modes.is_plain(y) and y.device == x.device and (autocast or y.dtype is x.dtype) for y in tensors)
    if not fits or x.shape[-1] != weight.shape[1] or _COPIES_OF_LOGITS * x.shape[:-1].numel() < x.shape[-1]:
        return type(head).forward(head, x)
    return _logits.deferred(x, weight, head.bias, autocast or x.dtype, _modules.options_of(model, x))


def forward(model: Any, *arguments: Any, **keywords: Any) -> Any:
    own = _modules.own_class(model).forward
    is_training = not torch.compiler.is_compiling() and model.training and keywords.get("labels") is not None
    if not is_training or obstacle(head := model.lm_head):
        return own(model, *arguments, **keywords)
    vars(head)["forward"] = functools.partial(_head_forward, model, head)
    token = _logits.IS_IN_MODEL.set(True)
    try:
        return own(model, *arguments, **keywords)
    finally:
        _logits.IS_IN_MODEL.reset(token)
        vars(head).pop("forward", None)
