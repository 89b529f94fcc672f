"""Tiny models of each architecture, and what `swap_layers` fuses in their layers."""

import copy

import torch
import transformers

from gemmsmith import hf

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
HEAD = ("input_layernorm", *QKV, "rope")
NORMED = ("input_layernorm", QKV[0], "self_attn.q_norm", QKV[1], "self_attn.k_norm", QKV[2], "rope")
LATE_NORMS = ("input_layernorm", *QKV, "self_attn.q_norm", "self_attn.k_norm", "rope")
PACKED_HEAD = ("input_layernorm", "self_attn.qkv_proj", "rope")
OUT = ("self_attn.o_proj", "residual")
TAIL = (*OUT, "post_attention_layernorm", "mlp", "residual")
BETWEEN = ("self_attn.o_proj", "post_attention_layernorm", "residual", "pre_feedforward_layernorm")
NORMED_TAIL = (*BETWEEN, "mlp", "post_feedforward_layernorm", "residual")
EXPERTS = {"num_experts_per_tok": 2}
ARCHITECTURES = {
    "Llama": ({"attention_bias": True, "mlp_bias": True}, (HEAD, TAIL)),
    "Mistral": ({"sliding_window": 4}, (HEAD, TAIL)),
    "Qwen2": ({}, (HEAD, TAIL)),
    "Qwen3": ({}, (NORMED, TAIL)),
    "Gemma": ({}, (HEAD, TAIL)),
    "Gemma2": (
        {"final_logit_softcapping": 2.0},
        (HEAD, NORMED_TAIL),
    ),
    "Gemma3Text": ({}, (LATE_NORMS, NORMED_TAIL)),
    "Phi3": ({}, (PACKED_HEAD, TAIL)),
    "Phi3 in part": ({"partial_rotary_factor": 0.75}, (PACKED_HEAD, TAIL)),
    "Olmo2": ({}, (NORMED[1:], NORMED_TAIL[:3] + NORMED_TAIL[4:])),
    "Qwen3Moe": (EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32}, (NORMED, OUT, TAIL[2:3])),
    "Mixtral": (EXPERTS | {"num_local_experts": 4}, (HEAD, OUT, TAIL[2:3])),
    "GptOss": (EXPERTS | {"num_local_experts": 4}, (HEAD, OUT, TAIL[2:3])),
}


def pair(name="Llama", device="cpu", dtype=torch.float32):
    """A plain model whose norms and biases matter, and a swapped copy."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{name.split()[0]}Config")(**SIZES, **ARCHITECTURES[name][0], initializer_range=0.1)
    plain = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in plain.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    ours = copy.deepcopy(plain.to(device, dtype))
    hf.swap_layers(ours)
    return plain, ours
