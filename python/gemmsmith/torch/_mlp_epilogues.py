"""The epilogues of an MLP's first product, and of the product that starts its backward pass."""

import math
from collections.abc import Callable
from typing import Any

import gemmsmith as gs
from gemmsmith import _activations
from gemmsmith._activations import Activation, is_gated, remembered, saved_type
from gemmsmith._matmul import matmul_epilogue
from gemmsmith._value import Value


def function_of(activation: Activation, has_gate: bool) -> Callable[..., Value]:
    """A function of (gate, up), or of (z) for an MLP that is not gated."""
    if not callable(activation):
        if not isinstance(activation, str) or not activation:
            raise TypeError(f"mlp: 'activation' is {activation!r}, but must be a name or a function.")
        matmul_epilogue(activation, False, "halves", False)  # It explains what is wrong with a name.
    function = _activations.function_of(activation)
    return (lambda gate, up: function(gate) * up) if has_gate and not is_gated(function) else function


@remembered
def activation_text(activation: Activation, has_gate: bool) -> str:
    """The epilogue that activates its one input, on a product with a K of 0."""
    return matmul_epilogue(function_of(activation, has_gate), True, "halves", False).text


@remembered
def epilogue_texts(
    activation: Activation, has_gate: bool, has_bias: tuple[bool, bool], wanted: tuple[bool, bool, bool], dtype: str
) -> tuple[str, str, str]:
    """Three epilogues. `has_bias` is of gate and up, and `wanted` says which of the last three results are needed.

    - inference: (acc, *biases) gives h, the activation.
    - training: (acc, *biases) gives h and z, the pre-activation.
    - backward: (h's gradient, z) gives z's gradient, then h and the gradients of the gate's and up's biases.
      In float16, z's gradient is float32, and its greatest finite magnitude comes last.
    """
    function = function_of(activation, has_gate)
    splits = is_gated(function)
    is_wide = saved_type(_activations.function_of(activation), dtype) != dtype

    def saved(z: Value) -> Value:
        return gs.cast(z, "float32") if is_wide else z

    def parts(z: Value) -> tuple[Value, ...]:
        return gs.halves(z) if splits else (z,)

    def training(acc: Value, *biases: Value) -> tuple[Value, Value]:
        if not has_gate:
            z = acc + biases[0] if biases else acc
            return function(*parts(z)), saved(z)
        gate, up = gs.halves(acc)
        gate = gate + biases[0] if has_bias[0] else gate
        up = up + biases[-1] if has_bias[1] else up
        return function(gate, up), saved(gs.join_halves(gate, up) if biases else acc)

    def backward(acc: Value, z: Value) -> list[Any]:
        h, pullback = gs.vjp(function, *parts(z))
        gradients = pullback(acc)
        whole = gs.join_halves(*gradients) if splits else gradients[0]
        extras = h, gs.sum(gradients[0], axis=-2), gs.sum(gradients[1] if has_gate else whole, axis=-2)
        others = [extra for extra, is_wanted in zip(extras, wanted, strict=True) if is_wanted]
        if dtype != "float16":
            return [whole, *others]
        return [gs.cast(whole, "float32"), *others, gs.absmax(gs.where(abs(whole) < math.inf, whole, 0.0))]

    biases = (0.0,) * sum(has_bias)
    inference = gs.fuse(lambda acc, *biases: training(acc, *biases)[0])
    return inference.text(*biases), gs.fuse(training).text(*biases), gs.fuse(backward).text()
