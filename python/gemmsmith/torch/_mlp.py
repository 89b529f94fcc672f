"""`mlp`: two layers and their activation, with no pointwise pass in either direction."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gemmsmith._activations import Activation, is_formula
from gemmsmith._concat import Concat
from gemmsmith._matmul import matmul_epilogue
from gemmsmith._options import Options, Precision
from gemmsmith._packed import Packed, unpacked
from gemmsmith._quantized import Quantized, has_origin, refuse_gradient
from gemmsmith._sparse import Sparse24
from gemmsmith._storage import needs_gradient
from gemmsmith._torch import autograd, formulas, modes, operators, origins
from gemmsmith._torch.arguments import (
    autocast_one,
    dense,
    is_distributed,
    joined,
    with_scales,
    without_scales,
)
from gemmsmith._torch.narrowing import narrowed
from gemmsmith._torch.operands import Layout, summed_product
from gemmsmith._torch.shapes import type_name
from gemmsmith.torch._linear import activated, linear
from gemmsmith.torch._main_grad import main_grad_of
from gemmsmith.torch._mlp_epilogues import epilogue_texts

_WEIGHT_NAMES = ("gate_weight", "up_weight", "down_weight")


def _present(*tensors: Any) -> tuple[Any, ...]:
    return tuple([tensor for tensor in tensors if tensor is not None])


def _forward(
    text: str, x: torch.Tensor, weights: Sequence[Any], biases: Sequence[Any], options: Options
) -> tuple[torch.Tensor, ...]:
    """The result, and the pre-activation if the first epilogue, `text`, gives it."""
    first = joined([weight.mT for weight in _present(*weights[:2])], -1)
    h, *z = autograd.product(operators.parse(text, "mlp"), x, first, _present(*biases[:2]), None, options)
    if h.shape[1] != weights[2].shape[1]:
        raise ValueError(
            f"mlp: 'down_weight' is {tuple(weights[2].shape)}, but needs a column for each of the activation's "
            f"{h.shape[1]}. Weights are (out_features, in_features)."
        )
    last = matmul_epilogue(None, biases[2] is not None, "halves", False)
    return *autograd.product(last, h, weights[2].mT, _present(biases[2]), None, options), *z


def _by_pytorch(formula: Any, x: torch.Tensor, *parameters: Any) -> torch.Tensor:
    def layer(x: torch.Tensor, i: int) -> torch.Tensor:
        weight, bias = (t.dequantize() if isinstance(t, Quantized) else t for t in parameters[i::3])
        return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

    z = torch.cat([layer(x, i) for i in (0, 1) if parameters[i] is not None], -1)
    return layer(formulas.activated(formula, z), 2)


class _Call(NamedTuple):
    texts: Sequence[str]
    main_grads: Sequence[Any]
    options: Options
    formula: Any = None
    """The activation, if it is a model's own, which PyTorch can compute too."""


class _Mlp(torch.autograd.Function):
    """Takes a `_Call`, x as a matrix, then the weights and the biases of gate, up and down."""

    @staticmethod
    def forward(ctx: Any, call: _Call, x: torch.Tensor, *parameters: Any) -> Any:
        weights, biases = parameters[:3], parameters[3:]
        y, z = _forward(call.texts[1], x, weights, biases, call.options)
        values, scales, ctx.scaling = without_scales(weights)
        keeps_x = call.formula is not None or any(ctx.needs_input_grad[2:4])
        ctx.save_for_backward(x if keeps_x else None, z, *(biases if call.formula else [None] * 3), *values, *scales)
        ctx.call, ctx.bias_types = call, [None if bias is None else bias.dtype for bias in biases]
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
        x, z, *others = ctx.saved_tensors
        call, biases = ctx.call, others[:3]
        gate, up, down = with_scales(others[3:6], others[6:], ctx.scaling)
        if call.formula is not None and formulas.needs_pytorch(dy):
            function, inputs = functools.partial(_by_pytorch, call.formula), (x, gate, up, down, *biases)
            return None, *formulas.gradients_by_pytorch(function, inputs, ctx.needs_input_grad[1:], dy)
        if torch.is_grad_enabled():
            raise RuntimeError(
                "mlp: the backward pass has create_graph=True, but mlp has no second derivative. "
                "Build the block from gemmsmith.torch.linear or gs.matmul, which have one."
            )
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[1], ctx.needs_input_grad[2:5], ctx.needs_input_grad[5:]
        options = Options(call.options.precision, call.options.max_sms)
        d_weights: list[Any] = [None] * 3
        d_biases: list[Any] = [None] * 3

        # The pre-activation is the largest tensor here, so its gradient takes its place where nothing will miss it.
        epilogue, is_half = operators.parse(call.texts[2], "mlp"), dy.dtype is torch.float16
        has_room = (is_half or z.dtype is dy.dtype) and autograd.is_last_use()
        out = (z, *[None] * (epilogue.output_count - 1)) if has_room else None
        dz, *others = operators.launch(epilogue, dy, dense(down), (z,), out, None, options)
        if wants_weight[2]:  # This comes first, which frees the activation before any other gradient is allocated.
            d_weights[2] = _weight_gradient(dy, others.pop(0), down, call.main_grads[2], options, None)
        if wants_bias[2]:
            d_biases[2] = dy.sum(0, dtype=ctx.bias_types[2])

        dz, scale = narrowed(autograd.product, dz, dy.dtype, options, others.pop()) if is_half else (dz, None)
        first = joined(_present(dense(gate), dense(up)), -2)
        dx = autograd.multiply(dz, first, options=options, scale=scale) if wants_x else None
        for i, (weight, d_part) in enumerate(zip((gate, up), (dz, dz) if gate is None else _halves(dz), strict=True)):
            if wants_weight[i]:
                d_weights[i] = _weight_gradient(d_part, x, weight, call.main_grads[i], options, scale)
            if wants_bias[i]:
                d_biases[i] = others.pop(0).to(ctx.bias_types[i])
        return None, dx, *d_weights, *d_biases


def _weight_gradient(
    dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, main_grad: Any, options: Options, scale: Any
) -> torch.Tensor | None:
    if main_grad is None:
        return summed_product(
            functools.partial(autograd.multiply, options=options, scale=scale), dy, x, Layout.of(weight)
        )
    autograd.add_weight_gradient(dy, x, main_grad, options, scale)
    return None


def _halves(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    half = matrix.shape[1] // 2
    return matrix[:, :half], matrix[:, half:]


def _apply(call: _Call, x: torch.Tensor, parameters: Sequence[Any]) -> torch.Tensor:
    for name, weight in zip(_WEIGHT_NAMES, parameters, strict=False):
        refuse_gradient("mlp", f"'{name}'", weight)
    # The transposed zero points would lie along K, which takes more than the one product of the fused backward pass.
    has_zero_points = isinstance(parameters[2], Quantized) and parameters[2].zero_point is not None
    if has_zero_points and any(grad is not None for grad in call.main_grads):
        raise ValueError("mlp: 'main_grad' is True, but 'down_weight' has zero points. Build the block from linear.")
    if not has_zero_points and any(map(needs_gradient, (x, *parameters))):
        return _Mlp.apply(call, x, *parameters)  # type: ignore[no-any-return, no-untyped-call]
    return _forward(call.texts[0], x, parameters[:3], parameters[3:], call.options)[0]


def _operator(
    texts: Sequence[str], x: torch.Tensor, tensors: Sequence[Any], main_grads: Any, *rest: Any
) -> torch.Tensor:
    scaling, precision, max_sms, batch_invariant = rest
    call = _Call(texts, main_grads, Options(precision, max_sms, batch_invariant=batch_invariant))
    return _apply(call, x, with_scales(tensors[:6], tensors[6:], scaling))


# Dynamo sees only this operator, which the next stage of the compiler takes apart.
operators.LIBRARY.define(
    "mlp(str[] epilogues, Tensor x, Tensor?[] parameters, Tensor?[] main_grads, str scaling, str precision, "
    "int? max_sms, bool batch_invariant) -> Tensor"
)
operators.LIBRARY.impl("mlp", _operator, "CompositeImplicitAutograd")


def _check_shapes(x: torch.Tensor, weights: Sequence[Any], biases: Sequence[Any]) -> None:
    gate, up, _ = weights
    for name, weight, bias in zip(("gate", "up", "down"), weights, biases, strict=True):
        if isinstance(weight, Concat):
            raise TypeError(f"mlp: '{name}_weight' is a concat, but must be one matrix. Pass gate and up apart.")
        if weight is not None and len(weight.shape) != 2:
            raise ValueError(f"mlp: '{name}_weight' is {tuple(weight.shape)}, but must be a matrix, as in nn.Linear.")
        if bias is not None and (weight is None or bias.shape != weight.shape[:1]):
            raise ValueError(
                f"mlp: '{name}_bias' is {tuple(bias.shape)}, but needs one value for each row of '{name}_weight'."
            )
    if gate is not None and gate.shape != up.shape:
        raise ValueError(f"mlp: 'gate_weight' is {tuple(gate.shape)}, but must match 'up_weight', {tuple(up.shape)}.")
    if gate is not None and isinstance(gate, Quantized) != isinstance(up, Quantized):
        raise TypeError("mlp: only one of 'gate_weight' and 'up_weight' is a Quantized. Pass both as one, or neither.")
    if x.dim() == 0 or x.shape[-1] != up.shape[1]:
        raise ValueError(f"mlp: 'x' is {tuple(x.shape)}, but must end in the {up.shape[1]} columns of 'up_weight'.")


def _check_types(x: torch.Tensor, weights: Sequence[Any]) -> None:
    for name, weight in zip(_WEIGHT_NAMES, weights, strict=False):
        dtype = weight.dtype if isinstance(weight, (torch.Tensor, Sparse24)) else x.dtype
        if dtype != x.dtype and min(dtype.itemsize, x.dtype.itemsize) > 1:
            raise TypeError(
                f"mlp: 'x' is {x.dtype} and '{name}' is {dtype}, but they must have one type. "
                "Convert one, or use autocast."
            )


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
        precision: With `batch_invariant` and `max_sms`, as for `linear`.
    """
    weights = unpacked(gate_weight), unpacked(up_weight), unpacked(down_weight)
    biases = gate_bias, up_bias, down_bias
    _check_shapes(x, weights, biases)
    if any(map(modes.is_overridden, (x, *weights, *biases))) or modes.has_function_mode():
        keywords: Any = {"precision": precision, "batch_invariant": batch_invariant, "max_sms": max_sms}
        if not any(map(is_distributed, (x, *weights, *biases))):
            return _layer_by_layer(x, weights, biases, activation, {"main_grad": main_grad, **keywords})
        from gemmsmith.torch import _sharded

        _sharded.refuse_main_grad("mlp", main_grad)
        return _sharded.mlp(functools.partial(mlp, **keywords), x, weights, biases, activation)  # type: ignore[no-any-return]
    options = modes.layer_options("mlp", x, precision, batch_invariant, max_sms)
    main_grads = [
        main_grad_of("mlp", name, weight) if main_grad else None
        for name, weight in zip(_WEIGHT_NAMES, weights, strict=True)
    ]
    has_bias = gate_bias is not None, up_bias is not None
    wanted = needs_gradient(down_weight), needs_gradient(gate_bias), needs_gradient(up_bias)
    rows = autocast_one(x).unsqueeze(0).flatten(0, -2)
    parameters = [*map(autocast_one, weights), *biases]
    _check_types(rows, parameters)
    form = gate_weight is not None, has_bias, wanted, type_name(rows)

    def run() -> Any:
        if not torch.compiler.is_dynamo_compiling():
            formula = activation if is_formula(activation) else None
            return _apply(_Call(_texts(activation, *form), main_grads, options, formula), rows, parameters)
        from gemmsmith._torch import dynamo

        texts = dynamo.evaluate(_texts, activation, *form)
        values, scales, scaling = without_scales(parameters)
        others = scaling, options.precision, max_sms, batch_invariant
        return torch.ops.gemmsmith.mlp.default(list(texts), rows, values + scales, main_grads, *others)

    y: torch.Tensor = origins.tied("mlp", run, weights) if any(map(has_origin, weights)) else run()
    return y.view(*x.shape[:-1], y.shape[-1])


def _layer_by_layer(
    x: Any, weights: Sequence[Any], biases: Sequence[Any], activation: Activation, keywords: dict[str, Any]
) -> torch.Tensor:
    first = [linear(x, weights[i], biases[i], **keywords) for i in (0, 1) if weights[i] is not None]
    return linear(activated("mlp", first, activation), weights[2], biases[2], **keywords)


def _texts(*arguments: Any) -> tuple[str, str, str]:
    """Dynamo warns about any function with a cache that it is shown."""
    return epilogue_texts(*arguments)
