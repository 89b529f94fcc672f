"""Learns a model's own activation by watching what its code does to small tensors.

The result is a formula: JSON text with a list of steps, each an operator and its arguments, in which `[i]` stands for
value i. The first values are the activation's arguments. Being text, it is a constant to torch.compile, can be pickled
with its module, and is equal for equal layers, which therefore share their epilogues.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import gemmsmith as gs
from gemmsmith._torch.aten_functions import COMPARISONS, LOGIC, REAL, aten, bound_arguments
from gemmsmith._value import Value, apply

_OPERATORS: dict[Any, Callable[..., Any]] = {
    **REAL,
    **COMPARISONS,
    **LOGIC,
    aten.sigmoid.default: lambda x: apply("activation_sigmoid", x),
    aten.silu.default: gs.silu,
    aten.gelu.default: lambda x, approximate: gs.gelu_tanh(x) if approximate == "tanh" else gs.gelu(x),
    aten.leaky_relu.default: lambda x, slope: gs.where(x > 0, x, x * slope),
    aten.rsub.Scalar: lambda x, other, alpha: other - alpha * x,
    aten.pow.Tensor_Scalar: lambda x, exponent: x**exponent,
    aten.where.self: gs.where,
}
_BY_NAME = {str(target): function for target, function in _OPERATORS.items()}
_SPLITS = (aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default)
_UNCHANGED = (aten._to_copy.default, aten.clone.default, aten.alias.default)


class Unfit(Exception):
    """Says why the code is no pointwise function of its arguments."""


class Recorder(TorchDispatchMode):
    """Follows the tensors that `argument` makes. A single one may be split into a gate and an up."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype = dtype
        self._arguments: list[torch.Tensor] = []
        self._steps: list[tuple[str, list[Any]]] = []
        # By id: the tensor, which keeps the id its own, and "whole", "gate", "up" or the index of a step.
        self._known: dict[int, tuple[torch.Tensor, str | int]] = {}
        self.layout: str | None = None
        """How the single argument was split, if it was."""

    def blank(self, *shape: int) -> torch.Tensor:
        """A tensor that no step may read."""
        with _disable_current_modes():
            return torch.zeros(shape, dtype=self._dtype, device="cpu")

    def argument(self, *shape: int) -> torch.Tensor:
        tensor = self.blank(*shape).requires_grad_()
        self._arguments.append(tensor)
        self._known[id(tensor)] = tensor, "whole" if len(self._arguments) == 1 else "up"
        return tensor

    def _source(self, tensor: torch.Tensor) -> str | int:
        if id(tensor) not in self._known:
            raise Unfit("it reads a tensor beside the product")
        return self._known[id(tensor)][1]

    def _split(self, part: torch.Tensor) -> None:
        whole = self._arguments[0]
        half, step, start = whole.shape[-1] // 2, part.stride(-1), part.storage_offset()
        places = {(1, 0): "gate", (1, half): "up", (2, 0): "gate", (2, 1): "up"}
        layout = "halves" if step == 1 else "pairs"
        is_half = part.shape == (*whole.shape[:-1], half) and whole.shape[-1] == 2 * half and (step, start) in places
        if not is_half or self.layout not in (None, layout):
            raise Unfit("it splits the product other than into halves or pairs")
        self.layout = layout
        self._known[id(part)] = part, places[step, int(start)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.detach.default:  # Autograd saves results so. No step may read one.
            return func(*args)
        if not torch.is_grad_enabled():
            raise Unfit("it has a derivative of its own, or steps with none")
        given = list(bound_arguments(func, args, kwargs or {}).values())
        sources = [self._source(x) for x in given if isinstance(x, torch.Tensor)]
        if func not in _OPERATORS and func not in (*_SPLITS, *_UNCHANGED):
            raise Unfit(f"{func} is no step of an epilogue")
        result = func(*args, **(kwargs or {}))
        if func in _OPERATORS:
            self._known[id(result)] = result, len(self._steps)
            self._steps.append((str(func), [[self._source(x)] if isinstance(x, torch.Tensor) else x for x in given]))
        elif func in _UNCHANGED:
            if not (given[0].is_floating_point() and result.is_floating_point() and result.itemsize > 1):
                raise Unfit(f"it converts to {result.dtype}")
            self._known[id(result)] = result, sources[0]
        elif isinstance(result, torch.Tensor) and result.shape == given[0].shape:
            self._known[id(result)] = result, sources[0]
        elif given[0] is self._arguments[0] and len(self._arguments) == 1:
            for part in [result] if isinstance(result, torch.Tensor) else result:
                self._split(part)
        else:
            raise Unfit("it splits a value other than the product")
        return result

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Whatever modes the caller is in, it sees the operators that plain eager mode would run."""
        with (
            _disable_current_modes(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: self.blank()),
            self,
        ):
            yield

    def formula(self, result: torch.Tensor) -> tuple[str, bool]:
        """That of `result`, and whether it is a function of (gate, up)."""
        is_gated = self.layout is not None or len(self._arguments) == 2
        places = {"gate": 0, "up": 1} if self.layout else {"whole": 0, "up": 1}

        def renumbered(source: str | int) -> list[int]:
            if source == "whole" and self.layout:
                raise Unfit("it reads the product both whole and split")
            return [places[source] if isinstance(source, str) else source + 1 + is_gated]

        steps = [[name, *(renumbered(*x) if isinstance(x, list) else x for x in rest)] for name, rest in self._steps]
        text = json.dumps([steps, renumbered(self._source(result))])
        # What the engine refuses, such as a clamp of no bounds, shows here and not in a call.
        gs.fuse(lambda acc: _replayed(text, *[acc] * (1 + is_gated))).text()
        return text, is_gated


def _replayed(formula: str, *arguments: Value) -> Value:
    steps, (result,) = json.loads(formula)
    values = list(arguments)
    for name, *operands in steps:
        values.append(_BY_NAME[name](*(values[x[0]] if isinstance(x, list) else x for x in operands)))
    return values[result]  # type: ignore[no-any-return]


def _plain(formula: str, x: Value) -> Value:
    return _replayed(formula, x)


def _gated(formula: str, gate: Value, up: Value) -> Value:
    return _replayed(formula, gate, up)


def _activation(formula: str, is_gated: bool) -> Callable[..., Value]:
    return functools.partial(_gated if is_gated else _plain, formula)


_shared_activation = functools.lru_cache(maxsize=256)(_activation)


def activation_of(formula: str, is_gated: bool) -> Callable[..., Value]:
    """One function for each formula, since calls keep their epilogues by its identity."""
    return (_activation if torch.compiler.is_dynamo_compiling() else _shared_activation)(formula, is_gated)
