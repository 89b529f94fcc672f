"""Quantizing has no derivative, and a backward pass that needs one must not go on without it. Dynamo can trace this.

So a `Quantized` that was made from tensors that require grad has *origins*. What is computed from it is tied to a
scalar for each, whose backward step raises. A forward pass alone works as ever.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith._operands.protocol import Composite, tensors_of
from gemmsmith._operands.storage import needs_gradient
from gemmsmith.torch._ops.operators import LIBRARY, define


def _origins(arguments: Sequence[Any]) -> list[Any]:
    return [origin for x in arguments if isinstance(x, Composite) for origin in x._origins()]


def _held(source: torch.Tensor) -> Any:
    """A weight is held weakly, so that it can be freed or frozen. An activation is held by its place in the graph."""
    if not torch.compiler.is_dynamo_compiling():
        base = source if source._base is None else source._base
        if base.is_leaf and base.requires_grad:
            return weakref.ref(base)
    return torch.ops.gemmsmith.origin.default(source)


def origins_for(arguments: Sequence[Any]) -> tuple[Any, ...] | None:
    """Those of a `Quantized` that is computed from `arguments`."""
    if not torch.is_grad_enabled():
        return None
    sources = [x for x in tensors_of(*arguments) if needs_gradient(x)] + _origins(arguments)
    return tuple([_held(x) for x in sources]) or None


def tied(name: str, compute: Callable[[], tuple[Any, ...]], arguments: Sequence[Any], out: Any) -> tuple[Any, ...]:
    """The results of `compute`, tied to the origins of the call's `arguments`."""
    origins = _origins(arguments)
    if origins and out is not None:
        raise RuntimeError(
            f"{name}: an argument was quantized from a tensor that requires grad, but a call with 'out' cannot be "
            "differentiated. Quantize its .detach(), or make the call under torch.no_grad()."
        )
    result = compute()
    for source in origins:
        origin = torch.ops.gemmsmith.origin.default(source)
        result = tuple([_tie(y, origin) for y in result])
    return result


def _tie(y: torch.Tensor, origin: torch.Tensor) -> Any:
    return torch.ops.gemmsmith.tied.default(y, origin) if y.is_floating_point() and y.itemsize > 1 else y


def _origin(x: torch.Tensor) -> torch.Tensor:
    return x.new_zeros((), dtype=torch.float32, device="cpu")


def _tied(y: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return y.clone()


def _zeros(_: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


def _refuse(is_reached: torch.Tensor, *like: Any) -> torch.Tensor:
    if is_reached:  # A compiled graph sends zeros to an output that nothing has read.
        raise RuntimeError(
            "quantize: the backward pass has reached a tensor that was quantized from one that requires grad, but "
            "quantizing has no derivative. To freeze that tensor, quantize its .detach(). To train it, round with "
            "gs.cast inside gs.fuse, which passes its gradient on."
        )
    return _zeros(is_reached, *like)


def _save_like(ctx: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
    ctx.like = inputs[0].shape, inputs[0].dtype, inputs[0].device


define("no_gradient(Tensor is_reached, SymInt[] shape, ScalarType dtype, Device device) -> Tensor", _refuse, _zeros)
torch.library.register_autograd(
    define("origin(Tensor x) -> Tensor", _origin, _origin),
    lambda ctx, is_reached: torch.ops.gemmsmith.no_gradient.default(is_reached, *ctx.like),
    setup_context=_save_like,
    lib=LIBRARY,
)
torch.library.register_autograd(
    define("tied(Tensor y, Tensor origin) -> Tensor", _tied, _tied),
    lambda _, dy: (dy, dy.ne(0).any().to("cpu", torch.float32)),
    lib=LIBRARY,
)
