"""The scaled products of `vllm._custom_ops`, for PyTorch tensors on the CPU or a GPU. They record no gradients."""

import torch
from torch import Tensor

from gemmsmith.compat import _scaled_mm
from gemmsmith.compat._calls import plain_kernel, shape_of

__all__ = ["cutlass_scaled_mm", "cutlass_scaled_mm_azp"]


def _multiply(call: str, tensors: list[Tensor | None], out_dtype: torch.dtype) -> Tensor:
    if not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"{call}: 'out_dtype' is {out_dtype!r}, but must be a torch.dtype.")
    return _scaled_mm.multiply((call, "scale_a", "scale_b", "out_dtype"), tensors, out_dtype)


@plain_kernel
def cutlass_scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """Returns `(scale_a * a) @ (scale_b * b) + bias`, rounded once. a is (..., K) and b is (K, N), of 8 bits.

    With M rows in all, the scales have 1 or M and 1 or N elements. Either or both may instead cover blocks, as
    (M, ceil(K / 128)) and (ceil(K / 128), ceil(N / 128)).
    """
    return _multiply("cutlass_scaled_mm", [a, b, scale_a, scale_b, bias, None, None], out_dtype)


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
    shape_of(call, "azp_adj", azp_adj)
    return _multiply(call, [a, b, scale_a, scale_b, bias, azp_adj, azp], out_dtype)
