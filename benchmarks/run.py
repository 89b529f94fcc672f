"""Runs one suite, and records what it ran on."""

import datetime
import gc
import platform
import re
import subprocess
import sys
import traceback
from pathlib import Path

import torch
from cpu_suites import THREADS
from results import SuiteResult
from suites import SUITES
from workloads import Options

import gemmsmith as gs


def run_suite(suite: str, options: Options, only: str = "") -> SuiteResult:
    """Measure the rows whose names match the regular expression `only`. A row that fails does not stop the others."""
    on_gpu = SUITES[suite].on_gpu
    if on_gpu and not torch.cuda.is_available():
        sys.exit(f"The {suite} suite needs a GPU, and PyTorch finds none.")
    result = SuiteResult(suite, _setting(on_gpu))
    gc.collect()  # What an earlier suite left would be frozen too.
    gc.freeze()  # Or each collection walks all of PyTorch.
    for name, measure in SUITES[suite].workloads(options):
        if not re.search(only, name.replace("×", "x")):
            result.partial = True
            continue
        # The pools of earlier rows' graphs stay reserved, and a capture cannot free them.
        gc.collect()
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        try:
            result.rows.append(measure(name))
        except Exception as error:
            traceback.print_exc(limit=-2)
            result.failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    return result


def _setting(on_gpu: bool) -> dict[str, str]:
    hardware = f"{torch.cuda.get_device_name()}, {_cpu_name()}" if on_gpu else f"{_cpu_name()}, {THREADS} threads"
    versions = {"gemmsmith": gs.__version__, "PyTorch": str(torch.__version__), "Python": platform.python_version()}
    if on_gpu:
        versions |= {"CUDA": str(torch.version.cuda), "driver": _driver_version()}
    return {"hardware": hardware, **versions, "date": datetime.date.today().isoformat()}


def _cpu_name() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{model[1] if model else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def _driver_version() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.split()[0]
    except (OSError, IndexError, subprocess.SubprocessError):
        return "unknown"
