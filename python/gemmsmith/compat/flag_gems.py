"""FlagGems' `cutlass_scaled_mm`, for PyTorch tensors on the CPU or a GPU. It records no gradient."""

from torch import Tensor

from gemmsmith.compat import _scaled_mm
from gemmsmith.compat._calls import plain_kernel, require_shape

__all__ = ["cutlass_scaled_mm"]


@plain_kernel
def cutlass_scaled_mm(
    c: Tensor, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None = None
) -> None:
    """Sets `c` to `(a_scale * a) @ (b_scale * b) + bias`, rounded once. a is (..., M, K) and b is (K, N), of 8 bits.

    The scales have 1 or M and 1 or N elements. Otherwise they cover blocks, and are (M, ceil(K / 128)) and
    (ceil(K / 128), ceil(N / 128)).
    """
    call = "cutlass_scaled_mm"
    product = _scaled_mm.Product.of(call, a, b)
    require_shape(call, "c", c, (*product.rows, product.n))
    _scaled_mm.require_result_type(call, "c", c.dtype)
    if not product.rows:
        product, c = product.flattened(), c.unsqueeze(0)
    operands = product.scaled("a_scale", a_scale, "b_scale", b_scale)
    _scaled_mm.cutlass_scaled_mm(*operands, product.per_column("bias", bias, is_real=True), None, None, out=c)
