"""Hugging Face models on gemmsmith's kernels. Importing this makes `experts_implementation="gemmsmith"` a choice."""

from gemmsmith.hf import _experts
from gemmsmith.hf._loading import load_model
from gemmsmith.hf._mlps import restore, swap_mlps

__all__ = ["load_model", "restore", "swap_mlps"]

_experts.register()
