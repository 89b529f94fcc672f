"""A plain, batched or ragged product, with a gather before it and a scatter after it."""

import numbers
from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.compat._calls import Shape, plain_kernel, require_shape
from gemmsmith.compat.triton_kernels._checks import require_count, unscaled_shape
from gemmsmith.compat.triton_kernels._epilogues import apply_to, fused_rows
from gemmsmith.compat.triton_kernels._layout import CALL, Layout
from gemmsmith.compat.triton_kernels._options import (
    Epilogue,
    FlexCtx,
    FnName,
    FnSpecs,
    FusedActivation,
    PrecisionConfig,
    activation_of,
    epilogue_of,
    requested_dtype,
)
from gemmsmith.compat.triton_kernels.numerics import InFlexData, OutFlexData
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
    unscaled_shape(CALL, "y", y)
    require_shape(CALL, "y", y, (1, *shape)[-3:], shape)
    if dtype not in (None, y.dtype):
        raise ValueError(f"{CALL}: 'y' is {y.dtype}, but 'precision_config.out_dtype' is {dtype}. Leave the type out.")
    return y if y.ndim == len(shape) else y[0]


def _require_width(result: Tensor, width: int) -> Tensor:
    if result.shape[-1] != width:
        raise ValueError(
            f"{CALL}: 'fused_activation' and 'epilogue' make {result.shape[-1]} columns, but N / reduction_n is "
            f"{width}. An activation splits its columns with gs.pairs(z, reduction_n), and an epilogue keeps them."
        )
    return result


@plain_kernel
def matmul_ogs(
    x: Tensor,
    w: Tensor,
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

    That is multiplied by `gammas[r]`, summed into its token if there is a `scatter_indx`, and passed to `epilogue`.
    i is r, or the token that `gather_indx` names. Without `routing_data`, x and w are (M, K) and (K, N), or batches of
    such. The result goes to `y` if that is given. It records no gradient.
    """
    dtype = requested_dtype(precision_config)
    layout = Layout.of(x, w, routing_data, gather_indx, scatter_indx)
    activation, activation_values, width = activation_of(fused_activation, layout.shape[-1])
    last, last_values = epilogue_of(epilogue, after_scatter=layout.scatter is not None)
    if not isinstance(out_alpha, numbers.Real | None):
        raise TypeError(f"{CALL}: 'out_alpha' is a {type(out_alpha).__name__}, but must be a number or None.")
    rows = layout.shape[:-1] if layout.scatter is None else (layout.scatter.shape[0],)
    out = _destination(y, (*rows, width), dtype)
    dtype = dtype or (x if out is None else out).dtype

    columns = layout.column("betas", betas), layout.column("gammas", gammas)
    arguments = (x, layout.w, layout.bias(bias), *columns, out_alpha, *activation_values)
    options: dict[str, Any] = {"offsets": layout.offsets, "gather": layout.gather, "max_sms": _max_sms(x)}
    if layout.scatter is None:
        fused = fused_rows(activation, len(activation_values), last, dtype)
        return _require_width(fused(*arguments, *last_values, out=out, out_dtype=dtype, **options), width)

    # An epilogue may magnify what rounding loses, so it gets the sum in float32.
    fused = fused_rows(activation, len(activation_values), None, dtype)
    summands = _require_width(fused(*arguments, out_dtype=dtype if last is None else torch.float32, **options), width)
    sums: Tensor = gs.combine(summands, layout.scatter, out=out if last is None else None)
    if last is None:
        return sums
    return _require_width(
        apply_to(fused_rows(None, 0, last, dtype), sums, *last_values, out=out, out_dtype=dtype), width
    )
