"""The scaled products of `vllm._custom_ops`, for PyTorch tensors on the CPU or a GPU. They record no gradients."""

import torch
from torch import Tensor

from gemmsmith.compat import _scaled_mm
from gemmsmith.compat._calls import plain_kernel, shape_of

__all__ = ["cutlass_scaled_mm", "cutlass_scaled_mm_azp"]


def _run(
    given: _scaled_mm.Product,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None,
    azp_adj: Tensor | None = None,
    azp: Tensor | None = None,
) -> Tensor:
    _scaled_mm.require_result_type(given.call, "out_dtype", out_dtype)
    product = given.flattened()
    operands = product.scaled("scale_a", scale_a, "scale_b", scale_b)
    if azp_adj is not None and operands[-1] is None:
        raise ValueError(
            f"{given.call}: 'scale_a' is {tuple(scale_a.shape)} and 'scale_b' is {tuple(scale_b.shape)}, which are "
            "block scales, but zero points need one scale for a whole row of 'a' and a whole column of 'b'."
        )
    result: Tensor = _scaled_mm.cutlass_scaled_mm(
        *operands,
        product.per_column("bias", bias, is_real=True),
        product.per_column("azp_adj", azp_adj, is_real=False),
        product.per_row("azp", azp),
        out_dtype=out_dtype,
    )
    return result if product is given else result.view(*given.rows, given.n)


@plain_kernel
def cutlass_scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """Returns `(scale_a * a) @ (scale_b * b) + bias`, rounded once. a is (..., K) and b is (K, N), of 8 bits.

    With M rows in all, the scales have 1 or M and 1 or N elements. Otherwise they cover blocks, and are
    (M, ceil(K / 128)) and (ceil(K / 128), ceil(N / 128)).
    """
    return _run(_scaled_mm.Product.of("cutlass_scaled_mm", a, b), scale_a, scale_b, out_dtype, bias)


@plain_kernel
def cutlass_scaled_mm_azp(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    azp_adj: Tensor,
    azp: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Returns `scale_a * scale_b * (a @ b - azp * azp_adj) + bias` of int8 operands. The bracket is formed in int32.

    `azp` has each row's zero point, and `azp_adj` the sum of each column of b. Without `azp`, `azp_adj` already
    includes the one zero point as a factor.
    """
    call = "cutlass_scaled_mm_azp"
    product = _scaled_mm.Product.of(call, a, b)
    if a.dtype != torch.int8 or b.dtype != torch.int8:
        raise TypeError(
            f"{call}: 'a' is {a.dtype} and 'b' is {b.dtype}, but zero points need both to be int8. "
            "Use cutlass_scaled_mm."
        )
    shape_of(call, "azp_adj", azp_adj)
    return _run(product, scale_a, scale_b, out_dtype, bias, azp_adj, azp)
