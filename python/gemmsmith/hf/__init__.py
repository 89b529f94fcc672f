"""Hugging Face models on gemmsmith's kernels. Importing this makes `experts_implementation="gemmsmith"` a choice."""

from gemmsmith.hf import _experts
from gemmsmith.hf._layers import explain_layers, restore, swap_layers
from gemmsmith.hf._loading import load_model
from gemmsmith.hf._mlps import swap_mlps

__all__ = ["explain_layers", "load_model", "restore", "swap_layers", "swap_mlps"]

_experts.register()
