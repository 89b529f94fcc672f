"""Dense products of any shape: drawn from real models, with odd widths, and under sustained load."""

import itertools
from functools import partial

import timing
import torch
from results import ALIGNED, OURS, Row
from shapes import Shape, draw_shapes
from torch import Tensor
from verify import verify
from workloads import CUBLAS, Options, Workloads, configs, normal, row

import gemmsmith as gs

COUNT = 300
# Each was once slower than cuBLAS.
HARD_SHAPES = [
    Shape(768, 768, 8192, "mn"),
    Shape(1024, 1024, 16384, "mn"),
    Shape(1280, 1024, 8192),
    Shape(1536, 2880, 4096),
    Shape(3, 5120, 5120),
    Shape(197, 197, 64, batch=384),
]
ODD_SHAPES = [Shape(8192, 50257, 768), Shape(2048, 30522, 768), Shape(4096, 32003, 4096), Shape(5000, 1001, 512)]
SUSTAINED_SHAPES = [Shape(8192, 8192, 8192), Shape(8192, 14336, 4096)]


def tensors_of(shape: Shape, dtype: torch.dtype = torch.bfloat16) -> tuple[Tensor, Tensor, Tensor]:
    """a, b and the output."""
    m, n, k, majors, count = shape
    draw = partial(normal, *[count] * (count > 1), dtype=dtype)
    return (
        draw(m, k) if majors[0] == "k" else draw(k, m).mT,
        draw(n, k).mT if majors[1] == "k" else draw(k, n),
        draw(m, n),
    )


def ours(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    return gs.matmul(a, b, out=out)  # type: ignore[no-any-return]


def checked_sets(shape: Shape, contenders: dict[str, timing.Contender]) -> list[timing.ArgumentSet]:
    sets = timing.rotation(partial(tensors_of, shape), timing.rotation_bytes(shape.m * shape.batch))
    a, b, out = sets[0]
    verify(contenders, sets[0], a.float() @ b.float(), out)
    return sets


def shapes(options: Options) -> Workloads:
    drawn = (shape for shape in draw_shapes(options.seed) if shape not in HARD_SHAPES)
    for shape in (*HARD_SHAPES, *itertools.islice(drawn, COUNT - len(HARD_SHAPES))):
        yield shape.name(), partial(_row, shape, timing.time_briefly)


def sustained(_: Options) -> Workloads:
    for shape in SUSTAINED_SHAPES:
        yield shape.name(), partial(_row, shape, timing.time_sustained)


def _row(shape: Shape, time: timing.Timer, name: str) -> Row:
    contenders: dict[str, timing.Contender] = {OURS: ours, **CUBLAS}
    sets = checked_sets(shape, contenders)
    a, b, out = sets[0]
    flops = 2 * shape.batch * shape.m * shape.n * shape.k
    return row(name, configs(gs.explain(a, b, out=out)), time(contenders, sets), flops)


def odd_of_aligned(_: Options) -> Workloads:
    for shape in ODD_SHAPES:
        yield shape.name(), partial(_odd_row, shape)


def _odd_row(shape: Shape, name: str) -> Row:
    odd, aligned = (checked_sets(x, {OURS: ours}) for x in (shape, shape._replace(n=-(-shape.n // 64) * 64)))
    sets = [(*first, *second) for first, second in zip(odd, aligned, strict=False)]
    contenders: dict[str, timing.Contender] = {
        OURS: lambda *tensors: ours(*tensors[:3]),
        ALIGNED: lambda *tensors: ours(*tensors[3:]),
        "cuBLAS": lambda *tensors: CUBLAS["cuBLAS"](*tensors[:3]),
    }
    a, b, out = odd[0]
    times = timing.time_on_gpu(contenders, sets, rounds=5)
    return row(name, configs(gs.explain(a, b, out=out)), times, 2 * shape.m * shape.n * shape.k, ("cuBLAS",))
