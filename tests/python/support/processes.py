"""Starts the functions of `scenarios.py` in processes of their own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import gemmsmith as gs

TIMEOUT_SECONDS = 240
NO_NVRTC = {"GEMMSMITH_NVRTC": "/nonexistent/libnvrtc.so"}


def start_scenario(name, *arguments, **variables):
    return start_module("support.scenarios", name, *arguments, **variables)


def environment_with(**variables):
    """For a child that imports this package and the library. A value of None removes a variable."""
    path = [str(Path(__file__).parents[1]), str(Path(gs.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    changed = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "OPENBLAS_NUM_THREADS": "1",
        **variables,
    }
    return {key: str(value) for key, value in changed.items() if value is not None}


def start_module(module, *arguments, **variables):
    return subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-m", module, *map(str, arguments)],
        env=environment_with(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def result_of(process, timeout=TIMEOUT_SECONDS):
    """Wait for a scenario, and return what its function returned."""
    try:
        output, errors = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.kill()
        pytest.fail(f"{process.args[5:]} did not end in time", pytrace=False)
    if process.returncode != 0:
        pytest.fail(f"{process.args[5:]} ended with status {process.returncode}:\n{output}{errors}", pytrace=False)
    return json.loads(output.splitlines()[-1])


def results_of_all(processes, timeout):
    """Each process's result by its name, or else the text of its failure, so that one failure hides no other."""
    deadline, results = time.monotonic() + timeout, {}
    for name, process in processes.items():
        try:
            results[name] = result_of(process, max(deadline - time.monotonic(), 0.1))
        except pytest.fail.Exception as failure:
            results[name] = str(failure)
    return results


def run_scenario(name, *arguments, **variables):
    return result_of(start_scenario(name, *arguments, **variables))
