"""Prints by how many bytes the peak of memory grows while a checkpoint loads: python -m ... DEVICE SMALL LARGE."""

import re
import sys
from pathlib import Path

import torch

from gemmsmith import hf


def _status(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def growth(device, small, large):
    """The small checkpoint comes first, so that all code is loaded. The host's peak includes mapped files."""
    hf.load_model(small, device_map=device)
    before = _status("VmRSS") if device == "cpu" else torch.cuda.memory_allocated()
    hf.load_model(large, device_map=device)
    return (_status("VmHWM") if device == "cpu" else torch.cuda.max_memory_allocated()) - before


if __name__ == "__main__":
    print(growth(*sys.argv[1:]))
