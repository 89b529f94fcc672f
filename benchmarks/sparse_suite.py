"""Products with a 2:4 sparse weight."""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import timing
import torch
from eight_bit_suites import Shape
from results import OUR_DENSE, OURS, Row
from torch import Tensor
from verify import verify
from workloads import Options, Workloads, configs, label, normal, row

import gemmsmith as gs

SHAPES = [(8192, 8192, 8192), (4096, 14336, 4096), (16, 28672, 4096)]
PATTERNS = [[1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0], [0, 1, 0, 1], [0, 0, 1, 1]]
RESULT_LAYOUTS = {"cuSPARSELt column-major": False, "cuSPARSELt row-major": True}


@dataclass(frozen=True)
class OurWeights:
    """They are no tensors of an argument set, so the rotation counts the bytes of one compressed weight."""

    sparse: Any
    dense: Tensor


def sparse(_: Options) -> Workloads:
    for shape in SHAPES:
        yield label(shape), partial(_sparse_row, shape)


def _arguments(m: int, n: int, k: int) -> timing.ArgumentSet:
    weight = normal(n, k)
    patterns = torch.tensor(PATTERNS, dtype=weight.dtype, device=weight.device)
    weight *= patterns[torch.randint(len(PATTERNS), (n, k // 4), device=weight.device)].flatten(1)
    return normal(m, k), torch._cslt_compress(weight), OurWeights(gs.sparse24(weight.T), weight.T), normal(m, n)


def _searched(x: Tensor, compressed: Tensor, transposes: bool) -> timing.Contender:
    """cuSPARSELt's sparse operand is the left one, so its own result is the transpose of ours."""
    algorithm, split, mode, _ = torch._C._cusparselt.mm_search(compressed, x.T, None, None, None, transposes)
    options = {"transpose_result": transposes, "alg_id": algorithm, "split_k": split, "split_k_mode": mode}

    def multiply(x: Tensor, compressed: Tensor, *_: object) -> Tensor:
        result = torch._cslt_sparse_mm(compressed, x.T, **options)
        return result if transposes else result.T

    return multiply


def _sparse_row(shape: Shape, name: str) -> Row:
    m, n, k = shape
    sets = timing.rotation(partial(_arguments, *shape), timing.rotation_bytes(m))
    x, compressed, weights, out = sets[0]
    peers: dict[str, timing.Contender] = {}
    for peer, transposes in RESULT_LAYOUTS.items():
        # Once one layout works, the other may be refused.
        with contextlib.suppress(*[RuntimeError] * len(peers)):
            peers[peer] = _searched(x, compressed, transposes)
    contenders: dict[str, timing.Contender] = {
        OURS: lambda x, _, weights, out: gs.matmul(x, weights.sparse, out=out),
        **peers,
        OUR_DENSE: lambda x, _, weights, out: gs.matmul(x, weights.dense, out=out),
    }
    verify(contenders, sets[0], x.float() @ weights.dense.float(), out)
    times = timing.time_on_gpu(contenders, sets)
    return row(name, configs(gs.explain(x, weights.sparse, out=out)), times, 2 * m * n * k, (OUR_DENSE,))
