"""Checks or times one case, in this process."""

import math
import time
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gemmsmith import _native
from gemmsmith._cli.bench import _ROTATED_BYTES
from gemmsmith._cli.buffers import Array
from gemmsmith._cli.verify.cases import Case
from gemmsmith._cli.verify.outputs import Output, Wrong, compare
from gemmsmith._dtypes import STORED_DTYPES
from gemmsmith._operands.protocol import tensors_of, untracked

_RUNS = 4
_MAX_COPIES = 16


class Outcome(NamedTuple):
    failure: str = ""
    """It is empty if the case passed."""
    plan: str = ""
    """The configs of its steps."""
    seconds: float | None = None
    baseline_seconds: float | None = None


def arguments_of(case: Case, gpu: int | None) -> tuple[Any, ...]:
    """They have the same values on any device and in any process."""
    return case.problem.arguments(gpu, np.random.default_rng(zlib.crc32(case.name.encode())))


class Launch:
    """A case's call, with outputs of its own."""

    def __init__(self, case: Case, config: str | None, arguments: tuple[Any, ...], gpu: int | None) -> None:
        self._call = case.problem.recipe(None if gpu is None else config), *untracked(arguments)
        results = [result for result in _native.describe(*self._call).results if result is not None]
        self._outputs = [Output(x, "row" if i else case.problem.out_layout, gpu) for i, x in enumerate(results)]
        self.buffers = tuple(output.buffer for output in self._outputs)

    def work(self) -> _native.Work:
        return _native.describe(*self._call, self.buffers)

    def plan(self) -> str:
        return ", ".join(dict.fromkeys(step.config for step in self.work().explain("").steps))

    def run(self) -> float:
        """The seconds until it has ended."""
        start = time.perf_counter()
        _native.launch(*self._call, self.buffers)
        return time.perf_counter() - start

    def read(self) -> list[Array]:
        return [output.read() for output in self._outputs]

    def results(self) -> list[Array]:
        self.run()
        return self.read()


def check(case: Case, gpu: int | None, announce: Callable[[str], None]) -> Outcome:
    """`announce` gets each plan before it runs, since the process may not outlive that."""
    expected = Launch(case, None, arguments_of(case, None), None).results()
    arguments = arguments_of(case, gpu)
    for config in case.configs:
        launch = Launch(case, config, arguments, gpu)
        announce(plan := launch.plan())
        first = launch.results()
        compare(first, expected, is_exact=case.is_exact, source="the CPU's")
        for _ in range(0 if case.is_timed else _RUNS - 1):  # One that is timed has its repeats then.
            compare(Launch(case, config, arguments, gpu).results(), first, is_exact=True, source="its first run's")
    return Outcome(plan=plan)


def _copies(case: Case, gpu: int | None) -> list[tuple[Any, ...]]:
    """Enough of its arguments that calls which take turns among them find none in the cache."""
    first = arguments_of(case, gpu)
    tensors = tensors_of(*first, *Launch(case, case.config, first, gpu).buffers)
    size = sum(math.prod(x.shape) * STORED_DTYPES[x.dtype].itemsize for x in tensors)
    return [first] + [arguments_of(case, gpu) for _ in range(min(math.ceil(_ROTATED_BYTES / size), _MAX_COPIES) - 1)]


def _seconds(launches: list[Launch], hopeless: float) -> float:
    """A call that takes longer than `hopeless`, as an emulated one does, is timed by the host and not replayed."""
    seconds = launches[0].run()
    first = launches[0].read()
    seconds = min(seconds, launches[0].run())
    if seconds > hopeless:
        launches = launches[:1]
    else:
        seconds = _native.measure([launch.work() for launch in launches])
    for launch in launches:  # Replays follow each other with no pause, so they show races that single calls do not.
        compare(launch.read(), first, is_exact=True, source="its first run's")
    if not seconds > 0:
        raise Wrong(f"its time was measured as {seconds} s")
    return seconds


def measure(case: Case, gpu: int | None, announce: Callable[[str], None]) -> Outcome:
    copies = _copies(case, gpu)
    times: list[float] = []
    for config in case.configs:
        launches = [Launch(case, config, arguments, gpu) for arguments in copies]
        announce(plan := launches[0].plan())
        times.append(_seconds(launches, hopeless=10 * times[0] + 0.005 if times else math.inf))
    return Outcome(plan=plan, seconds=times[-1], baseline_seconds=times[0] if len(times) > 1 else None)
