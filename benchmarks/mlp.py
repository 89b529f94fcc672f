"""Measures the time and peak memory of a Llama-3-8B MLP, forward and backward, beside torch.compile."""

import argparse
import json
from pathlib import Path

import timing
import torch
import torch.nn.functional as F
from workloads import Step, training_step

import gemmsmith as gs
from gemmsmith.torch import mlp

RESULT_NAMES = ("y", "dx", "d_gate", "d_up", "d_down")
# Both sides round to bfloat16 a few times, in different places. Each rounding adds about 0.002 to the relative error.
TOLERANCE = 0.01


def plain_mlp(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def make_arguments(tokens: int, hidden: int, inner: int) -> tuple[torch.Tensor, ...]:
    """dy, x and the three weights."""
    dy, x = (torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    return dy, x, *(torch.randn(shape, dtype=x.dtype, device=x.device) * shape[1] ** -0.5 for shape in shapes)


def check(steps: dict[str, Step], arguments: tuple[torch.Tensor, ...]) -> dict[str, float]:
    """Each contender's worst relative error against float32."""
    expected = training_step(plain_mlp)(*(tensor.float() for tensor in arguments))
    worst = {}
    for name, step in steps.items():
        errors = [float((x - y).norm() / y.norm()) for x, y in zip(step(*arguments), expected, strict=True)]
        if not all(error < TOLERANCE for error in errors):
            raise SystemExit(f"{name} is wrong: its relative errors are {dict(zip(RESULT_NAMES, errors, strict=True))}")
        worst[name] = max(errors)
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--intermediate", type=int, default=14336)
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the results as JSON")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")

    torch.manual_seed(0)
    arguments = make_arguments(args.tokens, args.hidden, args.intermediate)
    blocks = {"gemmsmith": mlp, "torch.compile": torch.compile(plain_mlp, dynamic=False), "eager": plain_mlp}
    steps = {name: training_step(block) for name, block in blocks.items()}
    errors = check(steps, arguments)
    peaks = {name: timing.peak_bytes(step, arguments) for name, step in steps.items()}
    # One set of arguments is many times the L2 cache, so none needs to rotate.
    times = timing.time_on_gpu(steps, [arguments], rounds=15, rest_seconds=0.05)

    flops = 18 * args.tokens * args.hidden * args.intermediate
    print(f"{'':14} {'ms':>8} {'TFLOP/s':>8} {'peak MiB':>9} {'error':>8}")
    for name in steps:
        speed = flops / times[name] / 1e6
        print(f"{name:14} {times[name] / 1e3:8.2f} {speed:8.0f} {peaks[name] / 2**20:9.0f} {errors[name]:8.4f}")
    print(
        f"Against torch.compile: {times['torch.compile'] / times['gemmsmith']:.3f} times the speed, "
        f"in {peaks['gemmsmith'] / peaks['torch.compile']:.3f} of the memory."
    )
    if args.output:
        setting = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "gemmsmith": gs.__version__}
        sizes = {"tokens": args.tokens, "hidden": args.hidden, "intermediate": args.intermediate}
        rows = {name: {"microseconds": times[name], "peak_bytes": peaks[name], "error": errors[name]} for name in steps}
        args.output.write_text(json.dumps({"setting": setting, "sizes": sizes, "results": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
