"""Installing as a new user would: with pip into an empty environment, with CMake, and with `make demo`."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import gemmsmith

ROOT = Path(__file__).parents[3]
PACKAGE = Path(gemmsmith._native.__file__).parent
STAGE = PACKAGE.parent
BUILD_TREE = STAGE.parent / "cmake"

# Nothing of this checkout, its environment or the `make` that runs the tests may help an installation.
INHERITED = ("PYTHONPATH", "VIRTUAL_ENV", "GEMMSMITH_LIBRARY_PATH", "MAKEFLAGS", "MAKELEVEL", "BUILD", "CMAKE_ARGS")
USE_THE_PACKAGE = """
import numpy as np, gemmsmith as gs
ones = np.ones((3, 3), np.float32)
print(gs.fuse(lambda acc, shift: gs.relu(acc + shift))(ones, ones, 2).sum(), gs.__file__)
"""


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in INHERITED} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command}\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """A git repository of this working tree's files, with no environment and nothing built."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    download = [sys.executable, "-m", "pip", "download", "--retries=0", "--no-deps", "--dest", tmp_path, "nanobind"]
    if subprocess.run(download, capture_output=True, check=False).returncode:
        pytest.skip("needs the package index")
    copy = tmp_path / "checkout"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-m", "Copy", cwd=copy)
    return copy


def install_and_use(requirement, folder):
    """Installs into a new environment, and returns what `gemmsmith doctor` finds there."""
    programs = folder / "environment" / "bin"
    run(sys.executable, "-m", "venv", programs.parent, cwd=folder)
    run(programs / "pip", "install", "--no-compile", "--no-cache-dir", requirement, cwd=folder)
    total, location = run(programs / "python", "-c", USE_THE_PACKAGE, cwd=folder).split(maxsplit=1)
    assert total == "45.0"
    assert location.startswith(str(programs.parent))
    assert {"py.typed", "_native.pyi"} <= set(os.listdir(Path(location).parent))
    report = json.loads(run(programs / "gemmsmith", "doctor", "--json", cwd=folder))
    assert report["version"] == gemmsmith.__version__
    return [finding for finding in report["findings"] if finding["found"]]


def test_the_sdist_holds_every_file_that_is_not_hidden(checkout):
    pytest.importorskip("build")
    names = run("git", "ls-files", cwd=checkout).splitlines()
    run(sys.executable, "-m", "build", "--sdist", cwd=checkout)
    [sdist] = checkout.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        held = {name.split("/", 1)[1] for name in archive.getnames()}
    assert held == {"PKG-INFO", *(name for name in names if "/." not in f"/{name}")}


USE_WITH_TORCH = """
import torch, gemmsmith as gs, gemmsmith.torch
x = torch.ones(3, 8, requires_grad=True)
torch.compile(lambda x: gs.matmul(x, x.T, activation="relu"), backend="aot_eager", fullgraph=True)(x).sum().backward()
gemmsmith.torch.MLP(8, 16)(x.detach()).sum().backward()
print(torch.__version__, x.grad.sum().item(), "gemmsmith" in torch.compiler.list_backends())
"""


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_pip_installs_a_wheel_built_from_the_sdist(checkout, tmp_path):
    pytest.importorskip("build")
    run(sys.executable, "-m", "build", cwd=checkout)
    [wheel] = checkout.glob("dist/*.whl")
    found = install_and_use(f"{wheel}[cpu,cuda]", tmp_path)
    for library in ["NVRTC"] + ["oneDNN"] * (platform.machine() == "x86_64"):
        assert any(library in finding["subject"] and str(tmp_path) in finding["detail"] for finding in found), found

    programs = tmp_path / "environment" / "bin"
    run(programs / "pip", "install", "--no-compile", "jax", cwd=tmp_path)
    use_with_jax = "import numpy, gemmsmith.jax as gj; print(gj.matmul(*[numpy.ones((2, 2), 'float32')] * 2).sum())"
    assert run(programs / "python", "-c", use_with_jax, cwd=tmp_path) == "8.0\n"
    for version in ("2.10", "2.11"):
        run(programs / "pip", "install", "--no-compile", f"torch=={version}.*", cwd=tmp_path)
        shown, *results = run(programs / "python", "-c", USE_WITH_TORCH, cwd=tmp_path).split()
        assert shown.startswith(version) and results == ["144.0", "True"]


@pytest.mark.long
@pytest.mark.parametrize("source", ["{}", "git+file://{}"])
def test_pip_installs_from_a_checkout_or_its_url(checkout, tmp_path, source):
    install_and_use(source.format(checkout), tmp_path)


@pytest.mark.long
def test_make_demo_on_a_fresh_checkout(checkout):
    assert "TFLOP/s" in run("make", "demo", f"PYTHON={sys.executable}", cwd=checkout)


def test_a_cmake_project_finds_the_installed_library(tmp_path):
    if not (BUILD_TREE / "cmake_install.cmake").exists() or not shutil.which("cmake"):
        pytest.skip("needs CMake and the build tree of `make build`")
    run("cmake", "--install", BUILD_TREE, "--prefix", "installed", cwd=tmp_path)
    prefix = (tmp_path / "installed").rename(tmp_path / "moved")
    assert {path.name for path in prefix.iterdir()} in ({"include", "lib"}, {"include", "lib64"})
    shutil.copytree(ROOT / "examples", tmp_path / "project")
    run("cmake", "-S", "project", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", "build", "--target", "reuse_a_plan", cwd=tmp_path)
    assert "alpha -2: z = -128, relu(z) = 0" in run(
        tmp_path / "build/reuse_a_plan", cwd=tmp_path, CUDA_VISIBLE_DEVICES=""
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_stage_runs_wherever_it_is_copied(tmp_path, device):
    if not (STAGE / "bin/fused_mlp").exists():
        pytest.skip("needs the stage of `make build`")
    copy = shutil.copytree(STAGE, tmp_path / "stage")
    variables = {"GEMMSMITH_LIBRARY_PATH": ":".join(gemmsmith._libraries.library_folders()), "PYTHONPATH": str(copy)}
    if device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    assert f"fused MLP layer on {device}" in run(copy / "bin/fused_mlp", cwd=tmp_path, **variables)
    assert "alpha 0.5: z = 32, relu(z) = 32" in run(copy / "bin/reuse_a_plan", cwd=tmp_path, **variables)
    assert run(sys.executable, "-c", USE_THE_PACKAGE, cwd=tmp_path, **variables).startswith(f"45.0 {copy}")
    for binary in (copy / "bin/fused_mlp", *copy.glob("gemmsmith/_native*.so")):
        assert f"=> {copy}" in run("ldd", binary, cwd=tmp_path)


def test_nothing_links_a_framework_or_an_optional_library():
    binaries = list(PACKAGE.glob("*.so*"))
    assert len(binaries) == 2
    for binary in binaries:
        needed = [line.split()[0] for line in run("ldd", binary, cwd=PACKAGE).splitlines()]
        assert [name for name in needed if name.startswith(("libtorch", "libc10", "libcu", "libnv", "libdnnl"))] == []
