"""What a process's first calls take with empty caches, untuned and tuned."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from results import AGAIN, Row
from workloads import GPU, Options, Workloads


def first_call(_: Options) -> Workloads:
    yield "4096×4096×4096", partial(_row, "plain")
    yield "bias+GELU 4096×4096×4096", partial(_row, "gelu")


def tuning(_: Options) -> Workloads:
    yield "bias+GELU 4096×4096×4096", partial(_row, "tuned")


def cold(_: Options) -> Workloads:
    for length, (first, again) in _on_empty_caches("cold_requests.py").items():
        yield f"{length} tokens", partial(Row, config="hf.swap_mlps", ours=first, context={AGAIN: again})


def _row(kind: str, name: str) -> Row:
    report = _on_empty_caches("first_call.py", kind, GPU)
    return Row(name, report["config"], report["seconds"] * 1e6)


def _on_empty_caches(script: str, *arguments: str) -> Any:
    with tempfile.TemporaryDirectory() as cache:
        settings = {"GEMMSMITH_CACHE_DIR": cache, "GEMMSMITH_TUNING_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        environment = {name: value for name, value in os.environ.items() if name != "GEMMSMITH_COMPILE_THREADS"}
        command = [sys.executable, str(Path(__file__).with_name(script)), *arguments]
        output = subprocess.check_output(command, env=environment | settings, text=True, timeout=120)
    return json.loads(output.splitlines()[-1])
