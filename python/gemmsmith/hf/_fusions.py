"""Finds the groups of a layer's steps that one call of a recipe can take."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from gemmsmith.hf import _linears
from gemmsmith.hf._linears import Layer, Layers
from gemmsmith.hf._patterns import COLUMNS, HEADS, HEADS_FIRST, ROTATIONS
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


def _tensors(layer: Layer | None) -> tuple[Weight | None, Place | None]:
    if layer is None:
        return None, None
    return Weight(layer[0], Place(layer[1])), None if layer[2] is None else Place(layer[2])


def _fields(norm: Step | None, layers: Layers, *others: str) -> tuple[str, Layers]:
    """The operands `fields` and `extras`."""
    fields = ["adds_one=1" if norm and norm.meaning.adds_one else "", _linears.field_of(layers), *others]
    return " ".join(filter(None, fields)), layers if _linears.has_extras(layers) else ()


def _sums(step: Any, meaning: type) -> Iterator[tuple[Step, Step]]:
    """The ways to read it as a residual plus a module's result."""
    if type(step) is Step and step.name == "add":
        for residual, term in (step.operands, step.operands[::-1]):
            if _is(term, meaning) and type(residual) is Step:
                yield residual, term


def _norm(step: Step | None) -> tuple[Any, Any]:
    return (step.meaning.weight, step.meaning.epsilon) if step else (None, None)


def _mlp(step: Step) -> tuple[Layers, tuple[Any, ...]]:
    """Its three layers, and the operands `activation` and `layers`."""
    formula, is_gated, _width, own, _dropouts = step.meaning.block
    layers = (None,) * (3 - len(own)) + tuple(_linears.moved(x, step.meaning.path) for x in own)
    weights, biases = zip(*map(_tensors, layers), strict=True)
    return layers, ((formula, is_gated), weights + biases)


def _normed_sums(step: Any, meaning: type) -> Iterator[tuple[Step, Step, Step | None]]:
    """`_sums`, with the norm that may follow the module."""
    yield from ((x, term, None) for x, term in _sums(step, meaning))
    yield from ((x, norm.operands[1], norm) for x, norm in _sums(step, Norm) if _is(norm.operands[1], meaning))


def _mlps(step: Step, _: list[Step]) -> Iterator[Fusion]:
    for h, mlp, last in _normed_sums(step, Mlp):
        norm, width = None if mlp.operands[1] is h else mlp.operands[1], mlp.meaning.block[2]
        if norm is not None and not (_is(norm, Norm) and norm.operands[1] is h):
            continue
        branches = [branch for branch in _normed_sums(h, Linear) if branch[1].meaning.shape[0] == width]
        for x, linear, first in (*branches, (h, None, None)):
            norms = [y for y in (norm, first, last) if y]
            if len({y.meaning[1:4] for y in norms}) > 1 or any(y.meaning.width != width for y in norms):
                continue
            (layers, operands), like = _mlp(mlp), next(iter(norms), None)
            layer, (_width, depth) = linear.meaning if linear else (None, (None, None))
            branch = linear and linear.operands[1], *_tensors(layer), _norm(first)[0], _norm(last)[0]
            own = width, (_norm(norm)[0], _norm(like)[1]), *operands, branch, depth, *_fields(like, (*layers, layer))
            yield Fusion("norm_mlp", (x, *own), {mlp, step, *norms, *([linear, h] if linear else [])}, (step,))


class _Heads(NamedTuple):
    """Some columns of a linear layer's result, by heads."""

    linear: Step
    columns: range
    width: int
    norm: Step | None
    steps: set[Step]


def _heads(step: Any, source: Step, x: Step) -> _Heads | None:
    """Of a layer whose input is `source`, which has the shape of `x`. A norm is over each head or over all."""
    norm = step if _is(step, Norm) else None
    turned = step.operands[1] if norm else step
    if not (outer := HEADS_FIRST.match(turned)):
        return None
    heads = view = outer[0]["heads"]
    if not norm and _is(heads, Norm):
        norm, view = heads, heads.operands[1]
    found, _ = HEADS.match(view) or ({}, None)
    z: Any = found.get("z")
    width = found.get("width")
    if found.get("x") is not x or type(width) is not int or width <= 0 or width % 2:
        return None
    linear, bounds = z, (None, None)
    if not norm and _is(z, Norm):
        norm, linear = z, z.operands[1]
    elif not norm and (part := COLUMNS.match(z)):
        linear, bounds = part[0]["z"], (part[0]["start"], part[0]["stop"])
    if not _is(linear, Linear) or linear.operands[1] is not source:
        return None
    if not all(end is None or type(end) is int for end in bounds):
        return None
    columns = range(linear.meaning.shape[0])[slice(*bounds)]
    if not columns or len(columns) % width or (norm and norm.meaning.width != (len(columns) if norm is z else width)):
        return None
    return _Heads(linear, columns, width, norm, {step, turned, heads, view, z, linear})


def _layout(q: _Heads, k: _Heads, v: _Heads) -> tuple[list[Step], str] | None:
    """Their linear layers and the field that says how they lie in those, if a recipe can take them."""
    linears = [x.linear for x in (q, k, v)]
    if len(set(linears)) == 3:
        return (linears, "") if all(len(x.columns) == x.linear.meaning.shape[0] for x in (q, k, v)) else None
    is_whole = [*q.columns, *k.columns, *v.columns] == [*range(q.linear.meaning.shape[0])]
    fits = len(set(linears)) == 1 and is_whole and len(k.columns) == len(v.columns) and not (q.norm or k.norm)
    return ([q.linear], f"kv_heads={len(k.columns) // k.width}") if fits else None


def _rotated(source: Step, norm: Step | None, trace: list[Step], spelling: str) -> Iterator[Fusion]:
    x = norm.operands[1] if norm else source
    matches = [(step, found) for step in trace if (found := ROTATIONS[spelling].match(step))]
    if len(matches) != 2:
        return
    (q, (first, first_steps)), (k, (second, second_steps)) = matches
    parts = [part for y in (first["x"], second["x"]) if (part := _heads(y, source, x))]
    others = [y for y in trace if all(y not in part.steps for part in parts) and _heads(y, source, x)]
    parts += [part for y in others if (part := _heads(y, source, x))]
    tables = first["cos"], first["sin"]
    if len(others) != 1 or len(parts) != 3 or tables != (second["cos"], second["sin"]):
        return
    norms, width = [part.norm for part in parts if part.norm], parts[0].width
    if not (layout := _layout(*parts)) or parts[2].norm or any(part.width != width for part in parts):
        return
    if len({y.meaning.epsilon for y in norms}) > 1 or len({y.meaning.adds_one for y in (*norms, norm) if y}) > 1:
        return
    if (spelling == "part" and norms) or (spelling == "cast" and not all(y.meaning.keeps_type for y in norms)):
        return
    layers = (*[linear.meaning.layer for linear in layout[0]], None, None)[:3]
    table_widths = {"part": (2, width), "half": (width // 2,) * 2}.get(spelling, (width, width))
    head_norms = *[part.norm and part.norm.meaning.weight for part in parts[:2]], _norm(next(iter(norms), None))[1]
    fields = f"head_dim={width}", layout[1], "half_tables=1" * (spelling == "half")
    operands = x, parts[0].linear.meaning.shape[1], _norm(norm), tuple(y for layer in layers for y in _tensors(layer))
    rotation = tables, table_widths, spelling == "cast", head_norms, *_fields(next(iter(norms), norm), layers, *fields)
    steps = first_steps.union(second_steps, [norm] if norm else [], *[part.steps for part in parts])
    yield Fusion("norm_heads", (*operands, *rotation, False), steps, (q, k, others[0]))


def _readers(source: Any, trace: list[Step]) -> list[Step]:
    """The linear layers whose input it is, if one call can take them all."""
    linears = [x for x in trace if _is(x, Linear) and x.operands[1] is source]
    return linears if len(linears) <= 3 and len({x.meaning.shape[1] for x in linears}) == 1 else []


def _projected(norm: Step | None, linears: list[Step]) -> Fusion:
    x, layers = (norm or linears[0]).operands[1], tuple(linear.meaning.layer for linear in linears)
    operands = x, linears[0].meaning.shape[1], _norm(norm), tuple(y for layer in layers for y in _tensors(layer))
    steps = {*linears, norm} if norm else {*linears}
    return Fusion("norm_linear", (*operands, *_fields(norm, layers), False), steps, tuple(linears))


def _projections(source: Step, trace: list[Step]) -> Iterator[Fusion]:
    linears, norm = _readers(source, trace), source if _is(source, Norm) else None
    if linears and (not norm or linears[0].meaning.shape[1] == norm.meaning.width):
        for spelling in ROTATIONS:
            yield from _rotated(source, norm, trace, spelling)
        if norm:
            yield _projected(norm, linears)


def _normalized(norm: Step, residual: Step | None, result: Step) -> Fusion:
    operands = norm.operands[1], residual, norm.meaning.width, _norm(norm), _fields(norm, ())[0]
    return Fusion("rms_norm", operands, {norm, result}, (result,))


def _residuals(step: Step, _: list[Step]) -> Iterator[Fusion]:
    for x, linear in _sums(step, Linear):
        layer, shape = linear.meaning
        operands = x, (linear.operands[1], *_tensors(layer)), shape, *_fields(None, (layer,))
        yield Fusion("residual_linear", operands, {linear, step}, (step,))
    for x, norm in _sums(step, Norm):
        yield _normalized(norm, x, step)


def _modules(step: Step, trace: list[Step]) -> Iterator[Fusion]:
    if _is(step, Norm):
        yield _normalized(step, None, step)
    if _is(step, Mlp):
        layers, operands = _mlp(step)
        yield Fusion(
            "mlp", (step.operands[1], step.meaning.block[2], *operands, *_fields(None, layers)), {step}, (step,)
        )
    if _is(step, Linear):
        yield from (_projected(None, linears) for linears in (_readers(step.operands[1], trace), [step]) if linears)


_FINDERS: tuple[Callable[[Step, list[Step]], Iterator[Fusion]], ...] = (_mlps, _projections, _residuals, _modules)
"""Larger groups come first."""
_RESIDUALS = {"norm_mlp": 0, "residual_linear": 0, "rms_norm": 1}
"""Which operand of each function is its residual."""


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


def _carry_residuals(program: Program) -> None:
    """Has each norm before attention hand its input on to the call that adds it, so autograd adds nothing."""
    groups = [entry for entry in program if not isinstance(entry, Step)]
    for index, (first, steps) in enumerate(groups):
        if first.function not in ("norm_linear", "norm_heads") or first.operands[2][0] is None:
            continue
        same = Step("same", first.operands[:1])
        for later, _ in groups[index + 1 :]:
            place = _RESIDUALS.get(later.function)
            if place is not None and later.operands[place] is first.operands[0]:
                later.operands = *later.operands[:place], same, *later.operands[place + 1 :]
                first.operands, first.results = (*first.operands[:-1], True), (*first.results, same)
                steps.append(same)
                break


def fused(trace: list[Step], result: Any) -> Program:
    program: Program = [*trace]
    for find in _FINDERS:
        for step in trace:
            program = next(filter(None, (_placed(x, program, result) for x in find(step, trace))), program)
    _carry_residuals(program)
    return program


def as_one_norm(trace: list[Step], result: Step, norm: Norm) -> Program:
    """For the steps of a module that is that norm of its one argument."""
    fusion = _normalized(Step("call", (Place(()), trace[0]), meaning=norm), None, result)
    return [trace[0], (fusion, trace[1:])]
