"""`swap_mlps`: a module runs as `gemmsmith.torch.mlp` in each call in which that is provably what it computes."""

import inspect
from types import FunctionType
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F

from gemmsmith._dispatch import Precision
from gemmsmith._epilogue.sandbox import known, sandbox_of
from gemmsmith.hf import _fused, _linears, _modules
from gemmsmith.hf._formulas import activation_of
from gemmsmith.hf._linears import Layer
from gemmsmith.hf._recorder import Product, Recorder
from gemmsmith.hf._terms import INPUT
from gemmsmith.torch import mlp
from gemmsmith.torch._ops import modes

Block: TypeAlias = tuple[str, bool, int, tuple[Layer, ...], tuple[tuple[float, bool], ...]]
"""The activation's formula, whether it is gated, the width of the input, two or three layers, and the dropouts."""


def can_multiply(recorder: Recorder, product: Product, dtype: torch.dtype, device: torch.device) -> bool:
    layer: Any = product.weight
    is_compressed = product.kind == "compressed"
    for tensor in (None if is_compressed else layer, product.bias):
        if tensor is not None:
            own, place, _ = (recorder.fact(tensor, name) for name in ("dtype", "device", "layout"))
            if not modes.is_plain(known(tensor).value) or place != device or not (own is dtype or recorder.is_autocast):
                return False
    for factor in product.factors:
        place, *_ = (recorder.fact(factor, name) for name in ("device", "dtype", "layout"))
        if not modes.is_plain(known(factor).value) or place != device:
            return False
    has_fitting_bias = product.bias is None or recorder.fact(product.bias, "shape") == product.shape[:1]
    return has_fitting_bias and (not is_compressed or recorder.fact(layer.scales, "device") == device)


def _form(product: Product) -> tuple[Any, ...]:
    """What the two parts of a concat must share."""
    layer: Any = product.weight
    own = (layer.format, layer.block, layer.zero_point is None) if product.kind == "compressed" else ()
    return product.kind, product.shape, *own


def _block(module: Any, forward: Any, dtype: torch.dtype, autocast: Any, device: Any) -> Block | None:
    """Takes stand-ins. Without a `device` it asks nothing of the weights, which may yet be loaded or gathered."""
    recorder = sandbox_of(module)
    assert isinstance(recorder, Recorder)
    result = forward(module, recorder.start(INPUT, dtype, autocast))
    first, last = recorder.first, recorder.last
    if last is None or recorder.activation is None or result is not recorder.output or recorder.layout == "pairs":
        return None
    if _form(first[0]) != _form(first[-1]) or recorder.activation[1] != last.shape[1]:
        return None
    if device is not None and not all(can_multiply(recorder, x, dtype, device) for x in (*first, last)):
        return None
    layers = tuple(x.layer() for x in (*first, last))
    return *recorder.formula(recorder.activation[0]), first[0].shape[1], layers, tuple(recorder.dropouts)


def prove(module: Any, dtype: torch.dtype, autocast: torch.dtype | None, device: Any) -> Block | tuple[()]:
    block = _modules.traced(Recorder, _block, module, dtype, autocast, device)
    return block if block and _modules.is_steady(module, block[0]) else ()


def width_of(module: Any, block: Block) -> int:
    """Of its result."""
    kind, weight = block[3][-1][:2]
    found = _linears.at(module, weight)
    return found.out_features if kind == "compressed" else found.shape[kind == "transposed"]  # type: ignore[no-any-return]


def _forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
    """Pickled models refer to it by this name."""
    x: Any = arguments[0] if len(arguments) == 1 and not keywords else None
    block = (
        _modules.proven(prove, module, x.dtype, modes.autocast_type(x.device), x.device)
        if _modules.is_served(x)
        else ()
    )
    block = _modules.as_in_forward(module, block)
    if not block or x.shape[-1] != block[2]:
        return _modules.own_class(module).forward(module, *arguments, **keywords)
    formula, is_gated, _, own, dropouts = block
    layers = own if len(own) == 3 else (None, *own)
    gate, gate_bias = _linears.tensors_of(module, own[0]) if len(own) == 3 else (None, None)
    (up, up_bias), (down, down_bias) = _linears.tensors_of(module, own[-2]), _linears.tensors_of(module, own[-1])
    precision, batch_invariant, max_sms = _modules.settings_of(module)
    if any(layer[3] or layer[5] for layer in own):
        options = modes.precision_for(precision, x), batch_invariant, max_sms
        leaves = x, gate, up, down, gate_bias, up_bias, down_bias, *_linears.extras_of(module, layers, x)
        context = x, x.dtype, options, module, _modules.fp8_of(module)
        y = _fused.multiply(context, "mlp", _linears.field_of(layers), None, (formula, is_gated), leaves)[0]
    else:
        y = mlp(
            x,
            gate,
            up,
            down,
            activation=activation_of(formula, is_gated),
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=down_bias,
            fp8=_modules.fp8_of(module),
            precision=precision,
            batch_invariant=batch_invariant,
            max_sms=max_sms,
        )
    for probability, inplace in dropouts:
        y = F.dropout(y, probability, True, inplace)
    return y


def is_swapped(module: Any) -> bool:
    return _modules.has_forward(module, _forward)


def _is_mlp(module: torch.nn.Module) -> bool:
    has_plain_forward = type(inspect.getattr_static(module, "forward")) is FunctionType and "forward" not in vars(
        module
    )
    dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.get_default_dtype())
    return has_plain_forward and _modules.can_be_subclassed(type(module)) and bool(prove(module, dtype, None, None))


def align(module: torch.nn.Module) -> None:
    """A weight that is mapped from a file may start at any byte, and every call would then copy it."""
    for parameter in module.parameters():
        if (
            type(parameter) is torch.nn.Parameter
            and modes.is_plain(parameter)
            and parameter.data_ptr() % parameter.itemsize
        ):
            parameter.data = parameter.data.clone()


def modules_of(call: str, model: Any) -> list[tuple[str, torch.nn.Module]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{call}: 'model' is of type {type(model).__name__}, but must be a torch.nn.Module.")
    return list(model.named_modules())


def swap_mlps(
    model: torch.nn.Module,
    *,
    precision: Precision | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> list[str]:
    """Makes every dense MLP of `model` run as `gemmsmith.torch.mlp`, in place, and returns their names.

    An MLP is any module whose `forward` is one or two linear layers, a pointwise function of their results, another
    linear layer, and perhaps dropout. Its parameters and their names stay as they are. In any call for which that
    cannot be proven, as with a hook or a LoRA adapter on one of its layers, it runs its own `forward`.

    The options are those of `gemmsmith.torch.mlp`. They also hold for the model's experts and compressed layers.
    """
    modules = modules_of("swap_mlps", model)
    modes.check_options("swap_mlps", precision, batch_invariant, max_sms)
    for _, module in reversed(modules):  # A module that only calls an MLP is then none itself.
        if not _modules.has_forward(module, _forward) and _is_mlp(module):
            _modules.set_forward(module, _forward)
            align(module)
        if _modules.is_swapped(module) or _modules.multiplies(module):
            _modules.set_settings(module, (precision, batch_invariant, max_sms))
    return [name for name, module in modules if _modules.has_forward(module, _forward)]
