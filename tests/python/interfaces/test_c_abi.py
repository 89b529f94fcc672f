"""The C ABI, from C programs that are built outside the tree: those of tests/c/ and of docs/c.md."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.mock import mock_gpu

import gemmsmith

ROOT = Path(__file__).parents[3]
PROGRAMS = ROOT / "tests/c"
HEADERS = ROOT / "include/gemmsmith"
PACKAGE = Path(gemmsmith._native.__file__).parent
BUILD_TREE = PACKAGE.parents[1] / "cmake"
[LIBRARY] = PACKAGE.glob("libgemmsmith.so*")
STRICT_C99 = ["-std=c99", "-pedantic-errors", "-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers"]


def run(*command, cwd=None, **variables):
    variables["GEMMSMITH_LIBRARY_PATH"] = ":".join(gemmsmith._libraries.library_folders())
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command}\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done.stdout


def without_comments(header):
    return re.sub(r"//.*", "", header.read_text(encoding="utf-8"))


DECLARATIONS = without_comments(HEADERS / "gemmsmith.h")


@pytest.fixture
def build(tmp_path):
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")

    def build(source):
        (tmp_path / "program.c").write_text(source, encoding="utf-8")
        flags = [*STRICT_C99, f"-I{HEADERS.parent}", f"-I{PROGRAMS}", f"-Wl,-rpath,{PACKAGE}"]
        run(compiler, *flags, "program.c", LIBRARY, "-ldl", "-pthread", "-o", "program", cwd=tmp_path)
        return tmp_path / "program"

    return build


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_kind_of_call_gives_exact_results(build, device):
    assert run(build((PROGRAMS / "results.c").read_text()), device) == f"gemmsmith {gemmsmith.__version__} passed\n"


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("capability", [80, pytest.param(90, marks=pytest.mark.long)])
def test_the_same_calls_reach_a_gpus_driver(build, tmp_path, capability):
    output = run(build((PROGRAMS / "results.c").read_text()), "mock", **mock_gpu(tmp_path, capability=capability))
    assert output.count("mock: launch") >= 14


def test_bad_arguments_and_the_structs_of_other_releases(build):
    run(build((PROGRAMS / "refusals.c").read_text()), CUDA_VISIBLE_DEVICES="")


def test_the_manuals_program(build):
    [source] = re.findall(r"^```c\n(.*?)^```$", (ROOT / "docs/c.md").read_text(encoding="utf-8"), re.M | re.S)
    assert run(build(source)) == "0 1\n"


def test_a_cmake_project_in_c_finds_the_installed_library(tmp_path):
    if not (BUILD_TREE / "cmake_install.cmake").exists() or not shutil.which("cmake"):
        pytest.skip("needs CMake and the build tree of `make build`")
    run("cmake", "--install", BUILD_TREE, "--prefix", "installed", cwd=tmp_path)
    shutil.copytree(PROGRAMS, tmp_path / "project")
    run("cmake", "-S", "project", "-B", "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'installed'}", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert "passed" in run(tmp_path / "build/results", "cpu")


def test_the_abi_is_the_one_that_was_released(build):
    """Lines may be added to abi.txt, and none may change."""
    prints = []
    for body, struct in re.findall(r"typedef struct \w+ \{(.*?)\} (\w+);", DECLARATIONS, re.S):
        end = "0"
        for declaration in body.split(";")[:-1]:
            field = re.search(r"(\w+)(\[\w+\])?$", declaration)[1]
            start = f"offsetof({struct}, {field})"
            prints += [
                f'printf("{struct} at %zu: {declaration.strip()}\\n", {start});',
                f'if ({start} != {end}) puts("padding, which a caller need not zero");',
            ]
            end = f"{start} + sizeof((({struct}*)0)->{field})"
        prints.append(f'if (sizeof({struct}) != {end}) puts("padding, in which a later field could hide");')
    prints += [f'printf("{name} = %d\\n", {name});' for name in re.findall(r"(GEMMSMITH_\w+) =", DECLARATIONS)]
    main = "\n".join(["#include <check.h>", "int main(void) {", *prints, "}\n"])
    lines = run(build(main)).splitlines()
    lines += [" ".join(text.split()) for text in re.findall(r"(?:GEMMSMITH_API|typedef) ([^;{]*);", DECLARATIONS)]
    assert lines == (PROGRAMS / "abi.txt").read_text().splitlines()


def dynamic_symbols(binary, which):
    nm = shutil.which("nm") or pytest.skip("needs binutils")
    return {line[19:] for line in run(nm, "-DC", f"--{which}-only", binary).splitlines()}


def marked_for_export(headers):
    text = "\n".join(without_comments(header) for header in headers if header.name != "export.hpp")
    return {*re.findall(r"GEMMSMITH_API [^;{(]*?(\w+)\(", text), *re.findall(r"GEMMSMITH_API (\w+) [:{]", text)}


def test_the_library_exports_only_the_public_api():
    symbols = dynamic_symbols(LIBRARY, "defined")
    of_c = marked_for_export([HEADERS / "gemmsmith.h"])
    assert {symbol for symbol in symbols if "::" not in symbol} == of_c

    pattern = re.compile(r"(?:(?:typeinfo|typeinfo name|vtable) for )?gemmsmith::(?:[a-z]+::)?(\w+)")
    assert [symbol for symbol in symbols - of_c if not pattern.match(symbol)] == []
    owners = {symbol: pattern.match(symbol)[1] for symbol in symbols - of_c}
    public = marked_for_export(HEADERS.glob("*.hpp"))
    assert public <= set(owners.values())

    # The only others are those that the Python module needs, and that a header says it may have.
    others = {symbol for symbol, owner in owners.items() if owner not in public}
    assert others <= dynamic_symbols(gemmsmith._native.__file__, "undefined")
    assert {owners[symbol] for symbol in others} <= marked_for_export(ROOT.glob("src/ops/*.hpp"))
