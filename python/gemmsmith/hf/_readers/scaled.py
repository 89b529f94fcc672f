"""Weights whose values and scales are stored as a `gs.Quantized` holds them: 8-bit ones, MX and NVFP4."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.hf._checkpoint import type_name
from gemmsmith.hf._readers.fields import refuse
from gemmsmith.hf._readers.reader import FLOATS, Entry, contradicts, refuse_incomplete
from gemmsmith.hf._schemes import FP8, Scheme
from gemmsmith.hf._stored import Stored, real_scales

TYPES = {FP8: torch.float8_e4m3fn, "mxfp8": torch.float8_e4m3fn, "int8": torch.int8}
TYPES |= {"mxfp4": torch.uint8, "nvfp4": torch.uint8}

Fetch = Callable[[str], torch.Tensor]
"""Gives the tensor of a key."""


def scale_keys(key: str) -> list[str]:
    return [key + "_scale_inv", key + "_scale"]


def take_scales(entry: Entry) -> str | None:
    others = [entry.beside("scale"), entry.beside("qscale_weight")] if entry.name.endswith(".weight") else []
    return entry.take(*scale_keys(entry.name), *others)


def need_scales(entry: Entry) -> str:
    return take_scales(entry) or refuse_incomplete(entry.key, *scale_keys(entry.name))


def one_number(key: str, tensor: torch.Tensor) -> torch.Tensor:
    """With no axes."""
    if tensor.numel() != 1:
        refuse(f"'{key}' is {tuple(tensor.shape)}, and not one number")
    return tensor.reshape(())


def scales_for(scheme: Scheme, scales: torch.Tensor, axes: int) -> torch.Tensor:
    """In the type and with the axes that a `gs.Quantized` of that many axes takes. Groups keep a narrow type."""
    is_grouped = scheme.block is not None and scheme.block[0] == 1 and scheme.inputs is None
    if scheme.has_byte_scales or (is_grouped and scales.dtype in FLOATS):
        return scales
    missing = axes - scales.dim() if scheme.block is None else 0
    return real_scales(scales).reshape(*scales.shape, *[1] * missing)


def claim_inputs(entry: Entry, scheme: Scheme) -> tuple[Scheme, tuple[tuple[str, torch.Tensor | None], ...]]:
    """The scheme as the layer will use it, and `Stored.static`."""
    keys = entry.beside("input_scale"), entry.beside("input_zero_point")
    scale, zero_point = entry.take(keys[0], entry.beside("activation_scale")), entry.take(keys[1])
    if scheme.format not in (FP8, "int8"):  # The others multiply with their inputs as they are.
        entry.take(entry.beside("input_global_scale"))
        return scheme, ()
    if not entry.quantize_activations:
        return scheme._replace(inputs=None), ()
    is_static = scheme.inputs is not None and scheme.inputs.is_static
    is_shifted = is_static and scheme.inputs is not None and not scheme.inputs.is_symmetric
    remedy = "Pass quantize_activations=False"
    if scale and not is_static:
        contradicts(scale, "is a static scale of inputs, but the config gives its layer none", remedy)
    if zero_point and not is_shifted and entry.files.read(zero_point).float().any():
        contradicts(zero_point, "is not zero, but the config gives its layer no static zero point", remedy)
    scheme, found = scheme.in_use(), zip((scale, zero_point), keys, strict=True)
    static = tuple((own, entry.files.read(own)) if own else (key, None) for own, key in found)
    return scheme, static[: is_static + is_shifted] if scheme.inputs else ()


def claim_idle(entry: Entry, scheme: Scheme, shape: tuple[int, ...]) -> None:
    """Some writers store these even where they say nothing, and only then can they be left unread."""
    read = entry.files.read
    if (zeros := entry.take(entry.name + "_zero_point")) and read(zeros).float().any():
        contradicts(zeros, "is not zero, but the config says that weights are symmetric")
    if (sizes := entry.take(entry.name + "_shape")) and tuple(read(sizes).flatten().tolist()) != shape:
        contradicts(sizes, f"says {read(sizes).tolist()}, but the weight is {shape}")
    if groups := entry.take(entry.name + "_g_idx", entry.beside("g_idx")):
        length = scheme.group_length(shape[-1])
        if read(groups).tolist() not in ([-1] * shape[-1], [k // length for k in range(shape[-1])]):
            contradicts(groups, "reorders the weight's groups, but the config has them in order")


def claim_scaled(
    entry: Entry, scheme: Scheme, scales: str, parts: Callable[[Fetch], dict[str, torch.Tensor]] | None = None
) -> Stored:
    """`parts` gives the tensors that `gs.Quantized` takes, by name, unless they are just the values and `scales`."""
    key, files = entry.key, entry.files
    parts = parts or (lambda fetch: {"values": fetch(key), "scales": fetch(scales)})
    mapped = parts(files.__getitem__)
    if (dtype := mapped["values"].dtype) != TYPES.get(scheme.format):
        refuse(f"'{key}' is {type_name(dtype)}, but its scheme says {scheme.format}")
    scheme, static = claim_inputs(entry, scheme)

    def assembled(own: dict[str, Any]) -> gs.Quantized:
        own["scales"] = scales_for(scheme, own["scales"], own["values"].dim())
        return gs.Quantized(**own, block=scheme.block, format=scheme.format)

    def read(device: torch.device) -> gs.Quantized:
        return assembled(parts(functools.partial(files.read, device=device)))

    try:
        shape = assembled(mapped).shape
    except (TypeError, ValueError) as error:
        raise ValueError(f"load_model: '{scales}' does not fit '{key}'. {error}") from None
    claim_idle(entry, scheme, shape)
    return Stored(entry.keys, scheme, shape, read, static=static)
