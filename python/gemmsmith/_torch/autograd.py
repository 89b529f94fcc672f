"""Differentiable fused calls.

The backward pass is made of such calls too, and what the forward pass saves is one of its outputs, so derivatives of
any order follow.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.autograd import forward_ad

from gemmsmith import _native
from gemmsmith._options import DEFAULTS, Options
from gemmsmith._per_group import PerGroup
from gemmsmith._quantized import Quantized
from gemmsmith._sparse import Sparse24
from gemmsmith._storage import needs_gradient
from gemmsmith._torch import frozen, operators, ragged
from gemmsmith._torch.arguments import (
    DTypeNames,
    axis_of,
    dense,
    joined,
    leaves_of,
    marked,
    parts_of,
    values_of,
    with_scales,
    without_scales,
)
from gemmsmith._torch.backward import EpilogueBackward, Like
from gemmsmith._torch.derivative import FLOAT_TYPES, differentiate
from gemmsmith._torch.narrowing import narrowed
from gemmsmith._torch.operands import Layout
from gemmsmith._torch.shapes import Shapes, type_name

MainGrad: TypeAlias = torch.Tensor | Callable[[], torch.Tensor]

_PLAIN = _native.Epilogue.for_matmul(False, None, False, False)
_ACCUMULATE = _native.Epilogue.for_matmul(False, None, False, True)
_SCALED = operators.parse("acc * scale", "matmul")
_ACCUMULATE_SCALED = operators.parse("acc * scale + out", "matmul")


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
    a: Any,
    b: Any,
    inputs: tuple[Any, ...],
    dtypes: DTypeNames,
    options: Options,
    main_grad: MainGrad | None = None,
) -> tuple[torch.Tensor, ...]:
    """Computes `epilogue(a @ b, *inputs)`. The gradient of `b.mT` is added into `main_grad`, if there is one."""
    arguments = leaves_of(a, b, *inputs)
    refuse_tangents(epilogue.name, arguments)
    if not any(map(needs_gradient, arguments)):
        return operators.launch(epilogue, a, b, inputs, None, dtypes, options)
    is_sparse = isinstance(a, Sparse24) or isinstance(parts_of(b)[0], Sparse24)
    if is_sparse or any(x.dtype.itemsize == 1 for x in arguments if torch.is_tensor(x)):
        frozen.refuse_gradients(epilogue.name, a, b, inputs)
        arguments = [a, *parts_of(b), *leaves_of(*inputs)]
    per_group = tuple([isinstance(x, PerGroup) for x in inputs])
    call = _Call(epilogue, len(parts_of(b)), axis_of(b), per_group, dtypes, options, main_grad)
    return _Product.apply(call, *arguments)[: epilogue.output_count]  # type: ignore[no-any-return, no-untyped-call]


def multiply(
    a: Any,
    b: Any,
    dtype: str | None = None,
    *,
    options: Options = DEFAULTS,
    column_major: bool = False,
    scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """`a @ b * scale`. `column_major` asks that of a ragged K's result, unless a derivative of it is needed."""
    if isinstance(a, Quantized):
        dtype, column_major = dtype or type_name(b), False
    if isinstance(parts_of(b)[0], Quantized):
        return frozen.multiply(product, a, b, dtype, options, scale)
    if frozen.are_mixed(a, b):
        dtype, (a, b, options) = dtype or "float16", frozen.in_tf32(a, b, options)
    epilogue, inputs = (_PLAIN, ()) if scale is None else (_SCALED, (scale,))
    if not column_major or needs_gradient(a) or needs_gradient(b):
        return product(epilogue, a, b, inputs, dtype, options)[0]
    assert options.k_offsets is not None
    out = a.new_empty((options.k_offsets.shape[0] - 1, b.shape[1], a.shape[0]), dtype=dtype and getattr(torch, dtype))
    return operators.launch(epilogue, a, b, inputs, out.mT, dtype, options)[0]


def add_weight_gradient(
    dy: torch.Tensor, x: torch.Tensor, main_grad: MainGrad, options: Options, scale: torch.Tensor | None
) -> None:
    """Adds `dy.mT @ x * scale`, over every row of the batch, into `main_grad`."""
    main_grad = main_grad() if callable(main_grad) else main_grad
    epilogue, inputs = (_ACCUMULATE, (main_grad,)) if scale is None else (_ACCUMULATE_SCALED, (scale, main_grad))
    with torch.no_grad():
        operators.launch(epilogue, dy.flatten(0, -2).mT, x.flatten(0, -2), inputs, main_grad, None, options)


def is_last_use() -> bool:
    """Whether the running backward pass frees what was saved for it. A traced one may be run any number of times."""
    return not operators.is_traced() and not torch._C._autograd._get_current_graph_task_keep_graph()


class _Call(NamedTuple):
    epilogue: _native.Epilogue
    part_count: int
    axis: int
    per_group: tuple[bool, ...]
    dtypes: DTypeNames
    options: Options
    main_grad: MainGrad | None


def _differentiable(shapes: Shapes, dtypes: Sequence[str]) -> tuple[bool, ...]:
    """For each output. Neither 8-bit values nor their scales are."""
    result = [dtype in FLOAT_TYPES for dtype in dtypes]
    for _, _, first, count, _, _ in shapes.packings:
        result[first : first + count] = [False] * count
    return tuple(result)


class _Product(torch.autograd.Function):
    """Takes a `_Call`, then a, the parts of b, and the inputs."""

    @staticmethod
    def forward(ctx: Any, call: _Call, a: Any, *others: Any) -> tuple[torch.Tensor, ...]:
        epilogue, count = call.epilogue, call.part_count
        parts, leaves = others[:count], others[count:]
        b, inputs = joined(parts, call.axis), marked(leaves, call.per_group)
        shapes = Shapes(epilogue, a, b, inputs, call.options)
        dtypes = shapes.output_types(epilogue.name, call.dtypes)
        wants_a, wants_b = ctx.needs_input_grad[1], any(ctx.needs_input_grad[2 : 2 + count])
        wanted = (wants_a or wants_b, *ctx.needs_input_grad[2 + count :])
        is_float = _differentiable(shapes, dtypes)
        values = values_of(a)
        like = Like(values.shape, frozen.gradient_type(a, b), values.device)
        # Sums of plain int8 are saved in their own type, of 32 bits.
        is_integer = shapes.sketch.a[1] == shapes.sketch.b[1] == "int8" and not any(shapes.sketch.is_scaled)
        request = wanted, is_float, is_float, tuple(dtypes), "float32" if is_integer else type_name(like)
        derivative = differentiate(epilogue, shapes.sketch, *request)
        added = [derivative.saved_type] * (derivative.forward.output_count - len(dtypes))
        all_types = *dtypes, *[None if is_integer else dtype for dtype in added]
        outputs = operators.launch(derivative.forward, a, b, inputs, None, all_types, call.options)

        ctx.set_materialize_grads(False)
        if not all(is_float):
            ctx.mark_non_differentiable(*(x for x, has in zip(outputs, is_float, strict=False) if not has))
        operands, scaling, ctx.scaling = without_scales(
            [a if wants_b else None, *(x if wants_a else None for x in parts)]
        )
        ctx.save_for_backward(
            *call.options.indices(),
            *operands,
            *(x if torch.is_tensor(x) and i in derivative.inputs_read else None for i, x in enumerate(leaves)),
            None if derivative.saved is None else outputs[derivative.saved],
            *scaling,
        )
        # A forced config was chosen for the forward product alone.
        options = Options(call.options.precision, call.options.max_sms)
        likes = [Like.of(x) if torch.is_tensor(x) else x for x in leaves]
        ctx.epilogue = EpilogueBackward(
            product, shapes, derivative, wanted, like, likes, call.per_group, (*dtypes, *added)
        )
        ctx.call = call._replace(options=options)
        ctx.layouts = [Layout.of(_promoted(values_of(x), -1 if i else -2)) for i, x in enumerate((a, *parts))]
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        offsets, k_offsets, gather, *others = ctx.saved_tensors
        options = ctx.call.options._replace(offsets=offsets, k_offsets=k_offsets, gather=gather)
        count = len(ctx.layouts)
        end = count + len(ctx.call.per_group)
        inputs, saved = others[count:end], others[end]
        a, *parts = with_scales(others[:count], others[end + 1 :], ctx.scaling)
        dz, *d_inputs = ctx.epilogue.gradients(inputs, saved, cotangents, options)
        d_operands = [None] * len(ctx.layouts) if dz is None else _operand_gradients(ctx, a, parts, dz, options)
        return None, *d_operands, *d_inputs


def _promoted(operand: Any, axis: int) -> Any:
    if isinstance(operand, Quantized):  # Only a weight is still one here.
        return operand._transposed() if len(operand.shape) == 1 else operand
    return operand.unsqueeze(axis) if operand.dim() == 1 else operand


def _operand_gradients(ctx: Any, a: Any, parts: Sequence[Any], dz: torch.Tensor, options: Options) -> list[Any]:
    call, shapes = ctx.call, ctx.epilogue.shapes
    a, parts = dense(a), [dense(part) for part in parts]
    wants_a, *wants_parts = ctx.needs_input_grad[1 : 2 + len(parts)]
    a_layout, *layouts = ctx.layouts
    dz, scale = narrowed(product, dz, ctx.epilogue.a.dtype, options)
    rule = ragged.rule_for(functools.partial(multiply, scale=scale), options)
    da = None
    if wants_a:
        da = rule.of_a(dz, [_promoted(part, -1) for part in parts], call.axis, a_layout)
        da = da if shapes.has_rows else da.squeeze(-2)
    if not any(wants_parts):
        return [da, *[None] * len(parts)]
    a = frozen.widened(a, dz.dtype)
    if call.main_grad is not None:
        add_weight_gradient(dz, _promoted(a, -2), call.main_grad, options, scale)
        return [da, None]
    d_parts = rule.of_parts(_promoted(a, -2), dz, call.axis, layouts, wants_parts)
    return [da, *(db if db is None or shapes.has_columns else db.squeeze(-1) for db in d_parts)]


def _below_autograd(operator: Any, keys: Any, arguments: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _differentiable_fused(keys: Any, *arguments: Any) -> Any:
    epilogue, a, b, inputs, dtypes, options = operators.unpack(arguments)
    tensors = leaves_of(a, b, *inputs)
    if any(map(needs_gradient, tensors)):
        return list(product(epilogue, a, b, inputs, operators.unpack_dtypes(dtypes), options))
    refuse_tangents(epilogue.name, tensors)
    return _below_autograd(torch.ops.gemmsmith.fused.default, keys, arguments)


def _checked_fused_out(keys: Any, *arguments: Any) -> None:
    epilogue, a, b, inputs, out, _ = operators.unpack(arguments)
    refuse_out(epilogue.name, leaves_of(a, b, *inputs), out)
    refuse_tangents(epilogue.name, leaves_of(a, b, *inputs, *out))
    _below_autograd(torch.ops.gemmsmith.fused_out.default, keys, arguments)


operators.LIBRARY.impl("fused", _differentiable_fused, "Autograd", with_keyset=True)
operators.LIBRARY.impl("fused_out", _checked_fused_out, "Autograd", with_keyset=True)
