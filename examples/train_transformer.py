"""Trains a small transformer to reverse sequences, with gemmsmith and with plain PyTorch, and prints both losses.

    python examples/train_transformer.py [--steps 100] [--device cuda]

The two models start from one state dict and see the same batches. On a GPU they run under bfloat16 autocast.
"""

import argparse
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn

import gemmsmith as gs
import gemmsmith.torch

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS, BATCH = 16, 8, 64, 4, 2, 32
LOGIT_CAP = 15.0


@gs.fuse
def add_residual(acc, residual):
    return acc + residual


@gs.fuse
def soft_cap(acc, cap):
    return cap * gs.tanh(acc / cap)


class PlainMLP(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, fused: bool) -> None:
        super().__init__()
        self.fused = fused
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv = (gemmsmith.torch.Linear if fused else nn.Linear)(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = (gemmsmith.torch.MLP if fused else PlainMLP)(WIDTH, 2 * WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = add_residual(mixed, self.out.weight.T, x, out_dtype=x.dtype) if self.fused else self.out(mixed) + x
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    def __init__(self, fused: bool) -> None:
        super().__init__()
        self.fused = fused
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block(fused) for _ in range(LAYERS)), nn.RMSNorm(WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.blocks(self.tokens(tokens) + self.positions.weight)
        if self.fused:
            return soft_cap(x, self.head.weight.T, LOGIT_CAP)
        return LOGIT_CAP * torch.tanh(self.head(x) / LOGIT_CAP)


def train(steps: int, device: str) -> Iterator[list[float]]:
    """Yields the loss with gemmsmith and the loss without it, at each step."""
    torch.manual_seed(0)
    models = Transformer(fused=True).to(device), Transformer(fused=False).to(device)
    models[0].load_state_dict(models[1].state_dict())
    optimizers = [torch.optim.AdamW(model.parameters(), lr=3e-3) for model in models]
    for _ in range(steps):
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), device=device)
        losses = []
        for model, optimizer in zip(models, optimizers, strict=True):
            with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
                loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flip(1).flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        yield losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    print(f"{'step':>5} {'gemmsmith':>10} {'PyTorch':>10}")
    for step, (fused, plain) in enumerate(train(args.steps, args.device), 1):
        if step == 1 or step % 10 == 0:
            print(f"{step:5} {fused:10.4f} {plain:10.4f}")


if __name__ == "__main__":
    main()
