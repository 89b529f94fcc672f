"""Linear layers and MLP blocks for PyTorch, as functions and as modules, and an expert layer over several GPUs."""

import sys as _sys

from gemmsmith import _frameworks
from gemmsmith.torch._layers.cross_entropy import linear_cross_entropy
from gemmsmith.torch._layers.expert_parallel import Dispatched as Dispatched
from gemmsmith.torch._layers.expert_parallel import expert_parallel_moe
from gemmsmith.torch._layers.linear import linear
from gemmsmith.torch._layers.lora import lora_linear
from gemmsmith.torch._layers.mlp import mlp
from gemmsmith.torch._modules import MLP, Linear
from gemmsmith.torch._ops import hooks as _hooks
from gemmsmith.torch._ops import pytree as _pytree  # noqa: F401

__all__ = ["MLP", "Linear", "expert_parallel_moe", "linear", "linear_cross_entropy", "lora_linear", "mlp"]

_frameworks.register("torch", _hooks.Torch())

# Pickles of release 0.2 name the functions by these modules.
for _name in "expert_parallel", "linear", "mlp":
    _sys.modules[f"{__name__}._{_name}"] = _sys.modules[__name__]
