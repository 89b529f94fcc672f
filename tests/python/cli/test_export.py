"""`gemmsmith export`."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import succeeds
from support.mock import TESTS, mock_gpu

from gemmsmith._cli import main

SMALL = "-m 256 -n 256 -k 512 --arch sm_90"
PROBLEMS = [
    "-m 300 -n 512 -k 1024 --bias --activation swiglu",
    "-m 16 -n 256 -k 16384 --dtype float16 --bias",
    "-m 100 -n 77 -k 203 --layout-b row --layout-out column",
    "-m 200 -n 256 -k 256 --dtype float32 --input alpha=0.5 --input step=3 --input c=[m,n] "
    "--epilogue 'z = alpha * acc + c + step; return z, sum(z * z, axis=-1)'",
]
REFUSALS = r"""
#include "kernel.cu"
int main() {
  char* p = reinterpret_cast<char*>(4096);
  size_t bytes = 0;
  const int statuses[] = {
      up_gemm_workspace_bytes(16, 256, 16384, &bytes),
      up_gemm_workspace_bytes(17, 256, 16384, &bytes),
      up_gemm(16, 256, 64, p, 16384, p, 16384, p, 256, p, bytes, nullptr),
      up_gemm(16, 256, 16384, p + 2, 16384, p, 16384, p, 256, p, bytes, nullptr),
      up_gemm(16, 256, 16384, p, 16384, p, 16384, nullptr, 256, p, bytes, nullptr),
      up_gemm(16, 256, 16384, p, 16385, p, 16384, p, 256, p, bytes, nullptr),
      up_gemm(16, 256, 16384, p, 16384, p, 16384, p, 248, p, bytes, nullptr),
      up_gemm(16, 256, 16384, p, 16392, p, 16400, p, 512, p, bytes - 1, nullptr)};
  for (const int status : statuses) printf("%d", status);
}
"""


def export(arguments, path):
    return main(["export", *shlex.split(arguments), "-o", str(path)])


def nvcc():
    return Path(shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc") or pytest.skip("needs nvcc"))


def build(folder, file="kernel.cu"):
    """With the command that the source gives."""
    _, _, *flags, _ = (folder / "kernel.cu").read_text().splitlines()[2].split()
    done = subprocess.run(
        [nvcc(), *flags, file, "-o", "program"], cwd=folder, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")
    return folder / "program"


def test_the_entry_refuses_what_it_cannot_serve(tmp_path):
    problem = "-m 16 -n 256 -k 16384 --config hopper-pingpong-64x64-c1x1-split4"
    assert export(f"{problem} --arch sm_90 --name up_gemm", tmp_path / "kernel.cu") == 0
    (tmp_path / "refusals.cu").write_text(f"#include <cstdio>{REFUSALS}")
    assert subprocess.check_output([build(tmp_path, "refusals.cu")], text=True) == "01122334"


@pytest.mark.long
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_it_builds_with_nvcc_alone(problem, arch, tmp_path):
    assert export(f"{problem} --arch {arch} --main", tmp_path / "kernel.cu") == 0
    build(tmp_path)


@pytest.mark.long
@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("problem", PROBLEMS)
def test_it_launches_what_the_library_does(problem, tmp_path):
    headers = {"CPATH": f"{nvcc().resolve().parents[1] / 'include'}:{TESTS.parents[1] / 'src'}"}
    log = ["g++", "-std=c++20", "-c", "-fPIC", "-DLOG_DRIVER", "-xc++", "-o", "log.o", TESTS / "launch_log.hpp"]
    subprocess.run(log, cwd=tmp_path, env=os.environ | headers, check=True)
    settings = mock_gpu(tmp_path, "log.o", "-Wl,-z,muldefs", "-lstdc++") | headers
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)}
    line = [sys.executable, "-m", "support.exported", *shlex.split(f"{problem} --arch sm_90 --sms 40 -o x.cu")]
    output = subprocess.check_output(line, cwd=tmp_path, env=environment, text=True)
    library, exported = output.split("log: exported\n")
    assert "log: launch" in exported
    assert [line for line in library.splitlines() if line.startswith("log:")] == exported.splitlines()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("problem", [PROBLEMS[0], *(pytest.param(x, marks=pytest.mark.long) for x in PROBLEMS[1:])])
def test_it_passes_its_own_check(problem, tmp_path):
    assert export(f"{problem} --arch sm_90 --main", tmp_path / "kernel.cu") == 0
    assert "correct" in subprocess.check_output([build(tmp_path)], text=True)


def test_a_users_text_stays_in_comments(tmp_path):
    epilogue = "acc + float4  # */ zebra \\"
    assert export(f"{SMALL} --main --epilogue {shlex.quote(epilogue)}", tmp_path / "zebra\n.cu") == 0
    lines = (tmp_path / "zebra\n.cu").read_text().splitlines()
    assert not any("zebra" in line for line in lines)
    assert "//   in0 (float4): bfloat16 (256,), contiguous" in lines
    assert "    const void* in0," in lines


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--batch 2", "--batch cannot be exported"),
        ("--per-group c", "--per-group cannot be exported"),
        ("--epilogue 'acc * s' --input s=1e300", "too large for float32"),
        ("--name gemm", "two or more"),
        ("--groups 4", "--groups cannot be exported"),
        ("--gather 4", "--gather cannot be exported"),
        ("--block-a row", "--block-a cannot be exported"),
        ("--dtype int8", "--dtype is int8"),
        ("--out-dtype mxfp8", "--out-dtype is mxfp8"),
        ("--epilogue 'quantize(acc, int8)'", "quantize(...) cannot be exported"),
        ("--epilogue 'acc + c' --input c=[n]:int32 --main", "in0 is int32"),
        ("--name 'x(); int y'", "--name is"),
        ("--name int", "--name is"),
        ("--name static_cast", "--name is"),
        ("--config 'a b=c'", "--config is"),
        ("--arch cpu", "the architecture is 'cpu'"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(arguments, cause, tmp_path, capsys):
    assert export(f"{SMALL} {arguments}", tmp_path / "kernel.cu") == 1
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_help_offers_nothing_that_is_refused():
    text = succeeds("export --help").replace("--batch-invariant", "")
    assert [word for word in ("batch", "group", "gather", "offsets", "block") if word in text] == []
