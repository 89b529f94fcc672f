"""Reads the nodes of Dynamo's graphs, in which one function of PyTorch's has many spellings."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensor
from torch.fx import Node

from gemmsmith.torch._compiler.nodes import FLOATS, fake

_CASTS = ("to", "float", "bfloat16", "half", "type_as", "contiguous")
_PURE = (
    *_CASTS,
    *("view", "reshape", "flatten", "unflatten", "transpose", "permute", "t", "unsqueeze", "squeeze", "expand"),
    *("getitem", "getattr", "size", "item", "pad", "cat", "chunk", "split", "long", "linear", "matmul", "rms_norm"),
    *("add", "sub", "mul", "neg", "floordiv", "pow", "square", "mean", "rsqrt", "cos", "sin", "truediv", "div", "tanh"),
)
_ACTIVATIONS = "silu", "gelu", "relu"
_NAMES = {
    function: name
    for name in (*_PURE, *_ACTIVATIONS, "cross_entropy")
    for home in (operator, torch, F, torch._C._nn)
    if callable(function := getattr(home, name, None))
} | {getattr: "getattr"}


def name_of(node: Any) -> str:
    """That of its method, or of the function above that it calls. It is empty for all else."""
    if not isinstance(node, Node) or node.kwargs.get("out") is not None:
        return ""
    return str(node.target) if node.op == "call_method" else _NAMES.get(node.target, "") * (node.op == "call_function")


def is_pure(node: Node) -> bool:
    """Whether it is known to write to no tensor, and to change no mode."""
    is_activation = name_of(node) in _ACTIVATIONS and len(node.args) == 1 and not node.kwargs.get("inplace")
    return node.op in ("placeholder", "get_attr") or name_of(node) in _PURE or is_activation


def number(argument: Any) -> float | None:
    """Its value if it is a number. Under `dynamic=True` a module's floats are symbols, and this adds a guard on one."""
    value = fake(argument)
    is_known = type(value) in (int, float) or (type(value) is torch.SymFloat and value.node.has_hint())
    return float(value) if is_known else None


def is_plain(node: Any) -> bool:
    """Whether it is a dense tensor, and no subclass or transform's wrapper."""
    value = fake(node)
    if type(value) is not FakeTensor or torch._C._functorch.is_functorch_wrapped_tensor(value):
        return False
    return value.layout is torch.strided and not value.is_nested


def arguments(node: Any, name: str, *required: str, **defaults: Any) -> list[Any] | None:
    """Its arguments in that order, if it is that call and has no others."""
    names = [*required, *defaults]
    if name_of(node) != name or len(node.args) > len(names):
        return None
    given = defaults | dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return [given[key] for key in names] if given.keys() == set(names) else None


def sides(node: Any, name: str) -> list[tuple[Any, Any]]:
    """The operands of a sum or a product, in both orders."""
    given = arguments(node, name, "input", "other")
    return [(given[0], given[1]), (given[1], given[0])] if given else []


def uncast(node: Any, taken: list[Node], narrowest: tuple[torch.dtype, ...] = ()) -> Any:
    """The tensor before any conversions that lose nothing, or that give one of those types. They go to `taken`."""
    while name_of(node) in _CASTS and is_plain(source := node.args[0]):
        before, after = fake(source), fake(node)
        is_kept = after.dtype in (before.dtype, torch.float32, *narrowest)
        if before.dtype not in FLOATS or before.device != after.device or not is_kept:
            break
        taken.append(node)
        node = source
    return node
