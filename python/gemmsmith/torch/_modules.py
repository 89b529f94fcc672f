"""Modules whose parameters are those of `nn.Linear` and of a Llama MLP."""

from typing import Any

import torch

from gemmsmith._matmul import Activation, is_gated, matmul_epilogue
from gemmsmith.torch._linear import linear
from gemmsmith.torch._mlp import mlp
from gemmsmith.torch._mlp_epilogues import function_of


def _shown(activation: Activation | None) -> str:
    return repr(getattr(activation, "__name__", activation))


def _only_holds_parameters(layer: torch.nn.Module) -> bool:
    """The hooks of `parallelize_module` change no value, and only say how it is laid out over the ranks."""
    hooks = *layer._forward_pre_hooks.values(), *layer._forward_hooks.values()
    only_layouts = all(getattr(hook, "__module__", "") == "torch.distributed.tensor._api" for hook in hooks)
    return type(layer).forward is torch.nn.Linear.forward and only_layouts


class Linear(torch.nn.Linear):
    """`nn.Linear` with an optional fused activation. The keywords are those of `linear`.

    A gated activation leaves half of `out_features`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
        main_grad: bool = False,
    ) -> None:
        matmul_epilogue(False, activation, "halves", False)  # A bad activation is refused here, not at the first call.
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation
        self.main_grad = main_grad

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias, activation=self.activation, main_grad=self.main_grad)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={_shown(self.activation)}"


class MLP(torch.nn.Module):
    """`mlp` with the parameters `gate_proj` (if `gated`), `up_proj` and `down_proj`. The defaults are Llama's.

    The three layers only hold parameters: they are never called, so one with hooks or its own `forward` is refused.
    Those of `parallelize_module` count only for the input of `up_proj` and the output of `down_proj`.
    With a gated activation and no `gate_proj`, `up_proj` is twice as wide, and holds the gate first.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: Activation = "silu",
        gated: bool = True,
        bias: bool = False,
        main_grad: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.gate_proj = torch.nn.Linear(hidden_size, intermediate_size, bias, device, dtype) if gated else None
        is_packed = is_gated(function_of(activation, gated)) and not gated
        self.up_proj = torch.nn.Linear(hidden_size, intermediate_size * (2 if is_packed else 1), bias, device, dtype)
        self.down_proj = torch.nn.Linear(intermediate_size, hidden_size, bias, device, dtype)
        self.activation = activation
        self.main_grad = main_grad

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        for name, layer in (("gate_proj", gate), ("up_proj", up), ("down_proj", down)):
            if layer is not None and not _only_holds_parameters(layer):
                raise RuntimeError(
                    f"MLP: '{name}' has hooks or a forward of its own, which the fused block would leave out. "
                    "Use torch.nn.utils.parametrize, or build the block from gemmsmith.torch.Linear."
                )
        for lay_out in up._forward_pre_hooks.values():
            x = lay_out(up, (x,))
        y = mlp(
            x,
            None if gate is None else gate.weight,
            up.weight,
            down.weight,
            activation=self.activation,
            gate_bias=None if gate is None else gate.bias,
            up_bias=up.bias,
            down_bias=down.bias,
            main_grad=self.main_grad,
        )
        for lay_out in down._forward_hooks.values():
            y = lay_out(down, (), y)
        return y

    def extra_repr(self) -> str:
        return f"activation={_shown(self.activation)}"
