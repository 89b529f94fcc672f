"""The mixture-of-experts calls of `triton_kernels`, in its modules, for PyTorch tensors on the CPU or a GPU."""

from gemmsmith.compat.triton_kernels import (
    matmul_ogs,
    numerics,
    numerics_details,
    routing,
    swiglu,
    tensor,
    tensor_details,
)

__all__ = ["matmul_ogs", "numerics", "numerics_details", "routing", "swiglu", "tensor", "tensor_details"]
