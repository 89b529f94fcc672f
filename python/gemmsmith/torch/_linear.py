"""`linear`: `gs.matmul` in the terms of `torch.nn.functional.linear`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from gemmsmith import _dispatch
from gemmsmith._activations import Activation
from gemmsmith._matmul import matmul, matmul_text
from gemmsmith._options import DEFAULTS, Options, Precision
from gemmsmith._packed import Packed
from gemmsmith._quantized import Quantized
from gemmsmith._sparse import Sparse24
from gemmsmith._torch import autograd, modes, operators
from gemmsmith._torch.arguments import autocast, autocast_one, is_distributed
from gemmsmith.torch._main_grad import main_grad_of
from gemmsmith.torch._mlp_epilogues import activation_text


def _accumulating(
    text: str, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, main_grad: torch.Tensor, *rest: Any
) -> torch.Tensor:
    precision, max_sms, batch_invariant = rest
    inputs, options = () if bias is None else (bias,), Options(precision, max_sms, batch_invariant=batch_invariant)
    epilogue = operators.parse(text, "linear")
    return autograd.product(epilogue, x, weight.mT, inputs, None, options, main_grad=main_grad)[0]


# Dynamo sees only this operator, which the next stage of the compiler takes apart.
operators.LIBRARY.define(
    "linear(str epilogue, Tensor x, Tensor weight, Tensor? bias, Tensor main_grad, str precision, int? max_sms, "
    "bool batch_invariant) -> Tensor"
)
operators.LIBRARY.impl("linear", _accumulating, "CompositeImplicitAutograd")


def activated(call: str, products: Sequence[torch.Tensor], activation: Activation) -> torch.Tensor:
    """A pass of its own over one product, or over those of a gate and an up."""
    for z in filter(modes.is_overridden, products):
        raise TypeError(
            f"{call}: a product's result is a {type(z).__name__}, whose meaning gemmsmith's activation would not "
            "follow. Use PyTorch's own layers for it."
        )
    z = products[0] if len(products) == 1 else torch.cat(tuple(products), -1)
    empty = z.detach()[..., :0], z.new_empty(0, z.shape[-1])
    if torch.compiler.is_dynamo_compiling():
        from gemmsmith._torch import dynamo

        text = dynamo.evaluate(activation_text, activation, len(products) == 2)
        return dynamo.run(call, text, 1, *empty, (z,), None, None, DEFAULTS)[0]
    epilogue = operators.parse(activation_text(activation, len(products) == 2), call)
    return _dispatch.run(epilogue, *empty, (z,), None, None, DEFAULTS)[0]  # type: ignore[no-any-return]


def _by_pytorch(x: Any, weight: Any, bias: Any, activation: Activation | None, is_strict: bool) -> torch.Tensor:
    """A subclass of tensors, or a mode, knows `F.linear` and not us."""
    if is_strict or not isinstance(weight, torch.Tensor):
        raise TypeError(
            "linear: a tensor subclass or a TorchFunctionMode has a say in this call, which only PyTorch's own linear "
            "can honour. That has no 'main_grad', 'batch_invariant' or gemmsmith's weights. Pass plain tensors."
        )
    z = torch.nn.functional.linear(x, weight, bias)
    return z if activation is None else activated("linear", [z], activation)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor | Quantized | Packed | Sparse24,
    bias: torch.Tensor | None = None,
    *,
    activation: Activation | None = None,
    main_grad: bool = False,
    precision: Precision | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> torch.Tensor:
    """Computes `activation(x @ weight.T + bias)` in one product.

    Args:
        x: (..., in_features).
        weight: (out_features, in_features). A `gs.Quantized`, `gs.pack(w.T).T` or `gs.sparse24(w.T).T` is frozen, and
            passes gradients on.
        bias: (out_features,).
        activation: As for `gs.matmul`. A gated one takes the first half of the features as the gate.
        main_grad: The backward pass adds the weight's gradient into `weight.main_grad`, and gives `.grad` nothing.
        precision: As for `gs.matmul`. None is "tf32" if `torch.set_float32_matmul_precision` allows that.
        batch_invariant: As for `gs.matmul`, in the forward pass.
        max_sms: As for `gs.matmul`, in both passes.
    """
    if len(weight.shape) != 2:
        raise ValueError(f"linear: 'weight' is {tuple(weight.shape)}, but must be (out_features, in_features).")
    if len(x.shape) == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"linear: 'x' is {tuple(x.shape)}, but must end in the {weight.shape[1]} columns of 'weight'.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"linear: 'bias' is {tuple(bias.shape)}, but needs one value for each row of 'weight'.")
    if any(map(modes.is_overridden, (x, weight, bias))) or modes.has_function_mode():
        if not any(map(is_distributed, (x, weight, bias))):
            return _by_pytorch(x, weight, bias, activation, main_grad or batch_invariant)
        from gemmsmith.torch import _sharded

        _sharded.refuse_main_grad("linear", main_grad)
        local = functools.partial(linear, precision=precision, batch_invariant=batch_invariant, max_sms=max_sms)
        return _sharded.linear(local, x, weight, bias, activation)  # type: ignore[no-any-return]
    buffer = main_grad_of("linear", "weight", weight) if main_grad else None
    precision = modes.precision_for(precision, x)
    result: torch.Tensor
    if buffer is None:
        options: Any = {"precision": precision, "batch_invariant": batch_invariant, "max_sms": max_sms}
        result = matmul(x, autocast_one(weight).mT, bias=bias, activation=activation, **options)
    elif torch.compiler.is_dynamo_compiling():
        from gemmsmith._torch import dynamo

        text = dynamo.evaluate(matmul_text, activation, bias is not None, "halves", False)
        result = torch.ops.gemmsmith.linear.default(
            text, *autocast(x, weight), bias, buffer, precision, max_sms, batch_invariant
        )
    else:
        text = matmul_text(activation, bias is not None, "halves", False)
        result = _accumulating(text, *autocast(x, weight), bias, buffer, precision, max_sms, batch_invariant)
    return result
