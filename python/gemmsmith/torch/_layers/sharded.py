"""`linear` and `mlp` on DTensor weights. Each rank runs the fused call on its own shards."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from gemmsmith._epilogue.activations import Activation, is_gated
from gemmsmith.torch._layers.common import activated

_WHOLE = Replicate()


def _splits(placement: Placement, axis: int) -> bool:
    """Whether it is a plain shard. Any other kind is gathered."""
    return type(placement) is Shard and placement.dim == axis


def _splits_rows(placement: Placement, tensor: Any) -> bool:
    return any(_splits(placement, axis) for axis in range(tensor.dim() - 1))


def _with_rows_of(x: DTensor, local: torch.Tensor, columns: int, placements: Sequence[Placement]) -> DTensor:
    """This rank's part of a result, whose whole has x's rows."""
    like = torch.empty((*x.shape[:-1], columns), device="meta")
    return DTensor.from_local(local, x.device_mesh, placements, shape=like.shape, stride=like.stride())


def refuse_main_grad(name: str, main_grad: bool) -> None:
    if main_grad:
        raise ValueError(
            f"{name}: 'main_grad' is True, but DTensor weights get their gradients in .grad. Leave it out."
        )


class _Call:
    """What each axis of the mesh divides: "rows" of x, the "outputs" or "inputs" of the weight, or "nothing"."""

    def __init__(self, name: str, x: Any, weight: Any, divides: Callable[[Placement], str | None]) -> None:
        if not isinstance(weight, DTensor):
            raise TypeError(f"{name}: some arguments are DTensors, but a weight is not. Distribute all, or none.")
        self.name, self.mesh, self.is_plain = name, weight.device_mesh, not isinstance(x, DTensor)
        self.x = self.distributed(x)
        self.kinds = []
        for own, given in zip(weight.placements, self.x.placements, strict=True):
            self.kinds.append(divides(own) or ("rows" if _splits_rows(given, x) else "nothing"))

    def distributed(self, tensor: Any) -> DTensor:
        """A plain tensor counts as the same on all ranks."""
        if not isinstance(tensor, DTensor):
            return DTensor.from_local(tensor, self.mesh, [_WHOLE] * self.mesh.ndim, run_check=False)
        if tensor.device_mesh != self.mesh:
            raise ValueError(
                f"{self.name}: its DTensors are on {tensor.device_mesh} and {self.mesh}, but need one mesh."
            )
        return tensor

    def _placements(self, by_kind: dict[str, Placement | None]) -> list[Placement]:
        """None stands for x's own."""
        chosen = [by_kind.get(kind, _WHOLE) for kind in self.kinds]
        return [own if new is None else new for own, new in zip(self.x.placements, chosen, strict=True)]

    def local(self, tensor: Any, **by_kind: Placement | None) -> Any:
        """This rank's part. Where the work is divided and the tensor is not, its gradient is a partial sum."""
        if tensor is None:
            return None
        placements = self._placements(by_kind)
        pairs = zip(self.kinds, placements, strict=True)
        gradients = [Partial() if kind != "nothing" and own.is_replicate() else own for kind, own in pairs]
        return self.distributed(tensor).redistribute(placements=placements).to_local(grad_placements=gradients)

    def result(self, local: torch.Tensor, columns: int, **by_kind: Placement | None) -> Any:
        return _with_rows_of(self.x, local, columns, self._placements({"rows": None, **by_kind}))

    def returned(self, y: DTensor) -> torch.Tensor:
        """A plain x gets the whole result."""
        return y.full_tensor() if self.is_plain else y


def _activated(z: DTensor, activation: Activation, gated: bool) -> DTensor:
    """A pass of its own, on whole rows."""
    rows = [own if _splits_rows(own, z) else _WHOLE for own in z.placements]
    local = z.redistribute(placements=rows).to_local()
    return _with_rows_of(z, activated("linear", [local], activation), z.shape[-1] // (1 + gated), rows)


def linear(local_linear: Callable[..., Any], x: Any, weight: Any, bias: Any, activation: Activation | None) -> Any:
    call = _Call(
        "linear", x, weight, lambda own: "outputs" if _splits(own, 0) else "inputs" if _splits(own, 1) else None
    )
    last = Shard(x.dim() - 1)
    is_partial = "inputs" in call.kinds
    gated = activation is not None and is_gated(activation)
    is_fused = not is_partial and not (gated and "outputs" in call.kinds)
    local = local_linear(
        call.local(call.x, rows=None, inputs=last),
        call.local(weight, outputs=Shard(0), inputs=Shard(1)),
        None if is_partial else call.local(bias, outputs=Shard(0)),
        activation=activation if is_fused else None,
    )
    y = call.result(local, weight.shape[0] // (1 + (gated and is_fused)), outputs=last, inputs=Partial())
    if is_partial and bias is not None:
        y = y + call.distributed(bias).to(y.dtype)
    return call.returned(y if is_fused or activation is None else _activated(y, activation, gated))


def mlp(
    local_mlp: Callable[..., Any], x: Any, weights: Sequence[Any], biases: Sequence[Any], activation: Activation
) -> Any:
    gate, up, down = weights
    # Shards of one matrix with both gate and up would part the two.
    is_packed = gate is None and is_gated(activation)
    call = _Call("mlp", x, up, lambda own: "outputs" if _splits(own, 0) and not is_packed else None)
    local = local_mlp(
        call.local(call.x, rows=None),
        call.local(gate, outputs=Shard(0)),
        call.local(up, outputs=Shard(0)),
        call.local(down, outputs=Shard(1)),
        activation=activation,
        gate_bias=call.local(biases[0], outputs=Shard(0)),
        up_bias=call.local(biases[1], outputs=Shard(0)),
    )
    y = call.result(local, down.shape[0], outputs=Partial())
    return call.returned(y if biases[2] is None else y + call.distributed(biases[2]).to(y.dtype))
