"""A routed layer of MXFP4 experts by Humming, Marlin and triton_kernels, from the logits to the sum.

Each peer lays out `count` copies of the two weights in its own way, and gives a function of x, the logits and the
copy's index. Humming's and Marlin's layers are made of the launches that vLLM makes for them.
"""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import expert_peers
import torch
from contest import copies, untimed
from expert_peers import ALPHA, LIMIT
from narrow_data import FourBitWeight
from narrow_peers import (
    K_MULTIPLE,
    N_MULTIPLE,
    VLLM_TYPES,
    HummingWeight,
    marlin_layout,
    marlin_locks,
    marlin_scales,
    vllm_operators,
)
from torch import Tensor
from torch.nn import functional

Layer = Callable[[Tensor, Tensor, int], Tensor]

# In CUDA, of Humming's gate `a` and its `b`.
CLAMPED_SWIGLU = f"""[](float gate, float up) {{
    float decay;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(gate * {-ALPHA / math.log(2)}f));
    return __fdividef(gate, 1.f + decay) * (up + 1.f);
}}(fminf(a, {LIMIT}f), fminf(fmaxf(b, -{LIMIT}f), {LIMIT}f))"""


def _route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    dtypes = torch.float32, torch.int32, torch.int32
    weights, ids, unused = (logits.new_empty(len(logits), top_k, dtype=dtype) for dtype in dtypes)
    vllm_operators("_moe_C").topk_softmax(weights, ids, unused, logits, True, None, None)
    return ids, weights


def _tiles(ids: Tensor, experts: int, height: int) -> list[Tensor]:
    """The slots in order of their experts and padded to whole tiles, each tile's expert, and the padded length."""
    slots = ids.numel() + experts * (height - 1)
    if ids.numel() < experts:
        slots = min(slots, ids.numel() * height)
    tables = [ids.new_empty(length) for length in (slots, -(-slots // height), 1)]
    vllm_operators("_moe_C").moe_align_block_size(ids, experts, height, *tables, None, None)
    return tables


def _marlin_stack(weight: FourBitWeight, n: int, k: int) -> tuple[Tensor, Tensor]:
    rows, columns = n - weight.shape[0], k - weight.shape[1]
    values = functional.pad(weight.values, (0, columns // 2, 0, rows))
    scales = functional.pad(weight.scales, (0, columns // weight.group, 0, rows), value=127)
    packed, permuted = zip(*map(marlin_layout, values, scales), strict=True)
    return torch.stack(packed), torch.stack(permuted)


def marlin(weights: Sequence[FourBitWeight], top_k: int, count: int) -> Layer:
    """It needs both sizes padded. Padding x is not timed."""
    w_in, w_out = weights
    experts, width = len(w_in.values), w_out.shape[0]
    hidden, inner = -(-width // N_MULTIPLE) * N_MULTIPLE, -(-w_out.shape[1] // K_MULTIPLE) * K_MULTIPLE
    ups, downs = (
        [(w, marlin_scales(scales)) for w, scales in copies(stack, count)]
        for stack in (_marlin_stack(w_in, 2 * inner, hidden), _marlin_stack(w_out, hidden, inner))
    )
    operators, locks = vllm_operators("_moe_C"), marlin_locks(w_in.values.device)
    padded = untimed(lambda x: functional.pad(x, (0, hidden - width)))

    def layer(x: Tensor, logits: Tensor, index: int) -> Tensor:
        slots = len(x) * top_k
        height = next((height for height in (8, 16, 32, 48) if slots / experts < 0.9 * height), 64)
        ids, gates = _route(logits, top_k)
        tiles = _tiles(ids, experts, height)

        def product(a: Tensor, stored: tuple[Tensor, Tensor], n: int, is_down: bool) -> Any:
            operands = a, a.new_empty(slots, n), stored[0], None, stored[1], None, None, locks
            routing = *tiles, gates, height, 1 if is_down else top_k, is_down
            # The flags of the dense kernel, and its own choice of threads and blocks.
            options = False, True, False, -1, -1, -1
            sizes = len(a), n, a.shape[1]
            return operators.moe_wna16_marlin_gemm(*operands, *routing, VLLM_TYPES["mxfp4"], *sizes, *options)

        h, y = x.new_empty(slots, inner), x.new_empty(len(x), hidden)
        vllm_operators().swigluoai_and_mul(h, product(padded(x), ups[index], 2 * inner, False), ALPHA, LIMIT)
        operators.moe_sum(product(h, downs[index], hidden, True).view(len(x), top_k, hidden), y, None, None)
        return y[:, :width]

    return layer


class HummingExperts:
    """Its indexed kernels gather rows as they load. Its grouped ones take rows that vLLM has sorted."""

    def __init__(self, weights: Sequence[FourBitWeight], top_k: int, count: int) -> None:
        up, down = (HummingWeight(weight, count) for weight in weights)
        self._up, self._down = cache(up.kernel), cache(down.kernel)
        self._experts, self._top_k, self._inner = len(weights[0].values), top_k, weights[1].shape[1]
        self._process = partial(importlib.import_module("humming.forward").may_process_input, down.config)
        self._sum = importlib.import_module("weighted_sum").weighted_sum  # It needs Triton.
        self._numbers = cache(partial(torch.arange, dtype=torch.int32, device=weights[0].values.device))

    def indexed(self, x: Tensor, logits: Tensor, index: int) -> Any:
        slots = len(x) * self._top_k
        (up, up_height), (down, down_height) = self._up(slots, "indexed"), self._down(slots, "indexed")
        ids, gates = _route(logits, self._top_k)
        names = "sorted_ids", "expert_ids", "num_tokens_padded"
        tiles = {
            height: dict(zip(names, _tiles(ids, self._experts, height), strict=True))
            for height in {up_height, down_height}
        }
        up, down = partial(up, top_k=self._top_k, **tiles[up_height]), partial(down, top_k=1, **tiles[down_height])
        return self._sum(self._products(x, slots, up, down, index), gates)

    def grouped(self, x: Tensor, logits: Tensor, index: int) -> Tensor:
        operators, experts, top_k = vllm_operators("_moe_C"), self._experts, self._top_k
        ids, gates = _route(logits, top_k)
        slots = ids.numel()
        rows, offsets = x.new_empty(slots, x.shape[1]), ids.new_empty(experts + 1, dtype=torch.int64)
        numbers, places, sources = self._numbers(slots).view_as(ids), torch.empty_like(ids), ids.new_empty(slots)
        operators.moe_permute(x, ids, numbers, None, experts, experts, top_k, rows, offsets, places, sources)
        up, down = (partial(w(slots, "grouped_contiguous")[0], expert_layout=offsets) for w in (self._up, self._down))
        results, y = self._products(rows, slots, up, down, index), torch.empty_like(x)
        operators.moe_unpermute(results.view(len(x), top_k, -1), gates, places.flatten(), offsets, top_k, y)
        return y

    def _products(self, x: Tensor, slots: int, up: Callable[..., Any], down: Callable[..., Any], index: int) -> Any:
        z = up(index, inputs=x, outputs=x.new_empty(slots, 2 * self._inner), valid_shape_m=slots)
        h = x.new_empty(slots, self._inner)
        self._process(z, outputs=h, activation_type="binary_interleaved", activation_impl=CLAMPED_SWIGLU)
        return down(index, inputs=h, outputs=x.new_empty(slots, x.shape[1]), valid_shape_m=slots)


class TritonExperts:
    """Its persistent kernel takes no MXFP4 on Hopper, so that is no choice here."""

    CHOICES: Mapping[str, expert_peers.Constraints] = {"triton_kernels": {}}
    DECODE_CHOICES: Mapping[str, expert_peers.Constraints] = {**CHOICES, **expert_peers.TRITON_UNSPLIT}

    def __init__(self, weights: Sequence[FourBitWeight], top_k: int, count: int) -> None:
        self._layers = expert_peers.triton_kernels_layers(self.DECODE_CHOICES)
        if not self._layers:
            raise ModuleNotFoundError(name="triton_kernels")
        self._top_k = top_k
        self._stored = [[expert_peers.triton_mxfp4(w.values, w.scales) for w in weights] for _ in range(count)]

    def layer(self, choice: str) -> Layer:
        return lambda x, logits, index: self._layers[choice](x, logits, self._top_k, *self._stored[index])
