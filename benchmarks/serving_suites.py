"""Routed expert layers at decode."""

import statistics
from collections.abc import Callable
from functools import cache, partial

import expert_peers
import timing
from expert_suites import MODELS, Model, routed_layers, routed_reference
from results import READING, Row
from torch import Tensor
from verify import verify, wrong_rows
from workloads import Options, Workloads, normal, reading, row

DECODE_TOKENS = [1, 32]


def moe_decode(options: Options) -> Workloads:
    for name, model in MODELS.items():
        weights = cache(model.weights)
        for tokens in DECODE_TOKENS:
            yield f"{name}, T={tokens}", partial(_decode_row, model, weights, tokens, options)


def _decode_row(
    model: Model, draw: Callable[[], tuple[Tensor, Tensor]], tokens: int, options: Options, name: str
) -> Row:
    layers, gated = routed_layers(expert_peers.TRITON_DECODE_CHOICES, options)
    w_in, w_out = draw()
    count = 32 if tokens == 1 else 8
    sets = [(normal(tokens, model.hidden), model.logits(tokens), model.top_k, w_in, w_out) for _ in range(count)]
    verify(layers, sets[0], routed_reference(*sets[0], gated), count_wrong=wrong_rows)
    chosen = statistics.mean(len(logits.topk(model.top_k).indices.unique()) for _, logits, *_ in sets)
    floor = reading(int(chosen * (w_in.nbytes + w_out.nbytes) / model.experts))
    return row(name, "gs.route + gs.moe", timing.time_briefly(layers | {READING: floor}, sets), context=(READING,))
