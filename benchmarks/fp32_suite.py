"""Products of float32 operands, in both precisions."""

from dataclasses import replace
from functools import partial

import timing
import torch
from results import OURS, Row
from shape_suites import tensors_of
from shapes import Shape
from torch import Tensor
from verify import verify, wrong_elements, wrong_in_tf32
from workloads import CUBLAS, Options, Workloads, configs, row

import gemmsmith as gs

LARGE = [Shape(8192, 8192, 8192), Shape(2048, 2048, 2048, "kn"), Shape(4096, 1024, 8192, "mn"), Shape(8192, 256, 7168)]
SMALL = [Shape(512, 512, 512), Shape(1, 4096, 4096), Shape(16, 4096, 4096)]


def large(_: Options) -> Workloads:
    for shape in LARGE:
        yield shape.name(), partial(_fp32_row, shape, False)


def small(_: Options) -> Workloads:
    for shape in SMALL:
        yield shape.name(), partial(_fp32_row, shape, False)


def tf32(_: Options) -> Workloads:
    for majors in ("kk", "kn", "mk", "mn"):
        shape = Shape(4096, 4096, 4096, majors)
        yield shape.name(), partial(_fp32_row, shape, True)


def _allowing_tf32(allowed: bool, peer: timing.Contender, *arguments: Tensor) -> Tensor:
    previous, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, allowed
    try:
        return peer(*arguments)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = previous


def _fp32_row(shape: Shape, in_tf32: bool, name: str) -> Row:
    precision = "tf32" if in_tf32 else "default"
    contenders: dict[str, timing.Contender] = {
        OURS: lambda a, b, out: gs.matmul(a, b, out=out, precision=precision),
        **{peer: partial(_allowing_tf32, in_tf32, multiply) for peer, multiply in CUBLAS.items()},
    }
    sets = timing.rotation(partial(tensors_of, shape, torch.float32))
    a, b, out = sets[0]
    exact = a.double() @ b.double()
    verify(contenders, sets[0], exact, out, count_wrong=wrong_in_tf32 if in_tf32 else wrong_elements)
    errors = {f"{x} error": float((contenders[x](a, b, out) - exact).norm() / exact.norm()) for x in (OURS, "cuBLAS")}
    config = configs(gs.explain(a, b, out=out, precision=precision))
    times = timing.time_on_gpu(contenders, sets, rounds=5)
    return replace(row(name, config, times, 2 * shape.m * shape.n * shape.k), errors=errors)
