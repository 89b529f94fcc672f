"""Dense products of few rows, every number of rows, and the price of batch invariance."""

from functools import partial

import expert_peers
import timing
import torch
from eight_bit_data import Scheme, real
from eight_bit_suites import FP8_BLOCKS, FP8_ROWS, Shape
from expert_suites import MODELS, Model
from results import OURS, READING, VARIANT, Row
from torch import Tensor
from verify import verify, wrong_rows
from workloads import CUBLAS, Options, Workloads, configs, label, normal, reading, row

import gemmsmith as gs

SHAPES = [(m, n, k) for m in (1, 16, 128) for n, k in ((4096, 4096), (28672, 4096), (4096, 14336))]
FP8_SHAPES = [(1, 7168, 2048), (64, 4096, 7168), (128, 24576, 1536)]
SIDE = 4096
HEIGHTS = [1, 2, 7, 8, 9, 16, 17, 24, 32, 33, 48, 64, 96, 128, 192, 256, 320, 384, 512, 640, 777, 1024, 1300, 1536]
# One row past a multiple of 64 is where a tile wastes most.
HEIGHTS = sorted([*HEIGHTS, 2048, 3000, 4096, *range(65, SIDE, 64)])
INVARIANT_SHAPES = [*((m, SIDE, SIDE) for m in (1, 16, 128, 641, 1024, 4096)), (16, 28672, 4096), (16, 4096, 14336)]
INVARIANT_SHAPES += [(16, 512, 14336), (256, 256, 65536)]
INVARIANT_TOKENS = [1, 32, 2048]
INVARIANT_OR_NOT: dict[str, timing.Contender] = {
    OURS: lambda a, b, out: gs.matmul(a, b, out=out, batch_invariant=True),
    VARIANT: lambda a, b, out: gs.matmul(a, b, out=out),
}


def decode(_: Options, with_reading: bool = True) -> Workloads:
    for shape in SHAPES:
        yield label(shape), partial(_dense_row, shape, with_reading)


def rows(_: Options) -> Workloads:
    for m in HEIGHTS:
        yield label((m, SIDE, SIDE)), partial(_dense_row, (m, SIDE, SIDE), False)


def _checked_sets(shape: Shape, contenders: dict[str, timing.Contender]) -> list[timing.ArgumentSet]:
    m, n, k = shape
    sets = timing.rotation(lambda: (normal(m, k), normal(n, k).T, normal(m, n)), timing.rotation_bytes(m))
    a, b, out = sets[0]
    verify(contenders, sets[0], a.float() @ b.float(), out)
    return sets


def _dense_row(shape: Shape, with_reading: bool, name: str) -> Row:
    contenders: dict[str, timing.Contender] = {OURS: lambda a, b, out: gs.matmul(a, b, out=out), **CUBLAS}
    sets = _checked_sets(shape, contenders)
    a, b, out = sets[0]
    floor = {READING: reading(b.nbytes)} if with_reading else {}
    times = timing.time_briefly(contenders | floor, sets)
    return row(name, configs(gs.explain(a, b, out=out)), times, context=tuple(floor))


def decode_fp8(_: Options) -> Workloads:
    for name, scheme in {"per row": FP8_ROWS, "in blocks": FP8_BLOCKS}.items():
        for shape in FP8_SHAPES:
            yield f"{label(shape)}, {name}", partial(_fp8_row, scheme, shape)


def _fp8_row(scheme: Scheme, shape: Shape, name: str) -> Row:
    sets = timing.rotation(partial(scheme.draw, *shape), timing.rotation_bytes(shape[0]))
    a, b = scheme.operands(*sets[0])
    one = torch.ones((), device=a.values.device)

    def per_tensor(a: Tensor, _a_scales: Tensor, w: Tensor, _w_scales: Tensor) -> Tensor:
        return torch._scaled_mm(a, w.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=False)

    ours: dict[str, timing.Contender] = {OURS: lambda *tensors: gs.matmul(*scheme.operands(*tensors))}
    peer = {"torch._scaled_mm per tensor": per_tensor}
    verify(ours, sets[0], real(a) @ real(b))
    verify(peer, sets[0], a.values.float() @ b.values.float())
    times = timing.time_briefly({**ours, **peer, READING: reading(b.values.nbytes)}, sets)
    return row(name, configs(gs.explain(a, b)), times, context=(READING,))


def invariance(_: Options) -> Workloads:
    for shape in INVARIANT_SHAPES:
        yield label(shape), partial(_invariant_row, shape)
    name, model = next(iter(MODELS.items()))
    for tokens in INVARIANT_TOKENS:
        yield f"{name}, T={tokens}", partial(_invariant_layer_row, model, tokens)


def _invariant_row(shape: Shape, name: str) -> Row:
    sets = _checked_sets(shape, INVARIANT_OR_NOT)
    a, b, out = sets[0]
    config = configs(gs.explain(a, b, out=out, batch_invariant=True))
    return row(name, config, timing.time_briefly(INVARIANT_OR_NOT, sets), context=(VARIANT,))


def _invariant_layer_row(model: Model, tokens: int, name: str) -> Row:
    contenders: dict[str, timing.Contender] = {OURS: partial(gs.moe, batch_invariant=True), VARIANT: gs.moe}
    w_in, w_out = model.weights()
    sets = [(*model.inputs(model.even_ids(tokens)), w_in, w_out) for _ in range(8)]
    x, ids, weights, *_ = sets[0]
    expected = expert_peers.loop_layer(x.float(), ids, weights, w_in.float(), w_out.float())
    verify(contenders, sets[0], expected, count_wrong=wrong_rows)
    return row(name, "gs.moe", timing.time_briefly(contenders, sets), context=(VARIANT,))
