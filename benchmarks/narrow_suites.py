"""Dense products of 16-bit activations with 4-bit and 8-bit weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import contest
import narrow_peers
import timing
import torch
from contest import Comparison, Entrant, Outcome, by_name, copies, untimed
from narrow_data import FP8_IN_BLOCKS, INT4, INT8_BY_CHANNEL, MXFP4, NF4, NVFP4, Format, Weight, our_copy
from results import OURS, PACKED, READING, UNPACKED, VARIANT, Row
from torch import Tensor
from verify import wrong_elements, wrong_rows
from workloads import CUBLAS, Options, Workloads, configs, label, normal, reading

import gemmsmith as gs

WEIGHTS = [(4096, 4096), (28672, 4096), (4096, 14336)]  # N, K
HEIGHTS = [1, 16, 64, 256, 4096]
GRADIENT_HEIGHTS = [1024, 4096]
SETUP_WEIGHTS = [(4096, 14336)]
SWEEP_WEIGHTS = [(8192, 8192)]
SWEEP_HEIGHTS = [1, 4, 8, 9, 16, 17, 32, 33, 48, 64, 65, 96, 128, 129, 192, 256, 257, 384, 512, 640, 1024, 2048, 4096]
# Up to here a product draws too little power to need long rests.
BRIEF_ROWS = 64

MAIN_FORMATS: dict[str, Format] = {"int4": INT4, "MXFP4": MXFP4}
OTHER_FORMATS: dict[str, Format] = {
    "NVFP4": NVFP4,
    "NF4": NF4,
    "int4 with zero points": replace(INT4, has_zero_points=True),
    "int4 in groups of 32": replace(INT4, group=32),
}
EIGHT_BIT_FORMATS: dict[str, Format] = {"int8 by channel": INT8_BY_CHANNEL, "fp8 in blocks": FP8_IN_BLOCKS}
# A checkpoint for float16 activations has its scales in that type.
FLOAT16_FORMATS: dict[str, Format] = {"int4": replace(INT4, scale_dtype=torch.float16), "MXFP4": MXFP4}


@dataclass(frozen=True)
class Side:
    format: Format
    # Lays out a number of copies of the weight, and gives a function of x and of the copy's index.
    prepare: Callable[[Any, int], timing.Contender]
    most_rows: float = math.inf


FOUR_BIT_PEERS = {
    "Humming int4": Side(INT4, narrow_peers.humming),
    "Humming MXFP4": Side(MXFP4, narrow_peers.humming),
    "Machete int4": Side(INT4, narrow_peers.machete),
    "Marlin int4": Side(INT4, narrow_peers.marlin),
    "Marlin MXFP4": Side(MXFP4, narrow_peers.marlin),
    # It is for decode. With more rows it takes many times as long as the others, and only heats the card.
    "PyTorch int4": Side(INT4, narrow_peers.pytorch, most_rows=64),
}


def _ours(
    weight: Weight,
    count: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    is_packed: bool = True,
    is_gradient: bool = False,
    **options: Any,
) -> timing.Contender:
    stored = [our_copy(weight, is_packed) for _ in range(count)]
    if is_gradient:
        stored = [b.mT for b in stored]
    converted = untimed(lambda x: x.to(dtype))
    return lambda x, index, call=gs.matmul: call(converted(x), stored[index], **options)


def _our_sides(formats: Mapping[str, Format], manner: str = "", **options: Any) -> dict[str, Side]:
    return {f"{OURS} {name}{manner}": Side(kind, partial(_ours, **options)) for name, kind in formats.items()}


def _cublas_sides(kind: Format, is_gradient: bool = False) -> dict[str, Side]:
    """On the real values in bf16."""

    def prepare(product: timing.Contender, weight: Weight, count: int) -> timing.Contender:
        stored = [w if is_gradient else w.T for [w] in copies([weight.real.bfloat16()], count)]
        return lambda x, index: product(x, stored[index], None)

    return {name: Side(kind, partial(prepare, product)) for name, product in CUBLAS.items()}


@dataclass(frozen=True)
class Plan:
    """All the sides take turns at each shape, which has a row for each comparison."""

    sides: Mapping[str, Side]
    comparisons: Mapping[str, Comparison]
    weights: Sequence[tuple[int, int]]
    heights: Sequence[int]
    # Whether x multiplies the (N, K) weight itself and not its transpose.
    is_gradient: bool = False

    def workloads(self, options: Options) -> Workloads:
        for n, k in self.weights:
            layer = _Layer(self, n, k, options)
            for m in self.heights:
                measure = cache(partial(layer.measure, m))
                shape = (m, k, n) if self.is_gradient else (m, n, k)
                for name, comparison in self.comparisons.items():
                    yield f"{label(shape)}, {name}", partial(_row, measure, comparison, 2 * m * n * k)


def _row(measure: Callable[[], tuple[Outcome, dict[str, str]]], comparison: Comparison, flops: int, name: str) -> Row:
    outcome, chosen = measure()
    return outcome.row(name, comparison, chosen.get(comparison.ours, ""), flops)


class _Layer:
    """The weights of one size. Each is drawn, and laid out by each side, once for all heights."""

    def __init__(self, plan: Plan, n: int, k: int, options: Options) -> None:
        self._plan, self._options = plan, options
        self._depth, self._width = (n, k) if plan.is_gradient else (k, n)
        # The first side's weight decides how many copies rotate, and what the kernel that only reads must read.
        self._first_format = next(iter(plan.sides.values())).format
        self._weight = cache(lambda kind: kind.draw(n, k))
        self._contender = cache(self._prepare)

    def measure(self, m: int) -> tuple[Outcome, dict[str, str]]:
        """The times, and the configs of gemmsmith's sides."""
        sets = [(normal(m, self._depth), index) for index in range(self._set_count(m))]
        expected = cache(partial(self._reference, sets[0][0]))
        entrants = {
            # A peer may add partial sums in bf16, so one element's error has no tight bound.
            name: Entrant(
                partial(self._contender, name),
                partial(expected, side.format),
                wrong_elements if name.startswith(OURS) else wrong_rows,
            )
            for name, side in self._plan.sides.items()
            if m <= side.most_rows
        }
        if any(READING in comparison.context for comparison in self._plan.comparisons.values()):
            entrants[READING] = Entrant(partial(reading, self._weight(self._first_format).nbytes))
        timer = timing.time_briefly if m <= BRIEF_ROWS else partial(timing.time_on_gpu, rounds=7)
        outcome = contest.hold(entrants, sets, timer, self._options)
        ours = [name for name in outcome.times if name.startswith(OURS)]
        return outcome, {name: configs(self._contender(name)(*sets[0], call=gs.explain)) for name in ours}

    def _set_count(self, m: int) -> int:
        return timing.set_count(self._weight(self._first_format).nbytes + 2 * m * self._depth, timing.rotation_bytes(m))

    def _prepare(self, name: str) -> timing.Contender:
        side = self._plan.sides[name]
        return side.prepare(self._weight(side.format), max(map(self._set_count, self._plan.heights)))

    def _reference(self, x: Tensor, kind: Format) -> Tensor:
        real: Tensor = self._weight(kind).real
        return x.float() @ (real if self._plan.is_gradient else real.T)


def _beside_four_bit_peers(weights: Sequence[tuple[int, int]], heights: Sequence[int]) -> Plan:
    peers = by_name(*FOUR_BIT_PEERS)
    comparisons = {name: Comparison(f"{OURS} {name}", peers, by_name(READING)) for name in MAIN_FORMATS}
    return Plan(_our_sides(MAIN_FORMATS) | FOUR_BIT_PEERS, comparisons, weights, heights)


def four_bit(options: Options) -> Workloads:
    yield from _beside_four_bit_peers(WEIGHTS, HEIGHTS).workloads(options)


def four_bit_rows(options: Options) -> Workloads:
    yield from _beside_four_bit_peers(SWEEP_WEIGHTS, SWEEP_HEIGHTS).workloads(options)


def four_bit_formats(options: Options) -> Workloads:
    comparisons = {name: Comparison(f"{OURS} {name}", by_name(f"{OURS} int4")) for name in OTHER_FORMATS}
    yield from Plan(_our_sides({"int4": INT4} | OTHER_FORMATS), comparisons, WEIGHTS, HEIGHTS).workloads(options)


def four_bit_invariant(options: Options) -> Workloads:
    sides = _our_sides(MAIN_FORMATS) | _our_sides(MAIN_FORMATS, ", invariant", batch_invariant=True)
    comparisons = {
        name: Comparison(f"{OURS} {name}, invariant", context={VARIANT: f"{OURS} {name}"}) for name in MAIN_FORMATS
    }
    yield from Plan(sides, comparisons, WEIGHTS, HEIGHTS).workloads(options)


def four_bit_setups(options: Options) -> Workloads:
    manners = " with float16 activations", f" {UNPACKED}"
    sides = _our_sides(MAIN_FORMATS) | _our_sides(FLOAT16_FORMATS, manners[0], dtype=torch.float16)
    sides |= _our_sides(MAIN_FORMATS, manners[1], is_packed=False)
    comparisons = {
        name + manner: Comparison(f"{OURS} {name}{manner}", {PACKED: f"{OURS} {name}"})
        for manner in manners
        for name in MAIN_FORMATS
    }
    yield from Plan(sides, comparisons, SETUP_WEIGHTS, HEIGHTS).workloads(options)


def four_bit_gradient(options: Options) -> Workloads:
    formats: dict[str, Format] = {"int4": INT4, "NF4": NF4}
    sides = _our_sides(formats, is_gradient=True) | _cublas_sides(INT4, is_gradient=True)
    comparisons = {name: Comparison(f"{OURS} {name}", by_name(*CUBLAS)) for name in formats}
    yield from Plan(sides, comparisons, WEIGHTS, GRADIENT_HEIGHTS, is_gradient=True).workloads(options)


def narrow_8(options: Options) -> Workloads:
    sides = _our_sides(EIGHT_BIT_FORMATS) | _cublas_sides(INT8_BY_CHANNEL)
    comparisons = {name: Comparison(f"{OURS} {name}", by_name(*CUBLAS), by_name(READING)) for name in EIGHT_BIT_FORMATS}
    yield from Plan(sides, comparisons, WEIGHTS, HEIGHTS).workloads(options)
