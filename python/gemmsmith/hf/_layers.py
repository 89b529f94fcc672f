"""`swap_layers`: in each call, a decoder layer runs the steps that its own code is proven to take, with some fused."""

import inspect
import weakref
from types import FunctionType
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils.output_capturing import _active_collector

from gemmsmith._dispatch import Fp8, Precision, check_flag, fp8_field
from gemmsmith._epilogue.sandbox import known, sandbox_of
from gemmsmith.hf import (
    _dense_experts,
    _experts,
    _fusions,
    _lora,
    _loss,
    _mlps,
    _modules,
    _routers,
    _shared_experts,
    _tables,
)
from gemmsmith.hf._programs import FUNCTIONS, function_of
from gemmsmith.hf._symbols import Step
from gemmsmith.hf._tracer import Norm, Tracer
from gemmsmith.torch._ops import modes

_CONSTANTS = {"None": None, "True": True, "False": False}
_PARTS: dict[str, Any] = {"rope_tables": _tables, "route": _routers, "moe": _dense_experts, "shared": _shared_experts}
"""By its label in a report: each kind of module that is proven by itself."""
_MOST_STATES = 64
"""Each costs a trace and a function, so a layer with a counter or an annealed number runs its own code after these."""
_states: weakref.WeakKeyDictionary[torch.nn.Module, set[int]] = weakref.WeakKeyDictionary()


class LayerReport(NamedTuple):
    """What `explain_layers` says of one decoder layer, final norm, rotary embedding, router or head."""

    fused: tuple[tuple[str, ...], ...]
    """For each native call, what it computes: the names of modules, or of steps such as "rope" and "residual"."""
    unfused: dict[str, str]
    """By the name of each module that is called as it is: why. The layer's own name is ""."""


class _Proof(NamedTuple):
    function: str = ""
    """Among `FUNCTIONS`, or empty if nothing is fused."""
    fused: tuple[tuple[str, ...], ...] = ()
    unfused: tuple[tuple[str, str], ...] = ()


def _label(step: Step, fusion: _fusions.Fusion) -> str | None:
    if step.meaning is not None:
        return ".".join(step.operands[0].path)
    if fusion.function in ("norm_heads", "norm_linear"):
        return "rope" if step.name != "same" and step is fusion.results[1] else None
    return "residual"


def _trace(module: Any, forward: Any, signature: str, dtype: Any, autocast: Any, *others: Any) -> _Proof:
    """Takes stand-ins. `others` are the input's device and width, and the outputs that are collected."""
    tracer = sandbox_of(module)
    assert isinstance(tracer, Tracer)
    tracer.begin(dtype, autocast, *others)
    if autocast is not None and dtype not in (autocast, torch.float32):
        return _Proof(unfused=(("", "its input has another 16-bit type than autocast"),))

    def run() -> Any:
        given: dict[Any, Any] = {}
        for name, kind in (entry.split("=") for entry in signature.split(",")):
            key = name or len(given)
            given[key] = _CONSTANTS[kind] if kind else tracer.argument(key)
        keywords = {key: x for key, x in given.items() if type(key) is str}
        return tracer.source_of(forward(module, *[x for key, x in given.items() if key not in keywords], **keywords))

    result, reason = tracer.attempt(run)
    _states.setdefault(known(module).value, set()).add(hash(tuple(tracer.reads.scalars)))
    if reason is None and any(step.name == "linear" for step in tracer.trace):
        reason = "it multiplies by a weight of its own"
    if reason is not None:
        return _Proof(unfused=(("", reason),))
    if sum(step.name == "argument" for step in tracer.trace) == 1 and all(step.is_pure for step in tracer.trace):
        norm, _ = tracer.attempt(lambda: tracer.meaning_of(module, tracer.trace[0], result))
        if isinstance(norm, Norm):
            return _Proof(
                function_of(known(module).value, _fusions.as_one_norm(tracer.trace, result, norm), result), (("norm",),)
            )
    program = _fusions.fused(tracer.trace, result)
    groups = [entry for entry in program if not isinstance(entry, Step)]
    fused = tuple(tuple(filter(None, (_label(x, fusion) for x in steps))) for fusion, steps in groups)
    return _Proof(
        function_of(known(module).value, program, result) if groups else "", fused, tuple(tracer.reasons.items())
    )


def _proof(module: Any, *constants: Any) -> _Proof:
    if len(_states.get(module, ())) >= _MOST_STATES:
        return _Proof(unfused=(("", "what it reads keeps changing"),))
    return _modules.traced(Tracer, _trace, module, *constants) or _Proof(unfused=(("", "it reads too much"),))


def _prove(module: Any, *constants: Any) -> tuple[str, ...]:
    function = _proof(module, *constants).function
    return (function,) if function else ()


def _kind(value: Any) -> str:
    return "None" if value is None else "True" if value is True else "False" if value is False else ""


def _captured() -> str:
    """The outputs that transformers is collecting, or "*" where Dynamo cannot know."""
    if torch.compiler.is_dynamo_compiling() and not _active_collector.compiling:
        return "*"
    return ",".join(_active_collector.get() or ())


def _forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
    x: Any = arguments[0] if arguments else None
    found, autocast = (), None
    if _modules.is_served(x) and x.dim() == 3 and all(name.isidentifier() for name in keywords):
        entries = ["=" + _kind(y) for y in arguments] + [name + "=" + _kind(y) for name, y in keywords.items()]
        autocast = modes.autocast_type(x.device)
        found = _modules.proven(_prove, module, ",".join(entries), x.dtype, autocast, x.device, x.shape[2], _captured())
    found = _modules.as_in_forward(module, found)
    if not found:
        return _modules.own_class(module).forward(module, *arguments, **keywords)
    precision, batch_invariant, max_sms = _modules.settings_of(module)
    options = modes.precision_for(precision, x), batch_invariant, max_sms
    context = x, autocast or x.dtype, options, module, _modules.fp8_of(module)
    return getattr(FUNCTIONS, found[0])(module, context, arguments, keywords)


def _usual_proof(module: torch.nn.Module, is_placed: bool) -> _Proof:
    """For a call as a model makes it, with an input like the layer's own weights. Those may yet change unless
    it `is_placed`."""
    vectors = [x for x in module.parameters() if x.is_floating_point() and x.dim() == 1]
    own = [x.weight for x in (module, *module.children()) if any(getattr(x, "weight", None) is y for y in vectors)]
    like: Any = next(iter(own), None)
    if like is None:
        return _Proof(unfused=(("", "it has no norm of its own"),))
    has_tables = "position_embeddings" in inspect.signature(module.forward).parameters
    signature = "=,position_embeddings=" if has_tables else "="
    device = like.device if is_placed else None
    return _proof(module, signature, like.dtype, modes.autocast_type(like.device), device, len(like), "")


def _is_gathered(module: torch.nn.Module) -> bool:
    """Whether FSDP2 gives it other weights in a call than it has between calls."""
    return hasattr(type(module), "unshard")


def _final_norms(owner: torch.nn.Module) -> list[torch.nn.Module]:
    """Its children that are RMSNorms, if it has a list of decoder layers."""
    lists = [x for x in owner.children() if isinstance(x, torch.nn.ModuleList)]
    if not any(isinstance(layer, GradientCheckpointingLayer) for layers in lists for layer in layers):
        return []
    leaves = [x for x in owner.children() if _can_be_swapped(x) and not x._modules]
    return [x for x in leaves if _usual_proof(x, is_placed=False).function]


def _can_be_swapped(module: torch.nn.Module) -> bool:
    has_plain_forward = type(inspect.getattr_static(module, "forward")) is FunctionType
    is_free = "forward" not in vars(module) and not hasattr(type(module), "_gemmsmith_class")
    harmless = GradientCheckpointingLayer, PreTrainedModel
    return has_plain_forward and is_free and _modules.can_be_subclassed(type(module), *harmless)


def swap_layers(
    model: torch.nn.Module,
    *,
    fp8: Fp8 | None = None,
    fuse_loss: bool = True,
    precision: Precision | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> list[str]:
    """Folds the norms, the residuals and RoPE of `model`'s decoder layers into their products, in place.

    It also does what `swap_mlps` does, with the same options, runs experts as `gs.moe`, and fuses the LoRA layers
    that the model has or gets. It returns the names of all the swapped modules.

    Attention and the cache stay transformers' own, and so do parameters, hooks and hidden states. In each call, a layer
    fuses only what its own code is proven to compute. `explain_layers` tells what that is.

    Args:
        fp8: A recipe, as for `gemmsmith.torch.linear`, for the fused linear layers and the experts, but not the head.
        fuse_loss: A model that trains on `labels` finds its loss by `linear_cross_entropy`, and its logits only if they
            are read.
    """
    modules = _mlps.modules_of("swap_layers", model)
    fp8_field("swap_layers", fp8)
    check_flag("swap_layers", "fuse_loss", fuse_loss)
    modes.check_options("swap_layers", precision, batch_invariant, max_sms)
    settings = precision, batch_invariant, max_sms
    adapters = _lora.swap_adapters(model, settings)
    for _, module in modules:
        _states.pop(module, None)
        is_layer = isinstance(module, GradientCheckpointingLayer)
        if (is_layer or (fuse_loss and _loss.has_head(module))) and _can_be_swapped(module):
            _modules.set_forward(module, _forward if is_layer else _loss.forward)
            _mlps.align(module)
        elif not fuse_loss and _modules.has_forward(module, _loss.forward):
            _modules.reset_forward(module)
        elif _tables.is_candidate(module) and _can_be_swapped(module):
            _modules.set_forward(module, _tables.forward)
        elif _experts.is_candidate(module) and _can_be_swapped(module):
            _modules.set_forward(module, _experts.swapped_forward)
            _mlps.align(module)
        elif _dense_experts.is_candidate(module) and _can_be_swapped(module):
            _modules.set_forward(module, _dense_experts.forward)
            _mlps.align(module)
        elif _shared_experts.is_candidate(module) and _can_be_swapped(module):
            _modules.set_forward(module, _shared_experts.forward)
        for router in filter(_can_be_swapped, _routers.candidates_in(module)):
            _modules.set_forward(router, _routers.forward)
        if _loss.has_head(module):
            _loss.swap_head(module)
        for norm in _final_norms(module):
            _modules.set_forward(norm, _forward)
    _mlps.swap_mlps(model, precision=precision, batch_invariant=batch_invariant, max_sms=max_sms)
    for _, module in modules:
        _modules.set_fp8(module, fp8 if _modules.is_swapped(module) or _modules.multiplies(module) else None)
    return [name for name, module in modules if _modules.is_swapped(module) or name in adapters]


def restore(model: torch.nn.Module) -> list[str]:
    """Undoes `swap_layers` and `swap_mlps`, in place, and returns the names of the modules that were swapped."""
    modules, names = _mlps.modules_of("restore", model), []
    adapters = _lora.swap_adapters(model, None)
    for name, module in modules:
        _modules.set_settings(module, None)
        _modules.set_fp8(module, None)
        if _modules.is_swapped(module) or name in adapters:
            names.append(name)
        if _modules.is_swapped(module):
            _modules.reset_forward(module)
    return names


def explain_layers(model: torch.nn.Module) -> dict[str, LayerReport]:
    """By the name of each decoder layer and each module around them: what is now fused, and why not the rest."""
    reports = {}
    for name, module in _mlps.modules_of("explain_layers", model):
        has_head = _loss.has_head(module)
        for label, part in _PARTS.items():
            if _modules.has_forward(module, part.forward):
                reason = part.obstacle(module)
                reports[name] = LayerReport((), {"": reason}) if reason else LayerReport(((label,),), {})
        if not (has_head or isinstance(module, GradientCheckpointingLayer) or _modules.has_forward(module, _forward)):
            continue
        if _modules.has_forward(module, _forward):
            proof = _usual_proof(module, not any(map(modes.is_distributed, module.parameters())))
            reports[name] = LayerReport(proof.fused, dict(proof.unfused))
            continue
        if _modules.has_forward(module, _loss.forward):
            reason = _loss.obstacle(module.lm_head, _is_gathered(module))
        else:
            reason = "it is not swapped" if _can_be_swapped(module) else "its forward or its class has been replaced"
        key = f"{name}.lm_head".removeprefix(".") if has_head else name
        reports[key] = LayerReport((), {"": reason}) if reason else LayerReport((("lm_head", "loss"),), {})
    return reports
