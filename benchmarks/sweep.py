"""Times every config of the menu on random shapes, and reports the cost model's regret and the ratio to cuBLAS.

Regret is the default config's time over the best one's. `--output` keeps every time, to fit the model's constants to.
"""

import argparse
import functools
import json
import math
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from timing import rotation, time_on_gpu

import gemmsmith as gs

WIDTHS = (512, 768, 1024, 1280, 1536, 2048, 2304, 2880, 3072, 3584, 4096, 5120, 6144, 7168, 8192, 11008, 14336)
MOST_PRODUCTS = 2e11

Shape = tuple[int, int, int]


def draw_shapes(count: int, least_rows: int, seed: int) -> list[Shape]:
    generator = random.Random(seed)
    shapes: list[Shape] = []
    while len(shapes) < count:
        exponent = generator.uniform(math.log2(least_rows), 14)
        m = round(2**exponent) if generator.random() < 0.5 else 2 ** round(exponent)
        n, k = generator.choice(WIDTHS), generator.choice(WIDTHS)
        if m * n * k <= MOST_PRODUCTS:
            shapes.append((m, n, k))
    return shapes


def make_tensors(shape: Shape) -> tuple[torch.Tensor, ...]:
    m, n, k = shape
    a, w, out = (torch.randn(size, device="cuda", dtype=torch.bfloat16) for size in ((m, k), (n, k), (m, n)))
    return a, w.T, out


def ours(config: str, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    gs.matmul(a, b, out=out, config=config)


def time_shape(shape: Shape, pool: ThreadPoolExecutor) -> tuple[str, dict[str, float]]:
    """The default config, and the microseconds of cuBLAS and of each config of the menu."""
    sets = rotation(lambda: make_tensors(shape))
    a, b, out = sets[0]
    plan = gs.explain(a, b)
    list(pool.map(lambda config: gs.explain(a, b, config=config), plan.menu))
    expected = a[:64].float() @ b.float()
    for config in plan.menu:
        ours(config, a, b, out.fill_(math.nan))
        if not (out[:64] - expected).norm() < 4e-3 * expected.norm():
            raise SystemExit(f"{config} is wrong at {shape}")
    contenders = {config: functools.partial(ours, config) for config in plan.menu}
    times = time_on_gpu(
        {"cuBLAS": lambda a, b, out: torch.mm(a, b, out=out), **contenders},
        sets,
        rounds=3,
        replay_seconds=0.001,
        rest_seconds=0.003,
    )
    return plan.steps[-1].config, times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=40)
    parser.add_argument("--least-rows", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()

    records, regrets, ratios = [], [], []
    with ThreadPoolExecutor() as pool:
        for shape in draw_shapes(arguments.shapes, arguments.least_rows, arguments.seed):
            default, times = time_shape(shape, pool)
            best = min((name for name in times if name != "cuBLAS"), key=times.__getitem__)
            regrets.append(times[default] / times[best])
            ratios.append(times["cuBLAS"] / times[default])
            records.append({"shape": shape, "default": default, "microseconds": times})
            print(f"{shape!s:22} {default:30} {ratios[-1]:.2f} of cuBLAS, regret {regrets[-1]:.2f} ({best})")
    print(f"regret: mean {statistics.geometric_mean(regrets):.3f}, worst {max(regrets):.3f}")
    print(f"against cuBLAS: mean {statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.3f}")
    if arguments.output:
        arguments.output.write_text(json.dumps(records, indent=1))


if __name__ == "__main__":
    main()
