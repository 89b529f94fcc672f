"""Turns a Python function into an epilogue, by calling it on traced values."""

import contextlib
import inspect
import re
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gemmsmith import _native
from gemmsmith._epilogue.value import QuantizedValue, Value, node_of, on_constant
from gemmsmith._epilogue.watched import Watched
from gemmsmith._frameworks import as_number, is_tensor
from gemmsmith._operands.protocol import Composite

STATIC_TYPES = (type(None), bool, str, np.bool_)
"""Arguments of these types reach the function as they are, with one trace per value."""

TRACED = object()
"""Stands for a tensor or a number in the description of a call."""

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_INPUT_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_RESERVED_NAMES = {"acc", "inputs", "return", "version", "inf", "nan", "True", "False"}


Packing: TypeAlias = tuple[str, tuple[int, int] | None, int, int, int | None, float | None]
"""Of one `quantize`: its format and block, its first output and their number, and the input or else the constant that
is its given scale."""


class Trace(NamedTuple):
    text: str
    count: int  # type: ignore[assignment]
    """Of the engine's outputs."""
    packings: tuple[Packing, ...]
    returns_tuple: bool
    defaults: tuple[Any, ...] = ()
    """The tensors and numbers that follow the caller's own as inputs."""

    @staticmethod
    def of(epilogue: _native.Epilogue, returns_tuple: bool, defaults: tuple[Any, ...] = ()) -> "Trace":
        return Trace(epilogue.text, epilogue.output_count, epilogue.packings, returns_tuple, defaults)


def positional_parameters(signature: inspect.Signature) -> list[inspect.Parameter]:
    return [parameter for parameter in signature.parameters.values() if parameter.kind in _POSITIONAL]


def required_count(signature: inspect.Signature) -> int:
    return sum(parameter.default is parameter.empty for parameter in positional_parameters(signature))


def traced_default(parameter: inspect.Parameter) -> Any:
    """The parameter's default if that is an input of the epilogue, a tensor or a number; or else None."""
    default = parameter.default
    is_input = is_tensor(default) or isinstance(default, Composite) or as_number(default) is not None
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


class Traces(NamedTuple):
    literal: Trace
    to_run: Trace
    """The same, but the numbers that have changed since the function was first traced are inputs, not constants."""


class Tracer:
    """Follows what a function computes in calls whose inputs are `given`: static values, and TRACED for the others."""

    def __init__(
        self, function: Callable[..., Any], signature: inspect.Signature, name: str, given: tuple[object, ...]
    ) -> None:
        parameters = positional_parameters(signature)[1:]
        try:
            signature.bind(None, *given)
        except TypeError as error:
            expected = ", ".join(["a", "b", *(parameter.name for parameter in parameters)])
            raise TypeError(f"{name}: {error}. Call it as {name}({expected}).") from None
        omitted = parameters[len(given) :]
        self._name = name
        self._arguments = [*given, *(None if traced_default(x) is None else TRACED for x in omitted)]
        self._names = [parameter.name for parameter in parameters] + [""] * (len(given) - len(parameters))
        self._defaults = tuple([x.default for x in omitted if traced_default(x) is not None])
        static = {index: x.default for index, x in enumerate(omitted, len(given)) if traced_default(x) is None}
        self._static_places, self._roots = list(static), (function, *static.values())
        self._watched: Watched[Traces] = Watched()
        self._latest: Traces | None = None
        self._numbers: list[float] = []
        self._varying: set[int] = set()

    def current(self) -> Traces:
        """A function whose reads cannot all be followed is traced again each time."""
        return self._watched.get(self._traces, *self._roots) or self._traces(*self._roots)

    def _traces(self, *roots: Any) -> Traces:
        literal, numbers = self._trace(roots, frozenset())
        latest = self._latest
        if latest and latest.literal[:4] == literal[:4]:
            return latest
        if len(numbers) == len(self._numbers):
            self._varying |= {i for i, (old, new) in enumerate(zip(self._numbers, numbers, strict=True)) if old != new}
        else:
            self._varying = set()
        to_run, self._numbers = literal, numbers
        if self._varying:
            with contextlib.suppress(ValueError):  # There may be no room for more inputs.
                to_run = self._trace(roots, self._varying)[0]
        latest = self._latest = Traces(literal, to_run)
        return latest

    def _trace(self, roots: Sequence[Any], varying: Set[int]) -> tuple[Trace, list[float]]:
        """Also gives the function's numbers, in the order of use. Those at the places `varying` become inputs."""
        function, *static = roots
        names = _input_names(self._names + [""] * len(varying))
        inputs = {i: _native.input(names[i]) for i, argument in enumerate(self._arguments) if argument is TRACED}
        arguments = dict(enumerate(self._arguments)) | dict(zip(self._static_places, static, strict=True))
        arguments |= {index: Value(node) for index, node in inputs.items()}
        numbers: list[float] = []
        variables: dict[int, _native.Node] = {}

        def intercept(number: float) -> _native.Node | None:
            place = len(numbers)
            numbers.append(number)
            if place in varying and number == number and not (isinstance(number, int) and abs(number) >= 2**63):
                variables[place] = _native.input(names[len(self._names) + len(variables)])
            return variables.get(place)

        token = on_constant.set(intercept)
        try:
            result = function(Value(_native.acc()), *arguments.values())
        finally:
            on_constant.reset(token)
        returns_tuple = isinstance(result, tuple | list)
        if result is None:
            raise TypeError(f"{self._name}: the function returned None, but must return a value or a tuple of values.")
        outputs = []
        for value in result if returns_tuple else [result]:
            outputs += value.nodes if isinstance(value, QuantizedValue) else [node_of(value, f"{self._name}'s result")]
        epilogue = _native.Epilogue([*inputs.values(), *variables.values()], outputs, self._name)
        defaults = (*self._defaults, *(numbers[place] for place in variables))
        return Trace.of(epilogue, returns_tuple, defaults), numbers
