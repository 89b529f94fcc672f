"""Runs the three epilogues on checked arguments, for the high-level and the low-level calls alike."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from gemmsmith.compat.quack._arguments import Product, Scalar
from gemmsmith.compat.quack._concat import ConcatLayout, Tensors, arrange
from gemmsmith.compat.quack._epilogues import GATED, quack_gemm, quack_gemm_act, quack_gemm_dact

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def plain_kernel(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Hides a call from autograd and autocast, which fused functions follow and QuACK's kernels do not."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with torch.no_grad():
            # Entering autocast costs microseconds, even to turn it off.
            if not (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")):
                return function(*args, **kwargs)
            with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
                return function(*args, **kwargs)

    return call


def linear(
    call: str,
    tensors: Tensors,
    concat_layout: ConcatLayout,
    alpha: Scalar | None,
    beta: Scalar | None = None,
    sr_seed: int | Tensor | None = None,
) -> None:
    """Writes `alpha * A @ B + beta * C + bias`, rounded stochastically if there is a seed."""
    if not isinstance(beta, Tensor) and beta == 0:
        tensors, beta = tensors._replace(C=None), None
    (A, B, C, bias, out, _), stacked = arrange(call, concat_layout, tensors)
    dtype = "" if sr_seed is None or out is None else str(out.dtype).removeprefix("torch.")
    quack_gemm(A, B, alpha, beta, C, bias, stacked, sr_seed, dtype, out=out)


def activate(
    call: str,
    tensors: Tensors,
    activation: str | None,
    *,
    concat_layout: ConcatLayout = None,
    alpha: Scalar | None = None,
    colvec_bias: Tensor | None = None,
) -> None:
    """Writes the activation to `tensors.postact`, and its input to `tensors.out` if there is one."""
    (A, B, C, bias, preact, postact), stacked = arrange(call, concat_layout, tensors, gated=activation in GATED)
    out = (postact,) if preact is None else (preact, postact)
    quack_gemm_act(A, B, alpha, C, bias, colvec_bias, stacked, activation, preact is not None, out=out)


def has_row_pairs(product: Product, preact: Tensor) -> bool:
    return preact.shape[-2] != product.m


def differentiate(
    product: Product,
    A: Tensor,
    B: Tensor,
    preact: Tensor,
    activation: str | None,
    dx: Tensor,
    postact: Tensor,
    colvec_scale: Tensor | None,
    row_sums: Tensor | None,
) -> None:
    """Writes the gradient of `preact`, the activation, and the gradient of the scale if there is a place for it."""
    scale = product.column_vector("colvec_scale", colvec_scale)
    # An epilogue pairs only columns.
    transposed = has_row_pairs(product, preact)
    if transposed:
        A, B, preact, dx, postact = B.mT, A.mT, preact.mT, dx.mT, postact.mT
        scale = None if scale is None else scale.mT
    out = (dx, postact) if row_sums is None else (dx, postact, row_sums)
    quack_gemm_dact(A, B, preact, scale, activation, row_sums is not None, transposed, out=out)
