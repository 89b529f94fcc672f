"""Every NVRTC that PyTorch brings makes the same choices, with no spill and no serialised wgmma.

`make test` installs the older ones, and names them in OLDER_NVRTC.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.processes import environment_with, result_of, start_module

OLDER = [str(Path(path).resolve()) for path in os.environ.get("OLDER_NVRTC", "").split() if Path(path).exists()]
PROBLEMS = Path(__file__).parents[2] / "formats/problems.txt"

pytestmark = [pytest.mark.usefixtures("nvrtc"), pytest.mark.skipif(not OLDER, reason="needs OLDER_NVRTC")]


@pytest.mark.parametrize("extent", ["defaults", pytest.param("menus", marks=pytest.mark.long)])
def test_every_family_of_products_compiles_well(extent, tmp_path):
    def compiled(**variables):
        process = start_module("support.families", extent, GEMMSMITH_CACHE_DIR=tmp_path, GEMMSMITH_CHECK=0, **variables)
        return result_of(process, timeout=550)

    newest = compiled()
    assert newest["complaints"] == []
    assert [compiled(GEMMSMITH_NVRTC=path) for path in OLDER] == [newest] * len(OLDER)
    versions = {path.name for path in tmp_path.rglob("*.kernel")}
    assert len(versions) == 1 + len(OLDER)


@pytest.mark.parametrize("library", OLDER)
def test_the_kernels_that_are_no_products_compile(library, tmp_path):
    lines = [line for line in PROBLEMS.read_text().splitlines() if not line.startswith("product")]
    (tmp_path / "list").write_text("\n".join(lines))
    command = [sys.executable, "-m", "gemmsmith", "warm", "--arch", "sm_90", tmp_path / "list"]
    subprocess.run(command, env=environment_with(GEMMSMITH_NVRTC=library, GEMMSMITH_CACHE_DIR=tmp_path), check=True)
    assert len(list(tmp_path.rglob("nvrtc-12.*.kernel"))) >= 4
