"""Whole expert layers: prefill, a training step, and how both grow with the work."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import expert_peers
import timing
import torch
from results import BASELINE, OURS, Row
from torch import Tensor
from verify import verify, wrong_rows
from workloads import Options, Workloads, compiled, normal, row, training_step

import gemmsmith as gs

TOKENS = 8192
POPULAR_SHARE = 0.8


@dataclass(frozen=True)
class Model:
    hidden: int
    inner: int
    experts: int
    top_k: int

    def weights(self) -> tuple[Tensor, Tensor]:
        """K-major, as checkpoints hold them. They are many times the L2 cache, so nothing needs to rotate."""
        shapes = (2 * self.inner, self.hidden), (self.hidden, self.inner)
        w_in, w_out = (normal(self.experts, *shape, scale=0.02).mT for shape in shapes)
        return w_in, w_out

    def logits(self, tokens: int) -> Tensor:
        """Each token ranks the experts at random. There are no ties, which the contenders break differently."""
        return (_shuffles(tokens, self.experts) * (-4 / self.experts)).bfloat16()

    def even_ids(self, tokens: int) -> Tensor:
        return _shuffles(tokens, self.experts)[:, : self.top_k].int().contiguous()

    def skewed_ids(self, tokens: int) -> Tensor:
        """A tenth of the experts, rounded up, get most of the slots."""
        popular = max(math.ceil(self.experts / 10), self.top_k)
        few, rest = (_shuffles(tokens, count)[:, : self.top_k] for count in (popular, self.experts - popular))
        ranks = torch.where(torch.rand(few.shape, device=few.device) < POPULAR_SHARE, few, popular + rest)
        return _shuffles(1, self.experts)[0, ranks].int()

    def inputs(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return normal(len(ids), self.hidden), ids, normal(*ids.shape, dtype=torch.float32).softmax(-1)

    def flops(self, tokens: int) -> int:
        return 6 * tokens * self.top_k * self.hidden * self.inner


MODELS = {"Qwen3-30B": Model(2048, 768, 128, 8), "gpt-oss-20b": Model(2880, 2880, 32, 4)}


def _shuffles(rows: int, count: int) -> Tensor:
    return normal(rows, count, dtype=torch.float32).argsort(-1)


def _widened(arguments: timing.ArgumentSet) -> list[Tensor]:
    return [tensor.float() if tensor.is_floating_point() else tensor for tensor in arguments]


def _with_peaks(measured: Row, contenders: dict[str, timing.Contender], arguments: timing.ArgumentSet) -> Row:
    return replace(measured, peak_bytes={name: timing.peak_bytes(run, arguments) for name, run in contenders.items()})


def moe_prefill(options: Options) -> Workloads:
    for name, model in MODELS.items():
        yield name, partial(_prefill_row, model, options)


def _clamped_swiglu(gate: Any, up: Any) -> Any:
    return gs.swiglu_oai(gate, up, limit=expert_peers.LIMIT, alpha=expert_peers.ALPHA)


CLAMPED_PAIRS: dict[str, Any] = {"activation": _clamped_swiglu, "gate_layout": "pairs"}


def routed_layer(x: Tensor, logits: Tensor, top_k: int, w_in: Any, w_out: Any, **activation: Any) -> Any:
    return gs.moe(x, *gs.route(logits, top_k), w_in, w_out, **activation)


def routed_layers(
    choices: Mapping[str, expert_peers.Constraints], options: Options
) -> tuple[dict[str, timing.Contender], Callable[[Tensor], Tensor]]:
    """Ours and the peer's, and their form of SwiGLU, which is the one that suits the peer."""
    if peers := expert_peers.triton_kernels_layers(choices):
        return {OURS: partial(routed_layer, **CLAMPED_PAIRS), **peers}, expert_peers.clamped_swiglu_of_pairs
    return {OURS: routed_layer, **compiled(expert_peers.routed_grouped_mm_layer, options)}, expert_peers.swiglu


def routed_reference(
    x: Tensor, logits: Tensor, top_k: int, w_in: Tensor, w_out: Tensor, gated: Callable[[Tensor], Tensor]
) -> Tensor:
    return expert_peers.loop_layer(x.float(), *expert_peers.route(logits, top_k), w_in.float(), w_out.float(), gated)


def _prefill_row(model: Model, options: Options, name: str) -> Row:
    contenders, gated = routed_layers(expert_peers.TRITON_CHOICES, options)
    weights = model.weights()
    sets = [(normal(TOKENS, model.hidden), model.logits(TOKENS), model.top_k, *weights) for _ in range(2)]
    verify(contenders, sets[0], routed_reference(*sets[0], gated), count_wrong=wrong_rows)
    measured = row(name, "gs.route + gs.moe", timing.time_on_gpu(contenders, sets), model.flops(TOKENS))
    return _with_peaks(measured, contenders, sets[0])


def moe_train(options: Options) -> Workloads:
    for name, model in MODELS.items():
        yield name, partial(_training_row, model, options)


def _training_row(model: Model, options: Options, name: str) -> Row:
    layers = {OURS: gs.moe, **compiled(expert_peers.grouped_mm_layer, options)}
    steps: dict[str, timing.Contender] = {key: training_step(layer) for key, layer in layers.items()}
    arguments = normal(TOKENS, model.hidden), *model.inputs(model.even_ids(TOKENS)), *model.weights()
    verify(steps, arguments, training_step(expert_peers.loop_layer)(*_widened(arguments)), count_wrong=wrong_rows)
    measured = row(name, "gs.moe", timing.time_eagerly(steps, arguments), 3 * model.flops(TOKENS))
    return _with_peaks(measured, steps, arguments)


def moe_scaling(_: Options) -> Workloads:
    for name, model in MODELS.items():
        for mode in ("forward", "training"):
            measure = partial(_scaling_row, model, mode == "training")
            yield f"{name}, {mode}, skewed", partial(measure, model.skewed_ids, 1)
            yield f"{name}, {mode}, ten times the tokens", partial(measure, model.even_ids, 10)


def _scaling_row(model: Model, trains: bool, draw_ids: Any, work: int, name: str) -> Row:
    ours, loop = (training_step(layer) if trains else layer for layer in (gs.moe, expert_peers.loop_layer))
    weights = model.weights()
    arguments = {
        key: (*([normal(len(ids), model.hidden)] if trains else []), *model.inputs(ids), *weights)
        for key, ids in {OURS: draw_ids(work * TOKENS), BASELINE: model.even_ids(TOKENS)}.items()
    }
    for key, given in arguments.items():
        verify({key: ours}, given, loop(*_widened(given)), count_wrong=wrong_rows)

    def repeat(key: str, count: int) -> None:
        for _ in range(count):
            ours(*arguments[key])

    # The baseline repeats until it has done as much work, so that the card throttles alike under both.
    times = timing.time_on_gpu(
        {OURS: partial(repeat, OURS, 1), BASELINE: partial(repeat, BASELINE, work)}, [()], rounds=5
    )
    times[BASELINE] /= work
    measured = row(name, "gs.moe", times, (3 if trains else 1) * model.flops(work * TOKENS), (BASELINE,))
    return replace(measured, peak_bytes={key: timing.peak_bytes(ours, x) for key, x in arguments.items()}, work=work)
