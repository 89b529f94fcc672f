"""The suites of the CPU back end. Weights are stored as nn.Linear stores them."""

import time
from functools import partial
from typing import Any

import timing
import torch
from results import OURS, Row
from timing import ArgumentSet, Contender, rotation
from torch import Tensor
from torch.nn import functional
from verify import verify
from workloads import Options, Workloads, configs, label, normal, row

import gemmsmith as gs

THREADS = 2
SHAPES = [(1, 4096, 4096), (8, 1536, 576), (128, 3072, 768), (1024, 1024, 1024)]  # M, N, K
FUSED_SIDE = 2048
BURST_FLOPS = 5 * 10**9
PREPACKED = "PyTorch prepacked"
WEIGHTS = {
    "bf16": lambda weight: weight,
    "int8": partial(gs.quantize, format="int8", block=(1, -1)),
    "mxfp4": partial(gs.quantize, format="mxfp4"),
}


def cpu(_: Options) -> Workloads:
    for kind in WEIGHTS:
        for shape in SHAPES:
            yield f"{label(shape)}, {kind}", partial(_linear_row, shape, kind)
    for kind, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        yield f"bias+GELU {label((FUSED_SIDE,) * 3)}, {kind}", partial(_fused_row, dtype)


def _has_onednn_linear(dtype: torch.dtype) -> bool:
    """Whether PyTorch has the operator that Inductor lowers a linear layer to when it freezes a model."""
    return torch.backends.mkldnn.is_available() and (  # type: ignore[no-untyped-call]
        dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def _onednn_linear(x: Tensor, weight: Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def _times(contenders: dict[str, Contender], sets: list[ArgumentSet], flops: int) -> dict[str, float]:
    torch.set_num_threads(THREADS)
    gs.set_num_threads(THREADS)
    calls = min(len(sets), -(-BURST_FLOPS // flops))
    # The pause lets one library's threads stop spinning before the other's start.
    return timing.time_on_host(contenders, sets, calls=calls, rounds=21, settle=partial(time.sleep, 0.05))


def _linear_row(shape: tuple[int, int, int], kind: str, name: str) -> Row:
    m, n, k = shape
    x = normal(m, k, device="cpu")
    # The narrowest copies must overflow the cache too.
    weights = rotation(lambda: (normal(n, k, scale=0.02, device="cpu"),), 4 * timing.ROTATION_BYTES)
    has_operator = _has_onednn_linear(x.dtype)
    pack = partial(torch.ops.mkldnn._reorder_linear_weight, batch_size=m) if has_operator else lambda _: None
    sets: list[ArgumentSet] = [(weight, WEIGHTS[kind](weight).T, pack(weight)) for (weight,) in weights]
    ours: dict[str, Contender] = {OURS: lambda _, stored, __: gs.matmul(x, stored)}
    theirs: dict[str, Contender] = {"PyTorch eager": lambda weight, *_: functional.linear(x, weight)}
    if has_operator:
        theirs["PyTorch oneDNN"] = lambda weight, *_: _onednn_linear(x, weight)
        theirs[PREPACKED] = lambda _, __, packed: _onednn_linear(x, packed)
    weight, stored, _ = sets[0]
    verify(ours, sets[0], x.double() @ (stored if kind == "bf16" else stored.dequantize()).double())
    verify(theirs, sets[0], x.double() @ weight.double().T)
    times = _times(ours | theirs, sets, 2 * m * n * k)
    return row(name, _configs(gs.explain(x, stored)), times, 2 * m * n * k, (PREPACKED,) if has_operator else ())


def _eager_layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, weight, bias), approximate="tanh")


def _fused_row(dtype: torch.dtype, name: str) -> Row:
    size, draw = FUSED_SIDE, partial(normal, dtype=dtype, device="cpu")
    sets = rotation(lambda: (draw(size, size), draw(size, size, scale=0.02), draw(size)))
    contenders: dict[str, Contender] = {
        OURS: lambda x, weight, bias: gs.matmul(x, weight.T, bias=bias, activation="gelu_tanh"),
        "PyTorch eager": _eager_layer,
    }
    if _has_onednn_linear(dtype):
        contenders["PyTorch fused"] = lambda *given: torch.ops.mkldnn._linear_pointwise(*given, "gelu", [], "tanh")
    x, weight, bias = sets[0]
    verify(contenders, sets[0], _eager_layer(x.double(), weight.double(), bias.double()))
    config = _configs(gs.explain(x, weight.T, bias=bias, activation="gelu_tanh"))
    return row(name, config, _times(contenders, sets, 2 * size**3), 2 * size**3)


def _configs(explanation: Any) -> str:
    if "cpu-onednn" not in explanation.menu:
        raise RuntimeError("this suite needs oneDNN: pip install 'gemmsmith[cpu]'")
    return configs(explanation)
