"""The arguments of `gs.moe`, which travel together from the front end to the engine."""

from typing import NamedTuple

from gemmsmith import _native
from gemmsmith._activations import Activation, function_of, is_gated, name_of, remembered
from gemmsmith._frameworks import Tensor
from gemmsmith._value import Value, node_of


class Layer(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor
    w_in: Tensor
    w_out: Tensor
    bias_in: Tensor | None
    bias_out: Tensor | None
    in_pairs: bool
    precision: str
    max_sms: int | None
    out_dtype: str | None
    format: str | None
    """Of the activations, if they are quantized."""
    batch_invariant: bool

    def run(self, activation: _native.Activation, out: Tensor | None, check_only: bool = False) -> Tensor | None:
        """The result; or None, with the call checked and nothing computed, if PyTorch wants a gradient."""
        outputs = _native.moe(*self, activation, out, check_only)
        return None if outputs is None else outputs[0]


def traced_activation(activation: Activation) -> _native.Activation:
    if not isinstance(activation, str) and not callable(activation):
        raise TypeError(f"moe: 'activation' is {activation!r}, but must be a name or a function.")
    return _traced(activation)


@remembered
def _traced(activation: Activation) -> _native.Activation:
    name = activation if isinstance(activation, str) else name_of(activation)
    if name is not None:
        return _native.Activation.named(name)
    function = function_of(activation)
    try:
        build = _native.Activation.gated if is_gated(function) else _native.Activation.plain
    except TypeError:
        raise TypeError(
            f"moe: 'activation' is {activation!r}, but must take (x) or (gate, up). Give other parameters defaults."
        ) from None
    return build(lambda *nodes: node_of(function(*map(Value, nodes)), "moe: the activation's result"))
