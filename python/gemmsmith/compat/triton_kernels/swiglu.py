"""The clamped SwiGLU of gpt-oss, for `FusedActivation` and as a call of its own."""

import math
from dataclasses import dataclass

from torch import Tensor

import gemmsmith as gs
from gemmsmith import Value
from gemmsmith.compat._calls import plain_kernel, shape_of
from gemmsmith.compat.triton_kernels._checks import require_instance
from gemmsmith.compat.triton_kernels._defaults import FILLED_IN, fill_in
from gemmsmith.compat.triton_kernels._epilogues import Step, apply_to
from gemmsmith.compat.triton_kernels._flexpoint import Output, operand, scalar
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
    bound = math.inf if limit is None else limit
    gate = gs.clamp(gate, max=bound)
    # Written out, since fp8 products are "fast" by default here, which would make a sigmoid coarse.
    return gate / (1 + gs.exp(-alpha * gate)) * (gs.clamp(up, -bound, bound) + 1)


@plain_kernel
def swiglu(
    a: Tensor, alpha: float, precision_config: PrecisionConfig, routing_data: RoutingData | None = None
) -> Tensor:
    """`swiglu_fn` of a tensor, in its type. With `routing_data`, rows that no expert owns are unread, and give 0."""
    call = "swiglu"
    shape = shape_of(call, "a", a)
    if not shape or shape[-1] % 2:
        raise ValueError(f"{call}: 'a' is {shape}, but its last axis holds pairs of gate and up, so it must be even.")
    flex = require_instance(call, "precision_config", precision_config, PrecisionConfig).flex_ctx
    require_instance(call, "precision_config.flex_ctx", flex, FlexCtx)
    matrix = operand(call, "a", a, "inp_data", flex.inp_data).reshape(math.prod(shape[:-1]), shape[-1])
    scale = scalar(call, "inp_data.scale", flex.inp_data.scale)
    output = Output.of(call, flex.out_data, a.dtype, flex.saturate_inf)
    offsets = None
    if routing_data is not None:
        offsets = offsets_of(call, require_instance(call, "routing_data", routing_data, RoutingData), a.device)
    result = apply_to(matrix, scale, Step(swiglu_fn, (alpha, precision_config.limit)), output, offsets=offsets)
    return result.view(*shape[:-1], shape[-1] // 2)
