"""Lists the public names and signatures. `python -m support.surface` adds the new ones to tests/surface.txt."""

import argparse
import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import gemmsmith
from gemmsmith import _cli

RELEASED = Path(__file__).parents[2] / "surface.txt"
MADE_BY_FUNCTIONS = gemmsmith.Concat, gemmsmith.Packed, gemmsmith.PerGroup, gemmsmith.Sparse24, gemmsmith.Value


def _parameters(name, function):
    """One line each, so that a parameter may be added. A required one is listed as such, and may never be added."""
    try:
        parameters = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    except (TypeError, ValueError):
        return
    for place, x in enumerate(parameters):
        where = {x.KEYWORD_ONLY: x.name, x.VAR_KEYWORD: "**", x.VAR_POSITIONAL: "*", x.POSITIONAL_ONLY: place}
        is_required = x.default is x.empty and x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)
        default = "" if x.default is x.empty else re.sub(r" at 0x\w+", "", f"={x.default!r}")
        yield f"{name}({where.get(x.kind, f'{place}:{x.name}')}{default}){' required' * is_required}"


def _described(name, value):
    yield name
    # An enumeration's signature is Python's own, and differs between its versions.
    if callable(value) and not isinstance(value, enum.EnumMeta) and value not in MADE_BY_FUNCTIONS:
        yield from _parameters(name, value)
    if inspect.isclass(value):
        for owner in (x for x in value.__mro__ if x.__module__.startswith("gemmsmith")):
            for member in [x for x in vars(owner) if x[0] != "_" or x in ("__call__", "__getitem__")]:
                yield f"{name}.{member}"
                if inspect.isfunction(vars(owner)[member]):
                    yield from _parameters(f"{name}.{member}", vars(owner)[member])
                elif inspect.isclass(vars(owner)[member]):
                    yield from _described(f"{name}.{member}", vars(owner)[member])


def public_objects():
    found = pkgutil.walk_packages(gemmsmith.__path__, "gemmsmith.")
    for name in ["gemmsmith", *(module.name for module in found if "._" not in module.name)]:
        module = importlib.import_module(name)
        own = [x for x, value in vars(module).items() if x[0] != "_" and getattr(value, "__module__", "") == name]
        for member in getattr(module, "__all__", own):
            yield f"{name}.{member}", getattr(module, member)


def _commands():
    (commands,) = (x for x in _cli._parser()._actions if isinstance(x, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        for action in (x for x in parser._actions if x.help != argparse.SUPPRESS):
            yield from (f"$ gemmsmith {name} {flag}" for flag in action.option_strings or [action.dest])


def _declared(header):
    """The types, functions, fields and enumerators that are neither private nor in `detail`."""
    text = re.sub(r'(?m)"[^"\n]*"|//.*|^#.*|GEMMSMITH_API |using [\w:]+;', "", header)
    while (shorter := re.sub(r"\([^()]*\)|(?<!operator)<[^<>;{}]*>", lambda x: "@" * (x[0][0] == "("), text)) != text:
        text = shorter
    scopes = [["", True]]  # Each has its name, and whether what follows in it is public.
    for statement, end in re.findall(r"([^;{}]*)([;{}])", text):
        if access := re.match(r"\s*(public|protected|private):", statement):
            scopes[-1][1] = access[1] == "public"
        scope = re.search(r"(namespace|enum class|struct|class) ([\w:]+)[^@]*$", statement)
        if scope:
            names = [scope[2]] if end == "{" and scope[1] != "namespace" else []
        elif end == "}":
            names = re.findall(r"(?:^|,)\s*(\w+)\s*(?=[,=]|$)", statement)
        else:
            names = re.findall(r"(operator ?[^@]+|~?\w+) *(?:@|=|$)", statement.strip())[:1]
        if all(is_public and name != "detail" for name, is_public in scopes):
            yield from ("::".join([*(name for name, _ in scopes[1:]), own]) for own in names)
        if end == "{":
            scopes.append([scope[2], scope[1] != "class"] if scope else ["", False])
        elif end == "}":
            scopes.pop()


def cpp_names():
    """Names alone, since programs are compiled again for each release. tests/c/abi.txt has the C ABI."""
    headers = (RELEASED.parents[1] / "include/gemmsmith").glob("*.hpp")
    names = {name for header in headers for name in _declared(header.read_text())}
    # These give the library its own, opaque types.
    return {name for name in names if not name.endswith(("::graph", "::validated", "::expression"))}


def surface():
    return {*(line for name, value in public_objects() for line in _described(name, value)), *_commands(), *cpp_names()}


if __name__ == "__main__":
    RELEASED.write_text("".join(sorted({f"{line}\n" for line in surface()} | {*RELEASED.read_text().splitlines(True)})))
