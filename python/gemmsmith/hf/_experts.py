"""The forward function of experts, under `experts_implementation="gemmsmith"` or after `swap_layers`."""

import functools
from typing import Any

import torch
from transformers.integrations import finegrained_fp8, moe
from transformers.utils import logging

import gemmsmith as gs
from gemmsmith._epilogue.sandbox import sandbox_of
from gemmsmith._epilogue.watched import Watched
from gemmsmith.hf import _modules
from gemmsmith.hf._compressed import CompressedStack
from gemmsmith.hf._formulas import activation_of
from gemmsmith.hf._recorder import Recorder, is_from
from gemmsmith.hf._stored import real_scales
from gemmsmith.torch._ops import modes

NAME = "gemmsmith"
_PLAIN_IMPLEMENTATIONS = ("auto", "grouped_mm", "batched_mm")
"""transformers' defaults. With any other, a module runs its own code or kernels that were chosen on purpose."""


def register() -> None:
    moe.ExpertsInterface.register(NAME, experts_forward)
    finegrained_fp8.FP8ExpertsInterface.register(NAME, experts_forward)


def _activated(module: Any, z: Any) -> Any:
    return module._apply_gate(z) if module.has_gate else module.act_fn(z)


def _gate(module: Any, dtype: torch.dtype, autocast: torch.dtype | None, width: int) -> tuple[str, bool, str]:
    """Takes a stand-in. Gives the activation's formula, whether it is gated, and the gate's layout."""
    recorder = sandbox_of(module)
    assert isinstance(recorder, Recorder)
    result = _activated(module, recorder.start("first", dtype, autocast, width))
    if recorder.last or result._dtype is torch.bool:
        recorder.refuse("it is no pointwise function")
    return *recorder.formula(result._source), recorder.layout or "halves"


@functools.cache
def _proofs(kind: type) -> Watched[tuple[str, bool, str]]:
    return Watched(Recorder)


def _prove(module: Any, dtype: torch.dtype, autocast: Any, width: int) -> tuple[str, bool, str] | tuple[()]:
    gate = _proofs(_modules.own_class(module)).get(_gate, module, dtype, autocast, width)
    if gate is None:
        logger: Any = logging.get_logger("transformers.gemmsmith")
        logger.warning_once(
            f"gemmsmith runs the activation of {type(module).__name__} unfused: it has a hook, or is not provably a "
            "pointwise function of the product."
        )
    return gate if gate and _modules.is_steady(module, gate[0]) else ()


def _first_name(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def weight_of(module: Any, name: str) -> Any:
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


def _is_reordered(weight: Any) -> bool:
    return isinstance(weight, CompressedStack) and weight.is_reordered


def _reordered_product(stack: Any, rows: Any, owners: Any, bias: Any, options: dict[str, Any]) -> Any:
    """Each row takes the order of inputs that its expert has in each part. `owners` has the rows' experts."""
    products = []
    for part, own_bias in zip(stack, [None] * len(stack) if bias is None else bias.chunk(len(stack), -1), strict=True):
        a = rows if part.order is None else rows.gather(-1, part.order[owners].long())
        products.append(gs.matmul(a, part.quantized().mT, bias=own_bias, **options))
    return torch.cat(products, -1) if len(products) > 1 else products[0]


def _unfused(module: Any, x: Any, ids: Any, weights: Any, tensors: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The same products, with the model's own code between and after them."""
    w_in, w_out, bias_in, bias_out = tensors
    experts, first = w_in.shape[0], getattr(module, _first_name(module))
    order = gs.sort_by_expert(ids, experts)
    ragged = {"offsets": order.offsets, **options}

    def owners() -> Any:
        return ids.flatten()[order.slots].clamp(0, experts - 1)

    if _is_reordered(first):
        z = _reordered_product(first, x[order.tokens], owners(), bias_in, ragged)
    else:
        z = gs.matmul(x, w_in, bias=bias_in, gather=order.tokens, **ragged)
    # Rows past the last live one are zeros, of which the model's code may make NaN, or a NaN of their gradient.
    is_live = (order.tokens >= 0).unsqueeze(-1)
    h = _activated(module, torch.where(is_live, z, z.detach()[:1]))
    if _is_reordered(module.down_proj):
        y = _reordered_product(module.down_proj, h, owners(), bias_out, ragged)
    else:
        y = gs.matmul(h, w_out, bias=bias_out, **ragged)
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, owners())
    return gs.combine(y, order.rows, weights, out_dtype=x.dtype)


def _is_served(x: Any, tensors: tuple[Any, ...]) -> bool:
    """Compressed weights have no other implementation to turn to."""
    if not all(tensor is None or isinstance(tensor, torch.Tensor) for tensor in tensors):
        return True
    are_plain = all(tensor is None or modes.is_plain(tensor) for tensor in (x, *tensors))
    return are_plain and (x.is_meta or modes.is_served(x.device)) and not modes.is_transformed()


def experts_forward(
    module: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    residual: torch.Tensor | None = None,
) -> Any:
    """Slots of other ranks' experts come with an id past the last, which `gs.moe` skips."""
    first, x = _first_name(module), hidden_states
    bias_in, bias_out = (getattr(module, first + "_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    w_in, w_out = weight_of(module, first), weight_of(module, "down_proj")
    tensors = w_in, w_out, bias_in, bias_out
    autocast, gate = modes.autocast_type(x.device), None
    dtype = w_in.dtype if isinstance(w_in, torch.Tensor) and autocast is None else x.dtype
    if _is_served(x, (*tensors, residual)):
        is_reordered = _is_reordered(getattr(module, first)) or _is_reordered(module.down_proj)
        is_apart = is_reordered or getattr(module, "has_post_expert_norm", False)
        gate = () if is_apart else _modules.proven(_prove, module, dtype, autocast, w_in.shape[-1])
    gate = _modules.as_in_forward(module, gate)
    if gate is None:
        forward = _modules.own_class(module).forward
        is_chosen = module.config._experts_implementation not in _PLAIN_IMPLEMENTATIONS
        y = (forward.__wrapped__ if is_chosen else forward)(module, x, top_k_index, top_k_weights)
        return y if residual is None else y + residual
    x = x.to(dtype)
    options = _modules.options_of(module, x)
    if not gate:
        y = _unfused(module, x, top_k_index, top_k_weights, tensors, options).to(hidden_states.dtype)
        return y if residual is None else y + residual
    y = gs.moe(
        x,
        top_k_index,
        top_k_weights,
        w_in,
        w_out,
        activation=activation_of(gate[0], gate[1]),
        gate_layout=gate[2],
        bias_in=bias_in,
        bias_out=bias_out,
        residual=residual,
        quantize_activations=(format := _activation_format(module)),
        fp8=None if format else _modules.fp8_of(module),
        **options,
    )
    return y.to(hidden_states.dtype)


def is_candidate(module: Any) -> bool:
    """Whether it has transformers' interface of experts, with no forward of its own around that, and no scales."""
    has_interface = is_from(getattr(type(module), "forward", None), moe, "forward")
    return has_interface and not hasattr(module, "down_proj_scale_inv")


def is_plain(module: Any) -> bool:
    """Whether a swapped module would otherwise run one of transformers' defaults, or `experts_forward` anyway."""
    is_unpatched = _modules.own_class(module).forward is getattr(type(module).forward, "__wrapped__", None)
    is_swapped = is_unpatched and _modules.has_forward(module, swapped_forward)
    return is_swapped and module.config._experts_implementation in (*_PLAIN_IMPLEMENTATIONS, NAME)


def swapped_forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
    if is_plain(module) and len(arguments) == 3 and not keywords:
        return experts_forward(module, *arguments)
    return _modules.own_class(module).forward(module, *arguments, **keywords)
