"""The rules of docs/architecture.md that a program can check."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def imports_of(package):
    """For each module, those of the package that it imports, anywhere in its text."""
    names = {x: ".".join(x.relative_to(package.parent).with_suffix("").parts) for x in package.rglob("*.py")}
    modules = {name.removesuffix(".__init__"): path for path, name in names.items()}

    def targets(node, path):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        base = ".".join([*(names[path].split(".")[: -node.level] if node.level else ()), *filter(None, [node.module])])
        inner = [f"{base}.{alias.name}" for alias in node.names]
        return [name if name in modules or name.endswith("._native") else base for name in inner]

    def imports(path):
        nodes = [x for x in ast.walk(ast.parse(path.read_bytes())) if isinstance(x, ast.Import | ast.ImportFrom)]
        return {name for node in nodes for name in targets(node, path) if name in modules}

    return {name: imports(path) for name, path in modules.items()}


def includes_of(path):
    return re.findall(r'^\s*#\s*include\s*["<]([^">]+)', path.read_text(), re.MULTILINE)


def test_no_module_imports_itself_through_others():
    graphlib.TopologicalSorter(imports_of(ROOT / "python/gemmsmith")).prepare()


def test_a_cycle_inside_a_function_is_seen(tmp_path):
    (tmp_path / "a.py").write_text(f"import {tmp_path.name}.b")
    (tmp_path / "b.py").write_text("def f():\n    from . import a")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports_of(tmp_path)).prepare()


def test_the_core_of_the_package_imports_no_front_end():
    front_ends = "torch", "jax", "hf", "compat", "_cli", "__main__"
    part = lambda name: f"{name}.".split(".")[1]  # noqa: E731
    graph = imports_of(ROOT / "python/gemmsmith")
    core = [name for name in graph if part(name) not in front_ends]
    assert [(name, x) for name in core for x in graph[name] if part(x) in front_ends] == []


def test_bindings_see_only_the_public_headers():
    bindings = [*(ROOT / "python").rglob("*.[ch]pp"), *(ROOT / "include").rglob("*.h*")]
    private = [
        (x.name, name) for x in bindings for name in includes_of(x) if ".." in name or (ROOT / "src" / name).is_file()
    ]
    assert len(bindings) > 10 and private == []


def test_no_folder_of_the_library_includes_itself_through_others():
    source, graph = ROOT / "src", {}

    def folder(name):
        return "device" if name.startswith("cuda/device/") else name.split("/")[0]

    for path in [*source.rglob("*.[ch]pp"), *source.rglob("*.cuh")]:
        own = folder(str(path.relative_to(source)))
        used = {folder(name) for name in includes_of(path) if (source / name).is_file()}
        graph.setdefault(own, set()).update(used - {own})
    graphlib.TopologicalSorter(graph).prepare()
