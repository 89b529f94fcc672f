"""Reads the `quantization_config` of a checkpoint, and refuses by name what it does not know."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from gemmsmith._quantized import Block

_FP8 = "float8_e4m3fn"


class Inputs(NamedTuple):
    """How a layer quantizes its input, to the format of its weight."""

    block: Block | None
    is_static: bool = False
    is_symmetric: bool = True
    power_of_two: bool = False


class Scheme(NamedTuple):
    format: str
    block: Block | None
    """Of a weight as (N, K). With None its scales broadcast."""
    inputs: Inputs | None
    targets: tuple[str, ...] = ("Linear",)


def refuse(subject: str) -> NoReturn:
    raise ValueError(
        f"load_model: {subject}. It reads gpt-oss's 'mxfp4', 'fp8', and 'compressed-tensors' with symmetric 8-bit "
        "weights. Load this checkpoint with transformers' from_pretrained."
    )


def _one_of(fields: Mapping[str, Any], name: str, *allowed: Any, within: str = "") -> Any:
    """A field that is absent has the first of the allowed values."""
    value = fields.get(name, allowed[0])
    if value not in allowed:
        refuse(f"the checkpoint's {within}{name} is {value!r}")
    return value


def _block(name: str, value: Any) -> Block:
    if not isinstance(value, list | tuple) or len(value) != 2 or not all(type(n) is int and n > 0 for n in value):
        refuse(f"the checkpoint's {name} is {value!r}")
    return value[0], value[1]


def _fp8(fields: Mapping[str, Any]) -> Scheme:
    _one_of(fields, "fmt", "e4m3")
    is_static = _one_of(fields, "activation_scheme", "dynamic", "static") == "static"
    power_of_two = _one_of(fields, "scale_fmt", "float", None, "ue8m0") == "ue8m0"
    size = fields.get("weight_block_size")
    block = None if size is None else _block("weight_block_size", size)
    along_k = None if is_static else (1, block[1] if block else -1)
    return Scheme(_FP8, block, Inputs(along_k, is_static, power_of_two=power_of_two and not is_static))


def _group(group: Mapping[str, Any]) -> Scheme:
    weights, given = group.get("weights") or {}, group.get("input_activations")
    _one_of(group, "output_activations", None)
    _one_of({"num_bits": None, **weights}, "num_bits", 8, within="weights.")
    _one_of(weights, "symmetric", True, within="weights.")
    _one_of(weights, "actorder", None, False, "weight", "static", within="weights.")
    kind = _one_of(weights, "type", "int", "float", within="weights.")
    strategy = _one_of(weights, "strategy", "tensor", "channel", "group", "block", within="weights.")
    block = inputs = None
    if strategy == "block":
        block = _block("weights.block_structure", weights.get("block_structure"))
    elif strategy == "group":
        block = _block("weights.group_size", [1, weights.get("group_size")])
    if given:
        within = "input_activations."
        _one_of(given, "num_bits", 8, within=within)
        _one_of(given, "type", kind, within=within)
        is_static = not _one_of(given, "dynamic", False, True, within=within)
        is_symmetric = _one_of(given, "symmetric", True, *[False] * (kind == "int"), within=within)
        over = _one_of(given, "strategy", "tensor", *([] if is_static else ["token", "group"]), within=within)
        along_k = _block(within + "group_size", [1, given.get("group_size")]) if over == "group" else (1, -1)
        inputs = Inputs(None if over == "tensor" else along_k, is_static, is_symmetric)
    return Scheme("int8" if kind == "int" else _FP8, block, inputs, tuple(group.get("targets") or ["Linear"]))


def _compressed_tensors(fields: Mapping[str, Any]) -> list[Scheme]:
    _one_of(fields, "format", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
    _one_of(fields, "quantization_status", "compressed")
    _one_of(fields, "kv_cache_scheme", None)
    _one_of(fields, "transform_config", None, {})
    _one_of(fields.get("sparsity_config") or {}, "format", "dense", within="sparsity_config.")
    groups = fields.get("config_groups")
    if not groups or not isinstance(groups, Mapping) or not all(isinstance(x, Mapping) for x in groups.values()):
        refuse(f"the checkpoint's config_groups is {groups!r}")
    return [_group(group) for group in groups.values()]


def _fits_tensor_cores(scheme: Scheme) -> bool:
    """Whether a product can take both operands in 8 bits."""
    inputs = scheme.inputs
    depths = [block[1] for block in (scheme.block, inputs and inputs.block) if block and block[1] != -1]
    return inputs is not None and all(depth % 128 == 0 for depth in depths) and (inputs.is_symmetric or not depths)


def read_schemes(fields: Mapping[str, Any], quantize_activations: bool) -> list[Scheme]:
    method = _one_of({"quant_method": None, **fields}, "quant_method", "mxfp4", "fp8", "compressed-tensors")
    if method == "mxfp4":
        return [Scheme("mxfp4", (1, 32), None)]
    schemes = [_fp8(fields)] if method == "fp8" else _compressed_tensors(fields)
    return [x if quantize_activations and _fits_tensor_cores(x) else x._replace(inputs=None) for x in schemes]


def scheme_for(layer: str, schemes: list[Scheme]) -> Scheme:
    """A target is a layer's name, "re:" and a pattern of names, or else a class, which counts last."""
    for scheme in schemes:
        if any(re.match(target[3:], layer) if target[:3] == "re:" else target == layer for target in scheme.targets):
            return scheme
    for scheme in schemes:
        if "Linear" in scheme.targets or len(schemes) == 1:
            return scheme
    refuse(f"'{layer}' is quantized, but is the target of none of the checkpoint's config_groups")
