"""Fused products and expert layers for JAX, under `jit`, `grad` and `vmap`, on the CPU and NVIDIA GPUs."""

from gemmsmith.jax import _handlers
from gemmsmith.jax._front import fuse, matmul, moe

__all__ = ["fuse", "matmul", "moe"]

_handlers.register()
