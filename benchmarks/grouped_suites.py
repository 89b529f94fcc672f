"""Products over ragged rows and ragged K, beside torch._grouped_mm."""

import itertools
from functools import partial

import timing
import torch
from results import OURS, Row
from torch import Tensor
from verify import verify
from workloads import Options, Workloads, configs, label, normal, row

import gemmsmith as gs

PEER = "torch._grouped_mm"
SHAPES = [(128, 512, 1536, 2048), (128, 512, 2048, 768), (8, 4096, 4096, 7168)]  # experts, mean rows, N, K


def grouped(_: Options) -> Workloads:
    for shape in SHAPES:
        yield label(shape), partial(_rows_row, *shape)


def grouped_k(_: Options) -> Workloads:
    for shape in SHAPES:
        yield label(shape), partial(_k_row, *shape)


def random_offsets(experts: int, rows: Tensor) -> Tensor:
    """Each row goes to a random expert."""
    lengths = torch.randint(1, experts + 1, (len(rows),), device=rows.device).bincount(minlength=experts + 1)
    return lengths.cumsum(0).int()


def spans(offsets: Tensor) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))


def _rows_row(experts: int, mean_rows: int, n: int, k: int, name: str) -> Row:
    sets = timing.rotation(lambda: (normal(experts * mean_rows, k), normal(experts, n, k).mT))
    a, b = sets[0]
    offsets = random_offsets(experts, a)
    expected = torch.cat([a[span].float() @ weight.float() for span, weight in zip(spans(offsets), b, strict=True)])
    return _measure(name, sets, "offsets", offsets, expected, 2 * a.numel() * n)


def _k_row(experts: int, mean_rows: int, n: int, k: int, name: str) -> Row:
    sets = timing.rotation(lambda: (normal(experts * mean_rows, n).T, normal(experts * mean_rows, k)))
    a, b = sets[0]
    offsets = random_offsets(experts, b)
    expected = torch.stack([a[:, span].float() @ b[span].float() for span in spans(offsets)])
    return _measure(name, sets, "k_offsets", offsets, expected, 2 * b.numel() * n)


def _measure(
    name: str, sets: list[timing.ArgumentSet], axis: str, offsets: Tensor, expected: Tensor, flops: int
) -> Row:
    ends = offsets[1:].clone()
    contenders: dict[str, timing.Contender] = {
        OURS: partial(gs.matmul, **{axis: offsets}),
        PEER: lambda a, b: torch._grouped_mm(a, b, ends),
    }
    verify(contenders, sets[0], expected)
    return row(name, configs(gs.explain(*sets[0], **{axis: offsets})), timing.time_on_gpu(contenders, sets), flops)
