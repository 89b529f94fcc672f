"""The clamped SwiGLU of gpt-oss, for `FusedActivation` and as a call of its own."""

import math
from dataclasses import dataclass

from torch import Tensor

import gemmsmith as gs
from gemmsmith import Value
from gemmsmith.compat._calls import plain_kernel
from gemmsmith.compat.triton_kernels._checks import refuse_flex_scales, refuse_scaling, require_instance, unscaled_shape
from gemmsmith.compat.triton_kernels._defaults import FILLED_IN, fill_in
from gemmsmith.compat.triton_kernels._epilogues import apply_to, fused_rows
from gemmsmith.compat.triton_kernels.numerics import InFlexData, OutFlexData
from gemmsmith.compat.triton_kernels.routing import RoutingData, offsets_of

__all__ = ["FlexCtx", "PrecisionConfig", "swiglu", "swiglu_fn"]


@dataclass(frozen=True)
class FlexCtx:
    """The scales of `swiglu`'s result and input."""

    out_data: OutFlexData = FILLED_IN
    inp_data: InFlexData = FILLED_IN
    saturate_inf: bool = False

    def __post_init__(self) -> None:
        fill_in(self, out_data=OutFlexData, inp_data=InFlexData)


@dataclass(frozen=True)
class PrecisionConfig:
    """`limit` bounds the gate from above, and up on both sides. None is no bound."""

    limit: float | None
    flex_ctx: FlexCtx = FILLED_IN

    def __post_init__(self) -> None:
        fill_in(self, flex_ctx=FlexCtx)


def swiglu_fn(input: Value, alpha: Value | float, limit: Value | float | None) -> Value:
    """`gate * sigmoid(alpha * gate) * (up + 1)` of the clamped even and odd columns. Its `reduction_n` is 2."""
    gate, up = gs.pairs(input)
    return gs.swiglu_oai(gate, up, limit=math.inf if limit is None else limit, alpha=alpha)


@plain_kernel
def swiglu(
    a: Tensor, alpha: float, precision_config: PrecisionConfig, routing_data: RoutingData | None = None
) -> Tensor:
    """`swiglu_fn` of a tensor, in its type. With `routing_data`, rows that no expert owns are unread, and give 0."""
    call = "swiglu"
    shape = unscaled_shape(call, "a", a)
    if not shape or shape[-1] % 2:
        raise ValueError(f"{call}: 'a' is {shape}, but its last axis holds pairs of gate and up, so it must be even.")
    flex = require_instance(call, "precision_config", precision_config, PrecisionConfig).flex_ctx
    refuse_flex_scales(call, "inp_data", flex.inp_data)
    refuse_flex_scales(call, "out_data", flex.out_data)
    refuse_scaling(call, "flex_ctx.saturate_inf", flex.saturate_inf)
    offsets = None
    if routing_data is not None:
        offsets = offsets_of(call, require_instance(call, "routing_data", routing_data, RoutingData), a.device)
    matrix, fused = a.reshape(math.prod(shape[:-1]), shape[-1]), fused_rows(swiglu_fn, 2, None, a.dtype)
    result = apply_to(fused, matrix, alpha, precision_config.limit, offsets=offsets, out_dtype=a.dtype)
    return result.view(*shape[:-1], shape[-1] // 2)
