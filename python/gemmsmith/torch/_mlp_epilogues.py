"""The epilogues of an MLP's first product, and of the product that starts its backward pass."""

from collections.abc import Callable
from typing import Any

import gemmsmith as gs
from gemmsmith import _matmul
from gemmsmith._matmul import Activation, is_gated, matmul_epilogue
from gemmsmith._memo import remembered
from gemmsmith._value import Value


def function_of(activation: Activation, has_gate: bool) -> Callable[..., Value]:
    """A function of (gate, up), or of (z) for an MLP that is not gated."""
    if not callable(activation):
        if not isinstance(activation, str) or not activation:
            raise TypeError(f"mlp: 'activation' is {activation!r}, but must be a name or a function.")
        matmul_epilogue(False, activation, "halves", False)  # It explains what is wrong with a name.
    function = _matmul.function_of(activation)
    return (lambda gate, up: function(gate) * up) if has_gate and not is_gated(function) else function


@remembered
def epilogue_texts(
    activation: Activation, has_gate: bool, has_bias: tuple[bool, bool], wanted: tuple[bool, bool, bool]
) -> tuple[str, str, str]:
    """Three epilogues. `has_bias` is of gate and up, and `wanted` says which of the last three results are needed.

    - inference: (acc, *biases) gives h, the activation.
    - training: (acc, *biases) gives h and z, the pre-activation.
    - backward: (h's gradient, z) gives z's gradient, then h and the gradients of the gate's and up's biases.
    """
    function = function_of(activation, has_gate)
    splits = is_gated(function)

    def parts(z: Value) -> tuple[Value, ...]:
        return gs.halves(z) if splits else (z,)

    def training(acc: Value, *biases: Value) -> tuple[Value, Value]:
        if not has_gate:
            z = acc + biases[0] if biases else acc
            return function(*parts(z)), z
        gate, up = gs.halves(acc)
        gate = gate + biases[0] if has_bias[0] else gate
        up = up + biases[-1] if has_bias[1] else up
        return function(gate, up), gs.join_halves(gate, up) if biases else acc

    def backward(acc: Value, z: Value) -> list[Any]:
        h, pullback = gs.vjp(function, *parts(z))
        gradients = pullback(acc)
        whole = gs.join_halves(*gradients) if splits else gradients[0]
        extras = h, gs.sum(gradients[0], axis=-2), gs.sum(gradients[1] if has_gate else whole, axis=-2)
        return [whole, *(extra for extra, is_wanted in zip(extras, wanted, strict=True) if is_wanted)]

    biases = (0.0,) * sum(has_bias)
    inference = gs.fuse(lambda acc, *biases: training(acc, *biases)[0])
    return inference.text(*biases), gs.fuse(training).text(*biases), gs.fuse(backward).text()
