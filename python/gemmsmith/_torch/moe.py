"""`gs.moe` where PyTorch has some say in it. Dynamo can trace `run`."""

from collections.abc import Sequence
from typing import Any

import torch

from gemmsmith import _native
from gemmsmith._activations import Activation, is_formula
from gemmsmith._layer import Layer, traced_activation
from gemmsmith._moe_epilogues import epilogue_texts
from gemmsmith._quantized import Quantized
from gemmsmith._sparse import Sparse24
from gemmsmith._storage import needs_gradient
from gemmsmith._torch import modes, moe_autograd, operators, origins
from gemmsmith._torch.arguments import (
    autocast,
    autocast_one,
    axis_of,
    joined,
    leaves_of,
    parts_of,
    with_each_tensor,
    with_scales,
    without_scales,
)
from gemmsmith._torch.calls import computed, dtype_for, stored, takes_operator
from gemmsmith._torch.shapes import type_name

_TENSOR_COUNT = 7
"""The leading fields of a `Layer` that hold tensors."""


def _tensors_of(layer: Layer) -> list[Any]:
    return leaves_of(*tuple(layer)[:_TENSOR_COUNT])


def _has_usual_kinds(layer: Layer) -> bool:
    """If not, the engine has the words to refuse it."""
    parts = *parts_of(layer.w_in), *parts_of(layer.w_out)
    return (
        all(isinstance(t, torch.Tensor) for t in (layer.x, layer.ids, layer.weights))
        and all(isinstance(part, (torch.Tensor, Quantized, Sparse24)) for part in parts)
        and all(bias is None or isinstance(bias, torch.Tensor) for bias in (layer.bias_in, layer.bias_out))
    )


def run_checked(layer: Layer, activation: Activation) -> Any:
    """A call that needs a gradient and nothing else of PyTorch, and whose arguments the engine has accepted."""
    if not all(t is None or isinstance(t, torch.Tensor) for t in _tensors_of(layer)):
        computed("moe", None)
    texts = epilogue_texts(activation, layer.in_pairs, layer.bias_in is not None, layer.format, type_name(layer.x))
    return origins.tied("moe", lambda: _differentiable(layer, texts[1:], activation), (layer.w_in, layer.w_out))


def run(layer: Layer, activation: Activation, out: Any) -> Any:
    return origins.tied("moe", lambda: _run(layer, activation, out), (layer.w_in, layer.w_out), out)


def _run(layer: Layer, activation: Activation, out: Any) -> Any:
    x, ids, weights, w_in, w_out, bias_in, bias_out, in_pairs, precision, max_sms, dtype, format, invariant = layer
    if not takes_operator("moe", _tensors_of(layer), out) or not _has_usual_kinds(layer):
        return computed("moe", layer.run(traced_activation(activation), out))
    if out is None:
        x, (_, w_in), (_, w_out) = autocast_one(x), autocast(None, w_in), autocast(None, w_out)
    dtype = dtype_for("moe", out, dtype)
    options = in_pairs, precision, max_sms, dtype, format
    layer = Layer(x, ids, weights, w_in, w_out, bias_in, bias_out, *options, invariant)
    is_compiling = torch.compiler.is_dynamo_compiling()
    is_traced = is_compiling or operators.is_traced()
    if not is_traced and not any(map(needs_gradient, _tensors_of(layer))):
        with torch.no_grad():
            return layer.run(traced_activation(activation), out)

    form = in_pairs, bias_in is not None, format, type_name(x)
    if is_compiling:
        from gemmsmith._torch import dynamo

        is_gated, *texts = dynamo.evaluate(epilogue_texts, activation, *form)
    else:
        is_gated, *texts = epilogue_texts(activation, *form)
    if not is_compiling and not modes.is_exporting():
        return stored("moe", _apply(layer, is_gated, texts, activation), out)
    operands = *without_scales(parts_of(w_in)), axis_of(w_in), *without_scales(parts_of(w_out)), axis_of(w_out)
    result = torch.ops.gemmsmith.moe.default(
        x, ids, weights, *operands, bias_in, bias_out, *options, is_gated, texts, invariant
    )
    return stored("moe", result, out)


def _described(argument: Any) -> Any:
    """A traced tensor with the sizes that it was first seen with, which adds no guard."""
    if argument is None:
        return None

    def described(tensor: torch.Tensor) -> torch.Tensor:
        shape = [size if isinstance(size, int) else size.node.hint for size in tensor.shape]
        return torch.empty(shape, dtype=tensor.dtype, device="meta")

    parts = [with_each_tensor(x, described) for x in parts_of(argument)]
    return joined(parts, axis_of(argument))


def _check(layer: Layer, is_gated: bool) -> None:
    if operators.is_traced():
        sizes = [size for tensor in _tensors_of(layer) if tensor is not None for size in tensor.shape]
        if not all(isinstance(size, int) or size.node.has_hint() for size in sizes):
            return  # Each step still checks its own arguments when it runs.
        with torch.utils._python_dispatch._disable_current_modes():
            layer = Layer(*map(_described, layer[:_TENSOR_COUNT]), *layer[_TENSOR_COUNT:])
    layer.run(_native.Activation.named("glu" if is_gated else "relu"), None, check_only=True)


def _flattened(layer: Layer) -> Layer:
    if layer.x.dim() == 2:
        return layer
    x, ids, weights = (t.unsqueeze(0).flatten(0, -2) for t in layer[:3])
    return layer._replace(x=x, ids=ids, weights=weights)


def _shaped(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return y if x.dim() == 2 else y.view(x.shape)


def _differentiable(layer: Layer, texts: Sequence[str], activation: Activation | None) -> torch.Tensor:
    formula = activation if is_formula(activation) else None
    return _shaped(moe_autograd.differentiable(_flattened(layer), texts[1], texts[2], texts[3], formula), layer.x)


def _apply(layer: Layer, is_gated: bool, texts: Sequence[str], activation: Activation | None = None) -> torch.Tensor:
    _check(layer, is_gated)
    if any(map(needs_gradient, _tensors_of(layer))):
        return _differentiable(layer, texts, activation)
    return _shaped(moe_autograd.forward(_flattened(layer), texts[0]), layer.x)


def _weight(values: Sequence[Any], scales: Sequence[Any], scaling: str, axis: int) -> Any:
    return joined(with_scales(values, scales, scaling), axis)


def _operator(x: Any, ids: Any, weights: Any, *rest: Any) -> Any:
    # The dispatcher leaves out a last argument that has its default.
    arguments: list[Any] = [*rest, False]
    *others, is_gated, texts, invariant = arguments[8:18]
    layer = Layer._make((x, ids, weights, _weight(*rest[:4]), _weight(*rest[4:8]), *others, invariant))
    return _apply(layer, is_gated, texts)


# Dynamo sees only this operator, which the next stage of the compiler takes apart.
operators.LIBRARY.define(
    "moe(Tensor x, Tensor ids, Tensor weights, Tensor[] w_in, Tensor[] in_scales, str in_scaling, int in_axis, "
    "Tensor[] w_out, Tensor[] out_scales, str out_scaling, int out_axis, Tensor? bias_in, Tensor? bias_out, "
    "bool in_pairs, str precision, int? max_sms, str? dtype, str? format, bool is_gated, str[] epilogues, "
    "bool batch_invariant=False) -> Tensor"
)
operators.LIBRARY.impl("moe", _operator, "CompositeImplicitAutograd")
