"""A kernel that sums each token's rows under their routing weights, for a peer that leaves this to its caller."""

import triton
from torch import Tensor
from triton import language

WARPS = 16  # As vLLM launches its own on an H100.


def _sum(
    rows: language.tensor,
    weights: language.tensor,
    out: language.tensor,
    top_k: language.constexpr,
    width: language.constexpr,
    lanes: language.constexpr,
) -> None:
    token, columns = language.program_id(0).to(language.int64), language.arange(0, lanes)
    total = language.zeros((lanes,), language.float32)
    for choice in language.static_range(top_k):
        slot = token * top_k + choice
        row = language.load(rows + slot * width + columns, mask=columns < width, other=0.0)
        total += row.to(language.float32) * language.load(weights + slot)
    language.store(out + token * width + columns, total.to(out.dtype.element_ty), mask=columns < width)


_kernel = triton.jit(_sum)


def weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    """`rows` are (tokens · top_k, width), and `weights` (tokens, top_k)."""
    (tokens, top_k), width = weights.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    _kernel[(tokens,)](rows, weights, out, top_k, width, triton.next_power_of_2(width), num_warps=WARPS)
    return out
