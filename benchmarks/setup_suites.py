"""Default settings in common set-ups: beside a busy stream, under PyTorch's tf32 switch, and with an older compiler."""

import copy
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import decode_suites
import dense_suites
import timing
import torch
from results import NVRTC_13, OURS, STATIC, Row
from torch import Tensor
from verify import verify, wrong_rows
from workloads import CUBLAS, Options, Workloads, configs, label, normal, row

import gemmsmith as gs

SIZES = [8192, 4096]
ALONE_SHAPES = [(8192, 8192, 8192), (4096, 4096, 4096), (16384, 2048, 768), (128, 28672, 4096)]
HIDDEN, INNER = 4096, 14336  # Llama-3-8B
BUSY_TOKENS, TF32_TOKENS = 8192, 2048
BUSY_SMS = 16
PARTITION_SMS = 16


def _neighbour(rows: int) -> Callable[[], object]:
    """One long kernel, whose blocks each fill an SM until it ends, as a collective's do."""
    side = max(SIZES)
    return partial(gs.matmul, normal(rows * side, side), normal(side, side).T, max_sms=BUSY_SMS)


def busy(_: Options) -> Workloads:
    yield f"MLP, {BUSY_TOKENS} tokens", lambda name: _mlp_row(BUSY_TOKENS, torch.bfloat16, name, _neighbour(6))
    for size in SIZES:
        yield label((size,) * 3), lambda name, size=size: _product_row((size,) * 3, CUBLAS, name, _neighbour(3))  # type: ignore[misc]


def schedule(_: Options) -> Workloads:
    static = {STATIC: lambda a, b, out: gs.matmul(a, b, out=out, config="static")}
    for shape in ALONE_SHAPES:
        yield label(shape), partial(_product_row, shape, static)


def _product_row(shape: tuple[int, ...], peers: dict[str, Any], name: str, beside: Any = None) -> Row:
    m, n, k = shape
    contenders: dict[str, timing.Contender] = {OURS: lambda a, b, out: gs.matmul(a, b, out=out), **peers}
    sets = timing.rotation(lambda: (normal(m, k), normal(n, k).T, normal(m, n)), timing.rotation_bytes(m))
    a, b, out = sets[0]
    verify(contenders, sets[0], a.float() @ b.float(), out)
    times = timing.time_on_gpu(contenders, sets, rounds=5 if beside else 15, beside=beside)
    return row(name, configs(gs.explain(a, b, out=out)), times, 2 * m * n * k)


def tf32_switch(_: Options) -> Workloads:
    yield f"MLP, {TF32_TOKENS} tokens", _tf32_row


def _tf32_row(name: str) -> Row:
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        return _mlp_row(TF32_TOKENS, torch.float32, name)
    finally:
        torch.set_float32_matmul_precision(previous)


def _mlp_row(tokens: int, dtype: torch.dtype, name: str, beside: Any = None) -> Row:
    """transformers' own module beside a swapped copy, forward and backward."""
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    from gemmsmith import hf

    def step(block: torch.nn.Module, x: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
        y = block(x := x.detach().requires_grad_())
        return y.detach(), *torch.autograd.grad(y, [x, *block.parameters()], dy)

    arguments = normal(tokens, HIDDEN, dtype=dtype), normal(tokens, HIDDEN, dtype=dtype)
    with arguments[0].device:
        own = LlamaMLP(LlamaConfig(hidden_size=HIDDEN, intermediate_size=INNER)).to(dtype)  # type: ignore[no-untyped-call]
    swapped = copy.deepcopy(own)
    assert hf.swap_mlps(swapped) == [""]
    contenders: dict[str, timing.Contender] = {OURS: partial(step, swapped), "PyTorch": partial(step, own)}
    expected = step(copy.deepcopy(own).float(), *(tensor.float() for tensor in arguments))
    verify(contenders, arguments, expected, count_wrong=wrong_rows)
    times = timing.time_on_gpu(contenders, [arguments], rounds=7, beside=beside)
    return row(name, "hf.swap_mlps", times, 18 * tokens * HIDDEN * INNER)


def _in_new_process(function: Callable[[], Any], **environment: str) -> Any:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_with_environment, function, environment).result()


def _with_environment(function: Callable[[], Any], environment: dict[str, str]) -> Any:
    os.environ.update(environment)
    return function()


def partition(_: Options) -> Workloads:
    yield label((min(SIZES),) * 3), lambda name: _in_new_process(partial(_partition_row, name))


def _partition_row(name: str) -> Row:
    size = min(SIZES)
    a, b, out = normal(size, size), normal(size, size).T, normal(size, size)
    part: Any = torch.cuda.GreenContext.create(PARTITION_SMS, torch.cuda.current_device())
    part.set_context()
    verify({OURS: lambda: gs.matmul(a, b, out=out)}, (), a.float() @ b.float(), out)
    part.pop_context()
    return _product_row((size,) * 3, CUBLAS, name)


def nvrtc_12(options: Options) -> Workloads:
    """A process loads one NVRTC, so each gets a process and a cache of its own."""
    if not options.older_nvrtc:
        raise SystemExit("The nvrtc-12 suite needs --older-nvrtc, with the path of each libnvrtc.so.12 to time.")

    def measured(**environment: str) -> tuple[str, list[Row]]:
        with tempfile.TemporaryDirectory() as cache:
            return _in_new_process(_dense_and_decode, GEMMSMITH_CACHE_DIR=cache, **environment)  # type: ignore[no-any-return]

    version, newest = measured()
    if not version.startswith("13."):
        raise SystemExit(f"The nvrtc-12 suite needs NVRTC 13 as the default, but that is {version}.")
    for library in options.older_nvrtc:
        version, rows = measured(GEMMSMITH_NVRTC=str(library))
        for old, new in zip(rows, newest, strict=True):
            peers, context = {NVRTC_13: new.ours}, {"cuBLAS": old.peer}
            yield f"{version}, {old.name}", partial(Row, config=old.config, ours=old.ours, peers=peers, context=context)


def _dense_and_decode() -> tuple[str, list[Row]]:
    torch.manual_seed(0)
    rows = []
    for name, measure in (*dense_suites.dense(Options()), *decode_suites.decode(Options(), with_reading=False)):
        torch.cuda.empty_cache()
        rows.append(measure(name))
    found = next(text for subject, _, text, *_ in gs._native.diagnose() if subject == "NVRTC")
    return found.split()[0].rstrip(","), rows
