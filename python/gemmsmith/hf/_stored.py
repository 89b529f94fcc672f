"""One stored weight, with the scales and other tensors that a quantized checkpoint keeps beside it."""

from typing import NamedTuple, NoReturn

import torch

import gemmsmith as gs
from gemmsmith.hf._checkpoint import Checkpoint, type_name
from gemmsmith.hf._compressed import real_scales
from gemmsmith.hf._schemes import Layer, Scheme, Schemes, refuse

_TYPES = {"float8_e4m3fn": torch.float8_e4m3fn, "int8": torch.int8, "mxfp4": torch.uint8}


class Stored(NamedTuple):
    key: str
    keys: tuple[str, ...]
    """Its own, and those of all that belongs to it."""
    scheme: Scheme
    quantized: gs.Quantized
    unrounded: tuple[torch.Tensor, torch.dtype] | None
    """A weight that is stored in floats, and the type of its scales. `quantized` then has only the scales."""
    input_scale: tuple[str, torch.Tensor | None]
    input_zero_point: tuple[str, torch.Tensor | None]

    def read(self) -> gs.Quantized:
        if self.unrounded is None:
            return self.quantized
        (floats, dtype), scales, block = self.unrounded, self.quantized.scales, self.scheme.block
        each = gs.Quantized(torch.ones_like(floats, dtype=torch.int8), scales, block=block).dequantize()
        # In the stored types, so that it rounds to the values that compressed-tensors would have stored.
        steps = floats / each.to(dtype)
        steps = steps.round().clamp(-128, 127) if self.scheme.format == "int8" else steps.clamp(-448, 448)
        return gs.Quantized(steps.to(_TYPES[self.scheme.format]), scales, block=block)


def one_number(key: str, tensor: torch.Tensor | None) -> torch.Tensor:
    """A static scale or zero point of inputs, with no axes."""
    if tensor is None:
        raise ValueError(
            f"load_model: the config asks for static inputs, but the checkpoint has no '{key}'. "
            "Check that all its shards are there, or pass quantize_activations=False."
        )
    if tensor.numel() != 1:
        refuse(f"'{key}' is {tuple(tensor.shape)}, and not one number")
    return tensor.reshape(())


def _contradicts(key: str, subject: str, remedy: str = "Quantize the model again") -> NoReturn:
    raise ValueError(f"load_model: '{key}' {subject}. {remedy}, or correct the checkpoint's quantization_config.")


def _beside(name: str, suffix: str) -> str:
    """A layer has a key of its own for each, and a stack of experts has its name before each."""
    return f"{name.removesuffix('weight')}{suffix}" if name.endswith(".weight") else f"{name}_{suffix}"


def scale_keys(key: str, name: str) -> list[str]:
    """`name` is what the key would be if the weight were not quantized."""
    return [name + "_scales"] if key != name else [key + "_scale_inv", key + "_scale"]


def refuse_unscaled(key: str, name: str) -> NoReturn:
    choices = " or ".join(f"'{x}'" for x in scale_keys(key, name))
    raise ValueError(
        f"load_model: '{key}' is quantized, but the checkpoint has no {choices}. Check that all its shards are there."
    )


def _claim_idle(files: Checkpoint, name: str, scheme: Scheme, shape: tuple[int, ...]) -> list[str | None]:
    """Some writers store these even where they say nothing, and only then can they be left unread."""
    if (zeros := files.claim(name + "_zero_point")) and files[zeros].float().any():
        _contradicts(zeros, "is not zero, but the config says that weights are symmetric")
    if (sizes := files.claim(name + "_shape")) and tuple(files[sizes].flatten().tolist()) != shape:
        _contradicts(sizes, f"says {files[sizes].tolist()}, but the weight is {shape}")
    if groups := files.claim(name + "_g_idx", _beside(name, "g_idx")):
        length = scheme.block[1] if scheme.block and scheme.block[1] > 0 else shape[-1]
        if files[groups].tolist() not in ([-1] * shape[-1], [k // length for k in range(shape[-1])]):
            _contradicts(groups, "reorders the weight's groups, but the config has them in order")
    return [zeros, sizes, groups]


def _claim_inputs(files: Checkpoint, name: str, scheme: Scheme, are_wanted: bool) -> tuple[str | None, str | None]:
    scale = files.claim(_beside(name, "input_scale"), _beside(name, "activation_scale"))
    zero_point = files.claim(_beside(name, "input_zero_point"))
    is_static = scheme.inputs is not None and scheme.inputs.is_static
    is_shifted = is_static and scheme.inputs is not None and not scheme.inputs.is_symmetric
    remedy = "Pass quantize_activations=False"
    if are_wanted and scale and not is_static:
        _contradicts(scale, "is a static scale of inputs, but the config gives its layer none", remedy)
    if are_wanted and zero_point and not is_shifted and files[zero_point].float().any():
        _contradicts(zero_point, "is not zero, but the config gives its layer no static zero point", remedy)
    return scale, zero_point


def claim_weight(
    files: Checkpoint, key: str, name: str, layer: Layer, schemes: Schemes, quantize_activations: bool
) -> Stored | None:
    """None for a weight that is stored in floats with no scale."""
    values = files[key]
    is_float = values.is_floating_point() and values.itemsize > 1
    others = [_beside(name, "scale"), _beside(name, "qscale_weight")] if name.endswith(".weight") else []
    scales_key = files.claim(*scale_keys(key, name), *others)
    if scales_key is None:
        return None if is_float else refuse_unscaled(key, name)
    scales = files[scales_key]
    scheme = schemes.of(layer, tuple(values.shape), tuple(scales.shape))
    unrounded = (values, scales.dtype if scales.itemsize > 1 else values.dtype) if is_float else None
    if is_float:
        values = torch.empty((), dtype=_TYPES[scheme.format]).expand(values.shape)
    if values.dtype != _TYPES[scheme.format]:
        refuse(f"'{key}' is {type_name(values)}, but its scheme says {scheme.format}")
    if scheme.format != "mxfp4":
        scales = real_scales(scales)
        if scheme.block is None and scales.dim() < values.dim():
            scales = scales.reshape(*scales.shape, *[1] * (values.dim() - scales.dim()))
    try:
        quantized = gs.Quantized(values, scales, block=scheme.block, format=scheme.format)
    except (TypeError, ValueError) as error:
        raise ValueError(f"load_model: '{scales_key}' does not fit '{key}'. {error}") from None
    idle = _claim_idle(files, name, scheme, quantized.shape)
    scale, zero_point = _claim_inputs(files, name, scheme, quantize_activations)
    return Stored(
        key,
        tuple(filter(None, (key, scales_key, *idle, scale, zero_point))),
        scheme.in_use() if quantize_activations else scheme._replace(inputs=None),
        quantized,
        unrounded,
        (scale, files[scale]) if scale else (_beside(name, "input_scale"), None),
        (zero_point, files[zero_point]) if zero_point else (_beside(name, "input_zero_point"), None),
    )
