"""Small models learn Python's documentation, byte by byte, in bfloat16 and in each fp8 recipe."""

import time
from functools import cache, partial
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
import workloads
from results import HELD_OUT_LOSS, Row
from torch import Tensor
from workloads import Options, Workloads

import gemmsmith.hf

STEPS, BATCH, LENGTH, RATE = 500, 16, 256, 1e-3
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2, "head_dim": 64}
MODELS: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "llama"},
    "experts": {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
}
HELD_OUT_EVERY = 10


@cache
def _sequences() -> tuple[Tensor, Tensor]:
    """Those to train on, and those held out."""
    text = bytearray("".join(dict.fromkeys(topics.values())).encode())
    sequences = torch.frombuffer(text, dtype=torch.uint8).unfold(0, LENGTH, LENGTH).long().to(workloads.GPU)
    return (
        sequences[torch.arange(len(sequences)) % HELD_OUT_EVERY != 0],
        sequences[::HELD_OUT_EVERY].contiguous(),
    )


def _loss(model: Any, tokens: Tensor) -> Tensor:
    with torch.autocast(tokens.device.type, torch.bfloat16):
        return model(tokens, labels=tokens, use_cache=False).loss


def _trained(kind: str, recipe: str, name: str) -> Row:
    """Every recipe starts from the same float32 weights, and sees the same batches."""
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model(**MODELS[kind], **SIZES, **heads, vocab_size=256)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(workloads.GPU).train()
    if recipe != "bf16":
        gemmsmith.hf.swap_layers(model, fp8=f"{recipe}:always")
    seen, held_out = _sequences()
    batches = torch.randint(len(seen), (STEPS, BATCH)).to(seen.device)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95), fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, STEPS // 10, STEPS)
    start = time.perf_counter()
    for batch in batches:
        _loss(model, seen[batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        loss = float(torch.stack([_loss(model, batch) for batch in held_out.unfold(0, BATCH, BATCH).mT]).mean())
    config = "transformers" if recipe == "bf16" else f"fp8={recipe}:always"
    return Row(name, config, (time.perf_counter() - start) * 1e6, errors={HELD_OUT_LOSS: loss})


def convergence(_: Options) -> Workloads:
    for kind in MODELS:
        for recipe in ("bf16", "tensor", "row", "block"):
            yield f"{kind}, {recipe}", partial(_trained, kind, recipe)
