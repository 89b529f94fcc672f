"""Measures blocks of models, forward and backward, under the torch.compile back end and under Inductor's modes."""

import argparse
import contextlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timing
import torch
import torch.nn.functional as F
from mlp import make_arguments, plain_mlp
from torch import Tensor
from torch._inductor.utils import fresh_cache
from workloads import normal, training_step

import gemmsmith as gs
from gemmsmith.torch._compiler import backend

HIDDEN, HEADS, CONTEXT = 768, 12, 1024
# Against float32, a contender may be this many times as far off as eager mode is.
TOLERANCE = 1.5
# The timer captures the CUDA graphs, so no mode makes its own.
SETTINGS: dict[str, dict[str, Any]] = {
    "gemmsmith": {"backend": backend},
    "tuned": {"backend": backend},
    "default": {},
    "max-autotune": {"mode": "max-autotune-no-cudagraphs"},
}


def gpt2_block(x: Tensor, *parameters: Tensor) -> Tensor:
    norm1, qkv, out, norm2, up, down = (parameters[index : index + 2] for index in range(0, 12, 2))
    heads = F.linear(F.layer_norm(x, [HIDDEN], *norm1), *qkv).unflatten(-1, (3, HEADS, -1))
    attended = F.scaled_dot_product_attention(*[part.transpose(1, 2) for part in heads.unbind(2)], is_causal=True)
    x = x + F.linear(attended.transpose(1, 2).flatten(2), *out)
    return x + F.linear(F.gelu(F.linear(F.layer_norm(x, [HIDDEN], *norm2), *up), approximate="tanh"), *down)


def gpt2_arguments(tokens: int) -> tuple[Tensor, ...]:
    """dy, x, and each layer's weight and bias."""
    tensors = [normal(tokens // CONTEXT, CONTEXT, HIDDEN) for _ in range(2)]
    for shape in [
        (HIDDEN,),
        (3 * HIDDEN, HIDDEN),
        (HIDDEN, HIDDEN),
        (HIDDEN,),
        (4 * HIDDEN, HIDDEN),
        (HIDDEN, 4 * HIDDEN),
    ]:
        tensors += [normal(*shape) * (shape[1] ** -0.5 if shape[1:] else 1), normal(shape[0]) / 10]
    return tuple(tensors)


BLOCKS: dict[str, tuple[Callable[..., Tensor], Callable[[int], tuple[Tensor, ...]]]] = {
    "gpt2": (gpt2_block, gpt2_arguments),
    "llama": (plain_mlp, lambda tokens: make_arguments(tokens, 4096, 14336)),
}


def measure(block: Callable[..., Tensor], arguments: tuple[Tensor, ...], names: list[str]) -> dict[str, Any]:
    expected = training_step(block)(*(tensor.float() for tensor in arguments))

    def errors_of(results: tuple[Tensor, ...]) -> list[float]:
        return [float((x - y).norm() / y.norm()) for x, y in zip(results, expected, strict=True)]

    allowed = TOLERANCE * max(errors_of(training_step(block)(*arguments)))
    steps, rows = {}, {}
    for name in names:
        # Dynamo tells compilations of one function apart by their settings, and tuning is not among those.
        options = {"options": {"report": print}} if name == "tuned" else {}
        steps[name] = training_step(torch.compile(block, dynamic=False, **SETTINGS[name], **options))
        with fresh_cache(delete=False), gs.tuning() if name == "tuned" else contextlib.nullcontext():
            start = time.perf_counter()
            error = max(errors_of(steps[name](*arguments)))
            rows[name] = {"compile_seconds": time.perf_counter() - start, "error": error}
        if not error <= allowed:
            raise SystemExit(f"{name} is wrong: its relative error is {error}, and may be {allowed}")
    for name, microseconds in timing.time_on_gpu(steps, [arguments], rounds=15, rest_seconds=0.05).items():
        rows[name]["microseconds"] = microseconds
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--contenders", nargs="+", choices=SETTINGS, default=["default", "gemmsmith", "max-autotune"])
    parser.add_argument("--tokens", type=int, default=8192, help=f"a multiple of {CONTEXT}")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the results as JSON")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")

    torch.manual_seed(0)
    torch.compile(torch.sin)(normal(8))  # So that no contender pays for the compiler's own start.
    results = {}
    for title in args.blocks:
        block, make = BLOCKS[title]
        results[title] = rows = measure(block, make(args.tokens), args.contenders)
        print(f"{title:14} {'ms':>8} {'speed':>8} {'compile s':>10} {'error':>8}")
        for name, row in rows.items():
            speed = rows[args.contenders[0]]["microseconds"] / row["microseconds"]
            milliseconds, seconds = row["microseconds"] / 1e3, row["compile_seconds"]
            print(f"{name:14} {milliseconds:8.3f} {speed:8.3f} {seconds:10.1f} {row['error']:8.4f}", flush=True)
    if args.output:
        setting = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "gemmsmith": gs.__version__}
        args.output.write_text(
            json.dumps({"setting": setting, "tokens": args.tokens, "results": results}, indent=2) + "\n"
        )


if __name__ == "__main__":
    main()
