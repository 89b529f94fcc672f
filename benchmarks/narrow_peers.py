"""Products with a 4-bit weight by Humming, vLLM's Machete and Marlin, and PyTorch, each as vLLM calls it.

Each peer lays out `count` copies of a weight in its own way, and gives a function of x and of the copy's index.
"""

import importlib
import importlib.util
import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from contest import copies
from narrow_data import FourBitWeight
from torch import Tensor

Product = Callable[[Tensor, int], Tensor]

# The ids of uint4b8 and float4_e2m1f in vllm.scalar_type.
VLLM_TYPES = {"int4": 1125899907892224, "mxfp4": 562949953487106}
# What vLLM pads N and K to, for Humming and for Marlin's experts.
N_MULTIPLE, K_MULTIPLE = 256, 128


@cache
def vllm_operators(library: str = "_C") -> Any:
    """Loads the kernels without importing vLLM, so that none of its dependencies is needed."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError(name="vllm")
    folder = Path(next(iter(spec.submodule_search_locations)))
    for name in ("_C", "_moe_C"):
        torch.ops.load_library(folder / f"{name}_stable_libtorch.abi3.so")  # type: ignore[no-untyped-call]
    return getattr(torch.ops, library)


def marlin_layout(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Of one matrix. MXFP4's scales stay bytes, which `marlin_scales` gives their type."""
    n, k = len(values), 2 * values.shape[1]
    packed = vllm_operators().gptq_marlin_repack(values.view(torch.int32).T.contiguous(), k, n, 4)
    scales = scales.T.reshape(-1, 8, 8).mT
    if scales.dtype == torch.uint8:
        scales = scales.reshape(-1, 2, 2).mT
    return packed, scales.reshape(-1, n).contiguous()


def marlin_scales(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales


def marlin_locks(device: torch.device) -> Tensor:
    count = 4 * torch.cuda.get_device_properties(device).multi_processor_count
    return torch.zeros(count, dtype=torch.int32, device=device)


def marlin(weight: FourBitWeight, count: int) -> Product:
    stored = [(w, marlin_scales(s)) for w, s in copies(marlin_layout(weight.values, weight.scales), count)]
    gemm, locks, kind = vllm_operators().marlin_gemm, marlin_locks(weight.values.device), VLLM_TYPES[weight.format]

    def product(x: Tensor, index: int) -> Any:
        w, scales = stored[index]
        # No atomic additions, a reduction in float32, and no zero points of a float type.
        return gemm(x, None, w, None, scales, None, None, locks, kind, len(x), *weight.shape, False, True, False)

    return product


def machete(weight: FourBitWeight, count: int) -> Product:
    operators, kind = vllm_operators(), VLLM_TYPES[weight.format]
    packed = operators.machete_prepack_B(weight.values.view(torch.int32).T, torch.bfloat16, kind, weight.scales.dtype)
    stored = copies((packed, weight.scales.T.contiguous()), count)

    def product(x: Tensor, index: int) -> Any:
        w, scales = stored[index]
        return operators.machete_mm(x, w, kind, None, scales, None, weight.group, None, None, None)

    return product


def pytorch(weight: FourBitWeight, count: int) -> Product:
    # It wants the even element in the high half, and an offset beside each scale.
    packed = torch._convert_weight_to_int4pack(weight.values << 4 | weight.values >> 4, 8)
    scales = torch.stack([weight.scales.T, torch.zeros_like(weight.scales.T)], -1).contiguous()
    stored = copies((packed, scales), count)
    return lambda x, index: torch._weight_int4pack_mm(x, stored[index][0], weight.group, stored[index][1])


class HummingWeight:
    """Copies of a matrix, or of a stack of experts, in Humming's layout."""

    def __init__(self, weight: FourBitWeight, count: int) -> None:
        is_mx = weight.format == "mxfp4"
        self._layer = importlib.import_module("humming.layer").HummingLayer(
            shape_n=weight.shape[0],
            shape_k=weight.shape[1],
            weight_config={"quant_method": "mxfp4"} if is_mx else {"dtype": "int4", "group_size": weight.group},
            torch_dtype=torch.bfloat16,
            num_experts=len(weight.values) if weight.values.ndim == 3 else None,
            pad_n_to_multiple=N_MULTIPLE,
            pad_k_to_multiple=K_MULTIPLE,
        )
        layer = self._layer.to(weight.values.device)
        values = weight.values if is_mx else weight.values.view(torch.int32)
        layer.load_state_dict({"weight": values, "weight_scale": weight.scales, "locks": layer.locks})
        layer.transform()
        self.config = layer.humming_config
        self._stored = copies((layer.weight.data, layer.weight_scale.data), count)

    def kernel(self, rows: int, gemm_type: str) -> tuple[Callable[..., Tensor], int]:
        """The one that Humming's table has for these rows, so that no other is compiled, and its tile's height.

        The kernel takes the copy's index, and then keywords of `humming_forward`.
        """
        compute = {"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": gemm_type}
        # The whole table takes seconds to build. Beyond a few rows, it steps by 8.
        step = rows if rows <= 4 else -(-rows // 8) * 8
        tuning = importlib.import_module("humming.tune").get_heuristics_config(self.config, shape_m=step, **compute)
        forward = partial(
            importlib.import_module("humming.forward").humming_forward,
            self.config,
            weight_scale_2=getattr(self._layer, "weight_scale_2", None),
            locks=self._layer.locks,
            compute_config=json.dumps(compute),
            tuning_config=json.dumps([[0, 1 << 30, tuning]]),
        )

        def run(index: int, **arguments: Any) -> Any:
            return forward(weight=self._stored[index][0], weight_scale=self._stored[index][1], **arguments)

        return run, tuning["block_shape"][0]


def humming(weight: FourBitWeight, count: int) -> Product:
    kernel = cache(HummingWeight(weight, count).kernel)
    return lambda x, index: kernel(len(x), "dense")[0](index, inputs=x)
