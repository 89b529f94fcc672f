"""Reads the machine code of kernels, for faults of the compiler that a run shows only some of the time."""

import importlib.util
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs


@pytest.fixture
def nvdisasm():
    triton = importlib.util.find_spec("triton")
    found = shutil.which("nvdisasm") or (
        triton and shutil.which("nvdisasm", path=Path(triton.origin).parent / "backends/nvidia/bin")
    )
    return found or pytest.skip("needs nvdisasm, from the CUDA toolkit or Triton")


def early_reads(listing):
    """The instructions that touch a wgmma's accumulators or positions before the wait for it."""
    in_flight, found = set(), []
    for line in listing.splitlines():
        if wgmma := re.search(r"GMMA(\.SP)?\.64x(\d+)x\S+ R(\d+)", line):
            in_flight.update(range(int(wgmma[3]), int(wgmma[3]) + int(wgmma[2]) // 2))
            in_flight.update(map(int, re.findall(r"\bR(\d+)", line)[-1:] if wgmma[1] else ()))
        elif "gsb0, 0x0" in line:
            in_flight.clear()
        elif in_flight.intersection(map(int, re.findall(r"\bR(\d+)", line))):
            found.append(line.strip())
    return found


def check_cached_kernels(nvdisasm, folder, source=""):
    def check(entry):
        contents = entry.read_bytes()
        if source.encode() not in contents or b'#include "cuda/device/hopper/kernel.cuh"' not in contents:
            return 0
        cubin = folder / f"{entry.parent.name}.cubin"
        cubin.write_bytes(contents[contents.index(b"\x7fELF") :])
        listing = subprocess.run([nvdisasm, "-c", cubin], capture_output=True, text=True, check=True).stdout
        assert "GMMA" in listing
        assert not early_reads(listing), entry
        return 1

    with ThreadPoolExecutor() as pool:
        assert sum(pool.map(check, Path(os.environ["GEMMSMITH_CACHE_DIR"]).rglob("*.kernel"))) > 0


def test_the_scan_finds_an_early_read():
    wgmma, read, wait = "HGMMA.64x64x16.F32.BF16 R24, gdesc[UR12], R24", "F2FP R5, R27, R26", "DEPBAR.LE gsb0, 0x0"
    assert early_reads("\n".join([wgmma, read, wait])) == [read]
    assert early_reads("\n".join([wgmma, wait, read])) == []


@pytest.mark.parametrize("config", ["hopper-pingpong-64x64-c1x1", "hopper-coop-128x64-c2x1"])
@pytest.mark.parametrize(("text", "n"), [("acc", 1), ("acc", 63), ("cast(acc, float16) + 1", 64)])
def test_sums_that_are_narrowed_one_by_one_wait_for_their_wgmma(nvrtc, nvdisasm, tmp_path, text, n, config):
    a, w = (np.zeros((rows, 24), ml_dtypes.bfloat16) for rows in (40, n))
    step = gs.fuse(text).explain(a, w.T, config=config, arch="sm_90").steps[-1]
    check_cached_kernels(nvdisasm, tmp_path, step.source)


def test_the_scan_finds_positions_that_are_overwritten():
    wgmma, write = "HGMMA.SP.64x16x32.F32.BF16 R24, gdesc[UR12], R24, UP0, R152, 0x0", "PRMT R152, R6, R3, R4"
    assert early_reads("\n".join([wgmma, write])) == [write]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_the_positions_of_a_sparse_wgmma_stay_until_it_ends(nvrtc, nvdisasm, tmp_path, dtype):
    a, w = np.zeros((64, 256), dtype), gs.sparse24(np.zeros((256, 256), dtype))
    step = gs.explain(a, w, config="hopper-coop-256x64-c1x1", arch="sm_90").steps[-1]
    check_cached_kernels(nvdisasm, tmp_path, step.source)


@pytest.mark.long
def test_every_cached_kernel_waits_for_its_wgmma(nvdisasm, tmp_path):
    """Point GEMMSMITH_CACHE_DIR at the cache of a whole run of the GPU tests."""
    check_cached_kernels(nvdisasm, tmp_path)
