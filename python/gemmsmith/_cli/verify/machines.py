"""The GPU that is to be verified, and the software around it."""

import contextlib
import platform
import re
from pathlib import Path
from typing import NamedTuple

from gemmsmith import _native
from gemmsmith._cli import options


class Form(NamedTuple):
    """Kernels that are no default until they have been verified."""

    name: str
    config: str
    is_on: bool


class Machine(NamedTuple):
    gpu: int
    arch: str
    """The one that it plans for, which may be emulated."""
    forms: list[Form]
    facts: dict[str, str]
    """For the report. They hold no path."""


def _version_in(text: str) -> str:
    found = re.match(r"\d+(\.\d+)+", text)
    return found[0] if found else "unknown"


def _driver_release() -> str:
    with contextlib.suppress(OSError):
        return _version_in(Path("/sys/module/nvidia/version").read_text())
    return "unknown"


def find(device: str | None) -> Machine:
    """It opens no context, so this process takes none of the GPU's memory and none of its faults."""
    gpu = options.chosen_gpu(device)
    if device == "cpu":
        raise ValueError("--device is cpu, but the CPU is what a GPU is checked against. Pass cuda or cuda:N.")
    findings = {subject: rest for subject, *rest in _native.diagnose()}
    if gpu is None or f"GPU {gpu}" not in findings:
        missing = "no supported GPU was found" if gpu is None else f"there is no cuda:{gpu}"
        raise ValueError(f"{missing}, so there is nothing to verify. See what 'gemmsmith doctor' finds.")
    for subject in (f"GPU {gpu}", "NVRTC"):
        is_usable, detail, remedy = findings[subject]
        if not is_usable:
            raise RuntimeError(f"{subject} cannot be used ({detail}). {remedy}")
    description = findings[f"GPU {gpu}"][1]
    hardware, emulated = (re.findall(rf"{before} (sm_\d+)", description) for before in (",", "emulating"))
    system = f"{platform.system()} {platform.machine()}"
    facts = {
        "gemmsmith": f"{_native.version()}, Python {platform.python_version()}, {system}",
        "GPU": description,
        "driver": f"{_driver_release()}, {findings['NVIDIA driver'][1]}",
        "NVRTC": _version_in(findings["NVRTC"][1]),
    }
    return Machine(gpu, (emulated or hardware)[0], [Form(*form) for form in _native.unproven_forms(gpu)], facts)
