"""Chooses each token's experts, and sorts the choices by expert.

Choice j of token t is the *slot* `t * n_expts_act + j`. Its place among the sorted choices is its *row*.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.compat._calls import index_count, require_shape, shape_of
from gemmsmith.compat.triton_kernels._checks import require_count
from gemmsmith.compat.triton_kernels._tables import Deferred, SlotOrder, Slots, Tiles, most_tiles, prefix_sums

__all__ = [
    "ExptData",
    "GatherIndx",
    "RoutingData",
    "ScatterIndx",
    "compute_expt_data",
    "compute_expt_data_torch",
    "routing",
]


@dataclass
class GatherIndx(Deferred):
    """`src_indx` is each row's slot, and `dst_indx` each slot's row. Either is -1 where there is none."""

    src_indx: Tensor
    dst_indx: Tensor

    _source_names: ClassVar = {"src_indx": "slot_of_row", "dst_indx": "row_of_slot"}


@dataclass
class ScatterIndx(Deferred):
    """`src_indx` is each slot's row, and `dst_indx` each row's slot. Either is -1 where there is none."""

    src_indx: Tensor
    dst_indx: Tensor

    _source_names: ClassVar = {"src_indx": "row_of_slot", "dst_indx": "slot_of_row"}


@dataclass
class ExptData(Deferred):
    """Where each expert's rows lie. The two dicts are keyed by the rows of a tile: 16, 32, 64 and 128."""

    hist: Tensor | None
    """Rows per expert."""
    token_offs_raw: Tensor | None
    """Each expert's first row, and then the number of live rows."""
    token_offs_pad: dict[int, Tensor] | None
    """The same, counted in tiles."""
    block_pid_map: dict[int, Tensor] | None
    """For each tile, 65536 times its number within its expert, plus the expert; or -1 if it is unused."""

    _source_names: ClassVar = {"hist": "counts", "token_offs_pad": "first_tiles", "block_pid_map": "owners"}


@dataclass
class RoutingData(Deferred):
    """The groups of a ragged product, and the gate weights."""

    gate_scal: Tensor | None
    """Each row's gate weight, to be passed as `gammas`."""
    expt_hist: Tensor | None
    """Rows per expert."""
    n_expts_tot: int
    n_expts_act: int
    expt_data: ExptData | None = None
    expected_tokens_per_expt: int | None = None
    """A speed hint, which is not used."""

    _source_names: ClassVar = {"expt_hist": "counts"}

    def n_blocks(self, n_rows: int, block_m: int) -> int:
        """The most tiles of `block_m` rows that any routing of `n_rows` rows can have."""
        return most_tiles(n_rows, self.n_expts_tot, block_m)


def _offsets_from(call: str, name: str, hist: Tensor, experts: int) -> Tensor:
    index_count(call, name, require_shape(call, name, hist, (experts,)), hist.device)
    return prefix_sums(hist)


def compute_expt_data(expt_hist: Tensor | None, n_expts_tot: int, n_gates: int) -> ExptData:
    """The `ExptData` of a routing that has `expt_hist` rows per expert, and at most `n_gates` in all."""
    if expt_hist is None:
        return ExptData(None, None, None, None)
    call = "compute_expt_data"
    offsets = _offsets_from(call, "expt_hist", expt_hist, require_count(call, "n_expts_tot", n_expts_tot, 1))
    tiles = Tiles(offsets, require_count(call, "n_gates", n_gates, 0))
    return ExptData._backed_by(tiles, hist=expt_hist, token_offs_raw=offsets)


compute_expt_data_torch = compute_expt_data


def offsets_of(call: str, data: RoutingData, device: torch.device) -> Tensor | None:
    """The engine's `offsets`, or None if `data` has no groups."""
    experts = require_count(call, "routing_data.n_expts_tot", data.n_expts_tot, 1)
    name = "routing_data.expt_data.token_offs_raw"
    offsets = None if data.expt_data is None else data.expt_data.token_offs_raw
    if offsets is None:
        if data.expt_hist is None:
            return None
        name = "routing_data.expt_hist"
        offsets = _offsets_from(call, name, data.expt_hist, experts)
    index_count(call, name, offsets, device)
    return require_shape(call, name, offsets, (experts + 1,))


def _live_tokens(logits: Tensor, n_rows: int | Tensor) -> Tensor:
    """A column that is True for the first `n_rows` tokens."""
    if isinstance(n_rows, Tensor):
        if (
            n_rows.numel() != 1
            or n_rows.is_floating_point()
            or n_rows.device not in (logits.device, torch.device("cpu"))
        ):
            raise ValueError(
                f"routing: 'n_rows' is {tuple(n_rows.shape)} of {n_rows.dtype} on {n_rows.device}, "
                f"but must be one integer, on the host or on {logits.device}."
            )
        n_rows = n_rows.reshape(())
    else:
        n_rows = require_count("routing", "n_rows", n_rows, 0)
    return torch.arange(logits.shape[0], device=logits.device).unsqueeze(1) < n_rows


def _given_choices(scores: Tensor, expt_indx: Tensor, top_k: int, softmax: bool) -> tuple[Tensor, Tensor]:
    """The caller's experts, and their float32 weights. An id that is no expert's takes no part in the softmax."""
    require_shape("routing", "expt_indx", expt_indx, (scores.shape[0], top_k))
    if expt_indx.dtype not in (torch.int16, torch.int32, torch.int64):
        raise TypeError(f"routing: 'expt_indx' is {expt_indx.dtype}, but must be int16, int32 or int64.")
    if expt_indx.device != scores.device:
        raise ValueError(
            f"routing: 'expt_indx' is on {expt_indx.device}, but must be with 'logits' on {scores.device}."
        )
    ids = expt_indx.long()
    inside = ids.clamp(0, scores.shape[1] - 1)
    weights = scores.gather(1, inside).float()
    if softmax:
        weights = weights.masked_fill(inside != ids, torch.finfo(torch.float32).min).softmax(1)
    return ids, weights


def routing(
    logits: Tensor,
    n_expts_act: int,
    sm_first: bool = False,
    expt_indx: Tensor | None = None,
    simulated_ep: int = 1,
    n_rows: int | Tensor | None = None,
) -> tuple[RoutingData, GatherIndx, ScatterIndx]:
    """Routes each token to its `n_expts_act` best experts, with no wait for the device.

    Args:
        logits: (T, E). The gate weights have its type, and carry its gradient.
        n_expts_act: Any number up to E. Ties go to the lower expert, and a token's slots are by ascending expert.
        sm_first: The weights come from a softmax over all experts, and not over the chosen ones.
        expt_indx: (T, n_expts_act): use these experts, in this order.
        simulated_ep: Keep only the first E / simulated_ep experts, whose weights stay as they are.
        n_rows: Drop the tokens from this one on.
    """
    call = "routing"
    shape = shape_of(call, "logits", logits)
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(f"{call}: 'logits' is {shape}, but must be (tokens, experts), with at least one expert.")
    if not logits.is_floating_point():
        raise TypeError(f"{call}: 'logits' is {logits.dtype}, but must be of a floating-point type.")
    top_k = require_count(call, "n_expts_act", n_expts_act, 1, shape[1])
    experts, rest = divmod(shape[1], require_count(call, "simulated_ep", simulated_ep, 1))
    if rest:
        raise ValueError(f"{call}: 'simulated_ep' is {simulated_ep}, but must divide the {shape[1]} experts.")

    is_live = None if n_rows is None else _live_tokens(logits, n_rows)
    # The logits of a dropped token may be anything, and a NaN would reach the gradient.
    scores = logits if is_live is None else torch.where(is_live, logits, 0)
    if sm_first:
        # Rounding to the logits' type can make ties, so it has to come before the choice.
        scores = scores.softmax(1)
    if expt_indx is None:
        ids, weights = gs.route(scores, top_k, softmax=None if sm_first else "after")
    else:
        ids, weights = _given_choices(scores, expt_indx, top_k, softmax=not sm_first)
    order = gs.sort_by_expert(ids if is_live is None else torch.where(is_live, ids, -1), experts)
    # One launch permutes the weights, rounds them, and clears the unused rows.
    gate_scal = gs.combine(weights.reshape(-1, 1), order.slots.unsqueeze(1), out_dtype=logits.dtype).squeeze(1)

    numbering: SlotOrder = "expert" if expt_indx is None else "live" if simulated_ep > 1 else "same"
    slots, tiles = Slots(order.offsets, order.tokens, order.rows, numbering), Tiles(order.offsets, shape[0] * top_k)
    expt_data = ExptData._backed_by(tiles, token_offs_raw=order.offsets)
    data = RoutingData._backed_by(
        tiles, gate_scal=gate_scal, n_expts_tot=experts, n_expts_act=top_k, expt_data=expt_data
    )
    return data, GatherIndx._backed_by(slots), ScatterIndx._backed_by(slots)
