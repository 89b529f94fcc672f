"""The forward function that transformers calls for `experts_implementation="gemmsmith"`."""

from typing import Any

import torch
from transformers.integrations import finegrained_fp8, moe
from transformers.utils import logging

import gemmsmith as gs
from gemmsmith.hf._compressed import CompressedStack, real_scales
from gemmsmith.hf._formulas import Recorder, activation_of
from gemmsmith.hf._modules import traced

NAME = "gemmsmith"


def register() -> None:
    moe.ExpertsInterface.register(NAME, experts_forward)
    finegrained_fp8.FP8ExpertsInterface.register(NAME, experts_forward)


def _activated(module: Any, z: torch.Tensor) -> Any:
    return module._apply_gate(z) if module.has_gate else module.act_fn(z)


def _trace(module: Any, dtype: torch.dtype) -> tuple[str, bool, str] | tuple[()]:
    """The activation's formula, whether it is gated, and the gate's layout. Nothing if it cannot be fused."""
    recorder, width = Recorder(dtype), _weight(module, _first_name(module)).shape[-1]
    try:
        with recorder.watching():
            result = _activated(module, recorder.argument(3, width))
        return *recorder.formula(result), recorder.layout or "halves"
    except Exception as error:  # The model's code may fail in any way on stand-ins, and still run on real tensors.
        logger: Any = logging.get_logger("transformers.gemmsmith")
        logger.warning_once(f"gemmsmith runs the activation of {type(module).__name__} unfused: {error}")
        return ()


def _first_name(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def _weight(module: Any, name: str) -> Any:
    """As (E, K, N), and a view of the module's own."""
    weight = getattr(module, name)
    if isinstance(weight, CompressedStack):
        return weight.operand()
    scales = getattr(module, name + "_scale_inv", None)
    if scales is not None:
        if weight.dtype != torch.float8_e4m3fn or module.block_size is None:
            raise ValueError(
                f"gemmsmith: '{name}' is {weight.dtype} in blocks of {module.block_size}, but transformers' quantized "
                "experts must be float8_e4m3fn in blocks. Load the model with gemmsmith.hf.load_model."
            )
        weight = gs.Quantized(weight.detach(), real_scales(scales.detach()), block=tuple(module.block_size))
    return weight if module.is_transposed else weight.mT


def _activation_format(module: Any) -> str | None:
    if isinstance(module.down_proj, CompressedStack):
        return module.down_proj.activation_format
    is_fp8 = hasattr(module, "down_proj_scale_inv") and module.block_size[1] % 128 == 0
    return "float8_e4m3fn" if is_fp8 else None


def _unfused(module: Any, x: Any, ids: Any, weights: Any, w_in: Any, w_out: Any, bias_in: Any, bias_out: Any) -> Any:
    """The same products, with the model's own code between and after them."""
    experts = w_in.shape[0]
    order = gs.sort_by_expert(ids, experts)
    z = gs.matmul(x, w_in, bias=bias_in, offsets=order.offsets, gather=order.tokens)
    # Rows past the last live one are zeros, of which the model's code may make NaN, or a NaN of their gradient.
    is_live = (order.tokens >= 0).unsqueeze(-1)
    h = _activated(module, torch.where(is_live, z, z.detach()[:1]))
    y = gs.matmul(h, w_out, bias=bias_out, offsets=order.offsets)
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, ids.flatten()[order.slots].clamp(0, experts - 1))
    return gs.combine(y, order.rows, weights, out_dtype=x.dtype)


def experts_forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> Any:
    """Slots of other ranks' experts come with an id past the last, which `gs.moe` skips."""
    first = _first_name(module)
    w_in, w_out = _weight(module, first), _weight(module, "down_proj")
    bias_in, bias_out = (getattr(module, first + "_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    x = hidden_states
    if isinstance(w_in, torch.Tensor) and x.dtype != w_in.dtype and not torch.is_autocast_enabled(x.device.type):
        x = x.to(w_in.dtype)
    found = () if getattr(module, "has_post_expert_norm", False) else traced(module, _trace, x.dtype)
    if found:
        y = gs.moe(
            x,
            top_k_index,
            top_k_weights,
            w_in,
            w_out,
            activation=activation_of(found[0], found[1]),
            gate_layout=found[2],
            bias_in=bias_in,
            bias_out=bias_out,
            quantize_activations=_activation_format(module),
        )
    else:
        y = _unfused(module, x, top_k_index, top_k_weights, w_in, w_out, bias_in, bias_out)
    return y.to(hidden_states.dtype)
