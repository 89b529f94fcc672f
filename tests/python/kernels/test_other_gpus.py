"""What the library asks of the driver on GPUs that are not at hand, shown by the command on a mock driver."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support.mock import mock_gpu, mock_settings

PRODUCT = "run a.npy a.npy --transpose-b --dtype bf16 -o y.npy"


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """Runs the command on a GPU of a capability, and returns its exit status and all that it printed."""
    folder = tmp_path_factory.mktemp("driver")
    driver = mock_gpu(folder) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    np.save(folder / "a.npy", np.ones((8, 64), np.float32))

    def run(capability, arguments, emulated=""):
        environment = os.environ | driver | mock_settings(capability) | {"GEMMSMITH_EMULATE": emulated}
        line = [sys.executable, "-m", "gemmsmith", *arguments.split()]
        done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        return done.returncode, done.stdout + done.stderr

    return run


def diagnosis(command, capability, emulated=""):
    report = json.loads(command(capability, "doctor --json", emulated)[1])
    (gpu,) = [finding for finding in report["findings"] if finding["subject"] == "GPU 0"]
    return report["default_device"], gpu


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize(
    ("capability", "emulated", "image", "launch"),
    [
        (86, "", "cubin", "launch"),
        (120, "", "cubin", "launch dependent"),
        (990, "", "ptx", "launch dependent"),
        # These kernels do not wait for the previous one, so they must not start early even where they could.
        (90, "sm_89", "cubin", "launch"),
        (90, "sm_130", "ptx", "launch dependent"),
    ],
)
def test_a_gpu_is_given_only_what_it_can_run(command, capability, emulated, image, launch):
    status, output = command(capability, f"{PRODUCT} --config thin-16x32", emulated)
    assert status == 0, output
    assert re.findall(r"mock: (.*)", output) == [f"load {image}", launch]


@pytest.mark.usefixtures("nvrtc")
def test_a_plan_keeps_to_the_shared_memory_that_the_driver_reports(command):
    status, output = command(86, f"{PRODUCT} --config portable-128x128-w2x2")
    assert status == 0, output
    status, output = command(86, f"{PRODUCT} --config portable-128x256-w2x4")
    assert (status, "shared memory" in output, "mock:" in output) == (1, True, False), output


def test_an_older_gpu_is_refused_and_is_not_the_default(command):
    status, output = command(75, f"{PRODUCT} --device cuda")
    assert status == 1
    assert "cuda:0 (Mock, sm_75), but gemmsmith has kernels for GPUs from sm_80 (Ampere) on" in output
    device, gpu = diagnosis(command, 75)
    assert (device, gpu["found"]) == ("cpu", False)
    assert "from sm_80" in gpu["remedy"]


def test_doctor_describes_the_gpu_and_what_it_emulates(command):
    device, gpu = diagnosis(command, 80, "sm_86")
    assert (device, gpu["found"]) == ("cuda:0", True)
    assert gpu["detail"] == "Mock, sm_80, 40 SMs, 163 KiB of shared memory for a block, emulating sm_86"


@pytest.mark.parametrize(("emulated", "reason"), [("sm_89", "has instructions that sm_86 lacks"), ("a100", "'a100'")])
def test_an_emulation_that_cannot_be_run_is_refused(command, emulated, reason):
    status, output = command(86, PRODUCT, emulated)
    assert status == 1
    assert re.search(f"GEMMSMITH_EMULATE.*{reason}", output)
