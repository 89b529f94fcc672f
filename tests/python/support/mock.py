"""Builds mock_driver.c."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
SHARED_KIB = {75: 64, 80: 163, 86: 99, 90: 227, 100: 227, 103: 227, 120: 99, 990: 99}


def mock_settings(capability):
    return {"MOCK_CAPABILITY": str(capability), "MOCK_SHARED_BYTES": str(SHARED_KIB[capability] * 1024)}


def mock_gpu(folder, *first, capability=90):
    """The settings that give a process a mock GPU with 40 SMs. `first` is linked before the mock."""
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    names = re.findall(r"X\((cu\w+)", (TESTS.parents[1] / "src/cuda/runtime/driver.hpp").read_text())
    (folder / "idle.c").write_text("".join(f"__attribute__((weak)) int {x}(void) {{ return 0; }}\n" for x in names))
    build = [compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", *first]
    subprocess.run([*build, TESTS / "mock_driver.c", "idle.c"], cwd=folder, check=True)
    return {
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "CUDA_CACHE_DISABLE": "1",
        "GEMMSMITH_CHECK": "0",
        "GEMMSMITH_EMULATE": "",
        **mock_settings(capability),
    }
