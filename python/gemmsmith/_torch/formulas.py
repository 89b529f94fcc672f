"""A model's own activation as a *formula*, which can become an epilogue or be computed by PyTorch.

A formula is JSON text with a list of steps, each a name and its operands, in which `[i]` stands for value i. The first
values are the activation's arguments. Being text, it is a constant to torch.compile, and is equal for equal layers.
"""

import functools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from gemmsmith import _functions as gs
from gemmsmith._torch.modes import is_batched
from gemmsmith._value import Value, apply

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
LOGIC = ("and_", "or_", "invert")
_OPERATORS = ("add", "sub", "mul", "truediv", "neg", "pow", *COMPARISONS, *LOGIC)
_ALIKE = ("abs", "erf", "exp", "log", "maximum", "minimum", "relu", "rsqrt", "sqrt", "tanh", "where")
_where = gs.TABLE["where"]

STEPS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    **{name: (getattr(operator, name),) * 2 for name in _OPERATORS},
    **{name: (gs.TABLE[name], getattr(torch, name)) for name in _ALIKE},
    "clamp": (gs.clamp, torch.clamp),
    "gelu": (gs.TABLE["gelu"], F.gelu),
    "gelu_tanh": (gs.TABLE["gelu_tanh"], functools.partial(F.gelu, approximate="tanh")),
    "hardtanh": (lambda x, low, high: _where(x <= low, low, _where(x >= high, high, x)), F.hardtanh),
    "leaky_relu": (lambda x, slope: _where(x > 0, x, x * slope), F.leaky_relu),
    "real": (lambda condition: _where(condition, 1.0, 0.0), torch.Tensor.float),
    "sigmoid": (lambda x: apply("activation_sigmoid", x), torch.sigmoid),
    "silu": (gs.TABLE["silu"], F.silu),
}
"""Each on traced values and on tensors. The two agree in their derivatives too, also at kinks."""


def _replayed(formula: str, *arguments: Any) -> Any:
    steps, (result,) = json.loads(formula)
    values, in_torch = list(arguments), isinstance(arguments[0], torch.Tensor)
    for name, *operands in steps:
        values.append(STEPS[name][in_torch](*(values[x[0]] if isinstance(x, list) else x for x in operands)))
    return values[result]


def _plain(formula: str, x: Any) -> Any:
    return _replayed(formula, x)


def _gated(formula: str, gate: Any, up: Any) -> Any:
    return _replayed(formula, gate, up)


_plain.replays_formula = _gated.replays_formula = True  # type: ignore[attr-defined]


def activation_of(formula: str, is_gated: bool) -> Callable[..., Value]:
    """It also takes tensors."""
    return functools.partial(_gated if is_gated else _plain, formula)


def activated(activation: Any, z: torch.Tensor, in_pairs: bool = False) -> torch.Tensor:
    """A formula of a product's result, by PyTorch."""
    wide = z.float()
    if activation.func is _plain:
        return activation(wide).to(z.dtype)  # type: ignore[no-any-return]
    return activation(*((wide[..., ::2], wide[..., 1::2]) if in_pairs else wide.chunk(2, -1))).to(z.dtype)  # type: ignore[no-any-return]


def needs_pytorch(cotangent: torch.Tensor) -> bool:
    """Whether the running backward pass is one that a fused layer cannot make. Its forward pass could not know."""
    return torch.is_grad_enabled() or is_batched(cotangent)


def gradients_by_pytorch(
    function: Callable[..., torch.Tensor], inputs: Sequence[Any], wanted: Sequence[bool], cotangent: torch.Tensor
) -> list[torch.Tensor | None]:
    """Those of `function(*inputs)`, which is computed again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(cotangent.device.type, enabled=False):
        # One input may depend on another, or be the same, so each gets a node of its own.
        aliases = [x.view_as(x) if is_wanted else x for x, is_wanted in zip(inputs, wanted, strict=True)]
        own = [x for x, is_wanted in zip(aliases, wanted, strict=True) if is_wanted]
        found = iter(torch.autograd.grad(function(*aliases), own, cotangent, create_graph=create_graph))
    return [next(found) if is_wanted else None for is_wanted in wanted]
