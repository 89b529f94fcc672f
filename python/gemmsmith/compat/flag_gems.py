"""FlagGems' `cutlass_scaled_mm`, for PyTorch tensors on the CPU or a GPU. It records no gradient."""

from torch import Tensor

from gemmsmith.compat import _scaled_mm
from gemmsmith.compat._calls import plain_kernel, shape_of

__all__ = ["cutlass_scaled_mm"]


@plain_kernel
def cutlass_scaled_mm(
    c: Tensor, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None = None
) -> None:
    """Sets `c` to `(a_scale * a) @ (b_scale * b) + bias`, rounded once. a is (..., M, K) and b is (K, N), of 8 bits.

    The scales have 1 or M and 1 or N elements. Either or both may instead cover blocks, as (M, ceil(K / 128)) and
    (ceil(K / 128), ceil(N / 128)).
    """
    names = ("cutlass_scaled_mm", "a_scale", "b_scale", "c")
    shape_of(names[0], "c", c)
    _scaled_mm.multiply(names, [a, b, a_scale, b_scale, bias, None, None], c.dtype, c)
