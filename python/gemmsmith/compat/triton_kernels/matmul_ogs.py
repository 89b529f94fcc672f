"""A plain, batched or ragged product, with a gather before it and a scatter after it."""

import numbers
from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.compat._calls import Shape, plain_kernel, require_shape
from gemmsmith.compat.triton_kernels import _mx
from gemmsmith.compat.triton_kernels import tensor as wrappers
from gemmsmith.compat.triton_kernels._checks import require_count, require_instance
from gemmsmith.compat.triton_kernels._epilogues import NO_STEP, Step, Terms, apply_to, multiply
from gemmsmith.compat.triton_kernels._flexpoint import FP8_TYPES, Output, operand, scalar
from gemmsmith.compat.triton_kernels._layout import CALL, Layout
from gemmsmith.compat.triton_kernels._options import (
    Epilogue,
    FlexCtx,
    FnName,
    FnSpecs,
    FusedActivation,
    PrecisionConfig,
    activation_of,
    checked_config,
    epilogue_of,
)
from gemmsmith.compat.triton_kernels.numerics import InFlexData, OutFlexData
from gemmsmith.compat.triton_kernels.numerics_details.mxfp import dequantize_mxfp8_fn
from gemmsmith.compat.triton_kernels.routing import GatherIndx, RoutingData, ScatterIndx

__all__ = [
    "Epilogue",
    "EpilogueSpecs",
    "FlexCtx",
    "FnName",
    "FnSpecs",
    "FusedActivation",
    "GatherIndx",
    "InFlexData",
    "OutFlexData",
    "PrecisionConfig",
    "RoutingData",
    "ScatterIndx",
    "matmul_ogs",
    "matmul_ogs_set_idle_sms",
]

EpilogueSpecs = FnSpecs
_idle_sms = 0
_PROMOTION_STEPS = 128
"""How many fp8 products a GPU adds up by default before it moves their sum to float32."""


def matmul_ogs_set_idle_sms(num_idle_sms: int) -> None:
    """A speed hint: later calls of `matmul_ogs` leave this many of the GPU's SMs to other streams."""
    global _idle_sms
    _idle_sms = require_count("matmul_ogs_set_idle_sms", "num_idle_sms", num_idle_sms, 0)


def _max_sms(x: Tensor) -> int | None:
    if not (_idle_sms and x.is_cuda):
        return None
    return max(1, int(torch.cuda.get_device_properties(x.device).multi_processor_count) - _idle_sms)


def _destination(y: Tensor | None, shape: Shape, dtype: torch.dtype | None) -> Tensor | None:
    """The caller's `y` in the result's shape."""
    if y is None:
        return None
    require_shape(CALL, "y", y, (1, *shape)[-3:], shape)
    if dtype not in (None, y.dtype):
        raise ValueError(f"{CALL}: 'y' is {y.dtype}, but 'precision_config.out_dtype' is {dtype}. Leave the type out.")
    return y if y.ndim == len(shape) else y[0]


def _mx_output(config: PrecisionConfig, stored: torch.dtype, epilogue: Step) -> Output:
    if config.out_scale is None or epilogue.function is not dequantize_mxfp8_fn:
        missing = "'precision_config.out_scale'" if config.out_scale is None else "that 'epilogue'"
        raise ValueError(
            f"{CALL}: an MXFP8 result needs both an 'out_scale' and the epilogue "
            f"numerics_details.mxfp.dequantize_mxfp8_fn, but {missing} is missing. Pass both, or neither."
        )
    data = require_instance(CALL, "flex_ctx.out_data", config.flex_ctx.out_data, OutFlexData)
    dtype = (data.dtype or stored) if stored.itemsize == 1 else stored
    if dtype != torch.float8_e4m3fn:
        raise TypeError(
            f"{CALL}: the result would be {dtype}, but with 'precision_config.out_scale' it must be "
            "torch.float8_e4m3fn. Ask for that in 'precision_config.out_dtype'."
        )
    return Output(stored, dtype, mx_scales=config.out_scale)


def _output(config: PrecisionConfig, stored: torch.dtype, epilogue: Step) -> Output:
    """As in triton_kernels, neither a float32 result nor an MX one uses the flexpoint scales."""
    if config.out_scale is not None or epilogue.function is dequantize_mxfp8_fn:
        return _mx_output(config, stored, epilogue)
    if stored == torch.float32:
        return Output(stored, stored)
    return Output.of(CALL, config.flex_ctx.out_data, stored, config.flexpoint_saturate_inf)


def _summed_as_asked(x: Tensor, w: Tensor, steps: int | None) -> tuple[Tensor, str]:
    """x and a `precision` under which at most `steps` fp8 products are added up imprecisely."""
    if not (x.is_cuda and x.dtype in FP8_TYPES and w.dtype in FP8_TYPES):
        return x, "default"
    if steps is None:
        return x, "fast"
    # bfloat16 holds every fp8 number, and its products are added up in float32 throughout.
    return x if steps >= _PROMOTION_STEPS else x.to(torch.bfloat16), "default"


def _operands(x: Tensor, w: Tensor, config: PrecisionConfig) -> tuple[Any, Any, str]:
    """x and w with their MX scales, and the `precision` of their product."""
    in_tf32 = x.is_cuda and config.allow_tf32 and torch.float32 in (x.dtype, w.dtype)
    if config.act_scale is None and config.weight_scale is None and not in_tf32:
        x, precision = _summed_as_asked(x, w, config.max_num_imprecise_acc)
        return x, w, precision
    a: Any = x
    b: Any = w
    if config.act_scale is not None:
        a = _mx.quantized(CALL, ("x", "precision_config.act_scale"), x, config.act_scale, -1)
    if config.weight_scale is not None:
        b = _mx.quantized(CALL, ("w", "precision_config.weight_scale"), w, config.weight_scale, -2)
    return a, b, "tf32" if in_tf32 else "default"


@plain_kernel
def matmul_ogs(
    x: Tensor | wrappers.Tensor,
    w: Tensor | wrappers.Tensor,
    bias: Tensor | None,
    routing_data: RoutingData | None = None,
    gather_indx: GatherIndx | None = None,
    scatter_indx: ScatterIndx | None = None,
    precision_config: PrecisionConfig | None = None,
    betas: Tensor | None = None,
    gammas: Tensor | None = None,
    out_alpha: float | None = None,
    y: Tensor | None = None,
    fused_activation: FusedActivation | None = None,
    epilogue: Epilogue | None = None,
) -> Tensor:
    """For each sorted row r of expert e, computes `activation((x[i] @ w[e] + bias[e] * betas[r]) * out_alpha)`.

    That is multiplied by `gammas[r]`, summed into its token if there is a `scatter_indx`, divided by the result's
    scale, and passed to `epilogue`. x and w count with their scales, which are in `precision_config`.

    i is r, or the token that `gather_indx` names. Without `routing_data`, x and w are (M, K) and (K, N), or batches of
    such. The result goes to `y` if that is given. It records no gradient.
    """
    config = checked_config(precision_config)
    flex = config.flex_ctx
    stored_x: Tensor = _mx.unwrapped(CALL, "x", x)
    lhs = operand(CALL, "x", stored_x, "lhs_data", flex.lhs_data)
    rhs = operand(
        CALL, "w", _mx.unwrapped(CALL, "w", w, -2), "rhs_data", flex.rhs_data, config.weight_scale is not None
    )
    layout = Layout.of(lhs, rhs, routing_data, gather_indx, scatter_indx)
    activation, width = activation_of(fused_activation, layout.shape[-1])
    last = epilogue_of(epilogue, after_scatter=layout.scatter is not None)
    if not isinstance(out_alpha, numbers.Real | None):
        raise TypeError(f"{CALL}: 'out_alpha' is a {type(out_alpha).__name__}, but must be a number or None.")
    rows = layout.shape[:-1] if layout.scatter is None else (layout.scatter.shape[0],)
    out = _destination(y, (*rows, width), config.out_dtype)
    output = _output(config, config.out_dtype or (stored_x if out is None else out).dtype, last)

    terms = Terms(
        scalar(CALL, "lhs_data.scale", flex.lhs_data.scale),
        layout.weight_scale(flex.rhs_data.scale),
        layout.bias(bias),
        layout.column("betas", betas),
        out_alpha,
        layout.column("gammas", gammas),
    )
    a, b, precision = _operands(lhs, layout.w, config)
    options: dict[str, Any] = {"offsets": layout.offsets, "gather": layout.gather, "max_sms": _max_sms(lhs)}
    options.update(precision=precision, batch_invariant=bool(config.enforce_bitwise_invariance), width=width)
    if output.mx_scales is not None and out is None:
        has_unused_rows = layout.offsets is not None and layout.scatter is None
        out = (lhs.new_zeros if has_unused_rows else lhs.new_empty)((*rows, width), dtype=output.stored)
    if layout.scatter is None:
        return multiply(a, b, terms, activation, output, last, out=out, **options)

    # Whatever follows the sum may magnify what rounding loses, so it gets float32.
    is_last = output.is_plain and last.function is None
    between = output if is_last else Output(torch.float32, torch.float32)
    summands = multiply(a, b, terms, activation, between, **options)
    sums: Tensor = gs.combine(summands, layout.scatter, out=out if is_last else None)
    return sums if is_last else apply_to(sums, None, NO_STEP, output, last, out=out, width=width)
