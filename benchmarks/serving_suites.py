"""Routed expert layers at decode."""

import statistics
from collections.abc import Callable
from functools import cache, partial

import expert_peers
import timing
from expert_suites import MODELS, Model, routed_layer, routed_layers, routed_reference
from results import AT_PEAK, OURS, READING, Row
from torch import Tensor
from verify import verify, wrong_rows
from workloads import Options, Workloads, normal, reading, row

DECODE_TOKENS = [1, 32]
ONE_TOKEN_MODELS = {
    "Qwen3-30B": MODELS["Qwen3-30B"],
    "Qwen3-Next": Model(2048, 512, 512, 10),
    "Mixtral": Model(4096, 14336, 8, 2),
}
PEAK_BYTES_PER_MICROSECOND = 3.1e6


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


def moe_one_token(_: Options) -> Workloads:
    yield from ((name, partial(_one_token_row, model)) for name, model in ONE_TOKEN_MODELS.items())


def _one_token_row(model: Model, name: str) -> Row:
    w_in, w_out = model.weights()
    sets = [(normal(1, model.hidden), model.logits(1), model.top_k, w_in, w_out) for _ in range(32)]
    verify({OURS: routed_layer}, sets[0], routed_reference(*sets[0], expert_peers.swiglu), count_wrong=wrong_rows)
    size = model.top_k * (w_in.nbytes + w_out.nbytes) // model.experts
    times = timing.time_briefly({OURS: routed_layer, READING: reading(size)}, sets)
    return row(name, "gs.route + gs.moe", times | {AT_PEAK: size / PEAK_BYTES_PER_MICROSECOND}, context=(READING,))
