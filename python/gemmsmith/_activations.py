"""An activation is a name or any callable, and what a callable computes may change with the numbers that it reads."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, TypeVar

from gemmsmith import _native
from gemmsmith._functions import ACTIVATION_NAMES, halves
from gemmsmith._tracing import required_count
from gemmsmith._value import Value, node_of
from gemmsmith._watched import Watched

Activation: TypeAlias = str | Callable[..., Value]
Result = TypeVar("Result")

_BUILT_IN = {id(function): name for function, name in ACTIVATION_NAMES.items()}


def name_of(activation: Callable[..., Value]) -> str | None:
    """That of a built-in one."""
    return _BUILT_IN.get(id(activation))


def is_formula(activation: Any) -> bool:
    """Whether it is a model's own activation, as `_torch/formulas.py` makes them. Such a one never changes."""
    return type(activation) is functools.partial and hasattr(activation.func, "replays_formula")


def function_of(activation: Activation) -> Callable[..., Value]:
    """A name must be a built-in one's."""
    if callable(activation):
        return activation
    return next(function for function, name in ACTIVATION_NAMES.items() if name == activation)


def is_gated(activation: Callable[..., Value]) -> bool:
    modules = activation.modules() if hasattr(activation, "_backward_hooks") else ()  # type: ignore[attr-defined]
    if any(module._backward_hooks or module._backward_pre_hooks for module in modules):
        raise TypeError("matmul: 'activation' has a backward hook, which a fused call cannot run. Remove it.")
    try:
        count = required_count(inspect.signature(getattr(activation, "forward", activation)))
    except ValueError:  # Some built-in functions do not tell.
        return False
    if count > 2:
        raise TypeError(f"matmul: 'activation' needs {count} arguments, but must take (x) or (gate, up). Use gs.fuse.")
    return count == 2


def _text(function: Callable[..., Value], takes_two: bool) -> str:
    inputs = [_native.input(name) for name in (("gate", "up") if takes_two else ("x",))]
    return _native.Epilogue.build(inputs, [node_of(function(*map(Value, inputs)), "activation")], "activation").text


@functools.lru_cache(maxsize=256)
def _watched(kind: Hashable) -> Watched[str]:
    """One for each function's code, or class of other callables."""
    return Watched()


def formula_of(activation: Callable[..., Value]) -> str:
    """What it computes now, as epilogue text whose inputs are its arguments."""
    kind: Any = getattr(activation, "__code__", None) or type(activation)
    watched = _watched(kind)
    text = watched.get(lambda stand_in: _text(stand_in, is_gated(activation)), activation)
    return text or _text(activation, is_gated(activation))


def _identity(activation: Any) -> Hashable:
    return name_of(activation) or (
        (activation.func, *activation.args) if is_formula(activation) else (formula_of(activation),)
    )


def remembered(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, whose first argument is an activation, with a cache that goes by what that activation computes."""
    results: dict[Hashable, Result] = {}

    def call(activation: Any, *others: Any) -> Result:
        try:
            key = _identity(activation) if callable(activation) else activation, others
            result = results.get(key)
        except (TypeError, ValueError):  # `function` has better words for a bad activation or argument.
            return function(activation, *others)
        if result is None:
            if len(results) >= 1024:
                results.clear()
            result = results[key] = function(activation, *others)
        return result

    return call


def saved_type(activation: Callable[..., Value], dtype: str) -> str:
    """In which a layer of `dtype` keeps the activation's arguments for its backward pass."""
    if dtype != "bfloat16":
        return "float32"
    if is_formula(activation):
        return dtype  # The model's own layers would have rounded them so.
    parts = halves(Value(_native.acc())) if is_gated(activation) else (Value(_native.acc()),)
    epilogue = _native.Epilogue.build([], [node_of(activation(*parts), "activation")], "activation")
    found = _native.differentiate(epilogue, 2, 2, [], [True], [True], [False], gradient_type=dtype)
    return dtype if found.saved is None else found.saved_type
