"""The epilogues of an expert layer's first product, and of the product that starts its backward pass."""

from gemmsmith import _functions as gs
from gemmsmith._activations import Activation, function_of, remembered, saved_type
from gemmsmith._dtypes import MX_BLOCK, MX_FORMATS
from gemmsmith._fuse import fuse
from gemmsmith._layer import traced_activation
from gemmsmith._quantize import quantize
from gemmsmith._value import Value


def activation_block(format: str) -> tuple[int, int]:
    return MX_BLOCK if format in MX_FORMATS else (1, 128)


def epilogue_texts(
    activation: Activation, in_pairs: bool, has_bias: bool, format: str | None, dtype: str
) -> tuple[bool, str, str, str, str]:
    """Whether the activation is gated, three epilogues, and the type in which a layer of `dtype` saves z.

    - inference: (acc, bias if any) gives h, the activation, which is quantized if there is a `format`.
    - training: the same gives h and z, the pre-activation.
    - backward: (h's gradient before routing weights, z, s the routing weight) gives z's gradient, s * h, s's gradient
      and the bias's.
    """
    is_gated = traced_activation(activation).is_gated
    return is_gated, *_texts(activation, is_gated, in_pairs, has_bias, format, dtype)


@remembered
def _texts(
    activation: Activation, is_gated: bool, in_pairs: bool, has_bias: bool, format: str | None, dtype: str
) -> tuple[str, str, str, str]:
    function = function_of(activation)

    def parts(z: Value) -> tuple[Value, ...]:
        return (gs.pairs(z) if in_pairs else gs.halves(z)) if is_gated else (z,)

    def training(acc: Value, bias_in: Value | None) -> tuple[Value, Value]:
        z = acc if bias_in is None else acc + bias_in
        h = function(*parts(z))
        return h if format is None else quantize(h, format, block=activation_block(format)), z

    def backward(acc: Value, z: Value, s: Value) -> tuple[Value, ...]:
        h, pullback = gs.vjp(function, *parts(z))
        gradients = pullback(acc * s)
        dz = (gs.join_pairs if in_pairs else gs.join_halves)(*gradients) if is_gated else gradients[0]
        return dz, h * s, gs.sum(h * acc, axis=-1), gs.sum(dz, axis=-2, per_group=True)

    bias = 0.0 if has_bias else None
    inference = fuse(lambda acc, bias_in: training(acc, bias_in)[0])
    return inference.text(bias), fuse(training).text(bias), fuse(backward).text(), saved_type(function, dtype)
