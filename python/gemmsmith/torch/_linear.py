"""`linear`: `gs.matmul` in the terms of `torch.nn.functional.linear`."""

import torch

from gemmsmith._matmul import Activation, matmul, matmul_text
from gemmsmith._options import DEFAULTS
from gemmsmith._packed import Packed
from gemmsmith._quantized import Quantized
from gemmsmith._sparse import Sparse24
from gemmsmith._torch import autograd, operators
from gemmsmith._torch.arguments import autocast, is_distributed
from gemmsmith.torch._main_grad import main_grad_of


def _accumulating(
    text: str, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, main_grad: torch.Tensor
) -> torch.Tensor:
    inputs = () if bias is None else (bias,)
    epilogue = operators.parse(text, "linear")
    return autograd.product(epilogue, x, weight.mT, inputs, None, DEFAULTS, main_grad=main_grad)[0]


# Dynamo sees only this operator, which the next stage of the compiler takes apart.
operators.LIBRARY.define("linear(str epilogue, Tensor x, Tensor weight, Tensor? bias, Tensor main_grad) -> Tensor")
operators.LIBRARY.impl("linear", _accumulating, "CompositeImplicitAutograd")


def linear(
    x: torch.Tensor,
    weight: torch.Tensor | Quantized | Packed | Sparse24,
    bias: torch.Tensor | None = None,
    *,
    activation: Activation | None = None,
    main_grad: bool = False,
) -> torch.Tensor:
    """Computes `activation(x @ weight.T + bias)` in one product.

    Args:
        x: (..., in_features).
        weight: (out_features, in_features). A `gs.Quantized`, `gs.pack(w.T).T` or `gs.sparse24(w.T).T` is frozen, and
            passes gradients on.
        bias: (out_features,).
        activation: As for `gs.matmul`. A gated one takes the first half of the features as the gate.
        main_grad: The backward pass adds the weight's gradient into `weight.main_grad`, and gives `.grad` nothing.
    """
    if len(weight.shape) != 2:
        raise ValueError(f"linear: 'weight' is {tuple(weight.shape)}, but must be (out_features, in_features).")
    if len(x.shape) == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"linear: 'x' is {tuple(x.shape)}, but must end in the {weight.shape[1]} columns of 'weight'.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"linear: 'bias' is {tuple(bias.shape)}, but needs one value for each row of 'weight'.")
    if is_distributed(x) or is_distributed(weight) or is_distributed(bias):
        from gemmsmith.torch import _sharded

        _sharded.refuse_main_grad("linear", main_grad)
        return _sharded.linear(linear, x, weight, bias, activation)  # type: ignore[no-any-return]
    buffer = main_grad_of("linear", "weight", weight) if main_grad else None
    result: torch.Tensor
    if buffer is None:
        result = matmul(x, weight.mT, bias=bias, activation=activation)
    elif torch.compiler.is_dynamo_compiling():
        from gemmsmith._torch import dynamo

        text = dynamo.evaluate(matmul_text, activation, bias is not None, "halves", False)
        result = torch.ops.gemmsmith.linear.default(text, *autocast(x, weight), bias, buffer)
    else:
        text = matmul_text(activation, bias is not None, "halves", False)
        result = _accumulating(text, *autocast(x, weight), bias, buffer)
    return result
