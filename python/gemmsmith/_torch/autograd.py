"""Differentiable fused calls.

The backward pass is made of such calls too, and what the forward pass saves is one of its outputs, so derivatives of
any order follow.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from gemmsmith import _native
from gemmsmith._torch import operators
from gemmsmith._torch.arguments import DEFAULTS, DTypeNames, Settings, axis_of, joined, needs_gradient, parts_of
from gemmsmith._torch.backward import EpilogueBackward, Like
from gemmsmith._torch.derivative import FLOAT_TYPES, differentiate
from gemmsmith._torch.operands import Layout, gradient_of_a, summed_product
from gemmsmith._torch.shapes import Shapes, type_name

_PLAIN = _native.Epilogue.for_matmul(False, "", False, False)
_ACCUMULATE = _native.Epilogue.for_matmul(False, "", False, True)


def refuse_out(name: str, arguments: Sequence[Any], out: Any) -> None:
    if any(needs_gradient(x) for x in (*arguments, *(out if isinstance(out, (tuple, list)) else [out]))):
        raise RuntimeError(
            f"{name}: an argument requires grad, but a call with 'out' cannot be differentiated. "
            "Leave 'out' out, or make the call under torch.no_grad()."
        )


def refuse_tangents(name: str, arguments: Sequence[Any]) -> None:
    if forward_ad._current_level < 0:
        return
    duals = [forward_ad.unpack_dual(x) for x in arguments if torch.is_tensor(x)]  # type: ignore[no-untyped-call]
    if any(dual.tangent is not None for dual in duals):
        raise NotImplementedError(
            f"{name}: an argument has a tangent, but forward-mode differentiation is not supported. Use reverse mode."
        )


def product(
    epilogue: _native.Epilogue,
    a: torch.Tensor,
    b: Any,
    inputs: tuple[Any, ...],
    dtypes: DTypeNames,
    settings: Settings,
    main_grad: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    """Computes `epilogue(a @ b, *inputs)`. The gradient of `b.mT` is added into `main_grad`, if there is one."""
    arguments = (a, *parts_of(b), *inputs)
    refuse_tangents(epilogue.name, arguments)
    if not any(map(needs_gradient, arguments)):
        return operators.launch(epilogue, a, b, inputs, None, dtypes, settings)
    call = _Call(epilogue, len(parts_of(b)), axis_of(b), dtypes, settings, main_grad)
    return _Product.apply(call, *arguments)[: epilogue.output_count]  # type: ignore[no-any-return, no-untyped-call]


def multiply(a: torch.Tensor, b: Any, dtype: str | None = None, *, settings: Settings = DEFAULTS) -> torch.Tensor:
    return product(_PLAIN, a, b, (), dtype, settings)[0]


def add_weight_gradient(dy: torch.Tensor, x: torch.Tensor, main_grad: torch.Tensor) -> None:
    """Adds `dy.mT @ x`, over every row of the batch, into `main_grad`."""
    with torch.no_grad():
        operators.launch(_ACCUMULATE, dy.flatten(0, -2).mT, x.flatten(0, -2), (main_grad,), main_grad, None, DEFAULTS)


class _Call(NamedTuple):
    epilogue: _native.Epilogue
    part_count: int
    axis: int
    dtypes: DTypeNames
    settings: Settings
    main_grad: torch.Tensor | None


class _Product(torch.autograd.Function):
    """Takes a `_Call`, then a, the parts of b, and the inputs."""

    @staticmethod
    def forward(ctx: Any, call: _Call, a: torch.Tensor, *others: Any) -> tuple[torch.Tensor, ...]:
        epilogue, count = call.epilogue, call.part_count
        parts, inputs = others[:count], others[count:]
        b = joined(parts, call.axis)
        shapes = Shapes(epilogue, a, b, inputs)
        dtypes = shapes.output_types(epilogue.name, call.dtypes)
        wants_a, wants_b = ctx.needs_input_grad[1], any(ctx.needs_input_grad[2 : 2 + count])
        wanted = (wants_a or wants_b, *ctx.needs_input_grad[2 + count :])
        is_float = tuple([dtype in FLOAT_TYPES for dtype in dtypes])
        reusable = tuple([dtype in (type_name(a), "float32") for dtype in dtypes])
        derivative = differentiate(epilogue, shapes.sketch, wanted, is_float, reusable)
        # Rounding would make ties of values that were not the maximum.
        saved_type = "float32" if derivative.unreduced else type_name(a)
        if derivative.unreduced:
            reusable = tuple([dtype == saved_type for dtype in dtypes])
            derivative = differentiate(epilogue, shapes.sketch, wanted, is_float, reusable)

        dtypes += (saved_type,) * (derivative.forward.output_count - len(dtypes))
        outputs = operators.launch(derivative.forward, a, b, inputs, None, dtypes, call.settings)

        ctx.set_materialize_grads(False)
        ctx.save_for_backward(
            a if wants_b else None,
            *(part if wants_a else None for part in parts),
            *(x if torch.is_tensor(x) and i in derivative.inputs_read else None for i, x in enumerate(inputs)),
            None if derivative.saved is None else outputs[derivative.saved],
        )
        # A forced config was chosen for the forward product alone.
        settings = call.settings._replace(config=None)
        likes = [Like.of(x) if torch.is_tensor(x) else x for x in inputs]
        ctx.epilogue = EpilogueBackward(product, settings, shapes, derivative, wanted, Like.of(a), likes)
        ctx.call = call._replace(settings=settings)
        ctx.layouts = [Layout.of(_promoted(a, -2)), *(Layout.of(_promoted(part, -1)) for part in parts)]
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        a, *others, saved = ctx.saved_tensors
        parts, inputs = others[: ctx.call.part_count], others[ctx.call.part_count :]
        dz, *d_inputs = ctx.epilogue.gradients(inputs, saved, cotangents)
        d_operands = [None] * len(ctx.layouts) if dz is None else _operand_gradients(ctx, a, parts, dz)
        return None, *d_operands, *d_inputs


def _promoted(operand: torch.Tensor, axis: int) -> torch.Tensor:
    return operand.unsqueeze(axis) if operand.dim() == 1 else operand


def _operand_gradients(ctx: Any, a: Any, parts: Sequence[Any], dz: torch.Tensor) -> list[Any]:
    call, shapes = ctx.call, ctx.epilogue.shapes
    times = functools.partial(multiply, settings=call.settings)
    wants_a, *wants_parts = ctx.needs_input_grad[1 : 2 + len(parts)]
    gradients: list[Any] = [None] * len(ctx.layouts)
    if wants_a:
        da = gradient_of_a(times, dz, [_promoted(part, -1) for part in parts], call.axis, ctx.layouts[0])
        gradients[0] = da if shapes.has_rows else da.squeeze(-2)

    start = 0
    for i, (is_wanted, layout) in enumerate(zip(wants_parts, ctx.layouts[1:], strict=True), 1):
        span = slice(start, start + layout.shape[call.axis])
        start = span.stop
        if not is_wanted:
            continue
        x, dy = _promoted(a, -2), dz
        if len(parts) > 1:
            x, dy = (x, dy[..., span]) if call.axis == -1 else (x[..., span], dy)
        if call.main_grad is not None:
            add_weight_gradient(dy, x, call.main_grad)
        else:
            db = summed_product(times, x, dy, layout)
            gradients[i] = db if shapes.has_columns else db.squeeze(-1)
    return gradients


def _below_autograd(operator: Any, keys: Any, arguments: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _differentiable_fused(keys: Any, *arguments: Any) -> Any:
    epilogue, a, b, inputs, settings = operators.unpack(arguments[:-1])
    tensors = (a, *parts_of(b), *inputs)
    if any(map(needs_gradient, tensors)):
        return list(product(epilogue, a, b, inputs, operators.unpack_dtypes(arguments[-1]), settings))
    refuse_tangents(epilogue.name, tensors)
    return _below_autograd(torch.ops.gemmsmith.fused.default, keys, arguments)


def _checked_fused_out(keys: Any, *arguments: Any) -> None:
    epilogue, a, b, inputs, _ = operators.unpack(arguments[:-1])
    refuse_out(epilogue.name, (a, *parts_of(b), *inputs), arguments[-1])
    refuse_tangents(epilogue.name, (a, *parts_of(b), *inputs, *arguments[-1]))
    _below_autograd(torch.ops.gemmsmith.fused_out.default, keys, arguments)


operators.LIBRARY.impl("fused", _differentiable_fused, "Autograd", with_keyset=True)
operators.LIBRARY.impl("fused_out", _checked_fused_out, "Autograd", with_keyset=True)
