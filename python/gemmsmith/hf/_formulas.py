"""A model's own activation as a *formula*, from which an epilogue is traced.

A formula is JSON text with a list of steps, each a name and its operands, in which `[i]` stands for value i. The first
values are the activation's arguments. Being text, it is a constant to torch.compile, and is equal for equal layers.
"""

import functools
import json
import operator
from collections.abc import Callable
from typing import Any

from gemmsmith import _dispatch
from gemmsmith._epilogue import functions as gs
from gemmsmith._epilogue.activations import field_of
from gemmsmith._epilogue.value import Value, apply

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
LOGIC = ("and_", "or_", "invert")
_OPERATORS = ("add", "sub", "mul", "truediv", "neg", "pow", *COMPARISONS, *LOGIC)
_ALIKE = ("abs", "erf", "exp", "log", "maximum", "minimum", "relu", "rsqrt", "sqrt", "tanh", "where")
_where = gs.TABLE["where"]

STEPS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{name: gs.TABLE[name] for name in (*_ALIKE, "gelu", "gelu_tanh", "silu")},
    "clamp": gs.clamp,
    "hardtanh": lambda x, low, high: _where(x <= low, low, _where(x >= high, high, x)),
    "leaky_relu": lambda x, slope: _where(x > 0, x, x * slope),
    "real": lambda condition: _where(condition, 1.0, 0.0),
    "sigmoid": lambda x: apply("activation_sigmoid", x),
}
"""Each has the derivative of PyTorch's function of that name, also at kinks."""


def _replayed(formula: str, *arguments: Value) -> Value:
    steps, (result,) = json.loads(formula)
    values = list(arguments)
    for name, *operands in steps:
        values.append(STEPS[name](*(values[x[0]] if isinstance(x, list) else x for x in operands)))
    return values[result]  # type: ignore[no-any-return]


def _plain(formula: str, x: Any) -> Any:
    return _replayed(formula, x)


def _gated(formula: str, gate: Any, up: Any) -> Any:
    return _replayed(formula, gate, up)


_plain.replays_formula = _gated.replays_formula = True  # type: ignore[attr-defined]


def activation_of(formula: str, is_gated: bool) -> Callable[..., Value]:
    return functools.partial(_gated if is_gated else _plain, formula)


def recipe_text(kind: str, fields: str, product_dtype: Any, formula: str, is_gated: bool, *options: Any) -> str:
    """Of a recipe whose activation, if it has one, is a formula."""
    parts = [kind, _dispatch.option_fields(kind, *options), fields]
    parts += [f"product_dtype={str(product_dtype).removeprefix('torch.')}"] if product_dtype else []
    parts += [field_of(activation_of(formula, is_gated), kind)] if formula else []
    return " ".join(filter(None, parts))
