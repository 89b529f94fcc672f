"""What the suites are built from."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from results import OURS, Row
from timing import Contender, rotation
from torch import Tensor

GPU = "cuda"


@dataclass(frozen=True)
class Options:
    max_autotune: bool = False
    older_nvrtc: tuple[Path, ...] = ()
    seed: int = 0
    # A regular expression for the contenders that the suites of narrow weights leave out, and the compiled
    # ones that those of whole models do.
    without: str = ""


# A row's name, and the function that measures it, given that name.
Workloads = Iterator[tuple[str, Callable[[str], Row]]]
Step = Callable[..., tuple[Tensor, ...]]


def label(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0, device: str | None = None) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device or GPU).normal_(std=scale)


def _torch_mm(library: str, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    previous = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library(library)
    try:
        return torch.matmul(a, b, out=out)
    finally:
        torch.backends.cuda.preferred_blas_library(previous)


CUBLAS: dict[str, Contender] = {"cuBLAS": partial(_torch_mm, "cublas"), "cuBLASLt": partial(_torch_mm, "cublaslt")}


def reading(size: int) -> Contender:
    """A contender that ignores its arguments and reads `size` bytes, from buffers that rotate."""
    from reader import read  # It needs Triton, which the other suites do not.

    # Whole lines of 64 bytes let Triton use its widest loads.
    buffers = itertools.cycle(
        rotation(lambda: (torch.empty(size // 64 * 16, dtype=torch.int32, device=GPU).random_(),))
    )
    return lambda *_: read(*next(buffers))


def configs(explanation: Any) -> str:
    return " + ".join(step.config for step in explanation.steps)


def row(name: str, config: str, times: dict[str, float], flops: int = 0, context: tuple[str, ...] = ()) -> Row:
    peers = {peer: us for peer, us in times.items() if peer != OURS and peer not in context}
    return Row(name, config, times[OURS], peers, {key: times[key] for key in context}, flops)


def compiled(function: Callable[..., Any], options: Options) -> dict[str, Callable[..., Any]]:
    """`function` under each mode of torch.compile that is asked for."""
    # Without a reset, Dynamo would reach its limit of recompilations and quietly run the peer eagerly.
    torch.compiler.reset()
    modes = {"torch.compile": None} | ({"max-autotune": "max-autotune-no-cudagraphs"} if options.max_autotune else {})
    return {name: torch.compile(function, dynamic=False, fullgraph=True, mode=mode) for name, mode in modes.items()}


def training_step(block: Callable[..., Tensor]) -> Step:
    """A function of dy and the block's arguments, which gives its result and the gradient of each real argument."""

    def step(dy: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        arguments = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
        y = block(*arguments)
        return y.detach(), *torch.autograd.grad(y, [tensor for tensor in arguments if tensor.requires_grad], dy)

    return step
