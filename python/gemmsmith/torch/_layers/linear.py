"""`linear`: `gs.matmul` in the terms of `torch.nn.functional.linear`."""

import functools
from typing import Any

import torch

from gemmsmith import _dispatch
from gemmsmith._dispatch import Fp8, Precision
from gemmsmith._epilogue.activations import Activation, activation_field
from gemmsmith._operands.packed import Packed
from gemmsmith._operands.quantized import Quantized
from gemmsmith._operands.sparse import Sparse24
from gemmsmith.torch._layers.common import activated, in_fp8, is_ordinary, layer_text, with_main_grad
from gemmsmith.torch._ops import modes


def _by_pytorch(x: Any, weight: Any, bias: Any, activation: Activation | None, is_strict: bool) -> torch.Tensor:
    """A subclass of tensors, or a mode, knows `F.linear` and not us."""
    if is_strict or not isinstance(weight, torch.Tensor):
        raise TypeError(
            "linear: a tensor subclass or a TorchFunctionMode has a say in this call, which only PyTorch's own linear "
            "can honour. That has no 'fp8', 'main_grad', 'batch_invariant' or gemmsmith's weights. Pass plain tensors."
        )
    z = torch.nn.functional.linear(x, weight, bias)
    return z if activation is None else activated("linear", [z], activation)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor | Quantized | Packed | Sparse24,
    bias: torch.Tensor | None = None,
    *,
    activation: Activation | None = None,
    fp8: Fp8 | None = None,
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
        fp8: "tensor", "row" or "block": what has a scale of its own, as all three products run in fp8. The weight may
            then be of any float type. A layer that is too small to gain stays in x's type, unless ":always" follows.
        main_grad: The backward pass adds the weight's gradient into `weight.main_grad`, and gives `.grad` nothing.
        precision: As for `gs.matmul`. None is "tf32" if `torch.set_float32_matmul_precision` allows that.
        batch_invariant: As for `gs.matmul`, in the forward pass.
        max_sms: As for `gs.matmul`, in both passes.
    """
    arguments = x, weight, bias
    if not is_ordinary(arguments):
        if not any(map(modes.is_distributed, arguments)):
            return _by_pytorch(x, weight, bias, activation, main_grad or batch_invariant or fp8 is not None)
        from gemmsmith.torch._layers import sharded

        sharded.refuse_main_grad("linear", main_grad)
        local = functools.partial(
            linear, fp8=fp8, precision=precision, batch_invariant=batch_invariant, max_sms=max_sms
        )
        return sharded.linear(local, x, weight, bias, activation)  # type: ignore[no-any-return]
    field = "" if activation is None else activation_field("linear", activation)
    constants = "linear", field, modes.precision_for(precision, x), batch_invariant, max_sms
    if fp8 is not None:
        return in_fp8(fp8, constants, arguments, ("weight",) if main_grad else ())
    if main_grad:
        return with_main_grad(constants, arguments, ("weight",))
    return _dispatch.call(layer_text, constants, arguments)[0]  # type: ignore[no-any-return]
