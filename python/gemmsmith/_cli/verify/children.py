"""Deals cases to child processes, one at a time to each, so that a hang or a fault has one cause."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing import connection
from typing import NamedTuple, TypeAlias

from gemmsmith._cli.verify.cases import Case
from gemmsmith._cli.verify.child import READY
from gemmsmith._cli.verify.trials import Outcome

USUAL_JOBS = 8
"""Each takes some hundred MB of the GPU's memory for its context."""
_SECONDS_TO_DIE = 10
_LEAST_SECONDS_TO_START = 30
# With the parent's path it imports the parent's gemmsmith, whatever lies in the current folder.
_PROGRAM = """
import sys
sys.path[:] = sys.argv[3:]
from gemmsmith._cli.verify.child import serve
serve(int(sys.argv[1]), None if sys.argv[2] == "null" else int(sys.argv[2]))
"""

Trial: TypeAlias = Callable[[Case, int | None, Callable[[str], None]], Outcome]


class Settings(NamedTuple):
    gpu: int | None
    timeout: float
    jobs: int | None = None
    has_watchdog: bool = False


class _Child:
    def __init__(self, settings: Settings, threads: int) -> None:
        self._timeout = settings.timeout
        self.pipe, theirs = connection.Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        environment = {name: value for name, value in os.environ.items() if name != "GEMMSMITH_RECORD"}
        environment |= {
            "GEMMSMITH_CHECK": str(int(settings.has_watchdog)),
            "GEMMSMITH_COMPILE_THREADS": "0",
            "GEMMSMITH_NUM_THREADS": str(threads),
            "OPENBLAS_NUM_THREADS": "1",
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), json.dumps(settings.gpu), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, which then ends its children.
            )
        self.case: Case | None = None
        """None until it has opened the GPU."""
        self._wait_for(max(self._timeout, _LEAST_SECONDS_TO_START))

    def _wait_for(self, seconds: float) -> None:
        self._plan, self._limit, self.deadline = "", seconds, time.monotonic() + seconds

    def give(self, trial: Trial, case: Case) -> None:
        self.case = case
        self._wait_for(self._timeout)
        with contextlib.suppress(OSError):  # If it has died, `poll` says so.
            self.pipe.send((trial, case))

    def poll(self) -> Outcome | None:
        """That of its case or of its start, once there is one."""
        try:
            while self.pipe.poll():
                message = self.pipe.recv()
                if not isinstance(message, str):
                    return Outcome() if message is READY else Outcome(*message)._replace(plan=self._plan)
                self._plan = message
        except (EOFError, OSError):
            return Outcome(f"crash: {self._cause_of_death()}", self._plan)
        if time.monotonic() < self.deadline:
            return None
        return Outcome(f"hang: no result in {self._limit:g} s", self._plan)

    def _status(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # A driver can hold a process, even one that is killed.
            self._process.wait(_SECONDS_TO_DIE)
        return self._process.returncode

    def _cause_of_death(self) -> str:
        status = self._status()
        cause = signal.strsignal(-status) if status is not None and status < 0 else f"exit status {status}"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([str(cause), *last_words])

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._status()
        self.pipe.close()
        self._log.close()


def _deal(
    trial: Trial, waiting: deque[Case], settings: Settings, jobs: int, finish: Callable[[Case, Outcome], None]
) -> str:
    """A child that cannot start is not replaced. If none is left, cases stay in `waiting`, and this returns why."""
    threads, failure = max(len(os.sched_getaffinity(0)) // jobs, 1), ""
    children: list[_Child] = []
    try:
        children.extend(_Child(settings, threads) for _ in range(jobs))
        while children:
            soonest = min(child.deadline for child in children)
            connection.wait([child.pipe for child in children], max(soonest - time.monotonic(), 0))
            for child in list(children):
                if (outcome := child.poll()) is None:
                    continue
                if child.case is not None:
                    finish(child.case, outcome)
                if waiting and not outcome.failure:
                    child.give(trial, waiting.popleft())
                    continue
                child.close()  # After any failure, its context or its memory may be spoilt.
                children.remove(child)
                if child.case is None:
                    failure = outcome.failure
                elif waiting:
                    children.append(_Child(settings, threads))
    finally:
        for child in children:
            child.kill()
        for child in children:
            child.close()
    return failure


def run(trial: Trial, cases: Sequence[Case], settings: Settings, finish: Callable[[Case, Outcome], None]) -> None:
    """Calls `finish` once for each case. No child is left when it returns or raises."""
    waiting, failure = deque(cases), ""
    jobs = min(settings.jobs or min(len(os.sched_getaffinity(0)), USUAL_JOBS), len(cases))
    # A GPU that is short of memory, or in exclusive mode, may yet take one process alone.
    for count in (jobs, 1):
        if waiting:
            failure = _deal(trial, waiting, settings, count, finish)
    for case in waiting:
        finish(case, Outcome(f"not run, as no process could open the GPU: {failure}"))
