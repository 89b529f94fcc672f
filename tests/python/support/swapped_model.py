"""Run as a program with a folder and shapes such as 3x5, it generates with that model and trains it, on the CPU."""

import sys
from pathlib import Path

import torch

import gemmsmith.hf

FOLDER, SHAPES = Path(sys.argv[1]), [tuple(map(int, text.split("x"))) for text in sys.argv[2:]]


def use(model, shape):
    tokens, padded = torch.randint(3, 96, shape), torch.ones(shape, dtype=torch.int64)
    padded[0, : shape[1] // 2] = 0
    for cache in ("dynamic", "static"):
        model.eval().generate(
            tokens, attention_mask=padded, min_new_tokens=2, max_new_tokens=2, cache_implementation=cache
        )
    for options in ({}, {"use_cache": False}, {"attention_mask": padded, "num_items_in_batch": padded.sum()}):
        output = model.train()(tokens, labels=tokens, **options)
        output.logits.argmax(-1)
        output.loss.backward()
    model.gradient_checkpointing_enable()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    model.gradient_checkpointing_disable()


for attention in (None, "eager"):
    loaded = gemmsmith.hf.load_model(FOLDER, dtype=torch.bfloat16, attn_implementation=attention)
    for parameter in loaded.parameters():  # As on a GPU. In its file it may start anywhere.
        parameter.data = parameter.data.clone()
    if (FOLDER / "adapter").exists():
        import peft

        settings = peft.PeftConfig.from_pretrained(FOLDER / "adapter")
        loaded = peft.get_peft_model(loaded, settings)
    for swap in (gemmsmith.hf.swap_mlps, gemmsmith.hf.swap_layers):
        swap(loaded)
        for each in SHAPES:
            use(loaded, each)
