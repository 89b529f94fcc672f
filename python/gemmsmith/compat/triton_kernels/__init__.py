"""The mixture-of-experts calls of `triton_kernels`, in its modules, for PyTorch tensors on the CPU or a GPU."""

from gemmsmith.compat.triton_kernels import matmul_ogs, numerics, routing, swiglu

__all__ = ["matmul_ogs", "numerics", "routing", "swiglu"]
