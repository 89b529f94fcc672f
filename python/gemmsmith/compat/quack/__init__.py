"""The calls of QuACK's `quack.gemm_interface`, for PyTorch tensors on the CPU or a GPU.

They record no gradients and ignore autocast. `lowlevel` has the calls that write into the caller's buffers.
"""

from gemmsmith.compat.quack import lowlevel
from gemmsmith.compat.quack._highlevel import (
    RoundingMode,
    SplitKMode,
    gemm,
    gemm_act,
    gemm_add,
    gemm_add_inplace,
    gemm_dact,
    gemm_dgated,
    gemm_gated,
)

__all__ = [
    "RoundingMode",
    "SplitKMode",
    "gemm",
    "gemm_act",
    "gemm_add",
    "gemm_add_inplace",
    "gemm_dact",
    "gemm_dgated",
    "gemm_gated",
    "lowlevel",
]
