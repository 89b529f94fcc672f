"""QuACK's calls that write into the caller's buffers. Here B is (L, N, K), as a linear layer stores it.

`tile_count_semaphore`, the tile and cluster sizes, `pingpong`, `max_swizzle_size` and the arguments about persistence
tell QuACK only how to schedule the work. They are accepted as hints, and the planner chooses for itself.
"""

from torch import Tensor

from gemmsmith.compat._calls import plain_kernel, require_shape, shape_of
from gemmsmith.compat.quack._arguments import Product
from gemmsmith.compat.quack._concat import Tensors
from gemmsmith.compat.quack._products import activate, clear, differentiate
from gemmsmith.compat.quack._varlen import Varlen

__all__ = ["gemm_act", "gemm_dact", "gemm_dgated"]


@plain_kernel
def gemm_act(
    A: Tensor,
    B: Tensor,
    D: Tensor | None,
    C: Tensor | None,
    PostAct: Tensor,
    tile_count_semaphore: Tensor | None,
    activation: str | None,
    tile_M: int,
    tile_N: int,
    cluster_M: int,
    cluster_N: int,
    pingpong: bool = False,
    persistent: bool = True,
    max_swizzle_size: int = 8,
    rowvec_bias: Tensor | None = None,
    colvec_bias: Tensor | None = None,
    cu_seqlens_m: Tensor | None = None,
    A_idx: Tensor | None = None,
) -> None:
    """Writes `z = A @ B.mT + C + rowvec_bias + colvec_bias` to D, and the activation of the unrounded z to PostAct.

    `rowvec_bias` is (L, N) and `colvec_bias` is (L, M), or (M) under `cu_seqlens_m`. D and C may be None.
    """
    call = "lowlevel.gemm_act"
    product = Product.of(call, A, B, Varlen(cu_seqlens_m, None, A_idx), b_is_nk=True)
    require_shape(call, "PostAct", PostAct, product.postact_shape(activation))
    bias = product.row_vector("rowvec_bias", rowvec_bias)
    tensors = Tensors(A, B.mT, product.matrix("C", C), bias, product.matrix("D", D), PostAct)
    activate(product, tensors, activation, colvec_bias=product.column_vector("colvec_bias", colvec_bias))


def _first_partial_sums(product: Product, buffer: Tensor | None) -> Tensor | None:
    if buffer is None:
        return None
    shape, rows = shape_of(product.call, "colvec_reduce", buffer), product.shape[:-1]
    if shape[:-1] != rows or (shape[-1] == 0 and product.n > 0):
        raise ValueError(
            f"{product.call}: 'colvec_reduce' is {shape}, but must be {rows} followed by an axis of partial sums, "
            "such as ceil(N / tile_N) of them."
        )
    return buffer[..., 0] if shape[-1] else None


@plain_kernel
def gemm_dact(
    A: Tensor,
    B: Tensor,
    Out: Tensor,
    PreAct: Tensor,
    PostAct: Tensor,
    tile_count_semaphore: Tensor | None,
    activation: str | None,
    tile_M: int,
    tile_N: int,
    cluster_M: int,
    cluster_N: int,
    pingpong: bool = True,
    persistent: bool = True,
    is_dynamic_persistent: bool = False,
    max_swizzle_size: int = 8,
    colvec_scale: Tensor | None = None,
    colvec_reduce: Tensor | None = None,
    cu_seqlens_m: Tensor | None = None,
    A_idx: Tensor | None = None,
    use_clc_persistence: bool = False,
) -> None:
    """The backward pass of `y = colvec_scale * activation(PreAct)`, where `A @ B.mT` is the gradient of y.

    Writes the gradient of PreAct to Out, and y to PostAct. For a gated activation, Out and PreAct are (L, M, 2N) with
    pairs of columns, or (L, 2M, N) with pairs of rows. `colvec_reduce`, (L, M, tiles), is overwritten so that its sum
    over the last axis is the gradient of the scale. How that sum is divided among the tiles is not promised.
    """
    call = "lowlevel.gemm_dact"
    product = Product.of(call, A, B, Varlen(cu_seqlens_m, None, A_idx), b_is_nk=True)
    require_shape(call, "PreAct", PreAct, *product.preact_shapes(activation))
    require_shape(call, "Out", Out, tuple(PreAct.shape))
    require_shape(call, "PostAct", PostAct, product.shape)
    sums = _first_partial_sums(product, colvec_reduce)
    differentiate(product, A, B.mT, PreAct, activation, Out, PostAct, colvec_scale, sums)
    if colvec_reduce is not None:
        clear(product, A, colvec_reduce[..., 1:])


gemm_dgated = gemm_dact
