"""The suites of the CPU back end."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from results import OURS, Row
from timing import ArgumentSet, Contender, rotation, time_on_host
from torch import Tensor
from torch.nn import functional
from verify import verify
from workloads import Options, Workloads, configs, label, normal, row

import gemmsmith as gs

CPU_THREADS = 2
LINEAR_SHAPES = [(1, 4096, 4096), (8, 1536, 576), (128, 3072, 768), (1024, 1024, 1024)]  # M, N, K
NARROW_BLOCKS = {"int8": (1, -1), "mxfp4": None}
BURST_FLOPS = 10_000_000_000
# PyTorch's product with a weight that it has reordered ahead of the call.
PREPACKED = "PyTorch prepacked"

_draw = partial(normal, device="cpu")


def cpu(_: Options) -> Workloads:
    for kind, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        yield f"bias+GELU 2048×2048×2048, {kind}", partial(_gelu_row, 2048, dtype)


def cpu_bf16(_: Options) -> Workloads:
    for shape in LINEAR_SHAPES:
        yield label(shape), partial(_linear_row, shape, None)


def cpu_narrow(_: Options) -> Workloads:
    for kind in NARROW_BLOCKS:
        for shape in LINEAR_SHAPES:
            yield f"{label(shape)}, {kind}", partial(_linear_row, shape, kind)


def _use_threads() -> None:
    torch.set_num_threads(CPU_THREADS)
    gs.set_num_threads(CPU_THREADS)


def _has_fused_operator(dtype: torch.dtype) -> bool:
    """The oneDNN operator that Inductor lowers a linear layer to when it freezes a model."""
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _configs(explanation: Any) -> str:
    if "cpu-onednn" not in explanation.menu:
        raise RuntimeError("this suite needs oneDNN: pip install 'gemmsmith[cpu]'")
    return configs(explanation)


def _time(contenders: dict[str, Contender], sets: Sequence[ArgumentSet], calls: int) -> dict[str, float]:
    # The pause lets one library's threads stop spinning before the other's start.
    return time_on_host(contenders, sets, calls=calls, rounds=11, settle=partial(time.sleep, 0.05))


def _torch_layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, weight, bias), approximate="tanh")


def _gelu_row(size: int, dtype: torch.dtype, name: str) -> Row:
    _use_threads()
    draw = partial(_draw, dtype=dtype)
    sets = rotation(lambda: (draw(size, size), draw(size, size, scale=0.02), draw(size)))
    x, weight, bias = sets[0]
    config = _configs(gs.explain(x, weight.T, bias=bias, activation="gelu_tanh"))
    contenders: dict[str, Contender] = {
        OURS: lambda x, weight, bias: gs.matmul(x, weight.T, bias=bias, activation="gelu_tanh"),
        "PyTorch eager": _torch_layer,
    }
    if _has_fused_operator(dtype):
        contenders["PyTorch fused"] = lambda *given: torch.ops.mkldnn._linear_pointwise(*given, "gelu", [], "tanh")
    verify(contenders, sets[0], _torch_layer(x.double(), weight.double(), bias.double()))
    return row(name, config, _time(contenders, sets, calls=1), 2 * size**3)


def _onednn_linear(x: Tensor, weight: Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def _linear_row(shape: tuple[int, int, int], kind: str | None, name: str) -> Row:
    _use_threads()
    m, n, k = shape
    has_onednn = _has_fused_operator(torch.bfloat16)

    def with_forms(x: Tensor, weight: Tensor) -> ArgumentSet:
        ours = gs.quantize(weight, kind, block=NARROW_BLOCKS[kind]) if kind else weight
        return x, weight, ours.T, torch.ops.mkldnn._reorder_linear_weight(weight, m) if has_onednn else None

    sets = [with_forms(*pair) for pair in rotation(lambda: (_draw(m, k), _draw(n, k, scale=0.02)))]
    x, weight, b, _ = sets[0]
    ours: dict[str, Contender] = {OURS: lambda x, _, b, __: gs.matmul(x, b)}
    theirs: dict[str, Contender] = {"PyTorch eager": lambda x, weight, *_: functional.linear(x, weight)}
    if has_onednn:
        theirs["PyTorch oneDNN"] = lambda x, weight, *_: _onednn_linear(x, weight)
        theirs[PREPACKED] = lambda x, _, __, reordered: _onednn_linear(x, reordered)
    verify(ours, sets[0], x.double() @ (b.dequantize() if kind else b).double())
    verify(theirs, sets[0], x.double() @ weight.double().T)
    flops = 2 * m * n * k
    times = _time(ours | theirs, sets, calls=min(2 * len(sets), BURST_FLOPS // flops))
    return row(name, _configs(gs.explain(x, b)), times, flops, (PREPACKED,) if has_onednn else ())
