"""Gives a model's own modules another `forward`, and takes it away again."""

import abc
import functools
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, Generic, TypeAlias

import torch

from gemmsmith._dispatch import Fp8, Precision
from gemmsmith._epilogue.sandbox import Sandbox
from gemmsmith._epilogue.watched import Result, Watched
from gemmsmith.torch._ops import modes

MARK = "_gemmsmith_linear"
"""On a linear layer under `swap_layers`: the settings of any LoRA layer that wraps it, now or later."""
_SWAPPERS = "dense_experts", "experts", "layers", "loss", "mlps", "routers", "shared_experts", "tables"
_MOST_FORMULAS = 4
_formulas: weakref.WeakKeyDictionary[torch.nn.Module, set[str]] = weakref.WeakKeyDictionary()
_choices: weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Any, list[Any]]] = weakref.WeakKeyDictionary()
"""By a checkpoint's frame, and then by module: one for each call in its forward pass."""
_replays: weakref.WeakKeyDictionary[Any, dict[Any, Iterator[Any]]] = weakref.WeakKeyDictionary()
"""By the hook of a recomputation: those that it has yet to take."""


Settings: TypeAlias = tuple[Precision | None, bool, int | None]
"""The `precision`, `batch_invariant` and `max_sms` of a module's products."""
_DEFAULT_SETTINGS: Settings = None, False, None


def multiplies(module: Any) -> bool:
    """Whether it is a compressed layer, has compressed stacks, or has transformers' interface of experts."""
    is_compressed = hasattr(type(module), "quantized") or "_gemmsmith_order" in vars(module)
    return is_compressed or hasattr(type(module), "_apply_gate")


def set_settings(module: Any, settings: Settings | None) -> None:
    vars(module).pop("_gemmsmith_settings", None)
    if settings not in (None, _DEFAULT_SETTINGS):
        vars(module)["_gemmsmith_settings"] = settings


def settings_of(module: Any) -> Settings:
    return module.__dict__.get("_gemmsmith_settings", _DEFAULT_SETTINGS)  # type: ignore[no-any-return]


def set_fp8(module: Any, fp8: Fp8 | None) -> None:
    vars(module).pop("_gemmsmith_fp8", None)
    if fp8 is not None:
        vars(module)["_gemmsmith_fp8"] = fp8


def fp8_of(module: Any) -> Fp8 | None:
    return module.__dict__.get("_gemmsmith_fp8")  # type: ignore[no-any-return]


def options_of(module: Any, x: torch.Tensor) -> dict[str, Any]:
    """The settings as keywords of a product with `x`."""
    precision, batch_invariant, max_sms = settings_of(module)
    return {"precision": modes.precision_for(precision, x), "batch_invariant": batch_invariant, "max_sms": max_sms}


def is_steady(module: torch.nn.Module, formula: str) -> bool:
    """False for the new formulas of a module that keeps changing one of its numbers, since each is a new kernel."""
    seen = _formulas.get(module) or _formulas.setdefault(module, set())
    if len(seen) < _MOST_FORMULAS:
        seen.add(formula)
    return formula in seen


@functools.cache
def _proofs(sandbox: Any, kind: type) -> Watched[Any]:
    return Watched(sandbox)


def traced(
    sandbox: Callable[[int], Sandbox], trace: Callable[..., Result], module: Any, *constants: Any
) -> Result | None:
    """`trace` of the module, its own `forward` and the constants, on stand-ins.

    The modules of a class share the results. Those are kept by `sandbox`, so each `trace` needs its own.
    """
    kind = own_class(module)
    return _proofs(sandbox, kind).get(trace, module, kind.forward, *constants)


def proven(prove: Callable[..., tuple[Any, ...]], module: torch.nn.Module, *constants: Any) -> tuple[Any, ...]:
    """`prove(module, *constants)`, which is () if it fails. Compiled code holds only while that stays the same."""
    if torch.compiler.is_dynamo_compiling():
        from gemmsmith.torch._ops import dynamo

        return dynamo.evaluate(prove, module, *constants, is_proof=True)  # type: ignore[no-any-return]
    return prove(module, *constants)


def _enclosed(hook: Any, maker: str, name: str) -> Any:
    """A variable of a saved-tensor hook, if that class of torch.utils.checkpoint made it."""
    if not getattr(hook, "__qualname__", "").startswith(maker) or name not in hook.__code__.co_freevars:
        return None
    return hook.__closure__[hook.__code__.co_freevars.index(name)].cell_contents


def as_in_forward(module: torch.nn.Module, choice: Any) -> Any:
    """`choice`, but that of the same call while a checkpoint computes it again, since it must save the same tensors."""
    hooks = None if torch.compiler.is_dynamo_compiling() else torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None:
        return choice
    if (frame := _enclosed(hooks[0], "_checkpoint_hook.", "frame")) is not None:
        _choices.setdefault(frame, weakref.WeakKeyDictionary()).setdefault(module, []).append(choice)
    elif (reference := _enclosed(hooks[0], "_recomputation_hook.", "target_frame_ref")) is not None:
        made = _choices.get(reference(), weakref.WeakKeyDictionary()).get(module, [])
        return next(_replays.setdefault(hooks[0], {}).setdefault(module, iter(made)), choice)
    return choice


def proof_of_call(
    prove: Callable[..., tuple[Any, ...]], module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Any, Any]:
    """For a module of one input: that, and the proof for its type, autocast's, its device, rank and width, or ()."""
    x: Any = arguments[0] if len(arguments) == 1 and not keywords else None
    found = (
        proven(prove, module, x.dtype, modes.autocast_type(x.device), x.device, x.dim(), x.shape[-1])
        if is_served(x)
        else ()
    )
    return x, as_in_forward(module, found)


def can_be_subclassed(kind: type, *harmless: type) -> bool:
    """Without the model's code noticing, as a registry of classes would."""
    known = (object, Generic, *harmless)
    watching = [base for base in kind.__mro__ if "__init_subclass__" in vars(base) and base not in known]
    return not watching and type(kind) in (type, abc.ABCMeta)


@functools.cache
def _subclass(original: Any, forward: Callable[..., Any]) -> type:
    """It has the original's name, by which wrapping policies and device maps know a module, and its signature."""

    @functools.wraps(original.forward)
    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return forward(self, *arguments, **keywords)

    # Dynamo limits how often it compiles one code object.
    call.__code__ = call.__code__.replace()  # type: ignore[attr-defined]

    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        return _blank, (original, forward), self.__getstate__()

    def for_script(self: Any) -> Any:
        twin = object.__new__(original)
        twin.__dict__ = self.__dict__
        return twin

    members = {"forward": call, "__reduce_ex__": reduce, "__prepare_scriptable__": for_script}
    own = {"_gemmsmith_class": original, "_gemmsmith_forward": staticmethod(forward)}
    return type(original.__name__, (original,), {**members, **own, "__module__": original.__module__})


def _blank(original: type, forward: Callable[..., Any]) -> Any:
    return object.__new__(_subclass(original, forward))


def has_forward(module: Any, forward: Callable[..., Any]) -> bool:
    return getattr(type(module), "_gemmsmith_forward", None) is forward


def is_served(x: Any) -> bool:
    if type(x) is not torch.Tensor or not modes.is_plain(x) or x.dim() == 0 or not modes.is_served(x.device):
        return False
    is_watched = modes.is_exporting() or (not torch.compiler.is_dynamo_compiling() and modes.is_traced())
    return not (is_watched or modes.is_transformed())


def has_hooks(module: Any) -> bool:
    """Of its own."""
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def is_swapped(module: Any) -> bool:
    """By `swap_mlps` or `swap_layers`."""
    home = getattr(getattr(type(module), "_gemmsmith_forward", None), "__module__", None)
    return str(home).removeprefix("gemmsmith.hf._") in _SWAPPERS


def own_class(module: Any) -> Any:
    return getattr(type(module), "_gemmsmith_class", type(module))


def class_before_swap(module: Any) -> Any:
    """`own_class`, unless another class has been put on top since."""
    return vars(type(module)).get("_gemmsmith_class", type(module))


def set_forward(module: Any, forward: Callable[..., Any]) -> None:
    """By its class, so that copies and `DataParallel`'s replicas call it on themselves."""
    if not has_forward(module, forward):
        module.__class__ = _subclass(module.__class__, forward)


def _original(kind: Any) -> Any:
    """FSDP2 and parametrizations put a class of their own on top of ours."""
    if "_gemmsmith_class" in vars(kind):
        return kind._gemmsmith_class
    if not hasattr(kind, "_gemmsmith_class"):
        return kind
    members = dict(vars(kind))
    # transformers gives each subclass of a decoder layer a wrapper of the forward that it inherits, which was ours.
    if getattr(members.get("forward"), "__wrapped__", None) is super(kind, kind).forward:
        del members["forward"]
    return type(kind.__name__, tuple(map(_original, kind.__bases__)), members)


def reset_forward(module: Any) -> None:
    ours = type(module).forward
    module.__class__ = _original(type(module))
    for name, value in list(vars(module).items()):  # Wrappers such as accelerate's keep the bound method.
        if isinstance(value, MethodType) and value.__func__ is ours:
            vars(module)[name] = MethodType(type(module).forward, module)
