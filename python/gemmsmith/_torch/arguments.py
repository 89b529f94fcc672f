"""What every PyTorch path knows about a call's arguments. Dynamo can trace all of it."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch

from gemmsmith._concat import Concat
from gemmsmith._frameworks import as_number
from gemmsmith._mx import implied_format
from gemmsmith._options import Options
from gemmsmith._packed import Packed, unpacked
from gemmsmith._per_group import PerGroup
from gemmsmith._quantized import Block, Quantized, assembled, mapped, tensors_of
from gemmsmith._sparse import Sparse24, sparse_mapped, sparse_tensors

DTypeNames: TypeAlias = str | tuple[str | None, ...] | None


def parts_of(argument: Any) -> tuple[Any, ...]:
    """The tensors, `Quantized`s or `Sparse24`s that an operand or an input is made of, or the number that it is."""
    argument = unpacked(argument)
    if isinstance(argument, Concat):
        return tuple(argument.parts)
    return (argument.tensor,) if isinstance(argument, PerGroup) else (argument,)


def _tensors_in(part: Any) -> tuple[Any, ...]:
    if isinstance(part, Quantized):
        return tensors_of(part)
    return sparse_tensors(part) if isinstance(part, Sparse24) else (part,)


def leaves_of(*arguments: Any) -> list[Any]:
    """Likewise, with the tensors of each part in its place."""
    leaves: list[Any] = []
    for argument in arguments:
        for part in parts_of(argument):
            leaves += _tensors_in(part)
    return leaves


def values_of(part: Any) -> Any:
    """Those of a sparse part have a shape of their own."""
    return _tensors_in(part)[0]


def scales_of(part: Any) -> Any:
    """None if it has none."""
    return part.scales if isinstance(part, Quantized) else part._scales if isinstance(part, Sparse24) else None


def with_each_tensor(part: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(part, Quantized):
        return mapped(part, function, part.block)
    return sparse_mapped(part, function) if isinstance(part, Sparse24) else function(part)


def dense(part: Any) -> Any:
    """A backward product sums along the other axis, where a sparse part has no pattern."""
    return part.to_dense() if isinstance(part, Sparse24) else part


def constant_block(block: Block | None) -> list[int]:
    """Dynamo may have made the sizes symbolic."""
    return [] if block is None else [operator.index(size) for size in block]


def quantized_of(values: Any, scales: Any, block: Sequence[int], zero_point: Any) -> Quantized:
    """A `Quantized` from an operator's arguments, whose types tell its format."""
    values_type, scales_type = (str(tensor.dtype).removeprefix("torch.") for tensor in (values, scales))
    format = implied_format(values_type, scales_type) or values_type
    return assembled(values, scales, (block[0], block[1]) if block else None, zero_point, format)


def without_scales(parts: Sequence[Any]) -> tuple[list[Any], list[torch.Tensor], str]:
    """`parts` with values in place of each that has more, their other tensors, and text that says how these belong.

    The text has an entry per part: nothing, or the number of other tensors and any block, as in "1:128:128". That
    of a sparse part starts with its K and whether it is transposed, as in "4096:0/".
    """
    if not any(isinstance(part, (Quantized, Sparse24)) for part in parts):
        return list(parts), [], ""
    others: list[torch.Tensor] = []
    entries = []
    for part in parts:
        own = _tensors_in(part)[1:]
        others += own
        is_sparse = isinstance(part, Sparse24)
        sparsity = f"{operator.index(part._depth)}:{int(part._is_transposed)}/" if is_sparse else ""
        block = constant_block(part._block if is_sparse else part.block) if own else []
        entries.append(sparsity + ":".join([str(n) for n in (len(own), *block)]) if own else "")
    return [values_of(part) for part in parts], others, ",".join(entries)


def with_scales(values: Sequence[Any], others: Iterable[torch.Tensor], text: str) -> list[Any]:
    """The inverse of `without_scales`."""
    if not text:
        return list(values)
    parts, rest = [], iter(others)
    for part, entry in zip(values, text.split(","), strict=True):
        if entry:
            sparsity, _, scaling = entry.rpartition("/")
            count, *block = map(int, scaling.split(":"))
            first, second = next(rest), next(rest) if count == 2 else None
            if sparsity:
                depth, is_transposed = map(int, sparsity.split(":"))
                part = Sparse24(part, first, second, (block[0], block[1]) if block else None, depth, is_transposed == 1)
            else:
                part = quantized_of(part, first, block, second)
        parts.append(part)
    return parts


def axis_of(operand: Any) -> int:
    operand = unpacked(operand)
    return operand.axis if isinstance(operand, Concat) else -1


def joined(parts: Any, axis: int) -> Any:
    """The inverse of `parts_of` and `axis_of`."""
    return parts[0] if len(parts) == 1 else Concat(tuple(parts), axis)


def marked(inputs: Iterable[Any], per_group: Iterable[bool]) -> tuple[Any, ...]:
    """The inverse of `leaves_of`, for inputs."""
    return tuple([PerGroup(x) if grouped else x for x, grouped in zip(inputs, per_group, strict=True)])


def has_only_torch(a: Any, b: Any, inputs: tuple[Any, ...], options: Options) -> bool:
    """Whether every argument is made of PyTorch tensors and numbers, in a way that the operators can carry."""
    if isinstance(a, (Concat, Packed, PerGroup)) or isinstance(b, PerGroup):
        return False
    tensors = [*leaves_of(a, b), *[x for x in options.indices() if x is not None]]
    tensors += [x.tensor for x in inputs if isinstance(x, PerGroup)]
    return all(isinstance(x, torch.Tensor) for x in tensors) and all(
        isinstance(x, (torch.Tensor, PerGroup, torch.SymInt, torch.SymFloat)) or as_number(x) is not None
        for x in inputs
    )


def is_distributed(value: Any) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return type(value).__name__ == "DTensor"


def autocast_one(tensor: Any) -> Any:
    if isinstance(tensor, Sparse24):
        return sparse_mapped(tensor, autocast_one) if tensor._scales is None else tensor
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return tensor
    device = tensor.device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return tensor
    if device == "cuda" and tensor.requires_grad and not torch.is_grad_enabled() and not torch.compiler.is_compiling():
        tensor = torch.einsum("...", tensor)  # It gives autocast's cached copy of a weight, which decoding reuses.
    return tensor.to(torch.get_autocast_dtype(device))


def autocast(a: Any, b: Any) -> tuple[Any, Any]:
    """The operands in the types that `torch.matmul` would multiply. 8-bit ones stay as they are."""
    return autocast_one(a), joined([autocast_one(part) for part in parts_of(b)], axis_of(b))
