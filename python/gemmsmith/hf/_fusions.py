"""Finds the groups of a layer's steps that one call of a recipe can take."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from gemmsmith.hf._mlps import Layer
from gemmsmith.hf._patterns import HEADS, HEADS_FIRST, ROTATION
from gemmsmith.hf._symbols import Place, Step, steps_in
from gemmsmith.hf._tracer import Linear, Mlp, Norm


@dataclasses.dataclass(frozen=True)
class Weight:
    """That of a linear layer, as (out_features, in_features)."""

    kind: str
    place: Place


@dataclasses.dataclass(eq=False)
class Fusion:
    function: str
    """Of `_fused`. It gives the `results`, or None for values that it does not take."""
    operands: tuple[Any, ...]
    steps: set[Step]
    results: tuple[Step, ...]


Program: TypeAlias = list[Step | tuple[Fusion, list[Step]]]
"""A fusion comes with its own steps in order, for the values that it does not take."""


def _is(step: Any, meaning: type) -> bool:
    return type(step) is Step and type(step.meaning) is meaning


def _tensors(layer: Layer, prefix: tuple[str, ...] = ()) -> tuple[Weight, Place | None]:
    kind, weight, bias = layer
    return Weight(kind, Place(prefix + weight)), None if bias is None else Place(prefix + bias)


def _sums(step: Any, meaning: type) -> Iterator[tuple[Step, Step]]:
    """The ways to read it as a residual plus a module's result."""
    if type(step) is Step and step.name == "add":
        for residual, term in (step.operands, step.operands[::-1]):
            if _is(term, meaning) and type(residual) is Step:
                yield residual, term


def _norm(step: Step) -> tuple[Any, ...]:
    return step.operands[1], step.meaning.weight, step.meaning.epsilon, step.meaning.adds_one


def _mlps(step: Step, _: list[Step]) -> Iterator[Fusion]:
    for h, mlp in _sums(step, Mlp):
        norm = mlp.operands[1]
        if not _is(norm, Norm) or norm.operands[1] is not h or norm.meaning.width != mlp.meaning.block[2]:
            continue
        formula, is_gated, _width, layers, _dropouts = mlp.meaning.block
        parts = [(None, None)] * (3 - len(layers)) + [_tensors(x, mlp.meaning.path) for x in layers]
        own = (*_norm(norm)[1:], (formula, is_gated), tuple(x[0] for x in parts) + tuple(x[1] for x in parts))
        for x, linear in _sums(h, Linear):
            branch = linear.operands[1], *_tensors(linear.meaning.layer)
            if linear.meaning.shape[0] == norm.meaning.width:
                yield Fusion("norm_mlp", (x, *own, branch), {linear, h, norm, mlp, step}, (step,))
        yield Fusion("norm_mlp", (h, *own, ()), {norm, mlp, step}, (step,))


def _heads(step: Any, norm: Step) -> tuple[Step, Step | None, Any, set[Step]] | None:
    """If it is a projection of `norm` by heads: the projection, its heads' norm, their width, and all the steps."""
    if not (outer := HEADS_FIRST.match(step)):
        return None
    heads = outer[0]["heads"]
    own = heads if _is(heads, Norm) else None
    view = heads.operands[1] if own else heads
    found, _ = HEADS.match(view) or ({}, None)
    linear, width = found.get("z"), found.get("width")
    if not linear or not _is(linear, Linear) or linear.operands[1] is not norm or found["x"] is not norm.operands[1]:
        return None
    if type(width) is not int or width <= 0 or width % 2 or linear.meaning.shape[0] % width:
        return None
    return (linear, own, width, {step, heads, view, linear}) if not own or own.meaning.width == width else None


def _rotated(norm: Step, trace: list[Step]) -> Iterator[Fusion]:
    matches = [(step, found) for step in trace if (found := ROTATION.match(step))]
    if len(matches) != 2:
        return
    (q, (first, first_steps)), (k, (second, second_steps)) = matches
    others = [x for x in trace if x not in (first["x"], second["x"]) and _heads(x, norm)]
    parts = [part for x in (first["x"], second["x"], *others) if (part := _heads(x, norm))]
    tables = first["cos"], first["sin"]
    if len(others) != 1 or len(parts) != 3 or tables != (second["cos"], second["sin"]):
        return
    norms = [part[1].meaning for part in parts if part[1]]
    if parts[2][1] or len({part[2] for part in parts}) > 1 or len({x.epsilon for x in norms}) > 1:
        return
    if any(x.adds_one != norm.meaning.adds_one for x in norms):
        return
    weights = tuple(x for part in parts for x in _tensors(part[0].meaning.layer))
    head_norms = *[part[1] and part[1].meaning.weight for part in parts[:2]], norms[0].epsilon if norms else None
    steps = {norm}.union(first_steps, second_steps, *[part[3] for part in parts])
    yield Fusion("norm_heads", (*_norm(norm), weights, parts[0][2], *tables, head_norms), steps, (q, k, others[0]))


def _projections(norm: Step, trace: list[Step]) -> Iterator[Fusion]:
    linears = [x for x in trace if _is(x, Linear) and x.operands[1] is norm] if _is(norm, Norm) else []
    if 1 <= len(linears) <= 3 and all(x.meaning.shape[1] == norm.meaning.width for x in linears):
        yield from _rotated(norm, trace)
        weights = tuple(x for linear in linears for x in _tensors(linear.meaning.layer))
        yield Fusion("norm_linear", (*_norm(norm), weights), {norm, *linears}, tuple(linears))


def _residuals(step: Step, _: list[Step]) -> Iterator[Fusion]:
    for x, linear in _sums(step, Linear):
        operands = x, linear.operands[1], *_tensors(linear.meaning.layer), linear.meaning.shape
        yield Fusion("residual_linear", operands, {linear, step}, (step,))
    for x, norm in _sums(step, Norm):
        yield Fusion("rms_norm", (*_norm(norm), x), {norm, step}, (step,))


def _norms(step: Step, _: list[Step]) -> Iterator[Fusion]:
    if _is(step, Norm):
        yield Fusion("rms_norm", (*_norm(step), None), {step}, (step,))


_FINDERS: tuple[Callable[[Step, list[Step]], Iterator[Fusion]], ...] = (_mlps, _projections, _residuals, _norms)
"""Larger groups come first."""


def _placed(fusion: Fusion, program: Program, result: Any) -> Program | None:
    """With the fusion in place of its steps. None if others need one of those, or could notice their order."""
    places = [index for index, entry in enumerate(program) if type(entry) is Step and entry in fusion.steps]
    others = [x for entry in program for x in ([entry] if isinstance(entry, Step) else entry[1])]
    needed = {x for step in others if step not in fusion.steps for x in step.inputs()}.union(steps_in(result))
    if len(places) != len(fusion.steps) or needed & fusion.steps.difference(fusion.results):
        return None
    before: Program = []
    after: Program = []
    own: list[Step] = []
    later: set[Step] = set()
    for entry in program[places[0] : places[-1] + 1]:
        if not isinstance(entry, Step) or not entry.is_pure:
            return None
        if entry in fusion.steps:
            own.append(entry)
        elif any(x in fusion.steps or x in later for x in entry.inputs()):
            later.add(entry)
            after.append(entry)
        else:
            before.append(entry)
    if any(x in later for step in own for x in step.inputs()) or not fusion.steps.isdisjoint(steps_in(fusion.operands)):
        return None
    return [*program[: places[0]], *before, (fusion, own), *after, *program[places[-1] + 1 :]]


def fused(trace: list[Step], result: Any) -> Program:
    program: Program = [*trace]
    for find in _FINDERS:
        for step in trace:
            program = next(filter(None, (_placed(x, program, result) for x in find(step, trace))), program)
    return program
