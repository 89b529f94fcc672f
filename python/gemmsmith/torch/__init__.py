"""Linear layers and MLP blocks for PyTorch, as functions and as modules, and an expert layer over several GPUs."""

from gemmsmith._torch import moe as _moe  # noqa: F401  # It defines the operators of saved expert layers.
from gemmsmith.torch._expert_parallel import expert_parallel_moe
from gemmsmith.torch._linear import linear
from gemmsmith.torch._mlp import mlp
from gemmsmith.torch._modules import MLP, Linear

__all__ = ["MLP", "Linear", "expert_parallel_moe", "linear", "mlp"]
