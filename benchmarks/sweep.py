"""Times many of Hopper's configs on random shapes, and writes the file of times that fit_costs.cpp reads."""

import argparse
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from shape_suites import HARD_SHAPES, tensors_of
from shapes import Shape, draw_shapes
from timing import rotation
from torch import Tensor
from workloads import normal

import gemmsmith as gs

# The planner's candidates, and some that might become ones.
WHOLE = """
coop-256x208-c1x2 coop-256x192-c1x2 coop-256x176-c1x2 coop-256x160-c1x2 coop-256x128-c1x2 coop-128x256-c2x1
coop-128x256-c1x1 coop-128x224-c2x1 coop-128x208-c1x1 coop-128x192-c2x1 coop-128x192-c1x1 coop-128x160-c2x1
coop-128x160-c1x2 coop-128x144-c2x1 coop-128x128-c2x1 coop-128x128-c1x2 coop-128x128-c1x1 coop-128x96-c2x1
coop-128x64-c2x1 coop-128x64-c1x1 coop-128x48-c2x1 coop-128x48-c1x1 pingpong-192x128-c1x2 pingpong-192x112-c2x1
pingpong-192x96-c2x1 pingpong-192x96-c1x1 pingpong-192x64-c2x1 pingpong-128x192-c2x1 pingpong-128x192-c1x2
pingpong-128x192-c1x1 pingpong-128x160-c2x1 pingpong-128x128-c2x1 pingpong-64x256-c1x1 pingpong-64x192-c1x1
pingpong-64x128-c1x2 pingpong-64x128-c1x1 pingpong-64x112-c2x1 pingpong-64x112-c1x1 pingpong-64x96-c2x1
pingpong-64x96-c1x1 pingpong-64x80-c1x1 pingpong-64x64-c2x1 pingpong-64x64-c1x2 pingpong-64x48-c1x1 pingpong-64x32-c1x2
pingpong-64x32-c1x1 pingpong-64x16-c1x1 pingpong-64x64-c1x1 coop-128x16-c1x1-swapped pingpong-64x16-c1x1-swapped
coop-256x208-c1x2-swapped-elastic coop-128x256-c1x2-swapped-elastic coop-128x256-c1x1-swapped-elastic
pingpong-192x128-c1x2-swapped-elastic pingpong-128x192-c1x2-swapped-elastic pingpong-64x256-c1x2-swapped-elastic
pingpong-64x64-c1x1-swapped-elastic pingpong-64x96-c1x2-swapped pingpong-64x256-c1x1-swapped-elastic
coop-128x64-c1x1-swapped-elastic
"""
SPLITTING = """
coop-128x256-c2x1 coop-128x256-c1x1 coop-128x192-c2x1 coop-128x128-c2x1 coop-128x128-c1x1 pingpong-64x256-c1x1
pingpong-64x128-c1x1 pingpong-64x64-c1x1 coop-128x128-c1x1-kcluster coop-128x64-c1x1-kcluster
pingpong-64x128-c1x1-kcluster pingpong-64x32-c1x1-kcluster pingpong-64x16-c1x1-kcluster pingpong-64x64-c1x1-kcluster
coop-128x16-c1x1-swapped-kcluster pingpong-64x16-c1x1-swapped-kcluster
"""
SMS = 132
# How many clusters of each size an H100 runs at once.
CLUSTERS = {2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}
# A config is timed again if it comes this close to the fastest at first.
CONTENTION = 1.15


class Problem(NamedTuple):
    shape: Shape
    has_gelu: bool

    def options(self, make: Callable[[int], Any]) -> dict[str, Any]:
        return {"bias": make(self.shape.n), "activation": "gelu_tanh"} if self.has_gelu else {}

    def line(self) -> str:
        """As a list of problems has it."""
        m, n, k, majors, count = self.shape

        def tensor(rows: int, columns: int, is_transposed: bool = False) -> str:
            if count > 1:
                return f"bfloat16[{count},{rows},{columns}]" + f":[{rows * columns},1,{rows}]" * is_transposed
            return f"bfloat16[{rows},{columns}]" + f":[1,{rows}]" * is_transposed

        rest = f"in0=bfloat16[{n}] epilogue=gelu_tanh(acc + bias)" if self.has_gelu else "epilogue=acc"
        a, b = tensor(m, k, majors[0] == "m"), tensor(k, n, majors[1] == "k")
        return f"product a={a} b={b} out0={tensor(m, n)} {rest}"


def configs_for(shape: Shape) -> list[str | None]:
    """The planner's choice, and those that a rough model leaves a chance."""
    guesses = dict(itertools.chain.from_iterable(_guesses(shape, name, False) for name in WHOLE.split()))
    guesses |= itertools.chain.from_iterable(_guesses(shape, name, True) for name in SPLITTING.split())
    return [None, *(f"hopper-{name}" for name, guess in guesses.items() if guess < 1.4 * min(guesses.values()))]


def _guesses(shape: Shape, name: str, splits_k: bool) -> Iterator[tuple[str, float]]:
    (rows, columns), (down, across) = (map(int, x.lstrip("c").split("x")) for x in name.split("-")[1:3])
    m, n = (shape.n, shape.m) if "swapped" in name else (shape.m, shape.n)
    if "elastic" in name:
        widths = range(columns // 32 * 8 + 8, columns + 1, 8)
        narrower = (name.replace(f"x{columns}-", f"x{width}-").removesuffix("-elastic") for width in widths)
        yield name, min(guess for each in narrower for _, guess in _guesses(shape, each, False))
        return
    blocks = shape.batch * math.ceil(m / rows / down) * math.ceil(n / columns / across) * down * across
    last, steps = (blocks - 1) % SMS + 1, math.ceil(shape.k / 64)
    step = max(1.9e-5 * rows * columns, 1.3e-3 * (min(m, rows) / across + min(n, columns) / down), 0.1)
    reading = shape.batch * (shape.k * (m + n) + m * n) / 1.5e6
    if not splits_k:
        yield name, 3 + max(reading, math.ceil(blocks / SMS) * steps * step)
    elif "kcluster" in name:
        for parts in [parts for parts, room in CLUSTERS.items() if blocks <= room and 2 * parts <= steps][-4:]:
            yield f"{name}-split{parts}", 3 + max(reading, steps / parts * step)
    elif steps >= 8 and blocks < 8 * SMS and last < 0.85 * SMS:
        for parts in {min(max(x, 2), steps // 4) for x in (SMS // last, SMS // last + 1, min(SMS // last // 2, 8))}:
            yield f"{name}-split{parts}", 4 + max(reading, (blocks // SMS + max(last / SMS, 1 / parts)) * steps * step)


def compiled(problem: Problem, config: str | None) -> str | None:
    """The config's full name, or None if it does not fit."""
    m, n, k, majors, count = problem.shape

    def empty(*sizes: int) -> Any:
        return np.empty((count,) * (count > 1 and len(sizes) > 1) + sizes, ml_dtypes.bfloat16)

    a, b = empty(m, k) if majors[0] == "k" else empty(k, m).mT, empty(n, k).mT if majors[1] == "k" else empty(k, n)
    try:
        return str(gs.explain(a, b, config=config, arch="sm_90", **problem.options(empty)).steps[-1].config)
    except ValueError:
        return None


def measure(problem: Problem, names: list[str]) -> dict[str, float]:
    """Microseconds by config, and for cuBLAS."""
    shape, options = problem.shape, problem.options(normal)
    sets = rotation(partial(tensors_of, shape), 600_000_000)
    contenders = {name: partial(_multiply, options | {"config": name}) for name in names}
    contenders["cuBLAS"] = partial(_multiply, None)
    guess = 3 + shape.batch * max(shape.m * shape.n * shape.k / 4e8, (shape.m + shape.n) * shape.k / 1.5e6)
    calls, upcoming = min(math.ceil(200 / guess), 24), itertools.cycle(sets)
    graphs = {name: torch.cuda.CUDAGraph() for name in contenders}
    for name, graph in graphs.items():
        contenders[name](*next(upcoming))
        graph.capture_begin()
        for _ in range(calls):
            contenders[name](*next(upcoming))
        graph.capture_end()

    _replay(graphs["cuBLAS"])  # The first replay after a capture is slow.
    samples: dict[str, list[float]] = {name: [_replay(graph) / calls] for name, graph in graphs.items()}
    least = min(min(samples[name]) for name in names)
    for name in [name for name in graphs if name == "cuBLAS" or samples[name][0] < CONTENTION * least] * 3:
        samples[name].append(_replay(graphs[name]) / calls)
    return {name: statistics.median(times[-3:]) for name, times in samples.items()}


def _multiply(options: dict[str, Any] | None, a: Tensor, b: Tensor, out: Tensor) -> Any:
    return torch.matmul(a, b, out=out) if options is None else gs.matmul(a, b, out=out, **options)


def _replay(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    torch.cuda._sleep(150_000)  # type: ignore[no-untyped-call]  # Meanwhile the graph is queued.
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    time.sleep(start.elapsed_time(end) / 1e3)
    return float(start.elapsed_time(end)) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a file to add the times to")
    parser.add_argument("--shapes", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    os.environ["GEMMSMITH_COMPILE_THREADS"] = "0"

    shapes = itertools.islice(itertools.chain(HARD_SHAPES, draw_shapes(arguments.seed)), arguments.shapes)
    problems = [Problem(shape, shape.majors == "kk" and i % 6 == 5 and shape.m > 64) for i, shape in enumerate(shapes)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        pending = [pool.map(partial(compiled, problem), configs_for(problem.shape)) for problem in problems]
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        for problem, names in zip(problems, pending, strict=True):
            times = measure(problem, list(dict.fromkeys(filter(None, names))))
            with arguments.output.open("a") as file:
                print(problem.line(), file=file)
                print(*(f"{name} {microseconds:.2f}" for name, microseconds in times.items()), file=file)


if __name__ == "__main__":
    main()
