"""An expert layer from its parts, forward and backward. Every tensor here has one axis of tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gemmsmith._layer import Layer
from gemmsmith._matmul import matmul_text
from gemmsmith._options import Options
from gemmsmith._per_group import PerGroup
from gemmsmith._torch import autograd, operators
from gemmsmith._torch.arguments import axis_of, joined, parts_of
from gemmsmith._torch.experts import launch_combine, launch_sort
from gemmsmith._torch.moe_epilogues import with_outputs
from gemmsmith._torch.operands import Layout
from gemmsmith._torch.shapes import type_name


def _per_expert(bias: torch.Tensor | None) -> tuple[PerGroup, ...]:
    return () if bias is None else (PerGroup(bias),)


def forward(layer: Layer, first_epilogue: str) -> tuple[torch.Tensor, Sequence[torch.Tensor], list[torch.Tensor]]:
    """The result, the sorted slots, and the pre-activation if the epilogue gives it. Biases are matrices."""
    order = offsets, tokens, _, rows = launch_sort(layer.ids, parts_of(layer.w_in)[0].shape[0])
    options = Options(layer.precision, layer.max_sms, offsets=offsets, zero_unused_rows=False)
    first = operators.parse(first_epilogue, "moe")
    second = operators.parse(matmul_text(None, layer.bias_out is not None, "halves", False), "moe")
    gathering, dtype = options._replace(gather=tokens), type_name(layer.x)
    h, *z = operators.launch(first, layer.x, layer.w_in, _per_expert(layer.bias_in), None, dtype, gathering)
    (y_rows,) = operators.launch(second, h, layer.w_out, _per_expert(layer.bias_out), None, None, options)
    del h
    return launch_combine(y_rows, rows, layer.weights, layer.out_dtype, layer.max_sms), order, z


def differentiable(layer: Layer, training_epilogue: str, backward_epilogue: str) -> torch.Tensor:
    tensors = layer.x, layer.weights, layer.bias_in, layer.bias_out, *parts_of(layer.w_in), *parts_of(layer.w_out)
    return _Moe.apply(layer, training_epilogue, backward_epilogue, *tensors)  # type: ignore[no-any-return, no-untyped-call]


class _Weight(NamedTuple):
    """What the backward pass knows of `w_in` or `w_out`, a tensor or a concat."""

    axis: int
    layouts: list[Layout]
    wanted: Sequence[bool]

    @staticmethod
    def of(weight: Any, wanted: Sequence[bool]) -> "_Weight":
        return _Weight(axis_of(weight), [Layout.of(part) for part in parts_of(weight)], wanted)

    def transposed(self, parts: Sequence[torch.Tensor]) -> Any:
        return joined([part.mT for part in parts], -3 - self.axis)

    def gradients(self, by_token: Any, by_row: Any, options: Options, *, tokens_first: bool) -> list[Any]:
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
            result = autograd.multiply(a.mT, b, options=options, column_major=layout.is_column_major == tokens_first)
            gradients.append(result if tokens_first else result.mT)
        return gradients


class _Moe(torch.autograd.Function):
    """Takes a `Layer` and two epilogues, and then its x, weights, biases and the parts of w_in and w_out again."""

    @staticmethod
    def forward(ctx: Any, layer: Layer, training_epilogue: str, backward_epilogue: str, *_: Any) -> torch.Tensor:
        wants_x, wants_weights, wants_bias_in, _, *wants_parts = ctx.needs_input_grad[3:]
        in_parts, out_parts = parts_of(layer.w_in), parts_of(layer.w_out)
        ctx.w_in = _Weight.of(layer.w_in, wants_parts[: len(in_parts)])
        ctx.w_out = _Weight.of(layer.w_out, wants_parts[len(in_parts) :])
        ctx.epilogue, ctx.options, ctx.dtype = backward_epilogue, Options(layer.precision, layer.max_sms), layer.x.dtype
        ctx.wanted = wants_x or any(ctx.w_in.wanted), any(ctx.w_out.wanted), wants_weights, wants_bias_in

        y, order, (z,) = forward(layer, training_epilogue)
        ctx.save_for_backward(
            layer.x if any(ctx.w_in.wanted) else None,
            z if any(ctx.wanted) else None,
            layer.weights,
            *((layer.ids, layer.bias_out) if wants_weights and layer.bias_out is not None else (None, None)),
            *order,
            *(part if wants_x else None for part in in_parts),
            *(part if any(ctx.wanted) else None for part in out_parts),
        )
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "moe: the backward pass has create_graph=True, but moe has no second derivative. "
                "Build the layer from gs.sort_by_expert, gs.matmul and gs.combine, which have one."
            )
        x, z, weights, ids, bias_out, offsets, tokens, slots, rows, *parts = ctx.saved_tensors
        wants_x, wants_weights, _, wants_bias_out = ctx.needs_input_grad[3:7]
        w_in, w_out, in_count = ctx.w_in, ctx.w_out, len(ctx.w_in.layouts)
        by_rows = ctx.options._replace(offsets=offsets, zero_unused_rows=False)
        by_experts = ctx.options._replace(k_offsets=offsets, gather=tokens)
        dy = dy.to(ctx.dtype).contiguous()
        # Rows past the last offset, whose slot is -1, get any weight: no product reads them.
        s = weights.flatten()[slots].unsqueeze(1)

        dz: Any = None
        scaled_h = ds = d_bias_in = None
        if any(ctx.wanted):
            dz, scaled_h, ds, d_bias_in = _first_product(
                ctx.epilogue, dy, w_out.transposed(parts[in_count:]), z, s, ctx.wanted, by_rows._replace(gather=tokens)
            )
        # Each temporary is freed before the next is made, and the largest gradient comes last.
        d_out_parts = w_out.gradients(dy, scaled_h, by_experts, tokens_first=False)
        del scaled_h, z
        dx = None
        if wants_x:
            dx_rows = autograd.multiply(dz, w_in.transposed(parts[:in_count]), options=by_rows)
            dx = launch_combine(dx_rows, rows, None, None, ctx.options.max_sms)
            del dx_rows
        d_weights = _weights_gradient(ds, rows, dy, ids, bias_out, ctx.options) if wants_weights else None
        d_bias_out = None
        if wants_bias_out:
            d_bias_out = autograd.multiply(dy.mT, s.to(dy.dtype), "float32", options=by_experts).squeeze(-1)
        d_in_parts = w_in.gradients(x, dz, by_experts, tokens_first=True)
        return None, None, None, dx, d_weights, d_bias_in, d_bias_out, *d_in_parts, *d_out_parts


def _first_product(
    text: str, dy: torch.Tensor, b: Any, z: torch.Tensor, s: torch.Tensor, wanted: tuple[bool, ...], options: Options
) -> list[Any]:
    """The four results of the backward epilogue, or None for each that is not wanted."""
    epilogue = with_outputs(text, wanted)
    # The pre-activation is the largest tensor here, so its gradient takes its place where nothing will miss it.
    out = (z, *[None] * (epilogue.output_count - 1)) if wanted[0] and autograd.is_last_use() else None

    dtypes = tuple([type_name(z) if i < 2 else "float32" for i, is_wanted in enumerate(wanted) if is_wanted])
    results = iter(operators.launch(epilogue, dy, b, (z, s), out, dtypes, options))
    return [next(results) if is_wanted else None for is_wanted in wanted]


def _weights_gradient(ds: Any, rows: Any, dy: Any, ids: Any, bias_out: Any, options: Options) -> torch.Tensor:
    by_slot = ds[rows]
    if bias_out is not None:
        by_expert = autograd.multiply(dy, bias_out.to(dy.dtype).mT, "float32", options=options)
        by_slot = by_slot + by_expert.gather(1, ids.long().clamp(0, bias_out.shape[0] - 1))
    return torch.where(rows >= 0, by_slot, 0)
