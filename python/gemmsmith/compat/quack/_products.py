"""Runs the three epilogues on checked arguments, for the high-level and the low-level calls alike."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.compat.quack._arguments import Product, Scalar
from gemmsmith.compat.quack._concat import ConcatLayout, Tensors, arrange
from gemmsmith.compat.quack._epilogues import GATED, quack_gemm, quack_gemm_act, quack_gemm_dact


def _run(
    product: Product, fused: gs.Fused, A: Tensor, B: Tensor, inputs: Sequence[Any], outputs: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """Fills those `outputs` that are not None, and returns them with a real tensor for each on the meta device."""
    out = tuple(x for x in outputs if x is not None)
    offsets, k_offsets, gather = product.varlen
    if product.groups == 0:
        return tuple(torch.zeros_like(x, device=A.device) if x.is_meta else x for x in out)
    if offsets is None:
        fused(A, B, *inputs, out=out, k_offsets=k_offsets, gather=gather, config=product.config)
        return out
    results: tuple[Tensor, ...] = fused(
        A,
        B if B.ndim == 3 else B.expand(offsets.shape[0] - 1, -1, -1),
        *(gs.per_group(x) if isinstance(x, Tensor) and x.ndim == 3 else x for x in inputs),
        out=tuple(None if x.is_meta else x for x in out),
        out_dtype=tuple(x.dtype for x in out),
        offsets=offsets,
        gather=gather,
        config=product.config,
    )
    return results


def _filled(product: Product, outputs: Sequence[Tensor | None], results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The outputs as the caller sees them. Unless the rows are ragged, `_run` may have had other views of them."""
    return results if product.varlen.axis == "M" else tuple(x for x in outputs if x is not None)


def linear(
    product: Product,
    tensors: Tensors,
    concat_layout: ConcatLayout,
    alpha: Scalar | None,
    beta: Scalar | None = None,
    sr_seed: int | Tensor | None = None,
) -> Tensor:
    """Writes and returns `alpha * A @ B + beta * C + bias`, rounded stochastically if there is a seed."""
    if not isinstance(beta, Tensor) and beta == 0:
        tensors, beta = tensors._replace(C=None), None
    (A, B, C, bias, out, _), stacked = arrange(product, concat_layout, tensors)
    dtype = "" if sr_seed is None or out is None else str(out.dtype).removeprefix("torch.")
    results = _run(product, quack_gemm, A, B, (alpha, beta, C, bias, stacked, sr_seed, dtype), [out])
    return _filled(product, [tensors.out], results)[0]


def activate(
    product: Product,
    tensors: Tensors,
    activation: str | None,
    *,
    concat_layout: ConcatLayout = None,
    alpha: Scalar | None = None,
    colvec_bias: Tensor | None = None,
) -> tuple[Tensor | None, Tensor]:
    """Writes the activation's input to `tensors.out` if there is one, and itself to `tensors.postact`. Returns both."""
    (A, B, C, bias, preact, postact), stacked = arrange(product, concat_layout, tensors, gated=activation in GATED)
    inputs = (alpha, C, bias, colvec_bias, stacked, activation, preact is not None)
    results = _run(product, quack_gemm_act, A, B, inputs, [preact, postact])
    results = _filled(product, [tensors.out, tensors.postact], results)
    return None if preact is None else results[0], results[-1]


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
) -> tuple[Tensor, ...]:
    """Writes and returns the gradient of `preact`, the activation, and the scale's gradient if it has a place."""
    outputs = [dx, postact, row_sums]
    scale = product.column_vector("colvec_scale", colvec_scale)
    # An epilogue pairs only columns.
    transposed = has_row_pairs(product, preact)
    if transposed:
        A, B, preact, dx, postact = B.mT, A.mT, preact.mT, dx.mT, postact.mT
        scale = None if scale is None else scale.mT
    inputs = (preact, scale, activation, row_sums is not None, transposed)
    return _filled(product, outputs, _run(product, quack_gemm_dact, A, B, inputs, [dx, postact, row_sums]))


def clear(product: Product, A: Tensor, matrix: Tensor) -> None:
    """Writes zeros to the rows of `matrix` that the product has computed."""
    if product.groups is None:
        matrix.zero_()
    elif product.groups:
        nothing = A.new_empty(product.m, 0), A.new_empty(product.groups, 0, matrix.shape[-1])
        gs.matmul(*nothing, offsets=product.varlen.cu_seqlens_m, out=matrix)
