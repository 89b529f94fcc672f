"""How a wrapped tensor lies in memory."""

from gemmsmith.compat.triton_kernels.tensor_details import layout

__all__ = ["layout"]
