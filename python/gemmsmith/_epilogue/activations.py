"""An activation is a name or any callable, and what a callable computes may change with the numbers that it reads."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from gemmsmith import _dispatch, _native
from gemmsmith._epilogue.functions import ACTIVATION_NAMES, TABLE
from gemmsmith._epilogue.tracing import required_count
from gemmsmith._epilogue.value import Value, node_of
from gemmsmith._epilogue.watched import Watched

Activation: TypeAlias = str | Callable[..., Value]

_BUILT_IN = {id(function): name for function, name in ACTIVATION_NAMES.items()}


def activation_field(call: str, activation: Activation | None) -> str:
    """The last field of a recipe, for what `activation` computes now."""
    if activation is None or (isinstance(activation, str | bool) and not activation):
        return ""
    if isinstance(activation, str):
        return f"activation={_dispatch.word(activation)}"
    return _dispatch.constant(field_of, activation, call)  # type: ignore[no-any-return]


def is_gated(activation: Activation, call: str = "matmul") -> bool:
    """A name must be a built-in one's."""
    function: Any = TABLE[activation] if isinstance(activation, str) else activation
    modules = function.modules() if hasattr(function, "_backward_hooks") else ()
    if any(module._backward_hooks or module._backward_pre_hooks for module in modules):
        raise TypeError(f"{call}: 'activation' has a backward hook, which a fused call cannot run. Remove it.")
    try:
        count = required_count(inspect.signature(getattr(function, "forward", function)))
    except ValueError:  # Some built-in functions do not tell.
        return False
    if count > 2:
        raise TypeError(
            f"{call}: 'activation' needs {count} arguments, but must take (x) or (gate, up). "
            "Give other parameters defaults, or use gs.fuse."
        )
    return count == 2


def field_of(activation: Any, call: str) -> str:
    if not callable(activation):
        raise TypeError(f"{call}: 'activation' is {activation!r}, but must be a name, a function or None.")
    if (name := _BUILT_IN.get(id(activation))) is not None:
        return f"activation={name}"
    if type(activation) is functools.partial and hasattr(activation.func, "replays_formula"):
        return _formula_field(activation.func, *activation.args)
    kind: Any = getattr(activation, "__code__", None) or type(activation)
    field = _watched(kind).get(lambda stand_in: _traced(stand_in, is_gated(activation, call), call), activation)
    return field or _traced(activation, is_gated(activation, call), call)


def _traced(function: Callable[..., Value], takes_two: bool, call: str) -> str:
    inputs = [_native.input(name) for name in (("gate", "up") if takes_two else ("x",))]
    result = node_of(function(*map(Value, inputs)), f"{call}: the activation's result")
    return "epilogue=" + _native.Epilogue(inputs, [result], call).text.replace("\n", ";")


@functools.lru_cache(maxsize=256)
def _watched(kind: Hashable) -> Watched[str]:
    """One for each function's code, or class of other callables."""
    return Watched()


@functools.lru_cache(maxsize=256)
def _formula_field(replay: Callable[..., Value], *formula: Any) -> str:
    """For a model's own activation, as `hf/_formulas.py` makes them. Such a one never changes."""
    activation = functools.partial(replay, *formula)
    return "rounds_z=1 " + _traced(activation, is_gated(activation), "activation")
