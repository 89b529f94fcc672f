"""What the PyTorch side of every call that is no product needs. Dynamo can trace it."""

from collections.abc import Sequence
from typing import Any

import torch

from gemmsmith._torch import autograd, operators
from gemmsmith._torch.shapes import type_name


def takes_operator(name: str, tensors: Sequence[Any], out: Any = None) -> bool:
    """Whether a call's tensors are all PyTorch's. It refuses what PyTorch could not follow."""
    if not torch.compiler.is_dynamo_compiling():
        operators.refuse_jit(name)
        autograd.refuse_tangents(name, (*tensors, out))
    if out is not None:
        autograd.refuse_out(name, tensors, out)
    return all(isinstance(x, torch.Tensor) for x in (*tensors, out) if x is not None) and tensors[0] is not None


def computed(name: str, result: Any) -> Any:
    """The engine's result for a call with other frameworks' tensors in it."""
    if result is None:
        raise TypeError(
            f"{name}: an argument requires grad, so all the others must be PyTorch tensors. "
            "Convert them with torch.from_dlpack, or make the call under torch.no_grad()."
        )
    return result


def dtype_for(name: str, out: torch.Tensor | None, dtype: str | None) -> str | None:
    if out is not None and dtype not in (None, type_name(out)):
        raise TypeError(f"{name}: 'out' is {type_name(out)}, but 'out_dtype' asks for {dtype}. Leave 'out_dtype' out.")
    return dtype if out is None else type_name(out)


def stored(name: str, result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """In a graph, `out` gets a copy."""
    if out is not None and out.shape != result.shape:
        raise ValueError(f"{name}: 'out' is {out.shape}, but the result is {result.shape}. Pass that shape.")
    return result if out is None else out.copy_(result)
