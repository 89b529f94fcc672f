"""What the suites are built from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from results import OURS, Row
from torch import Tensor

GPU = "cuda"


@dataclass(frozen=True)
class Options:
    max_autotune: bool = False


# A row's name, and the function that measures it, given that name.
Workloads = Iterator[tuple[str, Callable[[str], Row]]]
Step = Callable[..., tuple[Tensor, ...]]


def label(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0, device: str | None = None) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device or GPU).normal_(std=scale)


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
