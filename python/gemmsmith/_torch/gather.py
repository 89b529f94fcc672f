"""The rows that `gather` picks, and their sums back at the source. Each is the other's derivative."""

from typing import Any

import torch

from gemmsmith._torch.shapes import Size, is_zero


def _in_range(indices: torch.Tensor, count: Size) -> torch.Tensor:
    return indices.ge(0) & indices.lt(count)


def sorted_targets(indices: torch.Tensor, count: Size) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices in rising order, with `count` for any that is out of range, and where each came from."""
    targets, order = torch.where(_in_range(indices, count), indices, count).long().sort(stable=True)
    return targets, order


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(indices)
        ctx.count = count = source.shape[-2]
        if is_zero(count):
            return source.new_zeros((*source.shape[:-2], indices.shape[0], source.shape[-1]))
        is_valid = _in_range(indices, count)
        return source.index_select(-2, indices * is_valid).masked_fill_(~is_valid.unsqueeze(-1), 0)

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor, None]:
        return scattered(cotangent.float(), ctx.saved_tensors[0], ctx.count).to(cotangent.dtype), None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, indices: torch.Tensor, count: Size, in_order: bool) -> torch.Tensor:
        ctx.save_for_backward(indices)
        if is_zero(count) or is_zero(rows.numel()):
            return rows.new_zeros((*rows.shape[:-2], count, rows.shape[-1]))
        # `index_add` would use atomics on a GPU. After a stable sort, each sum is a run of rows in a fixed order.
        terms = rows.movedim(-2, 0)
        if not in_order:
            indices, order = sorted_targets(indices, count)
            terms = terms.index_select(0, order)
        starts = torch.searchsorted(indices, torch.arange(count + 1, device=rows.device))
        return torch.segment_reduce(terms, "sum", offsets=starts, unsafe=True).movedim(0, -2).contiguous()

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return gathered(cotangent, ctx.saved_tensors[0]), None, None, None


def gathered(source: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """`source[..., indices, :]`, with zeros for an index that is out of range."""
    return _Gather.apply(source, indices)  # type: ignore[no-any-return, no-untyped-call]


def scattered(rows: torch.Tensor, indices: torch.Tensor, count: Size) -> torch.Tensor:
    """`count` rows, each the sum of those of `rows` that have its index."""
    return _Scatter.apply(rows, indices, count, False)  # type: ignore[no-any-return, no-untyped-call]


def summed_runs(rows: torch.Tensor, targets: torch.Tensor, count: Size) -> torch.Tensor:
    """The same for rows that are already in the order of `sorted_targets`."""
    return _Scatter.apply(rows, targets, count, True)  # type: ignore[no-any-return, no-untyped-call]
