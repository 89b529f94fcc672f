"""The formulas that are looked for among a layer's steps. Each is written as the code that computes it."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from gemmsmith.hf._symbols import Step, Symbol


def _source(value: Any) -> Any:
    if type(value) is slice:
        return slice(*_source((value.start, value.stop, value.step)))
    if type(value) in (tuple, list):
        return type(value)(map(_source, value))
    return value._source if type(value) is Symbol else value


class _Writer:
    def add(self, name: str, operands: Any, keywords: Any = None, *, is_pure: bool = True) -> Symbol:
        return Symbol(self, Step(name, _source(operands), keywords or {}))

    def shape_of(self, symbol: Symbol) -> Symbol:
        return self.add("attribute", (symbol, "shape"))

    def refuse(self, reason: str) -> NoReturn:
        raise TypeError(reason)


_WRITER = _Writer()


def _unify(pattern: Any, value: Any, found: dict[Any, Any]) -> dict[Any, Any] | None:
    """`found`, with what the pattern's parameters stand for by name, and each step that it covers as its own key."""
    if type(pattern) is Step and pattern.name == "any":
        name = pattern.operands[0]
        return found | {name: value} if found.get(name, value) == value else None
    if type(pattern) is not type(value):
        return None
    if type(pattern) is Step:
        if (pattern.name, pattern.keywords) != (value.name, value.keywords):
            return None
        orders = (value.operands, value.operands[::-1]) if value.name in ("add", "mul") else (value.operands,)
        return next(filter(None, (_unify(pattern.operands, x, found | {value: value}) for x in orders)), None)
    if type(pattern) is slice:
        return _unify((pattern.start, pattern.stop, pattern.step), (value.start, value.stop, value.step), found)
    if type(pattern) not in (tuple, list):
        return found if pattern == value else None
    result = found if len(pattern) == len(value) else None
    for part, item in zip(pattern, value, strict=False):
        result = None if result is None else _unify(part, item, result)
    return result


class Pattern:
    def __init__(self, formula: Callable[..., Any]) -> None:
        self._step = formula(*[_WRITER.add("any", (name,)) for name in inspect.signature(formula).parameters])._source

    def match(self, value: Any) -> tuple[dict[str, Any], set[Step]] | None:
        """What each parameter of the formula stands for in `value`, and the steps from those to it."""
        found = _unify(self._step, value, {})
        if found is None:
            return None
        return {key: x for key, x in found.items() if type(key) is str}, {key for key in found if type(key) is Step}


def _unit(x: Any, epsilon: Any) -> Any:
    return x * _WRITER.add("torch.rsqrt", (x.pow(2).mean(-1, keepdim=True) + epsilon,))


NORMS = (
    (Pattern(lambda x, weight, epsilon: weight * _unit(x.to(torch.float32), epsilon).to(x.dtype)), False, False),
    (Pattern(lambda x, weight, epsilon: (weight * _unit(x.to(torch.float32), epsilon)).to(x.dtype)), False, True),
    (Pattern(lambda x, weight, epsilon: (_unit(x.float(), epsilon) * weight.float()).type_as(x)), False, True),
    (Pattern(lambda x, weight, epsilon: (_unit(x.float(), epsilon) * (1.0 + weight.float())).type_as(x)), True, True),
)
"""The spellings of RMSNorm, and of each `Norm.adds_one` and `Norm.keeps_type`."""


def _rotated(x: Any, cos: Any, sin: Any) -> Any:
    half = x.shape[-1] // 2
    turned = _WRITER.add("torch.cat", ((-x[..., half:], x[..., :half]),), {"dim": -1})
    return x * cos.unsqueeze(1) + turned * sin.unsqueeze(1)


def _rotated_in_part(x: Any, cos: Any, sin: Any) -> Any:
    width = cos.unsqueeze(1).shape[-1]
    return _WRITER.add("torch.cat", ([_rotated(x[..., :width], cos, sin), x[..., width:]],), {"dim": -1})


def _rotated_by_half_tables(x: Any, cos: Any, sin: Any) -> Any:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    left, right = _WRITER.add("torch.chunk", (x, 2), {"dim": -1})
    return _WRITER.add("torch.cat", ((left * cos - right * sin, right * cos + left * sin),), {"dim": -1})


ROTATIONS = {
    "part": Pattern(_rotated_in_part),
    "cast": Pattern(lambda x, cos, sin: _rotated(x, cos, sin).to(x.dtype)),
    "whole": Pattern(_rotated),
    "half": Pattern(_rotated_by_half_tables),
}
"""The spellings of RoPE. One that contains another comes before it."""
COLUMNS = Pattern(lambda z, start, stop: z[..., start:stop])
HEADS = Pattern(lambda z, x, width: z.view((x.shape[0], x.shape[1], -1, width)))
HEADS_FIRST = Pattern(lambda heads: heads.transpose(1, 2))
