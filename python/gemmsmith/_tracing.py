"""Turns a Python function into an epilogue, by calling it on traced values."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmsmith import _native
from gemmsmith._frameworks import as_number, is_tensor
from gemmsmith._per_group import PerGroup
from gemmsmith._quantized import Quantized
from gemmsmith._quantized_outputs import Packing
from gemmsmith._value import QuantizedValue, Value, node_of

STATIC_TYPES = (type(None), bool, str, np.bool_)
"""Arguments of these types reach the function as they are, with one trace per value."""

TRACED = object()
"""Stands for a tensor or a number in the description of a call."""

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_INPUT_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_RESERVED_NAMES = {"acc", "inputs", "return", "version", "inf", "nan", "True", "False"}


class Trace(NamedTuple):
    epilogue: _native.Epilogue
    returns_tuple: bool
    defaults: tuple[Any, ...] = ()
    """The tensors and numbers that follow the caller's own as inputs."""
    packings: tuple[Packing, ...] = ()


def positional_parameters(signature: inspect.Signature) -> list[inspect.Parameter]:
    return [parameter for parameter in signature.parameters.values() if parameter.kind in _POSITIONAL]


def required_count(signature: inspect.Signature) -> int:
    return sum(parameter.default is parameter.empty for parameter in positional_parameters(signature))


def traced_default(parameter: inspect.Parameter) -> Any:
    """The parameter's default if that is an input of the epilogue, a tensor or a number; or else None."""
    default = parameter.default
    is_input = is_tensor(default) or isinstance(default, PerGroup | Quantized) or as_number(default) is not None
    return default if is_input else None


def _input_names(wanted: Sequence[str]) -> list[str]:
    """The parameters' own names where the engine takes them, and fresh ones elsewhere."""
    names = []
    for index, name in enumerate(wanted):
        if not _INPUT_NAME.fullmatch(name) or name in _RESERVED_NAMES:
            name = f"input{index}"
            while name in wanted:
                name += "_"
        names.append(name)
    return names


def trace(function: Callable[..., Any], signature: inspect.Signature, name: str, given: tuple[object, ...]) -> Trace:
    """Traces `function` for a call whose inputs are `given`: static values, and TRACED for the others."""
    parameters = positional_parameters(signature)[1:]
    try:
        signature.bind(None, *given)
    except TypeError as error:
        expected = ", ".join(["a", "b", *(parameter.name for parameter in parameters)])
        raise TypeError(f"{name}: {error}. Call it as {name}({expected}).") from None

    arguments, defaults = list(given), []
    for parameter in parameters[len(given) :]:
        if traced_default(parameter) is not None:
            defaults.append(parameter.default)
            arguments.append(TRACED)
        else:
            arguments.append(parameter.default)

    names = _input_names([parameter.name for parameter in parameters] + [""] * (len(given) - len(parameters)))
    inputs = {i: _native.input(names[i]) for i, argument in enumerate(arguments) if argument is TRACED}
    result = function(Value(_native.acc()), *(Value(inputs[i]) if i in inputs else x for i, x in enumerate(arguments)))

    returns_tuple = isinstance(result, tuple | list)
    if result is None:
        raise TypeError(f"{name}: the function returned None, but must return a value or a tuple of values.")
    outputs = []
    for value in result if returns_tuple else [result]:
        outputs += value.nodes if isinstance(value, QuantizedValue) else [node_of(value, f"{name}'s result")]
    epilogue = _native.Epilogue.build(list(inputs.values()), outputs, name)
    return Trace(epilogue, returns_tuple, tuple(defaults), epilogue.packings)
