"""Generates text with a model's layers swapped: python generate.py [MODEL]"""

import sys
from typing import Any

import torch
import transformers

import gemmsmith.hf


def generate(model: Any, tokenizer: Any, new_tokens: int = 40) -> str:
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
    tokens = model.generate(**prompt, min_new_tokens=new_tokens, max_new_tokens=new_tokens, do_sample=False)
    return str(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name)
    gemmsmith.hf.swap_layers(model.to("cuda" if torch.cuda.is_available() else "cpu"))
    print(generate(model, transformers.AutoTokenizer.from_pretrained(name)))
