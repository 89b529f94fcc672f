"""The timing method of every benchmark: contenders take turns on rotating inputs, and each gets its median."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

Contender = Callable[..., Any]
ArgumentSet = tuple[Any, ...]
Timer = Callable[[Mapping[str, Contender], Sequence[ArgumentSet]], dict[str, float]]

ROTATION_BYTES = 150_000_000  # Three times an H100's L2 cache.
# Weights that are marked to leave the cache first push nothing else out, so the other tensors must overflow it too.
STREAMED_ROTATION_BYTES = 2_000_000_000
STREAMED_ROWS = 512
MAX_ARGUMENT_SETS = 128
MAX_CALLS_PER_REPLAY = 48
WARM_UP_ROUNDS = 2
REST_SECONDS = 0.01


def rotation_bytes(rows: int) -> int:
    return STREAMED_ROTATION_BYTES if rows <= STREAMED_ROWS else ROTATION_BYTES


def set_count(set_bytes: int, total_bytes: int) -> int:
    return min(MAX_ARGUMENT_SETS, max(2, total_bytes // set_bytes + 1))


def rotation(make: Callable[[], ArgumentSet], total_bytes: int = ROTATION_BYTES) -> list[ArgumentSet]:
    """Call `make` for 2 to 128 argument sets, as many as it takes for their tensors to overflow the L2 cache."""
    first = make()
    set_bytes = sum(argument.nbytes for argument in first if isinstance(argument, torch.Tensor))
    return [first, *(make() for _ in range(set_count(set_bytes, total_bytes) - 1))]


def time_on_gpu(
    contenders: Mapping[str, Contender],
    argument_sets: Sequence[ArgumentSet],
    *,
    rounds: int = 9,
    replay_seconds: float = 0.004,
    rest_seconds: float = REST_SECONDS,
    beside: Callable[[], object] | None = None,
) -> dict[str, float]:
    """Return each contender's median GPU time per call, in microseconds.

    Each contender's calls are captured in one CUDA graph, which passes through all the argument sets and lasts about
    `replay_seconds`. The card rests before each replay, so that no contender inherits another's throttling.
    `beside` starts work on another stream just before each replay, which that work must outlast.
    """
    stream, other_stream = (torch.cuda.Stream() for _ in range(2))  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        pass_seconds = min(_warm_up(contender, argument_sets) for contender in contenders.values())
        passes = min(math.ceil(replay_seconds / pass_seconds), MAX_CALLS_PER_REPLAY // len(argument_sets))
        calls = max(1, passes) * len(argument_sets)
        graphs = {name: _capture(contender, argument_sets, calls) for name, contender in contenders.items()}

        def replay(name: str) -> float:
            time.sleep(rest_seconds)
            if beside:
                with torch.cuda.stream(other_stream):
                    beside()
            seconds = _gpu_seconds(graphs[name].replay)
            if beside and other_stream.query():
                raise RuntimeError(f"the other stream's work ended before the replay of {name}")
            other_stream.synchronize()
            return seconds / calls

        return _medians(list(contenders), replay, rounds)


def time_briefly(contenders: Mapping[str, Contender], argument_sets: Sequence[ArgumentSet]) -> dict[str, float]:
    """`time_on_gpu` with replays and rests a quarter as long, for suites of many small calls."""
    return time_on_gpu(contenders, argument_sets, rounds=7, replay_seconds=0.001, rest_seconds=REST_SECONDS / 4)


def time_sustained(contenders: Mapping[str, Contender], argument_sets: Sequence[ArgumentSet]) -> dict[str, float]:
    """`time_on_gpu` with no rests, for seconds on end, so that the card is at its power limit."""
    return time_on_gpu(contenders, argument_sets, rounds=15, replay_seconds=0.05, rest_seconds=0)


def time_eagerly(
    contenders: Mapping[str, Contender], arguments: ArgumentSet, *, rounds: int = 9, calls: int = 2
) -> dict[str, float]:
    """Like `time_on_gpu` with no graph, so that any time in which the GPU waits for the host counts."""

    def burst(name: str) -> None:
        for _ in range(calls):
            contenders[name](*arguments)

    def measure(name: str) -> float:
        torch.cuda.synchronize()
        time.sleep(REST_SECONDS)
        return _gpu_seconds(lambda: burst(name)) / calls

    return _medians(list(contenders), measure, rounds)


def peak_bytes(contender: Contender, arguments: ArgumentSet) -> int:
    """The most that a call holds at once: its results and temporaries, but not its arguments."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    contender(*arguments)
    return torch.cuda.max_memory_allocated() - before


def time_on_host(
    contenders: Mapping[str, Contender],
    argument_sets: Sequence[ArgumentSet],
    *,
    calls: int,
    rounds: int = 9,
    settle: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Return each contender's median wall time per call, in microseconds, over bursts of `calls` calls.

    `settle` runs before each burst and is not timed: it drains a GPU's queue, or lets spinning threads fall asleep.
    """
    upcoming = itertools.cycle(argument_sets)

    def run_burst(name: str) -> float:
        contender, burst = contenders[name], list(itertools.islice(upcoming, calls))
        settle()
        start = time.perf_counter()
        for arguments in burst:
            contender(*arguments)
        return (time.perf_counter() - start) / calls

    return _medians(list(contenders), run_burst, rounds)


def _medians(names: list[str], measure: Callable[[str], float], rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in names}
    for name in _turns(names, WARM_UP_ROUNDS + rounds):
        samples[name].append(measure(name))
    return {name: 1e6 * statistics.median(seconds[WARM_UP_ROUNDS:]) for name, seconds in samples.items()}


def _turns(names: list[str], rounds: int) -> Iterator[str]:
    """Yield every name once a round, with a different one going first each time."""
    for index in range(rounds):
        first = index % len(names)
        yield from names[first:] + names[:first]


def _warm_up(contender: Contender, argument_sets: Sequence[ArgumentSet]) -> float:
    """Let the contender compile and allocate, and return roughly the seconds of one pass through the sets."""

    def one_pass() -> None:
        for arguments in argument_sets:
            contender(*arguments)

    contender(*argument_sets[0])
    return _gpu_seconds(one_pass)


def _capture(contender: Contender, argument_sets: Sequence[ArgumentSet], calls: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # Results are held for a whole pass, so that outputs which a contender allocates rotate as its inputs do.
    results: list[Any] = [None] * len(argument_sets)
    graph.capture_begin()
    try:
        for call in range(calls):
            index = call % len(argument_sets)
            results[index] = None
            results[index] = contender(*argument_sets[index])
    finally:
        graph.capture_end()
    return graph


def _gpu_seconds(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
