"""A language model's head and its loss, forward and backward."""

from dataclasses import replace
from functools import partial

import timing
import torch
import torch.nn.functional as F
from results import OURS, Row
from torch import Tensor
from verify import verify, wrong_rows
from workloads import Options, Workloads, compiled, label, normal, row, training_step

from gemmsmith.torch import linear_cross_entropy

# Tokens, vocabulary and hidden size: Llama-3-8B, Qwen3-0.6B and GPT-2.
SHAPES = [(8192, 128256, 4096), (8192, 151936, 1024), (6000, 50257, 768)]
BARE = "three bare products"
REFERENCE_TOKENS = 1024


def plain_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def loss(options: Options) -> Workloads:
    for shape in SHAPES:
        yield label(shape), partial(_loss_row, shape, options)


def _reference(x: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    """The loss and both gradients in float32, a few tokens at a time."""
    x, weight = (tensor.float().requires_grad_() for tensor in (x, weight))
    total = x.new_zeros(())
    for rows, classes in zip(x.split(REFERENCE_TOKENS), target.split(REFERENCE_TOKENS), strict=True):
        part = plain_loss(rows, weight, classes) * (len(rows) / len(x))
        part.backward()  # type: ignore[no-untyped-call]
        total += part.detach()
    assert x.grad is not None and weight.grad is not None
    return total, x.grad, weight.grad


def _count_wrong(result: Tensor, right: Tensor) -> int:
    return wrong_rows(result, right) if right.dim() else int(not abs(result - right) <= 2**-10 * right)


def _bare_products(_: Tensor, x: Tensor, weight: Tensor, __: Tensor) -> tuple[Tensor, Tensor]:
    """The vocabulary is cut to a multiple of 64, at which cuBLAS has its full speed."""
    weight = weight[: len(weight) // 64 * 64]
    z = x @ weight.T
    return z @ weight, z.T @ x


def _loss_row(shape: tuple[int, int, int], options: Options, name: str) -> Row:
    tokens, classes, hidden = shape
    x, weight = normal(tokens, hidden), normal(classes, hidden, scale=hidden**-0.5)
    target = torch.randint(classes, (tokens,), device=x.device)
    arguments = x.new_ones((), dtype=torch.float32), x, weight, target
    losses = {OURS: linear_cross_entropy, **compiled(plain_loss, options)}
    steps: dict[str, timing.Contender] = {key: training_step(function) for key, function in losses.items()}
    verify(steps, arguments, _reference(x, weight, target), count_wrong=_count_wrong)
    # The logits are many times the L2 cache, so no argument needs to rotate.
    times = timing.time_eagerly(steps | {BARE: _bare_products}, arguments)
    measured = row(name, "linear_cross_entropy", times, 6 * tokens * classes * hidden, (BARE,))
    return replace(measured, peak_bytes={key: timing.peak_bytes(step, arguments) for key, step in steps.items()})
