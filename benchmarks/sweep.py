"""Tunes random products, and reports what the untuned choice loses, and its ratio to cuBLAS.

`--output` keeps every time, for fit_costs.cpp.
"""

import argparse
import math
import os
import random
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timing import rotation, time_briefly
from torch import Tensor
from workloads import normal

import gemmsmith as gs

WIDTHS = (512, 768, 1024, 1280, 1536, 2048, 2304, 2880, 3072, 3584, 4096, 5120, 6144, 7168, 8192, 11008, 14336)
KINDS = ("linear", "gelu", "dx", "dw")
MOST_PRODUCTS = 1.5e11


class Problem(NamedTuple):
    """A linear layer, alone or with bias and GELU, or the gradient of its input or of its weight."""

    kind: str
    m: int
    n: int
    k: int

    def tensors(self) -> tuple[Tensor, ...]:
        """a, b, the bias, and the output."""
        kind, m, n, k = self
        a = normal(k, m).T if kind == "dw" else normal(m, k)
        b = normal(k, n, scale=k**-0.5) if kind in ("dx", "dw") else normal(n, k, scale=k**-0.5).T
        return a, b, normal(n), normal(m, n)

    def options(self, bias: Tensor) -> dict[str, Any]:
        return {"bias": bias, "activation": "gelu_tanh"} if self.kind == "gelu" else {}

    def line(self) -> str:
        """As a list of problems has it."""
        kind, m, n, k = self
        a = f"bfloat16[{m},{k}]" + f":[1,{m}]" * (kind == "dw")
        b = f"bfloat16[{k},{n}]" + f":[1,{k}]" * (kind in ("linear", "gelu"))
        rest = f"in0=bfloat16[{n}] epilogue=gelu_tanh(acc + bias)" if kind == "gelu" else "epilogue=acc"
        return f"product a={a} b={b} out0=bfloat16[{m},{n}] {rest}"


class Outcome(NamedTuple):
    default: str
    seconds: dict[str, float]
    menu_regret: float
    tuning_gain: float
    cublas_ratio: float | None


def draw_problems(seed: int) -> Iterator[Problem]:
    generator = random.Random(seed)
    while True:
        kind, inputs, outputs = generator.choice(KINDS), generator.choice(WIDTHS), generator.choice(WIDTHS)
        exponent = generator.uniform(0 if kind == "linear" else 8, 14)
        tokens = round(2**exponent) if generator.random() < 0.5 else 2 ** round(exponent)
        if tokens * inputs * outputs <= MOST_PRODUCTS:
            yield Problem(kind, outputs, inputs, tokens) if kind == "dw" else Problem(kind, tokens, outputs, inputs)


def measure(problem: Problem, kernels: int) -> Outcome:
    sets = rotation(problem.tensors)
    a, b, bias, out = sets[0]
    plan = gs.explain(a, b, **problem.options(bias))
    default = plan.steps[0].config

    def ours(a: Tensor, b: Tensor, bias: Tensor, out: Tensor) -> None:
        gs.matmul(a, b, out=out, **problem.options(bias))

    def check() -> None:
        expected = a[-64:].float() @ b.float()
        if problem.kind == "gelu":
            expected = torch.nn.functional.gelu(expected + bias, approximate="tanh")
        if not (out[-64:] - expected).norm() < 4e-3 * expected.norm():
            raise SystemExit(f"{problem} is wrong")

    ratio = None
    if problem.kind != "gelu":
        times = time_briefly({"ours": ours, "cuBLAS": lambda a, b, _, out: torch.mm(a, b, out=out)}, sets)
        ratio = times["cuBLAS"] / times["ours"]
    # All times come from one run, in turns, since the card's clock drifts between runs.
    with gs.tuning(retune=True, progress=False, seconds=60, max_kernels=kernels) as results:
        ours(a, b, bias, out.fill_(math.nan))
    check()
    (result,) = results
    if result.rejected or result.note:
        raise SystemExit(f"{problem}: {result.rejected or result.note}")
    on_menu = min(time for config, time in result.times.items() if config in (default, *plan.menu))
    regret = result.times[default] / on_menu
    return Outcome(default, result.times, regret, result.default_seconds / result.seconds, ratio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", type=int, default=100)
    parser.add_argument("--kernels", type=int, default=32, help="how many of the cost model's best to time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, metavar="FILE", help="a file to add the times to")
    arguments = parser.parse_args()

    outcomes = []
    for _, problem in zip(range(arguments.shapes), draw_problems(arguments.seed), strict=False):
        with tempfile.TemporaryDirectory() as os.environ["GEMMSMITH_TUNING_DIR"]:
            outcomes.append(outcome := measure(problem, arguments.kernels))
        ratio = f", {outcome.cublas_ratio:.3f} of cuBLAS" if outcome.cublas_ratio else ""
        figures = f"regret {outcome.menu_regret:.3f}, tuning gains {outcome.tuning_gain:.3f}{ratio}"
        print(*problem, outcome.default, figures, flush=True)
        if arguments.output:
            with arguments.output.open("a") as file:
                print(problem.line(), file=file)
                print(*(f"{config} {1e6 * time:.2f}" for config, time in outcome.seconds.items()), file=file)
    for title, values in (
        ("regret within the menu", [x.menu_regret for x in outcomes]),
        ("gain of tuning", [x.tuning_gain for x in outcomes]),
        ("against cuBLAS", [x.cublas_ratio for x in outcomes if x.cublas_ratio]),
    ):
        if values:
            print(f"{title}: mean {statistics.geometric_mean(values):.3f}, {min(values):.3f} to {max(values):.3f}")


if __name__ == "__main__":
    main()
