"""The calls that allocate their outputs, with the parameters of QuACK 0.6.4 in its order. B is (K, N) or (L, K, N).

Under `cu_seqlens_m`, A and the outputs are matrices whose rows are divided among the L matrices of B. Under
`cu_seqlens_k`, A and B are matrices whose K is divided among L outputs. `A_idx` gathers A along the divided axis.

A `split_k` above 1 divides K into that many parts on a GPU. `batch_idx_permute`, `dynamic_scheduler`, `tuned` and
`config` tell QuACK only how to schedule the work. They are accepted as hints, and the planner chooses for itself.
"""

import enum
import numbers

import torch
from torch import Tensor

from gemmsmith.compat._calls import plain_kernel, require_shape
from gemmsmith.compat.quack._arguments import Product, Scalar, factor, one_element
from gemmsmith.compat.quack._concat import ConcatLayout, Tensors
from gemmsmith.compat.quack._products import activate, differentiate, has_row_pairs, linear
from gemmsmith.compat.quack._varlen import Varlen


class RoundingMode(enum.IntEnum):
    """How `gemm` rounds its result: to nearest even, or stochastically."""

    RN = 0
    RS = 1


class SplitKMode(enum.IntEnum):
    """The values of `split_k_mode`. Under each, float32 parts are added in order, and the epilogue runs once."""

    SERIAL = 0
    PARALLEL = 1
    SEPARATE = 2


def _seed(rounding_mode: int, sr_seed: int | Tensor, dtype: torch.dtype) -> int | Tensor | None:
    if rounding_mode == RoundingMode.RN:
        return None
    if rounding_mode != RoundingMode.RS:
        raise ValueError(f"gemm: 'rounding_mode' is {rounding_mode!r}, but must be RoundingMode.RN or RoundingMode.RS.")
    if dtype not in (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2):
        raise ValueError(f"gemm: the output is {dtype}, but RoundingMode.RS needs bfloat16, float16 or fp8. Use RN.")
    if isinstance(sr_seed, Tensor):
        return one_element("gemm", "sr_seed", sr_seed)
    if not isinstance(sr_seed, numbers.Integral):
        raise TypeError(f"gemm: 'sr_seed' is {sr_seed!r}, but must be an integer or a tensor of one.")
    return int(sr_seed)


@plain_kernel
def gemm(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: Scalar = 1.0,
    out_dtype: torch.dtype | None = None,
    out_quant_dim: int = -1,
    out_transposed: bool = False,
    out_per_tensor_scale: Scalar | None = None,
    cu_seqlens_m: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    A_idx: Tensor | None = None,
    batch_idx_permute: Tensor | None = None,
    dynamic_scheduler: bool = False,
    tuned: bool = True,
    rounding_mode: int = RoundingMode.RN,
    sr_seed: int | Tensor = 0,
    concat_layout: ConcatLayout = None,
    split_k: int | None = 1,
    split_k_mode: int = SplitKMode.SERIAL,
) -> Tensor:
    """Returns `alpha * A @ B + bias`, by default in A's type. `bias` is (N) or (L, N)."""
    if isinstance(out_quant_dim, Tensor) or out_quant_dim != -1 or out_transposed or out_per_tensor_scale is not None:
        raise NotImplementedError(
            "gemm: 'out_quant_dim', 'out_transposed' and 'out_per_tensor_scale' describe a block-scaled output, "
            "which is not supported. Leave them at -1, False and None."
        )
    product = Product.of("gemm", A, B, Varlen(cu_seqlens_m, cu_seqlens_k, A_idx), split_k=split_k)
    out = product.output("out", out, product.shape, out_dtype, A)
    tensors = Tensors(A, B, None, product.row_vector("bias", bias), out)
    seed = _seed(rounding_mode, sr_seed, out.dtype)
    return linear(product, tensors, concat_layout, factor("gemm", "alpha", alpha), sr_seed=seed)


@plain_kernel
def gemm_add(
    A: Tensor,
    B: Tensor,
    C: Tensor,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: Scalar = 1.0,
    beta: Scalar = 1.0,
    out_dtype: torch.dtype | None = None,
    cu_seqlens_m: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    A_idx: Tensor | None = None,
    batch_idx_permute: Tensor | None = None,
    dynamic_scheduler: bool = False,
    tuned: bool = True,
    concat_layout: ConcatLayout = None,
    split_k: int | None = 1,
    split_k_mode: int = SplitKMode.SERIAL,
) -> Tensor:
    """Returns `alpha * A @ B + beta * C + bias`. C is not read if `beta` is the number 0, and may be `out`."""
    call = "gemm_add"
    product = Product.of(call, A, B, Varlen(cu_seqlens_m, cu_seqlens_k, A_idx), split_k=split_k)
    out = product.output("out", out, product.shape, out_dtype, A)
    require_shape(call, "C", C, product.shape)
    tensors = Tensors(A, B, C, product.row_vector("bias", bias), out)
    return linear(product, tensors, concat_layout, factor(call, "alpha", alpha), factor(call, "beta", beta))


@plain_kernel
def gemm_add_inplace(
    A: Tensor,
    B: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    alpha: Scalar = 1.0,
    beta: Scalar = 1.0,
    cu_seqlens_m: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    A_idx: Tensor | None = None,
    batch_idx_permute: Tensor | None = None,
    dynamic_scheduler: bool = False,
    tuned: bool = True,
    concat_layout: ConcatLayout = None,
    split_k: int | None = 1,
    split_k_mode: int = SplitKMode.SERIAL,
) -> None:
    """Sets `out` to `alpha * A @ B + beta * out + bias`, rounded once."""
    call = "gemm_add_inplace"
    product = Product.of(call, A, B, Varlen(cu_seqlens_m, cu_seqlens_k, A_idx), split_k=split_k)
    require_shape(call, "out", out, product.shape)
    tensors = Tensors(A, B, out, product.row_vector("bias", bias), out)
    linear(product, tensors, concat_layout, factor(call, "alpha", alpha), factor(call, "beta", beta))


@plain_kernel
def gemm_act(
    A: Tensor,
    B: Tensor,
    C: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    alpha: Scalar = 1.0,
    preact_out: Tensor | None = None,
    postact_out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    postact_dtype: torch.dtype | None = None,
    cu_seqlens_m: Tensor | None = None,
    A_idx: Tensor | None = None,
    store_preact: bool = True,
    dynamic_scheduler: bool = False,
    tuned: bool = True,
    config: object = None,
    concat_layout: ConcatLayout = None,
    split_k: int | None = 1,
    split_k_mode: int = SplitKMode.SERIAL,
) -> tuple[Tensor | None, Tensor]:
    """Returns `z = alpha * A @ B + C + bias` and the activation of the unrounded z.

    A gated activation takes gate and up from the even and odd columns, and halves the width. z comes back as None if
    `store_preact` is False and there is no `preact_out`.
    """
    call = "gemm_act"
    product = Product.of(call, A, B, Varlen(cu_seqlens_m, None, A_idx), split_k=split_k)
    postact = product.output("postact_out", postact_out, product.postact_shape(activation), postact_dtype, A)
    preact = None
    if store_preact or preact_out is not None:
        preact = product.output("preact_out", preact_out, product.shape, out_dtype, A)
    tensors = Tensors(A, B, product.matrix("C", C), product.row_vector("bias", bias), preact, postact)
    return activate(product, tensors, activation, concat_layout=concat_layout, alpha=factor(call, "alpha", alpha))


@plain_kernel
def gemm_dact(
    A: Tensor,
    B: Tensor,
    PreAct: Tensor,
    activation: str | None = None,
    dx_out: Tensor | None = None,
    postact_out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    postact_dtype: torch.dtype | None = None,
    colvec_scale: Tensor | None = None,
    colvec_reduce: bool = False,
    cu_seqlens_m: Tensor | None = None,
    A_idx: Tensor | None = None,
    dynamic_scheduler: bool = True,
    tuned: bool = True,
    config: object = None,
    split_k: int | None = 1,
    split_k_mode: int = SplitKMode.SERIAL,
) -> tuple[Tensor, ...]:
    """The backward pass of `y = colvec_scale * activation(PreAct)`, where `A @ B` is the gradient of y.

    Returns the gradient of PreAct, in A's type, and y, in PreAct's. `colvec_reduce` adds the float32 gradient of the
    scale, (M) or (L, M). A gated PreAct is (..., M, 2N) with pairs of columns, or (..., 2M, N) with pairs of rows.
    """
    call = "gemm_dact"
    if isinstance(colvec_reduce, Tensor):
        raise TypeError(f"{call}: 'colvec_reduce' is a tensor, but must be a bool. lowlevel.gemm_dact takes a buffer.")
    product = Product.of(call, A, B, Varlen(cu_seqlens_m, None, A_idx), split_k=split_k)
    require_shape(call, "PreAct", PreAct, *product.preact_shapes(activation))
    m_major = has_row_pairs(product, PreAct)
    dx = product.output("dx_out", dx_out, tuple(PreAct.shape), out_dtype, A, m_major=m_major)
    postact = product.output("postact_out", postact_out, product.shape, postact_dtype, PreAct, m_major=m_major)
    sums = product.output("colvec_reduce", None, product.shape[:-1], torch.float32, A) if colvec_reduce else None
    return differentiate(product, A, B, PreAct, activation, dx, postact, colvec_scale, sums)


gemm_gated = gemm_act
gemm_dgated = gemm_dact
