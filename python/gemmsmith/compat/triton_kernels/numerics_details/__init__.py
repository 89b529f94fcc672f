"""Conversions between number formats."""

from gemmsmith.compat.triton_kernels.numerics_details import mxfp

__all__ = ["mxfp"]
