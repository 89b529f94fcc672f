"""A model's head. While that trains on `labels` it gives `Logits`, on which its own code and loss function then run."""

import inspect
import threading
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
_lock = threading.Lock()


def has_head(module: torch.nn.Module) -> bool:
    if not isinstance(module, PreTrainedModel) or "lm_head" not in module._modules:
        return False
    is_plain = type(inspect.getattr_static(module, "forward")) is FunctionType
    return is_plain and "labels" in inspect.signature(module.forward).parameters


def obstacle(head: Any, is_sharded: bool = False) -> str | None:
    """Why a call of `head` is not just a product, if it is not."""
    is_replaced = type(vars(head).get("forward")) not in (type(None), _HeadForward)
    if type(head) not in (torch.nn.Linear, CompressedLinear) or is_replaced:
        return "it is no plain linear layer"
    if _modules.has_hooks(head) or modes.has_global_hooks():
        return "it has a hook"
    if type(head) is CompressedLinear:
        return None if head.inputs is None and head.order is None else "it quantizes or reorders its input"
    if torch.nn.Linear.forward.__code__.co_filename != torch.nn.modules.linear.__file__ or not is_genuine(F.linear):
        return "PyTorch's linear layer is patched"
    return None if is_sharded or modes.is_plain(head.weight) else "its weight is no plain tensor"


class _HeadForward:
    """It is the head's `forward` for as long as any thread is in a call of the model."""

    def __init__(self, model: Any, head: Any) -> None:
        self.model, self.head, self.calls = model, head, 0

    def __call__(self, input: Any) -> Any:
        x, head, trains = input, self.head, torch.is_grad_enabled()
        is_ours = not torch.compiler.is_compiling() and (_logits.IS_IN_MODEL.get() or not trains)
        if not is_ours or not _modules.is_served(x) or x.dim() < 2:
            return type(head).forward(head, x)
        weight = head.quantized() if type(head) is CompressedLinear else head.weight
        autocast, options = modes.autocast_type(x.device), _modules.options_of(self.model, x)
        tensors = [part for part in (weight, head.bias) if isinstance(part, torch.Tensor)]
        fits = all(modes.is_plain(y) and y.device == x.device and (autocast or y.dtype is x.dtype) for y in tensors)
        if (
            not fits
            or x.shape[-1] != weight.shape[1]
            or (trains and _COPIES_OF_LOGITS * x.shape[:-1].numel() < x.shape[-1])
        ):
            return type(head).forward(head, x)
        if trains:
            return _logits.deferred(x, weight, head.bias, autocast or x.dtype, options)
        return linear(x, weight, head.bias, **options)


def forward(model: Any, *arguments: Any, **keywords: Any) -> Any:
    own = _modules.own_class(model).forward
    if torch.compiler.is_compiling() or obstacle(head := model.lm_head):
        return own(model, *arguments, **keywords)
    with _lock:
        stand_in = vars(head).setdefault("forward", _HeadForward(model, head))
        stand_in.calls += 1
    token = _logits.IS_IN_MODEL.set(model.training and keywords.get("labels") is not None)
    try:
        return own(model, *arguments, **keywords)
    finally:
        _logits.IS_IN_MODEL.reset(token)
        with _lock:
            stand_in.calls -= 1
            if not stand_in.calls and vars(head).get("forward") is stand_in:
                del vars(head)["forward"]
