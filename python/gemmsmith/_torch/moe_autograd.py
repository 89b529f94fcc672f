"""An expert layer from its parts, forward and backward. Every tensor here has one axis of tokens."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gemmsmith._dtypes import MX_FORMATS
from gemmsmith._epilogue_text import with_outputs
from gemmsmith._layer import Layer
from gemmsmith._matmul import matmul_text
from gemmsmith._moe_epilogues import activation_block
from gemmsmith._options import Options
from gemmsmith._per_group import PerGroup
from gemmsmith._quantize import quantize
from gemmsmith._quantized import Quantized, assembled, refuse_gradient
from gemmsmith._torch import autograd, formulas, frozen, operators
from gemmsmith._torch.arguments import (
    axis_of,
    dense,
    joined,
    parts_of,
    scales_of,
    values_of,
    with_scales,
    without_scales,
)
from gemmsmith._torch.experts import launch_combine, launch_sort
from gemmsmith._torch.narrowing import narrowed
from gemmsmith._torch.operands import Layout
from gemmsmith._torch.shapes import type_name


def _as_inputs(bias: torch.Tensor | None) -> tuple[Any, ...]:
    return () if bias is None else (PerGroup(bias) if bias.dim() == 2 else bias,)


def _quantized_x(layer: Layer, format: str) -> Any:
    scales = [scales_of(part) for part in parts_of(layer.w_in) if scales_of(part) is not None]
    in_blocks = format in MX_FORMATS or any(x.dim() > 1 and x.shape[-2] > 1 for x in scales)
    return quantize(layer.x, format, block=activation_block(format) if in_blocks else (1, -1))


class _Started(NamedTuple):
    """A layer as far as its first product."""

    order: Sequence[torch.Tensor]
    options: Options
    results: list[Any]
    """The activation, and the pre-activation if the epilogue gives it."""

    @staticmethod
    def of(layer: Layer, epilogue: str, saved_type: str | None = None) -> "_Started":
        order = offsets, tokens, _, _ = launch_sort(layer.ids, parts_of(layer.w_in)[0].shape[0])
        options = Options(layer.precision, layer.max_sms, None, offsets, None, tokens, False, layer.batch_invariant)
        first, inputs = operators.parse(epilogue, "moe"), _as_inputs(layer.bias_in)
        if layer.format is None:
            dtypes: Any = (type_name(layer.x), saved_type)[: first.output_count]
            results = operators.launch(first, layer.x, layer.w_in, inputs, None, dtypes, options)
            return _Started(order, options, list(results))
        dtypes = (None, None, saved_type)[: first.output_count]
        x = _quantized_x(layer, layer.format)
        values, scales, *z = operators.launch(first, x, layer.w_in, inputs, None, dtypes, options)
        return _Started(
            order, options, [assembled(values, scales, activation_block(layer.format), None, layer.format), *z]
        )

    def finish(self, layer: Layer) -> torch.Tensor:
        """The layer's result. It frees the activation."""
        epilogue = operators.parse(matmul_text(None, layer.bias_out is not None, "halves", False), "moe")
        inputs, options = _as_inputs(layer.bias_out), self.options._replace(gather=None)
        (y_rows,) = operators.launch(
            epilogue, self.results.pop(0), layer.w_out, inputs, None, type_name(layer.x), options
        )
        return launch_combine(y_rows, self.order[3], layer.weights, layer.out_dtype, layer.max_sms)


def forward(layer: Layer, epilogue: str) -> torch.Tensor:
    return _Started.of(layer, epilogue).finish(layer)


def differentiable(
    layer: Layer, training_epilogue: str, backward_epilogue: str, saved_type: str, formula: Any
) -> torch.Tensor:
    """`formula` is the activation if it is a model's own, which PyTorch can compute too."""
    # The GPU may be idle until the first product, so autograd's bookkeeping comes after that.
    with torch.no_grad():
        started = _Started.of(layer, training_epilogue, saved_type)
    for name, weight in (("'w_in'", layer.w_in), ("'w_out'", layer.w_out)):
        for part in parts_of(weight):
            refuse_gradient("moe", name, part)
    tensors = layer.x, layer.weights, layer.bias_in, layer.bias_out, *parts_of(layer.w_in), *parts_of(layer.w_out)
    return _Moe.apply(layer, started, (backward_epilogue, formula), *tensors)  # type: ignore[no-any-return, no-untyped-call]


class _Weight(NamedTuple):
    """What the backward pass knows of `w_in` or `w_out`, a tensor or a concat."""

    axis: int
    layouts: list[Layout]
    wanted: Sequence[bool]

    @staticmethod
    def of(weight: Any, wanted: Sequence[bool]) -> "_Weight":
        return _Weight(axis_of(weight), [Layout.of(values_of(part)) for part in parts_of(weight)], wanted)

    def transposed(self, parts: Sequence[Any]) -> Any:
        return joined([dense(part).mT for part in parts], -3 - self.axis)

    def transposed_whole(self, parts: Sequence[Any], dtype: torch.dtype) -> Any:
        """The same for a single product, in which neither zero points nor a joint of scaled parts can lie along K."""
        parts = [dense(part) for part in parts]
        if isinstance(parts[0], Quantized):
            is_joined_along_k = len(parts) == 2 and self.axis == -1
            if is_joined_along_k or any(part.zero_point is not None for part in parts):
                parts = [frozen.real_values(part, dtype) for part in parts]
        return self.transposed(parts)

    def gradients(self, by_token: Any, by_row: Any, options: Options, scale: Any, *, tokens_first: bool) -> list[Any]:
        """Each expert's sum of outer products. Only a first operand can be gathered, so the other order is a `.mT`."""
        gradients: list[Any] = []
        start = 0
        for layout, is_wanted in zip(self.layouts, self.wanted, strict=True):
            span = slice(start, start + layout.shape[self.axis])
            start = span.stop
            if not is_wanted:
                gradients.append(None)
                continue
            a, b = by_token, by_row
            if len(self.layouts) > 1:
                a, b = (a[:, span], b) if (self.axis == -2) == tokens_first else (a, b[:, span])
            column_major = layout.is_column_major == tokens_first
            result = autograd.multiply(a.mT, b, options=options, column_major=column_major, scale=scale)
            gradients.append(result if tokens_first else result.mT)
        return gradients


def _by_pytorch(ctx: Any, ids: Any, x: Any, weights: Any, bias_in: Any, bias_out: Any, *parts: Any) -> torch.Tensor:
    real = [(part.dequantize() if isinstance(part, Quantized) else part).to(x.dtype) for part in parts]
    count = len(ctx.w_in.layouts)
    w_in, w_out = torch.cat(real[:count], ctx.w_in.axis), torch.cat(real[count:], ctx.w_out.axis)
    y: torch.Tensor = x.new_zeros(x.shape, dtype=torch.float32)
    for e, (first, second) in enumerate(zip(w_in, w_out, strict=True)):
        own = [0 if bias is None else bias.expand(len(w_in), -1)[e].to(x.dtype) for bias in (bias_in, bias_out)]
        tokens, slots = torch.where(ids == e)
        rows = formulas.activated(ctx.formula, x[tokens] @ first + own[0], ctx.in_pairs) @ second + own[1]
        y = y.index_add(0, tokens, rows * weights[tokens, slots, None].float())
    return y.to(x.dtype)


class _Moe(torch.autograd.Function):
    """Takes a `Layer`, its start, the backward epilogue and any formula, then each tensor that may get a gradient."""

    @staticmethod
    def forward(ctx: Any, layer: Layer, started: _Started, activation: tuple[str, Any], *_: Any) -> torch.Tensor:
        wants_x, wants_weights, wants_bias_in, _, *wants_parts = ctx.needs_input_grad[3:]
        in_parts, out_parts = parts_of(layer.w_in), parts_of(layer.w_out)
        ctx.w_in = _Weight.of(layer.w_in, wants_parts[: len(in_parts)])
        ctx.w_out = _Weight.of(layer.w_out, wants_parts[len(in_parts) :])
        (ctx.epilogue, ctx.formula), ctx.in_pairs = activation, layer.in_pairs
        ctx.options, ctx.dtype = Options(layer.precision, layer.max_sms), layer.x.dtype
        ctx.wanted = wants_x or any(ctx.w_in.wanted), any(ctx.w_out.wanted), wants_weights, wants_bias_in

        y, z, keeps_all = started.finish(layer), started.results.pop(), ctx.formula is not None
        parts, scales, ctx.scaling = without_scales(
            [
                *(part if keeps_all or wants_x else None for part in in_parts),
                *(part if keeps_all or any(ctx.wanted) else None for part in out_parts),
            ]
        )
        keeps_bias_out = keeps_all or (wants_weights and layer.bias_out is not None)
        ctx.save_for_backward(
            layer.x if keeps_all or any(ctx.w_in.wanted) else None,
            z if any(ctx.wanted) else None,
            layer.weights,
            layer.bias_in if keeps_all else None,
            *((layer.ids, layer.bias_out) if keeps_bias_out else (None, None)),
            *started.order,
            *parts,
            *scales,
        )
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
        x, z, weights, bias_in, ids, bias_out, offsets, tokens, slots, rows, *others = ctx.saved_tensors
        wants_x, wants_weights, _, wants_bias_out = ctx.needs_input_grad[3:7]
        w_in, w_out, in_count = ctx.w_in, ctx.w_out, len(ctx.w_in.layouts)
        part_count = in_count + len(w_out.layouts)
        parts = with_scales(others[:part_count], others[part_count:], ctx.scaling)
        if ctx.formula is not None and formulas.needs_pytorch(dy):
            function, inputs = functools.partial(_by_pytorch, ctx, ids), (x, weights, bias_in, bias_out, *parts)
            return None, None, None, *formulas.gradients_by_pytorch(function, inputs, ctx.needs_input_grad[3:], dy)
        if torch.is_grad_enabled():
            raise RuntimeError(
                "moe: the backward pass has create_graph=True, but moe has no second derivative. "
                "Build the layer from gs.sort_by_expert, gs.matmul and gs.combine, which have one."
            )
        by_rows = ctx.options._replace(offsets=offsets, guards_offsets=False)
        by_experts = ctx.options._replace(k_offsets=offsets, guards_offsets=False)
        (dy, dy_scale), max_sms = narrowed(autograd.product, dy, ctx.dtype, ctx.options), ctx.options.max_sms
        # Two or three products read dy by row, so one copy costs less than a gather in each.
        dy_rows = launch_combine(dy, tokens.unsqueeze(1), None, None, max_sms)
        s = _picked(weights.float() if weights.dtype == torch.float64 else weights, slots, max_sms).unsqueeze(1)
        s = s if dy_scale is None else s * dy_scale

        dz: Any = None
        scaled_h = ds = d_bias_in = d_bias_out = None
        if any(ctx.wanted):
            w_out_t = w_out.transposed_whole(parts[in_count:], dy.dtype)
            dz, scaled_h, ds, d_bias_in = _first_product(ctx.epilogue, dy_rows, w_out_t, z, s, ctx.wanted, by_rows)
            del w_out_t
        if wants_bias_out:
            s, scale = narrowed(autograd.product, s, dy.dtype, ctx.options)
            d_bias_out = autograd.multiply(dy_rows.mT, s, "float32", options=by_experts, scale=scale).squeeze(-1)
        # Each temporary is freed before the next is made, and the largest gradient comes last.
        scaled_h, scale = narrowed(autograd.product, scaled_h, dy.dtype, by_rows)
        d_out_parts = w_out.gradients(dy_rows, scaled_h, by_experts, scale, tokens_first=False)
        del dy_rows, scaled_h, z
        dx, (dz, scale) = None, narrowed(autograd.product, dz, dy.dtype, by_rows)
        if wants_x:
            wide = "float32" if dy.dtype is torch.float16 else None  # Two experts' parts may cancel.
            dx_rows = autograd.multiply(dz, w_in.transposed(parts[:in_count]), wide, options=by_rows, scale=scale)
            dx = launch_combine(dx_rows, rows, None, type_name(dy), max_sms)
            del dx_rows
        d_weights = _weights_gradient(ds, rows, dy, ids, bias_out, ctx.options) if wants_weights else None
        d_weights = d_weights if d_weights is None or dy_scale is None else d_weights * dy_scale
        d_in_parts = w_in.gradients(x, dz, by_experts._replace(gather=tokens), scale, tokens_first=True)
        # Autograd sums the experts' gradients for a bias that they share.
        return None, None, None, dx, d_weights, d_bias_in, d_bias_out, *d_in_parts, *d_out_parts


def _picked(values: torch.Tensor, indices: torch.Tensor, max_sms: int | None) -> torch.Tensor:
    """`values.flatten()[indices]` in float32, with 0 for an index of -1."""
    return launch_combine(values.reshape(-1, 1), indices.unsqueeze(-1), None, "float32", max_sms).squeeze(-1)


def _first_product(
    text: str, dy: torch.Tensor, b: Any, z: torch.Tensor, s: torch.Tensor, wanted: tuple[bool, ...], options: Options
) -> list[Any]:
    """The four results of the backward epilogue, or None for each that is not wanted."""
    epilogue = with_outputs(text, wanted, "moe")
    dtype = torch.float32 if dy.dtype is torch.float16 else dy.dtype
    # The pre-activation is the largest tensor here, so its gradient takes its place where nothing will miss it.
    has_room = wanted[0] and z.dtype is dtype and autograd.is_last_use()
    out = (z, *[None] * (epilogue.output_count - 1)) if has_room else None
    name = str(dtype).removeprefix("torch.")
    dtypes = tuple([name if i < 2 else "float32" for i, is_wanted in enumerate(wanted) if is_wanted])
    if frozen.are_mixed(dy, b):
        dy, b, options = frozen.in_tf32(dy, b, options)
    results = iter(operators.launch(epilogue, dy, b, (z, s), out, dtypes, options))
    return [next(results) if is_wanted else None for is_wanted in wanted]


def _weights_gradient(ds: Any, rows: Any, dy: Any, ids: Any, bias_out: Any, options: Options) -> torch.Tensor:
    by_slot = _picked(ds, rows, options.max_sms)
    if bias_out is None:
        return by_slot
    biases = bias_out if bias_out.dim() == 2 else bias_out.unsqueeze(0)
    by_expert = autograd.multiply(dy, biases.to(dy.dtype).mT, "float32", options=options)
    return torch.where(rows >= 0, by_slot + by_expert.gather(1, ids.long().clamp(0, by_expert.shape[1] - 1)), 0)
