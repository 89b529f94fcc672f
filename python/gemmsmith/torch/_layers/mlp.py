"""`mlp`: two layers and their activation, with no pointwise pass in either direction."""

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
from gemmsmith.torch._layers.linear import linear
from gemmsmith.torch._ops import modes


def mlp(
    x: torch.Tensor,
    gate_weight: torch.Tensor | Quantized | Packed | Sparse24 | None,
    up_weight: torch.Tensor | Quantized | Packed | Sparse24,
    down_weight: torch.Tensor | Quantized | Packed | Sparse24,
    *,
    activation: Activation = "silu",
    gate_bias: torch.Tensor | None = None,
    up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    fp8: Fp8 | None = None,
    main_grad: bool = False,
    precision: Precision | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> torch.Tensor:
    """Computes `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` if `gate_weight` is None.

    Weights are (out_features, in_features), as in `nn.Linear`. Beside them, only `x` and the pre-activation are saved.
    A `gs.Quantized`, `gs.pack(w.T).T` or `gs.sparse24(w.T).T` is frozen, and passes gradients on.

    Args:
        activation: A name or a function, as for `gs.matmul`. A gated one, such as "swiglu", takes `gate(x)` and
            `up(x)`; with no `gate_weight`, it takes the two halves of `up(x)`.
        main_grad: The backward pass adds each weight's gradient into its `.main_grad`, and gives `.grad` nothing.
        precision: With `fp8`, `batch_invariant` and `max_sms`, as for `linear`.
    """
    arguments = x, gate_weight, up_weight, down_weight, gate_bias, up_bias, down_bias
    if not is_ordinary(arguments):
        keywords: Any = {"fp8": fp8, "precision": precision, "batch_invariant": batch_invariant, "max_sms": max_sms}
        return _unfused(x, arguments[1:4], arguments[4:], activation, main_grad, keywords)
    constants = "mlp", activation_field("mlp", activation), modes.precision_for(precision, x), batch_invariant, max_sms
    main_grads = ("gate_weight", "up_weight", "down_weight") if main_grad else ()
    if fp8 is not None:
        return in_fp8(fp8, constants, arguments, main_grads)
    if main_grad:
        return with_main_grad(constants, arguments, main_grads)
    return _dispatch.call(layer_text, constants, arguments)[0]  # type: ignore[no-any-return]


def _unfused(x: Any, weights: Any, biases: Any, activation: Activation, main_grad: bool, keywords: Any) -> torch.Tensor:
    """On each rank's shards, or else layer by layer."""
    if any(map(modes.is_distributed, (x, *weights, *biases))):
        from gemmsmith.torch._layers import sharded

        sharded.refuse_main_grad("mlp", main_grad)
        return sharded.mlp(functools.partial(mlp, **keywords), x, weights, biases, activation)  # type: ignore[no-any-return]
    first = [
        linear(x, weights[i], biases[i], main_grad=main_grad, **keywords) for i in (0, 1) if weights[i] is not None
    ]
    return linear(activated("mlp", first, activation), weights[2], biases[2], main_grad=main_grad, **keywords)
