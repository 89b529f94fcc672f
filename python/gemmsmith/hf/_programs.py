"""Writes a layer's steps and fusions as a Python function, which costs no more than the model's own, and which Dynamo
can trace. Its text holds only names that are checked, and literals."""

import functools
import hashlib
import inspect
import keyword
import math
import sys
import types
from typing import Any

import torch

from gemmsmith.hf import _fused
from gemmsmith.hf._fusions import Program, Weight
from gemmsmith.hf._linears import at
from gemmsmith.hf._symbols import OPERATORS, Place, Step
from gemmsmith.hf._tracer import SPLAT

FUNCTIONS = types.ModuleType(f"{__name__}.functions")
"""Each takes a layer, and the tuple and the dict of its arguments."""
_SCOPE = {"torch": torch, "fused": _fused}


def _attribute(owner: str, name: str) -> str:
    return f"{owner}.{name}" if name.isidentifier() and not keyword.iskeyword(name) else f"getattr({owner}, {name!r})"


def _member(text: str, owner: Any, name: str) -> str:
    """`nn.Module.__getattr__` is ten times as slow as a look in the table that each call's proof finds it in."""
    if isinstance(owner, torch.nn.Module) and inspect.getattr_static(owner, name, _member) is _member:
        for table in ("_parameters", "_buffers", "_modules"):
            if name in vars(owner)[table]:
                return f"{text}.{table}[{name!r}]"
    return _attribute(text, name)


@functools.cache
def _alias(module: str) -> str:
    name = f"module{len(_SCOPE)}"
    _SCOPE[name] = sys.modules[module]
    return name


class _Writer:
    def __init__(self, layer: torch.nn.Module) -> None:
        self.layer = layer
        self.names: dict[Any, str] = {Place(()): "layer"}
        self.owners: list[str] = []
        """Lines that find each module once."""

    def name(self, key: Any) -> str:
        return self.names.setdefault(key, f"v{len(self.names)}")

    def place(self, place: Place) -> str:
        if place.module is not None or not place.path:
            return functools.reduce(_attribute, place.path, _alias(place.module) if place.module else "layer")
        if (owner := Place(place.path[:-1])) not in self.names:
            text = self.place(owner)
            self.owners.append(f"{self.name(owner)} = {text}")
        return _member(self.names[owner], at(self.layer, owner.path), place.path[-1])

    def value(self, value: Any) -> str:
        kind = type(value)
        if kind is Weight:
            suffix = {"plain": "", "transposed": ".mT", "compressed": ".quantized()"}[value.kind]
            return self.place(value.place) + suffix
        if kind is tuple or kind is list:
            return ("({})" if kind is tuple else "[{}]").format("".join(f"{self.value(x)}, " for x in value))
        if kind is slice:
            return f"slice{self.value((value.start, value.stop, value.step))}"
        if kind is float and not math.isfinite(value):
            return f"float('{value}')"
        return self.names[value] if kind is Step else self.place(value) if kind is Place else repr(value)

    def step(self, step: Step) -> str:
        name, operands = step.name, [self.value(x) for x in step.operands]
        named = [f"**{self.value(x)}" if key == SPLAT else f"{key}={self.value(x)}" for key, x in step.keywords.items()]
        if name == "unpack":
            items = "".join(f"{self.name((step, index))}, " for index in range(step.operands[1]))
            return f"{items}= {operands[0]}; {self.name(step)} = {items}"
        if name == "argument":
            text = f"{'keywords' if type(step.operands[0]) is str else 'arguments'}[{operands[0]}]"
        elif name == "attribute":
            text = _attribute(operands[0], step.operands[1])
        elif name == "same":
            text = operands[0]
        elif name in ("item", "neg"):
            text = ("{}[{}]" if name == "item" else "-{}").format(*operands)
        elif name in OPERATORS:
            text = f"({operands[0]}) {OPERATORS[name]} ({operands[1]})"
        elif name == "call" or name.startswith("."):
            text = f"{operands[0]}{name if name != 'call' else ''}({', '.join(operands[1:] + named)})"
        else:
            text = f"{name}({', '.join(operands + named)})"
        return f"{self.name(step)} = {text}"


def function_of(layer: torch.nn.Module, program: Program, result: Any) -> str:
    """Its name among `FUNCTIONS`."""
    writer, lines = _Writer(layer), []
    for entry in program:
        if isinstance(entry, Step):
            lines.append(writer.step(entry))
            continue
        fusion, steps = entry
        operands = ", ".join(map(writer.value, fusion.operands))
        lines += [f"made = fused.{fusion.function}(context, {operands})", "if made is None:"]
        lines += [f"    {writer.step(step)}" for step in steps]
        lines += ["else:", f"    {writer.value(fusion.results)} = made"]
    lines.append(f"return {writer.value(result)}")
    body = "".join(f"    {line}\n" for line in (*writer.owners, *lines))
    name = f"layer_{hashlib.sha256(body.encode()).hexdigest()[:24]}"
    if not hasattr(FUNCTIONS, name):
        text = f"def {name}(layer, context, arguments, keywords):\n{body}"
        exec(compile(text, f"<gemmsmith {name}>", "exec"), _SCOPE, vars(FUNCTIONS))
    return name
