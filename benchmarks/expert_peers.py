"""An expert layer by other means: a plain loop to check against, PyTorch's grouped product, and triton_kernels.

Weights are (E, H, 2I) and (E, I, H), as gemmsmith takes them.
"""

import importlib
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# The constants of gpt-oss's SwiGLU, which is the one that triton_kernels has.
ALPHA, LIMIT = 1.702, 7.0

Constraints = Mapping[str, int]
TRITON_CHOICES: dict[str, Constraints] = {
    "triton_kernels": {},
    "triton_kernels, not persistent": {"is_persistent": False},
}
TRITON_UNSPLIT: dict[str, Constraints] = {"triton_kernels, K not split": {"split_k": 1}}
TRITON_DECODE_CHOICES = TRITON_CHOICES | TRITON_UNSPLIT


def swiglu(z: Tensor) -> Tensor:
    gate, up = z.chunk(2, dim=-1)
    return functional.silu(gate) * up


def clamped_swiglu_of_pairs(z: Tensor) -> Tensor:
    gate, up = z[:, ::2].clamp(max=LIMIT), z[:, 1::2].clamp(-LIMIT, LIMIT)
    return gate * (ALPHA * gate).sigmoid() * (up + 1)


def route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    best = logits.topk(top_k)
    return best.indices, best.values.float().softmax(-1)


def loop_layer(
    x: Tensor, ids: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor, gated: Callable[[Tensor], Tensor] = swiglu
) -> Tensor:
    y = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(w_in.unbind(), w_out.unbind(), strict=True)):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        y.index_add_(0, tokens, gated(x[tokens] @ first) @ second * weights[tokens, slots, None])
    return y


def grouped_mm_layer(x: Tensor, ids: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
    experts, slots = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(w_in), dtype=ids.dtype, device=x.device), right=True).int()
    h = swiglu(torch._grouped_mm(x[slots // ids.shape[1]], w_in, ends))
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=x.device))
    y = torch._grouped_mm(h, w_out, ends)[rows].unflatten(0, ids.shape)
    return (y * weights[..., None]).sum(1).to(x.dtype)


def routed_grouped_mm_layer(x: Tensor, logits: Tensor, top_k: int, w_in: Tensor, w_out: Tensor) -> Tensor:
    return grouped_mm_layer(x, *route(logits, top_k), w_in, w_out)


def _triton_kernels(module: str) -> ModuleType:
    try:
        return importlib.import_module(f"triton_kernels.{module}")
    except ImportError:
        return importlib.import_module(f"gpt_oss_triton_kernels.{module}")


def triton_kernels_layers(choices: Mapping[str, Constraints]) -> dict[str, Callable[..., Tensor]]:
    """The routed layer under each choice of triton_kernels' kernels, or nothing if that package is not installed."""
    try:
        modules = [
            _triton_kernels(part) for part in ("routing", "matmul_ogs", "swiglu", "matmul_ogs_details.opt_flags")
        ]
    except ImportError:
        return {}
    return {name: partial(_triton_layer, *modules, constraints) for name, constraints in choices.items()}


def triton_mxfp4(values: Tensor, scales: Tensor) -> tuple[Any, Any]:
    """A checkpoint's (E, N, K/2) and (E, N, K/32), in the layouts that triton_kernels is fastest with."""
    tensor, layout = _triton_kernels("tensor"), _triton_kernels("tensor_details.layout")
    value_layout, value_options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    scale_layout, scale_options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
    # As vLLM does, since its Hopper kernel reads four scales at a time, past the end of a row too.
    scales = functional.pad(scales, (0, -scales.shape[-1] % 4))
    return (
        tensor.convert_layout(tensor.wrap_torch_tensor(values.mT, tensor.FP4), value_layout, **value_options),
        tensor.convert_layout(tensor.wrap_torch_tensor(scales.mT), scale_layout, **scale_options),
    )


def _triton_layer(
    routing: ModuleType,
    ogs: ModuleType,
    gates: ModuleType,
    flags: ModuleType,
    constraints: Constraints,
    x: Tensor,
    logits: Tensor,
    top_k: int,
    w_in: Any,
    w_out: Any,
) -> Tensor:
    """Each weight is a tensor, or a result of `triton_mxfp4`."""

    def product(x: Tensor, weight: Any, **options: Any) -> Tensor:
        values, scales = weight if isinstance(weight, tuple) else (weight, None)
        precision = ogs.PrecisionConfig(weight_scale=scales)
        result: Tensor = ogs.matmul_ogs(x, values, None, routes, precision_config=precision, **options)
        return result

    flags.reset_opt_flags_constraints()
    flags.update_opt_flags_constraints(constraints)
    activation = ogs.FusedActivation(ogs.FnSpecs("swiglu", gates.swiglu_fn, ("alpha", "limit")), (ALPHA, LIMIT), 2)
    routes, gather, scatter = routing.routing(logits, top_k)
    h = product(x, w_in, gather_indx=gather, fused_activation=activation)
    return product(h, w_out, scatter_indx=scatter, gammas=routes.gate_scal)
