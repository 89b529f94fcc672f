"""Modules whose parameters are those of `nn.Linear` and of a Llama MLP."""

from typing import Any

import torch

from gemmsmith import _native
from gemmsmith._dispatch import Fp8, Precision, fp8_field
from gemmsmith._epilogue.activations import Activation, activation_field, is_gated
from gemmsmith.torch._layers.common import activated, layer_text
from gemmsmith.torch._layers.linear import linear
from gemmsmith.torch._layers.mlp import mlp
from gemmsmith.torch._ops.modes import check_options, has_global_hooks


def _check_activation(kind: str, activation: Activation | None) -> None:
    """A bad one is refused as the module is made, and not at its first call."""
    _native.recipe_of(layer_text, (kind, activation_field(kind, activation), "default", False, None))


def _shown(activation: Activation | None) -> str:
    return repr(getattr(activation, "__name__", activation))


def _is_layout(hook: Any) -> bool:
    """The hooks of `parallelize_module` change no value, and only say how it is laid out over the ranks."""
    return getattr(hook, "__module__", "") == "torch.distributed.tensor._api"


def _only_holds_parameters(layer: Any) -> bool:
    if layer is None:
        return True
    before, after = layer._forward_pre_hooks, layer._forward_hooks
    if len(before) + len(after) and not all(map(_is_layout, (*before.values(), *after.values()))):
        return False
    is_plain = type(layer).forward is torch.nn.Linear.forward and "forward" not in layer.__dict__
    return is_plain and not len(layer._backward_pre_hooks) + len(layer._backward_hooks)


class _Layer(torch.nn.Module):
    """The keywords of a layer's function. These defaults also serve modules that were pickled without them."""

    activation: Activation | None
    main_grad: bool
    fp8: Fp8 | None = None
    precision: Precision | None = None
    batch_invariant: bool = False
    max_sms: int | None = None


class Linear(torch.nn.Linear, _Layer):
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
        fp8: Fp8 | None = None,
        main_grad: bool = False,
        precision: Precision | None = None,
        batch_invariant: bool = False,
        max_sms: int | None = None,
    ) -> None:
        _check_activation("linear", activation)
        fp8_field("Linear", fp8)
        check_options("Linear", precision, batch_invariant, max_sms)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation, self.fp8, self.main_grad = activation, fp8, main_grad
        self.precision, self.batch_invariant, self.max_sms = precision, batch_invariant, max_sms

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(
            input,
            self.weight,
            self.bias,
            activation=self.activation,
            fp8=self.fp8,
            main_grad=self.main_grad,
            precision=self.precision,
            batch_invariant=self.batch_invariant,
            max_sms=self.max_sms,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={_shown(self.activation)}"


class MLP(_Layer):
    """`mlp` with the parameters `gate_proj` (if `gated`), `up_proj` and `down_proj`. The defaults are Llama's.

    The three layers are called, and the block is not fused, only while one has a hook, a wrapper or its own `forward`.
    The hooks of `parallelize_module` count only for the input of `up_proj` and the output of `down_proj`.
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
        fp8: Fp8 | None = None,
        main_grad: bool = False,
        precision: Precision | None = None,
        batch_invariant: bool = False,
        max_sms: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _check_activation("mlp", activation)
        fp8_field("MLP", fp8)
        check_options("MLP", precision, batch_invariant, max_sms)
        super().__init__()
        self.gate_proj = torch.nn.Linear(hidden_size, intermediate_size, bias, device, dtype) if gated else None
        is_packed = not gated and is_gated(activation)
        self.up_proj = torch.nn.Linear(hidden_size, intermediate_size * (2 if is_packed else 1), bias, device, dtype)
        self.down_proj = torch.nn.Linear(intermediate_size, hidden_size, bias, device, dtype)
        self.activation, self.fp8, self.main_grad = activation, fp8, main_grad
        self.precision, self.batch_invariant, self.max_sms = precision, batch_invariant, max_sms

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        if has_global_hooks() or not all(map(_only_holds_parameters, (gate, up, down))):
            return self._layer_by_layer(x)
        for lay_out in up._forward_pre_hooks.values():
            x = lay_out(up, (x,))
        y = mlp(
            x,
            None if gate is None else gate.weight,
            up.weight,
            down.weight,
            gate_bias=None if gate is None else gate.bias,
            up_bias=up.bias,
            down_bias=down.bias,
            activation=self.activation,  # type: ignore[arg-type]
            fp8=self.fp8,
            main_grad=self.main_grad,
            precision=self.precision,
            batch_invariant=self.batch_invariant,
            max_sms=self.max_sms,
        )
        for lay_out in down._forward_hooks.values():
            y = lay_out(down, (), y)
        return y

    def _layer_by_layer(self, x: torch.Tensor) -> torch.Tensor:
        if self.main_grad or self.batch_invariant:
            raise RuntimeError(
                "MLP: a layer has a hook or a forward of its own, so it must be called, but then 'main_grad' and "
                "'batch_invariant' would not hold. Build the block from gemmsmith.torch.Linear."
            )
        first = [layer(x) for layer in (self.gate_proj, self.up_proj) if layer is not None]
        return self.down_proj(activated("MLP", first, self.activation))  # type: ignore[no-any-return, arg-type]

    def extra_repr(self) -> str:
        return f"activation={_shown(self.activation)}"


def _keep_activation(parent: torch.nn.Module, name: str, child: Any) -> None:
    """Tools that rewrite every `nn.Linear` take a `Linear` for one, and would lose its activation.

    PyTorch calls this whenever a module takes a child.
    """
    # peft adds to its base layer's result, and merges into its weight.
    is_wrapped = name == "base_layer" and isinstance(child, Linear) and hasattr(parent, "merge")
    layer = child if is_wrapped else parent._modules.get(name)
    if not isinstance(layer, Linear) or layer.activation is None or child is None:
        return
    sizes = getattr(child, "in_features", None), getattr(child, "out_features", None)
    count = layer.in_features * layer.out_features
    is_alike = sizes == (layer.in_features, layer.out_features) or any(
        x.numel() == count for x in (*child.parameters(), *child.buffers())
    )
    is_deliberate = isinstance(child, torch.nn.Sequential) or any(isinstance(x, Linear) for x in child.modules())
    if is_wrapped or (is_alike and not is_deliberate):
        raise TypeError(
            f"Linear: {type(parent if is_wrapped else child).__name__} would treat it as a plain linear layer, but it "
            f"has the activation {_shown(layer.activation)}. Make the activation a module of its own. To replace "
            "the layer all the same, first set its .activation to None."
        )


torch.nn.modules.module.register_module_module_registration_hook(_keep_activation)
