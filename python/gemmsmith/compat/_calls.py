"""What the translations of PyTorch libraries share: checks under the caller's own names, and a kernel's manners."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch
from torch import Tensor

Shape: TypeAlias = tuple[int, ...]
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def plain_kernel(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Hides a call from autograd and autocast, which fused functions follow and other libraries' kernels do not."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        # Entering either context costs microseconds, even to turn it off.
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            with torch.no_grad(), torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
                return function(*args, **kwargs)
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        with torch.no_grad():
            return function(*args, **kwargs)

    return call


def shape_of(call: str, name: str, tensor: Any) -> Shape:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{call}: '{name}' is a {type(tensor).__name__}, but must be a torch.Tensor.")
    return tuple(tensor.shape)


def require_shape(call: str, name: str, tensor: Tensor, *allowed: Shape) -> Tensor:
    shape = shape_of(call, name, tensor)
    if shape not in allowed:
        wanted = " or ".join(map(str, dict.fromkeys(allowed)))
        raise ValueError(f"{call}: '{name}' is {shape}, but these operands need it to be {wanted}.")
    return tensor


def index_count(call: str, name: str, tensor: Tensor, device: torch.device) -> int:
    """The length of a vector of offsets or indices."""
    shape = shape_of(call, name, tensor)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{call}: '{name}' is {tensor.dtype}, but must be int32 or int64. Convert it with .int().")
    if len(shape) != 1:
        raise ValueError(f"{call}: '{name}' is {shape}, but must have one axis.")
    if tensor.device != device:
        raise ValueError(f"{call}: '{name}' is on {tensor.device}, but the operands are on {device}. Move it there.")
    return shape[0]
