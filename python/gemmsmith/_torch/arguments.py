"""What every PyTorch path knows about a call's arguments. Dynamo can trace all of it."""

from typing import Any, NamedTuple, TypeAlias

import torch

from gemmsmith._concat import Concat
from gemmsmith._frameworks import as_number

DTypeNames: TypeAlias = str | tuple[str | None, ...] | None


class Settings(NamedTuple):
    precision: str = "default"
    max_sms: int | None = None
    config: str | None = None


DEFAULTS = Settings()


def parts_of(operand: Any) -> tuple[Any, ...]:
    return tuple(operand.parts) if isinstance(operand, Concat) else (operand,)


def axis_of(operand: Any) -> int:
    return operand.axis if isinstance(operand, Concat) else -1


def joined(parts: Any, axis: int) -> Any:
    """The inverse of `parts_of` and `axis_of`."""
    return parts[0] if len(parts) == 1 else Concat(tuple(parts), axis)


def has_only_torch(a: Any, b: Any, inputs: tuple[Any, ...]) -> bool:
    return all(isinstance(operand, torch.Tensor) for operand in (a, *parts_of(b))) and all(
        isinstance(x, (torch.Tensor, torch.SymInt, torch.SymFloat)) or as_number(x) is not None for x in inputs
    )


def needs_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()


def autocast_one(tensor: Any) -> Any:
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return tensor
    device = tensor.device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return tensor
    return tensor.to(torch.get_autocast_dtype(device))


def autocast(a: Any, b: Any) -> tuple[Any, Any]:
    """The operands in the types that `torch.matmul` would multiply."""
    return autocast_one(a), joined([autocast_one(part) for part in parts_of(b)], axis_of(b))
