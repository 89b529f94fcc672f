"""What every PyTorch path knows about a call's arguments. Dynamo can trace all of it."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import torch

from gemmsmith._concat import Concat
from gemmsmith._frameworks import as_number
from gemmsmith._options import Options
from gemmsmith._per_group import PerGroup

DTypeNames: TypeAlias = str | tuple[str | None, ...] | None


def parts_of(argument: Any) -> tuple[Any, ...]:
    """The tensors that an operand or an input is made of, or the number that it is."""
    if isinstance(argument, Concat):
        return tuple(argument.parts)
    return (argument.tensor,) if isinstance(argument, PerGroup) else (argument,)


def leaves_of(*arguments: Any) -> list[Any]:
    return [part for argument in arguments for part in parts_of(argument)]


def axis_of(operand: Any) -> int:
    return operand.axis if isinstance(operand, Concat) else -1


def joined(parts: Any, axis: int) -> Any:
    """The inverse of `parts_of` and `axis_of`."""
    return parts[0] if len(parts) == 1 else Concat(tuple(parts), axis)


def marked(inputs: Iterable[Any], per_group: Iterable[bool]) -> tuple[Any, ...]:
    """The inverse of `leaves_of`, for inputs."""
    return tuple([PerGroup(x) if grouped else x for x, grouped in zip(inputs, per_group, strict=True)])


def has_only_torch(a: Any, b: Any, inputs: tuple[Any, ...], options: Options) -> bool:
    """Whether every argument is made of PyTorch tensors and numbers, in a way that the operators can carry."""
    tensors = [a, *(b.parts if isinstance(b, Concat) else [b]), *[x for x in options.indices() if x is not None]]
    tensors += [x.tensor for x in inputs if isinstance(x, PerGroup)]
    return all(isinstance(x, torch.Tensor) for x in tensors) and all(
        isinstance(x, (torch.Tensor, PerGroup, torch.SymInt, torch.SymFloat)) or as_number(x) is not None
        for x in inputs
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
