"""Runs the examples of README.md and docs/*.md.

The ```python blocks of a page and the `gemmsmith` lines of its ```sh blocks run in order, in one namespace and one
empty folder. Each ```cpp block with a `main` is compiled and run. A block after `<!-- needs: gpu -->` needs a GPU.
"""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

import gemmsmith

ROOT = Path(__file__).parents[3]
FENCED = re.compile(
    r"(?P<gpu><!-- needs: gpu -->\s*?\n)?^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    code: str
    needs_gpu: bool


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for match in FENCED.finditer(text):
        line = text.count("\n", 0, match.start("code"))
        yield Block(page, line, match["language"], textwrap.dedent(match["code"]), bool(match["gpu"]))


def commands_of(block):
    lines = block.code.replace("\\\n", " ").splitlines() if block.language == "sh" else []
    return [line for line in lines if line.startswith("gemmsmith ")]


PAGES = {page: list(blocks_of(page)) for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]}


def sessions():
    for page, blocks in PAGES.items():
        steps = [block for block in blocks if block.language == "python" or commands_of(block)]
        anywhere = [block for block in steps if not block.needs_gpu]
        if anywhere:
            yield pytest.param(anywhere, id=page.name)
        if len(anywhere) < len(steps):
            yield pytest.param(steps, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


def programs():
    for page, blocks in PAGES.items():
        for block in blocks:
            if block.language == "cpp" and "int main(" in block.code:
                yield pytest.param(block, id=f"{page.name}:{block.line}", marks=[pytest.mark.gpu] * block.needs_gpu)


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command[-1]}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize("blocks", list(sessions()))
def test_python_and_commands(blocks, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(gemmsmith.__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks:
        if block.language == "python":
            # The blank lines make a traceback point at the right line of the page.
            exec(compile("\n" * block.line + block.code, block.page, "exec"), namespace)
        for command in commands_of(block):
            run("sh", "-c", f"{shlex.quote(sys.executable)} -m {command}")


@pytest.mark.parametrize("block", list(programs()))
def test_cpp_programs(block, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_LIBRARY_PATH", ":".join(gemmsmith._libraries.library_folders()), prepend=":")
    library = Path(gemmsmith._native.__file__).parent
    source, program = tmp_path / "example.cpp", tmp_path / "example"
    source.write_text(f'#line {block.line + 1} "{block.page}"\n{block.code}', encoding="utf-8")
    flags = ["-std=c++20", "-Wall", "-Wextra", f"-I{ROOT / 'include'}", f"-Wl,-rpath,{library}"]
    run(os.environ.get("CXX", "g++"), source, *flags, *library.glob("libgemmsmith.so*"), "-o", program)
    run(program)
