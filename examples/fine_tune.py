"""Fine-tunes a model on Python's reference, with its layers and its loss swapped: python fine_tune.py [MODEL]"""

import pydoc_data.topics
import sys
from typing import Any

import torch
import transformers

import gemmsmith.hf


def fine_tune(model: Any, tokenizer: Any, steps: int = 10, length: int = 256) -> list[float]:
    """Returns each step's loss."""
    text = pydoc_data.topics.topics["types"]
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=steps * length).input_ids
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=1e-4), []
    for batch in tokens.to(model.device).split(length, 1):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=batch.is_cuda):
            loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    gemmsmith.hf.swap_layers(model.to("cuda" if torch.cuda.is_available() else "cpu"))
    print(*(f"{loss:.3f}" for loss in fine_tune(model, transformers.AutoTokenizer.from_pretrained(name))))
