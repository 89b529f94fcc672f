"""Times prompts of new lengths through a swapped model, soon after its first request. It prints microseconds."""

import json
import time

import torch
from transformers import LlamaConfig, LlamaModel

from gemmsmith import hf

FIRST_LENGTH = 200
PAUSE_SECONDS = 3
LENGTHS = (5, 17, 33, 64, 100, 150, 260, 390, 520, 700, 900, 1100, 1500, 2000, 2600, 3100)


@torch.no_grad()
def request(model: torch.nn.Module, length: int) -> float:
    start = time.perf_counter()
    model(torch.zeros(1, length, dtype=torch.long, device="cuda"), use_cache=False)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def main() -> None:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}  # Llama-3-8B
    with torch.device("cuda"):
        model = LlamaModel(LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=256)).bfloat16()  # type: ignore[no-untyped-call]
    for length in (FIRST_LENGTH, *LENGTHS):
        request(model, length)  # PyTorch has first calls too.
    assert hf.swap_mlps(model)
    request(model, FIRST_LENGTH)
    time.sleep(PAUSE_SECONDS)
    first = [request(model, length) for length in LENGTHS]
    print(json.dumps({length: [new, request(model, length)] for length, new in zip(LENGTHS, first, strict=True)}))


if __name__ == "__main__":
    main()
