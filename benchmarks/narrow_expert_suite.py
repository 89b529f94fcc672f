"""A routed layer of MXFP4 experts, beside the kernels that servers use for it."""

import statistics
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import contest
import expert_peers
import timing
from contest import Comparison, Entrant, by_name
from expert_suites import CLAMPED_PAIRS, MODELS, Model, routed_layer, routed_reference
from narrow_data import MXFP4, FourBitWeight, our_copy
from narrow_expert_peers import HummingExperts, Layer, TritonExperts, marlin
from results import OURS, READING, UNPACKED, Row
from torch import Tensor
from workloads import Options, Workloads, normal, reading

MODEL = "gpt-oss-20b"
# The tokens, and how many sets of them rotate.
BATCHES = {1: 48, 32: 9, 8192: 2}
DECODE_TOKENS = 32
# Layers take turns, so that the experts of one token are not in the L2 cache either.
LAYER_BYTES = 1_000_000_000
OURS_UNPACKED = f"{OURS} {UNPACKED}"


def _ours(is_packed: bool, weights: list[FourBitWeight], top_k: int, count: int) -> Layer:
    layers = [[our_copy(weight, is_packed) for weight in weights] for _ in range(count)]
    return lambda x, logits, index: routed_layer(x, logits, top_k, *layers[index], **CLAMPED_PAIRS)


class _Experts:
    """One layer's weights, which each contender lays out once for all batches."""

    def __init__(self, model: Model, options: Options) -> None:
        self._model, self._options = model, options
        shapes = (2 * model.inner, model.hidden), (model.hidden, model.inner)
        self._weights = [MXFP4.draw(model.experts, *shape) for shape in shapes]
        self._nbytes = sum(weight.nbytes for weight in self._weights)
        self._count = timing.set_count(self._nbytes, LAYER_BYTES)

        def once(prepare: Callable[..., Any]) -> Callable[[], Any]:
            return cache(partial(prepare, self._weights, model.top_k, self._count))

        humming, triton = once(HummingExperts), once(TritonExperts)
        self._ours = {OURS: once(partial(_ours, True)), OURS_UNPACKED: once(partial(_ours, False))}
        self._peers: dict[str, Callable[[], Layer]] = {
            "Humming, indexed": lambda: humming().indexed,
            "Humming, grouped": lambda: humming().grouped,
            "Marlin": once(marlin),
        }
        self._triton_layer = lambda choice: triton().layer(choice)

    def row(self, tokens: int, name: str) -> Row:
        model, is_decode = self._model, tokens <= DECODE_TOKENS
        sets = [(normal(tokens, model.hidden), model.logits(tokens), i % self._count) for i in range(BATCHES[tokens])]
        choices = TritonExperts.DECODE_CHOICES if is_decode else TritonExperts.CHOICES
        peers = self._peers | {choice: partial(self._triton_layer, choice) for choice in choices}
        expected = cache(partial(self._reference, *sets[0][:2]))
        entrants = {key: Entrant(contender, expected) for key, contender in (self._ours | peers).items()}
        context = {UNPACKED: OURS_UNPACKED}
        if is_decode:
            chosen = statistics.mean(len(logits.topk(model.top_k).indices.unique()) for _, logits, _ in sets)
            entrants[READING] = Entrant(partial(reading, int(chosen * self._nbytes / model.experts)))
            context |= by_name(READING)
        outcome = contest.hold(entrants, sets, timing.time_briefly if is_decode else timing.time_on_gpu, self._options)
        return outcome.row(name, Comparison(OURS, by_name(*peers), context), "gs.route + gs.moe", model.flops(tokens))

    def _reference(self, x: Tensor, logits: Tensor) -> Tensor:
        w_in, w_out = (weight.real.mT for weight in self._weights)
        return routed_reference(x, logits, self._model.top_k, w_in, w_out, expert_peers.clamped_swiglu_of_pairs)


def four_bit_experts(options: Options) -> Workloads:
    experts = cache(partial(_Experts, MODELS[MODEL], options))
    for tokens in BATCHES:
        yield f"{MODEL}, T={tokens}", partial(_row, experts, tokens)


def _row(experts: Callable[[], _Experts], tokens: int, name: str) -> Row:
    return experts().row(tokens, name)
