"""Runs a decoder layer's own code on symbols, in a sandbox, to find the steps that it takes.

A module that it calls becomes one step, with a meaning if it is proven to be a linear layer, a norm or an MLP. Only
attention is looked into. The cache, the attention function and any other module are called as they are.
"""

import dis
import functools
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, modeling_layers
from transformers.utils import deprecation, output_capturing

from gemmsmith._epilogue.sandbox import MODULE_HOOKS, StandIn, Unfit, known
from gemmsmith.hf import _mlps, _modules
from gemmsmith.hf._compressed import CompressedLinear
from gemmsmith.hf._linears import Layer
from gemmsmith.hf._patterns import NORMS
from gemmsmith.hf._recorder import Product, Recorder, is_from, is_genuine
from gemmsmith.hf._symbols import METHODS, Place, Step, Symbol
from gemmsmith.torch._ops import modes

SPLAT = "**"
"""The keyword that stands for all the entries of a dict that another's code has had, and may have changed."""
_FUNCTIONS = {id(x): f"torch.{x.__name__}" for x in (torch.cat, torch.chunk, torch.rsqrt) if is_genuine(x)}
_LAYERS = {id(x) for x in (F.linear, F.dropout, CompressedLinear.forward)}
_CONSTANTS = (type(None), type(...), bool, int, float, str, torch.dtype)


class Linear(NamedTuple):
    layer: Layer
    shape: tuple[int, ...]


class Norm(NamedTuple):
    weight: Place
    epsilon: float
    adds_one: bool
    width: int
    keeps_type: bool
    """Whether its result has its input's type even beside a wider weight."""


class Mlp(NamedTuple):
    path: tuple[str, ...]
    block: _mlps.Block


def captures(module: torch.nn.Module) -> tuple[str, ...] | None:
    """The outputs that transformers' own hooks on it collect, or None if it has any other hook."""
    hooks = module._forward_hooks.values()
    if not all(is_from(hook, output_capturing, "output_capturing_hook") for hook in hooks):
        return None
    cells: Any = [(x.__code__.co_freevars, x.__closure__) for x in hooks]
    return tuple([closure[names.index("key")].cell_contents for names, closure in cells])


@functools.cache
def _one_of_equals(device: Any) -> Any:
    """Each tensor gives a new object for its device, and reads with different constants are not shared among layers."""
    return device


def _is_kernelized(module: Any) -> bool:
    """Whether a function that it calls has been given another `forward`, or a hook, for this module alone."""
    return any("forward" in vars(x) or _modules.has_hooks(x) for x in module._kernel_funcs.values())


@functools.cache
def _tested_parameters(code: CodeType) -> frozenset[str] | None:
    """Those that it compares by `is`, which a symbol cannot notice. None if it so compares something it computed."""
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    assigned = {name for x in steps if x.opname.startswith("STORE_") for name in _names(x)}
    tested: set[str] = set()
    for index, step in enumerate(steps):
        if step.opname != "IS_OP" and not (step.opname.startswith("POP_JUMP") and step.opname.endswith("NONE")):
            continue
        subject = steps[index - 1 - (step.opname == "IS_OP")]
        if step.is_jump_target or (step.opname == "IS_OP" and steps[index - 1].opname != "LOAD_CONST"):
            return None
        if subject.opname.startswith("LOAD_FAST") and _names(subject)[-1] not in assigned:
            tested.add(_names(subject)[-1])
        elif subject.opname not in ("LOAD_ATTR", "LOAD_GLOBAL"):
            return None
    inner = [_tested_parameters(x) for x in code.co_consts if isinstance(x, CodeType)]
    return frozenset(tested) if all(x == frozenset() for x in inner) else None


def _names(instruction: dis.Instruction) -> tuple[Any, ...]:
    return instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)


def _is_only_passed_on(table: dict[str, Any]) -> bool:
    """Whether the model's code that is running does nothing more with the dict than pass it as keywords."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if not frame.f_builtins]
    return bool(frames) and all(_passes_on(frame, table) for frame in frames)


def _passes_on(frame: FrameType, table: dict[str, Any]) -> bool:
    names = {name for name, value in frame.f_locals.items() if value is table}
    later = [x for x in dis.get_instructions(frame.f_code) if x.offset > frame.f_lasti]
    return names.isdisjoint(frame.f_code.co_cellvars) and all(
        after.opname == "DICT_MERGE"
        for step, after in itertools.pairwise(later)
        if "LOAD_FAST" in step.opname and not names.isdisjoint(_names(step))
    )


class Tracer(Recorder):
    def __init__(self, root_count: int) -> None:
        super().__init__(root_count)
        self.trace: list[Step] = []
        self.reasons: dict[str, str] = {}
        """By the name of each module that has no meaning: why."""
        self._globals: dict[int, Place] = {}
        self._input: Step | None = None
        self._attends = False

    def begin(self, dtype: torch.dtype, autocast: Any, device: Any, width: int, captured: str) -> None:
        """Of the layer's input, which has three axes. `captured` names the outputs that transformers collects."""
        self._dtype, self._autocast, self._device, self._width = dtype, autocast, device, width
        self._captured, self.is_autocast = captured, autocast is not None

    def argument(self, key: int | str) -> Symbol:
        symbol = self.add("argument", (key,))
        self._input = self._input or symbol._source
        return symbol

    def attempt(self, run: Callable[[], Any]) -> tuple[Any, str | None]:
        """Its result, or else why it has none. Its reads stay in either case."""
        try:
            result, reason = run(), None
        except Exception as error:  # The real code then runs, and raises any error of its own.
            result, reason = None, str(error) if isinstance(error, Unfit) else "its code could not be followed"
        reason, self.refusal = self.refusal or reason, None
        return result, reason

    def add(self, name: str, operands: Any, keywords: Any = None, *, is_pure: bool = True) -> Symbol:
        entries = {key: self.source_of(x) for key, x in (keywords or {}).items()}
        if not all(key == SPLAT or key.isidentifier() for key in entries):
            self.refuse("it has a keyword that is no name")
        if not is_pure and any(type(x) is list for x in (*operands, *entries.values())):
            self.refuse("it passes a list to code that may change it")
        self.trace.append(Step(name, self.source_of(operands), entries, is_pure))
        return Symbol(self, self.trace[-1])

    def source_of(self, value: Any) -> Any:
        kind = type(value)
        if kind is Symbol:
            return value._source
        if kind is tuple or kind is list:
            return kind(map(self.source_of, value))
        if kind is slice:
            return slice(*map(self.source_of, (value.start, value.stop, value.step)))
        if kind is dict and _is_only_passed_on(value):
            shared = self.add("dict", (), value)
            value.clear()
            value[SPLAT] = shared
            return shared._source
        if kind is StandIn and (path := known(value).path) is not None:
            return Place(path)
        if kind is StandIn and id(value) in self._globals:
            return self._globals[id(value)]
        return value if kind in _CONSTANTS else self.refuse("it passes on an object that cannot be found again")

    def shape_of(self, symbol: Symbol) -> Any:
        step = symbol._source
        if type(step) is Step and type(step.meaning) is Norm and step.meaning.width == self._width:
            step = step.operands[1]
        if step is not self._input:
            return self.add("attribute", (symbol, "shape"))
        shape = self.add("attribute", (Symbol(self, step), "shape"))
        return shape[0], shape[1], self._width

    def replacement(self, function: Any, is_root: bool) -> Any:
        if id(function) in _FUNCTIONS:
            return lambda *given, **keywords: self.add(_FUNCTIONS[id(function)], given, keywords)
        if function is hasattr or function is getattr:
            return functools.partial(self._look_up, function)
        if id(function) in _LAYERS:
            return super().replacement(function, is_root)
        is_ours = str(getattr(function, "__module__", "")).startswith("gemmsmith")
        return None if is_ours else super(Recorder, self).replacement(function, is_root)

    def _look_up(self, function: Any, owner: Any, *others: Any) -> Any:
        if type(owner) is Symbol:
            self.refuse("it asks what attributes a value has")
        return function(owner, *others)

    def is_instance(self, value: Any, kinds: Any) -> bool:
        if type(value) is Symbol or (type(value) is tuple and any(type(x) is Symbol for x in value)):
            self.refuse("it asks for the class of a value")
        return super().is_instance(value, kinds)

    def attribute(self, owner: StandIn, name: str) -> Any:
        if name in METHODS and isinstance(known(owner).value, torch.Tensor):
            return getattr(Symbol(self, self.source_of(owner)), name)
        if name == "get_interface" and isinstance(known(owner).value, AttentionInterface):
            self._attends = True
            return lambda *given: functools.partial(self._call_unknown, self._call_unknown(owner, *given, method=name))
        return super().attribute(owner, name)

    def _call_unknown(self, callee: Any, /, *given: Any, method: str = "", **keywords: Any) -> Symbol:
        return self.add(f".{method}" if method else "call", (callee, *given), keywords, is_pure=False)

    def _global(self, function: Any, variable: str, name: str) -> Any:
        value, home = super()._global(function, variable, name), function.__globals__.get("__name__")
        if type(value) is StandIn and getattr(sys.modules.get(home), "__dict__", None) is function.__globals__:
            self._globals[id(value)] = Place((name,), home)
        return value

    def _product(self, x: Any, product: Product) -> Any:
        paths = [known(tensor).path for tensor in product[1:3] if tensor is not None]
        if len(product.shape) != 2 or None in paths:
            self.refuse("its weight is no matrix among its attributes")
        if self._device is not None and not _mlps.can_multiply(self, product, self._dtype, self._device):
            self.refuse("its weight is no plain tensor of the input's type and device")
        result = self.add("linear", (x,))
        result._source.meaning = Linear(product.layer(), product.shape)
        return result

    def _dropout(self, x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return x if 0 <= p <= 1 and (p == 0 or not training) else self.refuse("it is a dropout")

    def _require_no_hooks(self, module: Any, variable: str, kinds: tuple[str, ...] = MODULE_HOOKS) -> None:
        """transformers' own hooks stay on a module for good, and do nothing in a call that does not ask for them."""
        if module._forward_hooks:
            keys, kinds = captures(module), tuple(x for x in kinds if x != "_forward_hooks")
            self.reads.names.add("<module>")
            self.reads.depend_on(f"{self.reads.constant(captures)}({variable})", keys)
            if keys is None or any(self._captured == "*" or x in self._captured for x in keys):
                self.refuse(f"its {type(module).__name__} has a hook")
        super()._require_no_hooks(module, variable, kinds)

    def call(self, callee: StandIn, /, *arguments: Any, **keywords: Any) -> Any:
        value, variable, path = known(callee)
        if isinstance(value, torch.nn.Module) and path:
            return self._module(callee, arguments, keywords)
        if SPLAT in keywords and type(value) is not MethodType:
            self.refuse("it passes on keywords that another's code may have changed")
        if type(value) is not FunctionType:
            return super().call(callee, *arguments, **keywords)
        if (inner := self._unwrapped(value, variable, arguments, keywords)) is not None:
            return inner(*arguments, **keywords)
        enclosed, tested = self._enclosed(value, variable), _tested_parameters(value.__code__)
        given = inspect.signature(enclosed).bind(*arguments, **keywords).arguments if tested else {}
        symbols = [x._source for name, x in given.items() if name in (tested or ()) and type(x) is Symbol]
        if tested is None or any(getattr(x, "name", None) != "argument" for x in symbols):
            self.refuse(f"{value.__name__} asks whether a result is None")
        return enclosed(*arguments, **keywords)

    def _unwrapped(self, function: FunctionType, variable: str, arguments: Any, keywords: dict[str, Any]) -> Any:
        """What a decorator of transformers or of its package `kernels` calls, where that is all that it does."""
        cell = functools.partial(self.cell, function, variable)
        if is_from(function, modeling_layers, "forward_with_checkpointing") and not self._is_inside():
            return cell("forward")  # Only the outermost of these checkpoints, which is that of the swapped class.
        if is_from(function, deprecation, "wrapped_func"):
            return cell("func") if cell("old_name") not in keywords else self.refuse("it gets a deprecated keyword")
        kernels = sys.modules.get(function.__globals__.get("__name__", ""))
        if not getattr(kernels, "__name__", "").startswith("kernels."):
            return None
        if is_from(function, kernels, "new_forward") and "orig_forward" in function.__code__.co_freevars:
            owner = known(arguments[0])
            self.reads.names.update(("forward", "<module>"))
            self.reads.depend_on(
                f"{self.reads.constant(_is_kernelized)}({owner.variable})", _is_kernelized(owner.value)
            )
            return self.refuse("it has kernels from the hub") if _is_kernelized(owner.value) else cell("orig_forward")
        if is_from(function, kernels, "forward") and function.__qualname__.startswith("_create_func_module."):
            return lambda _, *given, **named: cell("func")(*given, **named)
        return None

    def _is_inside(self) -> bool:
        return any(step.name != "argument" for step in self.trace)

    def _module(self, module: StandIn, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        start, outer, reasons = len(self.trace), self._attends, dict(self.reasons)
        x = arguments[0] if len(arguments) == 1 and not keywords and type(arguments[0]) is Symbol else None
        self._attends, meaning = False, None
        if x is not None and _mlps.is_swapped(known(module).value):
            result, (meaning, reason) = None, self.attempt(lambda: self._mlp(module))
        else:
            result, reason = self.attempt(lambda: super(Tracer, self).call(module, *arguments, **keywords))
        attends, self._attends, steps = self._attends, outer, self.trace[start:]
        if reason is None and attends and all(step.name != "linear" for step in steps):
            return result
        del self.trace[start:]
        if reason is None and x is not None and type(result) is Symbol and all(step.is_pure for step in steps):
            if result is x:
                return x
            meaning, reason = self.attempt(lambda: self.meaning_of(module, x._source, result._source))
        called = self.add("call", (module, *arguments), keywords, is_pure=meaning is not None)
        called._source.meaning, self.reasons = meaning, reasons
        if meaning is None:
            self.reasons[".".join(known(module).path or ())] = reason or "it is no linear layer, RMSNorm or MLP"
        return called

    def _mlp(self, module: StandIn) -> Mlp:
        value, variable, path = known(module)
        self._require_no_hooks(value, variable)
        if self.has(module, "forward") or "_gemmsmith_class" not in vars(type(value)):
            self.refuse("its forward has been replaced")
        constants = self._dtype, self._autocast, _one_of_equals(self._device)
        block = _mlps.prove(value, *constants)
        given = ", ".join([variable, *map(self.reads.constant, constants)])
        self.reads.depend_on(f"{self.reads.constant(_mlps.prove)}({given})", block)
        if not block or block[4] or block[2] != self._width or _mlps.width_of(value, block) != self._width:
            self.refuse(
                "it is not provably a plain MLP now, as with a hook, dropout or an adapter that is not plain LoRA"
            )
        for own in [x for layer in block[3] for x in layer[1:3] if x]:  # A program relies on where these are kept.
            functools.reduce(getattr, own, module)
        return Mlp(path or (), block)

    def meaning_of(self, module: StandIn, x: Step, result: Any) -> Linear | Norm | None:
        if type(result) is Step and result.name == "linear" and result.operands[0] is x:
            return result.meaning  # type: ignore[no-any-return]
        for found, adds_one, keeps_type in self._norms(x, result):
            weight: Any = module
            for name in found["weight"].path[len(known(module).path or ()) :]:
                weight = getattr(weight, name)
            if self.source_of(weight) != found["weight"]:
                return None
            shape, dtype, device = (self.fact(weight, name) for name in ("shape", "dtype", "device"))
            is_near = self._device is None or (dtype, device) == (self._dtype, self._device)
            if len(shape) != 1 or not is_near or not (self._device is None or modes.is_plain(known(weight).value)):
                self.refuse("its weight is no plain vector of the input's type and device")
            return Norm(found["weight"], found["epsilon"], adds_one, shape[0], keeps_type)
        return None

    @staticmethod
    def _norms(x: Step, result: Any) -> Iterator[tuple[dict[str, Any], bool, bool]]:
        for pattern, adds_one, keeps_type in NORMS:
            found, _ = pattern.match(result) or ({}, None)
            if found.get("x") is x and type(found["epsilon"]) is float and type(found["weight"]) is Place:
                yield found, adds_one, keeps_type
