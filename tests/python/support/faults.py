"""A pytest plugin that pins a GPU fault on the test that caused it.

A fault spoils the process's CUDA context for good, and every later test would fail with the same message. So each GPU
test ends with a synchronisation, the run stops at the first fault, and a new process takes the remaining tests.
"""

import subprocess
import sys

import pytest


def _fault():
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            return str(error).splitlines()[0]
    return None


class GpuFaults:
    def __init__(self):
        self.culprit = None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item):
        if not item.get_closest_marker("gpu"):
            return (yield)
        print(item.nodeid)  # If the watchdog ends the process, captured output is all that it shows.
        try:
            return (yield)
        finally:
            if fault := _fault():
                self.culprit = item.nodeid
                item.session.shouldfail = f"the GPU faulted in {item.nodeid}"
                pytest.fail(f"the GPU faulted: {fault}", pytrace=False)

    def pytest_unconfigure(self, config):
        if self.culprit and config.option.restarts > 0 and not hasattr(config, "workerinput"):
            rest = [f"--after={self.culprit}", f"--restarts={config.option.restarts - 1}"]
            print(f"\nThe GPU faulted in {self.culprit}. A new process runs the tests after it.", flush=True)
            command = [sys.executable, "-m", "pytest", *config.invocation_params.args, *rest]
            subprocess.run(command, cwd=config.invocation_params.dir, check=False)
