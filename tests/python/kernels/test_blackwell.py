"""The kernels that only Blackwell has: compiled for it, planned on a mock of it, and run on a model of it."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import backends
from support.architectures import BLACKWELL_TILES, SMALL_TILES
from support.mock import mock_gpu, mock_settings
from support.processes import NO_NVRTC, environment_with
from support.table import CASES

import gemmsmith as gs

BY_NAME = {case.name: case for case in CASES}
FORMS = ["bfloat16-mn", "fp32-fast-kk", "8bit-default-scaled-int8", "8bit-pair-e4m3-e5m2-normal"]
SCALED = [f"scaled-{format}-plain" for format in ("mxfp8", "mxfp4", "nvfp4")]
FEATURES = ["ragged-rows-halves-gather", "ragged-k-pingpong-192x128-c1x1-dynamic-loadgather", "scaled-nvfp4-loadgather"]

# Every tile meets one form, and every form one tile. With --long each meets all.
CONFIGS = [
    pytest.param(name, f"blackwell-{tile}", "sm_100", marks=[pytest.mark.long] * (row % len(FORMS) != column))
    for row, tile in enumerate(BLACKWELL_TILES)
    for column, name in enumerate(FORMS)
]
CONFIGS += [
    (name, f"blackwell-{rows}x128", arch) for name in SCALED for rows, arch in ((128, "sm_100"), (256, "sm_103"))
]
CONFIGS += [(name, "blackwell-256x128-static-loadgather", "sm_103") for name in FEATURES]
CONFIGS += [(SCALED[i % 3], f"portable-blockscaled-{tile}", f"sm_12{i % 2}") for i, tile in enumerate(SMALL_TILES)]


def forced(name, config):
    return replace(BY_NAME[name], config=config, max_sms=None, config_is_optional=False)


@pytest.mark.parametrize(("name", "config", "arch"), CONFIGS)
def test_each_config_compiles_with_no_spill(nvrtc, name, config, arch):
    explanation = backends.explain_for(arch, forced(name, config))
    (step,) = [step for step in explanation.steps if step.config.startswith(config)]
    assert f"for '{arch}a'" in step.compiler_log and "warning" not in step.compiler_log
    assert backends.compiler_complaints(explanation) == []
    assert "model" not in step.source.lower()


@pytest.mark.parametrize(
    ("name", "config", "arch", "reason"),
    [
        ("bfloat16-mn", "blackwell", "sm_90", "only sm_100 and sm_103"),
        ("bfloat16-mn", "blackwell-64x128", "sm_100", "128 or 256 rows"),
        ("bfloat16-mn", "blackwell-split2", "sm_100", "does not split K"),
        ("bfloat16-mn", "portable-blockscaled", "sm_120", "two operands of MXFP8"),
        ("fp32-default-kn", "blackwell", "sm_100", "only as tf32"),
        ("8bit-default-scaled-int8", "blackwell", "sm_103", "int8"),
        ("8bit-block-normal", "blackwell", "sm_100", "scales along K"),
        ("sparse-b-bf16-normal", "blackwell", "sm_100", "sparse"),
        ("scaled-mxfp4-plain", "blackwell-128x256", "sm_100", "128 columns"),
        ("scaled-mxfp4-plain", "portable-blockscaled", "sm_100", "only sm_120"),
    ],
)
def test_a_refusal_names_its_cause(name, config, arch, reason):
    with pytest.raises(ValueError, match=reason):
        backends.explain_for(arch, forced(name, config))


def test_explain_says_what_verify_would_change():
    def purpose(rows, arch):
        a, b = (np.broadcast_to(np.zeros(64, np.float16), (size, 64)) for size in (rows, 8192))
        step = gs.explain(a, b.T, arch=arch).steps[-1]
        assert not step.config.startswith("blackwell")
        return step.purpose

    assert re.search("gemmsmith verify.*'blackwell'", purpose(4096, "sm_100"))
    assert "verify" not in purpose(4, "sm_100") + purpose(4096, "sm_120") + purpose(4096, "sm_90")


@pytest.fixture
def on_mock(tmp_path):
    """Runs the command, or Python, on a B200 that has a cache of its own."""
    settings = mock_gpu(tmp_path, capability=100) | NO_NVRTC | {"GEMMSMITH_CACHE_DIR": tmp_path / "cache"}

    def run(*arguments, **changes):
        environment = environment_with(**settings | changes)
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=True)

    return run


def planned_on(mock, problem="-m 4096 -n 4096 -k 256 --dtype bf16", **changes):
    return re.findall(
        r"config (\S+)", mock("-m", "gemmsmith", "explain", "--brief", *problem.split(), **changes).stdout
    )[-1]


def own_kernels_of(mock):
    findings = json.loads(mock("-m", "gemmsmith", "doctor", "--json").stdout)["findings"]
    return next(finding for finding in findings if "own kernels" in finding["subject"])


def test_a_verdict_turns_on_its_forms_and_only_on_its_machine(on_mock):
    assert planned_on(on_mock).startswith("portable")
    assert not own_kernels_of(on_mock)["found"] and "gemmsmith verify" in own_kernels_of(on_mock)["remedy"]

    record = "from gemmsmith import _native; print(_native.record_verified(0, ['16-bit']))"
    file = Path(on_mock("-c", record).stdout.strip())
    assert planned_on(on_mock).startswith("blackwell")
    assert own_kernels_of(on_mock)["detail"] == "verified for 16-bit"
    assert not planned_on(on_mock, "-m 4096 -n 4096 -k 256 --dtype e4m3").startswith("blackwell")
    assert not planned_on(on_mock, "-m 16 -n 4096 -k 256 --dtype bf16").startswith("blackwell")
    assert planned_on(on_mock, **mock_settings(103)).startswith("portable")

    text = file.read_text()
    for damaged in (text.replace("driver ", "driver 1"), text[:-1], ""):
        file.write_text(damaged)
        assert planned_on(on_mock).startswith("portable")
    file.write_text(text)
    file.chmod(0o666)
    assert planned_on(on_mock).startswith("portable")
    file.chmod(0o644)
    file.rename(file.with_name("nvrtc-12.0.forms"))
    assert planned_on(on_mock).startswith("portable")


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("name", [*FORMS, *SCALED, *FEATURES])
def test_on_the_model(name, check_as):
    check_as(BY_NAME[name], ["sm_100", *["sm_120"] * name.startswith("scaled")])


MODELLED = "sm_100", "16-bit.pair"
# What to replace in the device code, and with what. Each leaves the text as long as it was.
FAULTS = {
    "swizzle": (*MODELLED, "swizzle == 128 ? 2 :", "swizzle == 128 ? 4 :"),
    "version": (*MODELLED, "u64 version = 1;", "u64 version = 0;"),
    "load-wait": (*MODELLED, "tcgen05::wait_ld(words);", ""),
    "sums-wait": (*MODELLED, "(tile);\n    ring.wait_until_full();", "(tile);"),
    "no-release": (*MODELLED, "if (warp == 1) tcgen05::dealloc", "if (false) tcgen05::dealloc"),
    "scale-layout": ("sm_100", "block-scaled.nvfp4", "row % 32 * 16 + row / 32 * 4;", "row * 4;"),
    "hopper": ("", "hopper.coop", "slice_depth * swizzle) / 16;", "slice_depth * swizzle) / 32;"),
}


def library_with(old, new, folder):
    """A copy of the package whose device code has a fault."""
    shutil.copytree(Path(gs.__file__).parent, folder / "gemmsmith", ignore=shutil.ignore_patterns("__pycache__"))
    (library,) = (folder / "gemmsmith").glob("libgemmsmith.so*")
    content = library.read_bytes()
    assert content.count(old.encode()) == 1 and len(new) <= len(old)
    library.write_bytes(content.replace(old.encode(), new.ljust(len(old)).encode()))
    return folder


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_has_its_place(fault, tmp_path):
    assert library_with(*FAULTS[fault][2:], tmp_path)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.timeout(120)
@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_verify_rejects_a_planted_fault(fault, tmp_path):
    arch, case, old, new = (
        FAULTS[fault] if fault else (*MODELLED, "tcgen05::wait_ld(words);", "tcgen05::wait_ld(words);")
    )
    environment = environment_with(GEMMSMITH_EMULATE=arch, PYTHONPATH=library_with(old, new, tmp_path))
    command = [sys.executable, "-m", "gemmsmith", "verify", "--only", case, "--quiet"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    print(done.stdout, done.stderr)
    assert done.returncode == (1 if fault else 0)
    assert "failed to compile" not in done.stdout and ("passed all 1 case" in done.stdout) == (fault is None)
