"""What a release made public stays: tests/surface.txt only ever gains lines."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from support.surface import RELEASED, cpp_names, public_objects, surface

import gemmsmith
from gemmsmith import _native

for framework in ("torch", "transformers", "jax"):
    pytest.importorskip(framework)


def test_no_public_name_or_signature_disappears_and_each_new_one_is_listed():
    released, present = set(RELEASED.read_text().splitlines()), surface()
    assert sorted(released - present) == []
    newly_required = [x for x in present - released if x.endswith(" required") and x.partition("(")[0] in released]
    assert newly_required == []
    assert sorted(present - released) == [], "If these are meant to be public, run: python -m support.surface"


def test_every_public_function_and_class_has_a_docstring():
    own = [(name, x) for name, x in public_objects() if ".compat." not in name and callable(x)]
    assert len(own) > 50 and [name for name, x in own if not inspect.getdoc(x)] == []


def test_the_reference_has_every_name():
    text = (RELEASED.parents[1] / "docs/reference.md").read_text()
    assert set(re.findall(r"`gs\.(\w+)`", text)) == set(gemmsmith.__all__)


def test_every_function_of_the_table_is_declared_for_type_checkers_and_in_cpp():
    declared = ast.parse(Path(gemmsmith.__file__).read_text()).body
    typed = {x.target.id for x in declared if isinstance(x, ast.AnnAssign)}
    typed |= {name.name for x in declared if isinstance(x, ast.ImportFrom) for name in x.names}
    names = {function.name for function in _native.functions()}
    assert names <= typed and {f"gemmsmith::{name}" for name in names} <= cpp_names()


def test_the_c_header_numbers_formats_as_the_table_does():
    header = (RELEASED.parents[1] / "include/gemmsmith/gemmsmith.h").read_text()
    named = re.findall(r"GEMMSMITH_FORMAT_(\w+) = ([1-9]\d*)", header)
    assert len(named) > 4 and all(_native.formats()[int(number) - 1][0] == name.lower() for name, number in named)
