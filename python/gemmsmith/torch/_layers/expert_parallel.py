"""`expert_parallel_moe`: an expert layer whose experts are spread over the ranks of a process group.

A slot travels to its expert's rank as a row of x, with its id and weight, and comes back as a weighted row. So the
receiver runs `gs.moe` with one expert for each row, and the sender saves nothing but indices.
"""

import operator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gemmsmith._dtypes import dtype_name
from gemmsmith._operands.protocol import tensors_of
from gemmsmith._operands.storage import needs_gradient
from gemmsmith._ops.experts import combine, moe, sort_by_expert
from gemmsmith.torch._ops.calls import autocast
from gemmsmith.torch._ops.modes import is_distributed, precision_for

_CALL = "expert_parallel_moe"


class Dispatched(NamedTuple):
    """What `expert_parallel_moe` gives."""

    y: torch.Tensor
    """(..., H)."""
    dropped: torch.Tensor
    """How many of this rank's slots were over the capacity, and added nothing: an integer on x's device."""


class _Routes(NamedTuple):
    slots: torch.Tensor
    """The slot in each row that is sent, or -1."""
    rows: torch.Tensor
    """(T, k): each slot's row, or -1."""
    sent: list[int]
    received: list[int]
    group: Any

    def exchange(self, rows: torch.Tensor, *, back: bool = False) -> torch.Tensor:
        given, taken = (self.received, self.sent) if back else (self.sent, self.received)
        result = rows.new_empty((sum(taken), *rows.shape[1:]))
        dist.all_to_all_single(result, rows.contiguous(), taken, given, group=self.group)
        return result

    def send(self, by_token: torch.Tensor) -> torch.Tensor:
        tokens = self.slots.div(max(self.rows.shape[1], 1), rounding_mode="floor")
        return self.exchange(combine(by_token, tokens.unsqueeze(1)))

    def collect(self, by_row: torch.Tensor) -> torch.Tensor:
        """The transpose of `send`."""
        return combine(self.exchange(by_row, back=True), self.rows)  # type: ignore[no-any-return]


def _routes(owners: torch.Tensor, capacity: int | None, group: Any) -> tuple[_Routes, torch.Tensor]:
    """And the number of slots that are dropped."""
    ranks = dist.get_world_size(group)
    offsets, _, slots, rows = sort_by_expert(owners, ranks)
    counts = offsets.diff()
    if capacity is None:
        received = torch.empty_like(counts)
        dist.all_to_all_single(received, counts, group=group)
        sizes = torch.stack([counts, received]).tolist()
        return _Routes(slots[: sum(sizes[0])], rows, sizes[0], sizes[1], group), counts.new_zeros((), dtype=torch.int64)
    place = rows - offsets[owners.clamp(0, ranks - 1)]
    rows = torch.where((rows >= 0) & (place < capacity), owners * capacity + place, -1)
    places = torch.arange(capacity, device=owners.device)
    sources = torch.where(places < counts.unsqueeze(1), offsets[:-1].unsqueeze(1) + places, len(slots))
    slots = torch.nn.functional.pad(slots, (0, 1), value=-1)[sources.flatten()]
    return _Routes(slots, rows, [capacity] * ranks, [capacity] * ranks, group), (counts - capacity).clamp(min=0).sum()


class _Dispatch(torch.autograd.Function):
    """One node for x and the weights, so that all ranks make their backward collectives in one order."""

    @staticmethod
    def forward(ctx: Any, routes: _Routes, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> Any:
        ctx.routes, ctx.dtype = routes, weights.dtype
        # An id travels as a float, beside its weight. An unused row is zeros, which stands for the id -1.
        labels = torch.stack([weights.flatten().float(), ids.flatten().float() + 1], 1)
        labels = routes.exchange(combine(labels, routes.slots.unsqueeze(1)))
        own_ids = labels[:, 1:].int() - 1
        ctx.mark_non_differentiable(own_ids)
        return routes.send(x), labels[:, :1].clone(), own_ids

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_rows: torch.Tensor, d_weights: torch.Tensor, _: Any) -> tuple[Any, ...]:
        routes = ctx.routes
        dx, by_row = routes.collect(d_rows), routes.exchange(d_weights, back=True)
        by_slot = combine(by_row, routes.rows.unsqueeze(-1))
        return None, dx, by_slot.squeeze(-1).to(ctx.dtype), None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, routes: _Routes, rows: torch.Tensor) -> torch.Tensor:
        ctx.routes = routes
        return routes.collect(rows)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
        return None, ctx.routes.send(dy)


def _own_experts(name: str, tensor: Any, group: Any) -> Any:
    if not is_distributed(tensor):
        return tensor
    mesh, ranks = tensor.device_mesh, dist.get_process_group_ranks(group or dist.group.WORLD)
    if mesh.ndim != 1 or not tensor.placements[0].is_shard(0) or mesh.mesh.tolist() != ranks:
        raise ValueError(
            f"{_CALL}: '{name}' is a DTensor of {tensor.placements} on {mesh}, but must be Shard(0) on the ranks of "
            f"'group', {ranks}. Pass group=mesh.get_group()."
        )
    return tensor.to_local()


def _positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{_CALL}: '{name}' is {value!r}, but must be an integer or None.")
    if value < 1:
        raise ValueError(f"{_CALL}: '{name}' is {value}, but must be at least 1.")
    return operator.index(value)


def _check(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, options: dict[str, Any]) -> None:
    if not all(isinstance(t, torch.Tensor) and not is_distributed(t) for t in (x, ids, weights)):
        raise TypeError(f"{_CALL}: 'x', 'ids' and 'weights' must be plain PyTorch tensors of this rank's own tokens.")
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{_CALL}: 'ids' is {ids.dtype}, but must be int32 or int64.")
    if min(x.dim(), ids.dim()) == 0 or ids.shape != weights.shape or ids.shape[:-1] != x.shape[:-1]:
        shapes = ", ".join(str(tuple(t.shape)) for t in (x, ids, weights))
        raise ValueError(
            f"{_CALL}: 'x', 'ids' and 'weights' are {shapes}, but must be (..., H), (..., k) and (..., k)."
        )
    if "out" in options:
        raise TypeError(f"{_CALL}: 'out' is not among its options. Copy the result.")


# Unlike `torch.compiler.disable`, it imports Dynamo only when it is called.
@torch._disable_dynamo  # type: ignore[attr-defined]
def expert_parallel_moe(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    w_in: Any,
    w_out: Any,
    *,
    group: Any = None,
    num_experts: int | None = None,
    capacity: int | None = None,
    **options: Any,
) -> Dispatched:
    """`gs.moe` over experts that are spread over the ranks of `group`. Every rank must make the call.

    With R ranks, rank r holds the r-th run of `ceil(num_experts / R)` experts, as `torch.chunk` and `Shard(0)` have it.

    Args:
        x: (..., H): this rank's own tokens, of any number.
        ids: (..., k), counted over all ranks' experts. One that is out of range is not sent, and adds nothing.
        weights: (..., k).
        w_in: This rank's experts, as `gs.moe` takes them, or a DTensor of all that is sharded by expert.
        w_out: Likewise.
        group: A process group, by default that of all ranks.
        num_experts: Of all ranks together. It is needed only if they hold unequal numbers of plain tensors.
        capacity: The rows that a rank sends to each, itself included: the same on all ranks. With it, the host never
            waits for the GPU, and of the slots for one rank the last are dropped if there are too many.
        options: Those of `gs.moe`, but `out`. Biases are this rank's too, and `precision` is as for `linear`.
    """
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError(f"{_CALL}: there is no process group. Call torch.distributed.init_process_group first.")
    _check(x, ids, weights, options)
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    if num_experts is None:
        num_experts = w_in.shape[0] * (1 if is_distributed(w_in) else ranks)
    num_experts = _positive("num_experts", num_experts)
    capacity = None if capacity is None else _positive("capacity", capacity)
    w_in, w_out = _own_experts("w_in", w_in, group), _own_experts("w_out", w_out, group)
    options = {name: _own_experts(name, value, group) for name, value in options.items()}
    share = -(-num_experts // ranks)
    own = min(max(num_experts - rank * share, 0), share)
    if w_in.shape[0] != own:
        raise ValueError(
            f"{_CALL}: 'w_in' has {w_in.shape[0]} experts, but rank {rank} of {ranks} must hold {own} of "
            f"{num_experts}. Pass this rank's chunk, and 'num_experts'."
        )

    tokens, ids, weights = (t.unsqueeze(0).flatten(0, -2) for t in (autocast(x), ids, weights))
    routes, dropped = _routes(torch.where(ids < num_experts, ids // share, -1), capacity, group)
    rows, scales, own_ids = _Dispatch.apply(routes, tokens, weights, ids % share)  # type: ignore[no-untyped-call]
    if own:
        options["precision"] = precision_for(options.get("precision"), rows)
        rows = moe(rows, own_ids, scales, w_in, w_out, **options)
    else:  # Nothing arrives, but this rank must still take part in the backward pass.
        trained = filter(needs_gradient, tensors_of(w_in, w_out, options.get("bias_in"), options.get("bias_out")))
        dtype = getattr(torch, dtype_name(options.get("out_dtype") or rows.dtype, _CALL, "out_dtype"))
        rows = (rows * sum(((tensor * 0).sum() for tensor in trained), scales)).to(dtype)
    return Dispatched(_Collect.apply(routes, rows).view(x.shape), dropped)  # type: ignore[no-untyped-call]
