"""The `config_groups` of compressed-tensors: what each asks for, and which layers it means."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gemmsmith.hf._readers.fields import checked_block, checked_group, checked_pattern, one_of, required
from gemmsmith.hf._schemes import FP8, MXFP4, MXFP8, NVFP4, Inputs, Layer, Scheme

_UNPACKED = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized", "dense", "fakequant")
FORMATS = (*_UNPACKED, "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
_WEIGHTS, _INPUTS = "weights.", "input_activations."


class Group(NamedTuple):
    scheme: Scheme
    is_reordered: bool
    """Whether each weight has a `g_idx` with its inputs' groups."""

    def without_inputs(self) -> "Group":
        return self._replace(scheme=self.scheme._replace(inputs=None))


def _with_strategy(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without a strategy, the size of a group implies one."""
    size = fields.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    return {**fields, "strategy": fields.get("strategy") or implied}


def _weights(weights: Mapping[str, Any], format: str | None) -> Scheme:
    bits = required(weights, "num_bits", 8, *[4] * (format not in _UNPACKED), within=_WEIGHTS)
    kind = one_of(weights, "type", "int", "float", within=_WEIGHTS)
    is_symmetric = one_of(weights, "symmetric", True, *[False] * (kind == "int"), within=_WEIGHTS)
    one_of(weights, "dynamic", False, None, within=_WEIGHTS)
    is_mx = format == "mxfp8-quantized" or str(weights.get("scale_dtype")).endswith("uint8")
    if kind == "float" and (bits == 4 or (is_mx and weights.get("group_size") == 32)):
        size = required(weights, "group_size", 16, 32, within=_WEIGHTS)
        one_of(weights, "strategy", "tensor_group" if size == 16 else "group", within=_WEIGHTS)
        return MXFP8 if bits == 8 else NVFP4 if size == 16 else MXFP4
    strategy = one_of(weights, "strategy", "tensor", "channel", "group", *["block"] * (bits == 8), within=_WEIGHTS)
    block = None if bits == 8 else (1, -1)
    if strategy == "block":
        block = checked_block(_WEIGHTS + "block_structure", weights.get("block_structure"))
    elif strategy == "group":
        block = checked_group(_WEIGHTS + "group_size", weights.get("group_size"), bits)
    return Scheme(f"int{bits}" if kind == "int" else FP8, block, has_zero_points=not is_symmetric)


def _inputs(given: Mapping[str, Any], kind: str) -> Inputs:
    one_of(given, "num_bits", 8, within=_INPUTS)
    one_of(given, "type", kind, within=_INPUTS)
    is_static = not one_of(given, "dynamic", False, True, within=_INPUTS)
    is_symmetric = one_of(given, "symmetric", True, *[False] * (kind == "int"), within=_INPUTS)
    over = one_of(given, "strategy", "tensor", *([] if is_static else ["token", "group"]), within=_INPUTS)
    along_k = checked_block(_INPUTS + "group_size", [1, given.get("group_size")]) if over == "group" else (1, -1)
    return Inputs(None if over == "tensor" else along_k, is_static, is_symmetric)


def read_group(group: Mapping[str, Any], format: str) -> Group:
    """`format` is that of the whole checkpoint."""
    one_of(group, "output_activations", None)
    format = one_of(group, "format", None, *FORMATS, within="config_groups' ") or format
    weights, given = _with_strategy(group.get("weights") or {}), group.get("input_activations")
    scheme = _weights(weights, format)
    if given and scheme.format in ("int8", FP8):
        scheme = scheme._replace(inputs=_inputs(_with_strategy(given), weights.get("type", "int")))
    reordering = (True, "group", "dynamic") if scheme.format in ("int4", "int8") and format not in _UNPACKED else ()
    order = one_of(weights, "actorder", None, False, "weight", "static", *reordering, within=_WEIGHTS)
    return Group(scheme, order in reordering)


class Targets:
    """compressed-tensors' list of layers, each by its name, by "re:" and a pattern of names, or by a class."""

    def __init__(self, field: str, targets: Iterable[str]) -> None:
        self._plain = set(targets)
        self._patterns = {x: checked_pattern(field, x[3:]) for x in sorted(self._plain) if x.startswith("re:")}

    def first(self, layer: Layer) -> str | None:
        """Names come before patterns, and those before classes. Within each, the order is the alphabet's."""
        patterns = [x for x, pattern in self._patterns.items() if any(map(pattern.match, layer.names))]
        found = [*sorted(self._plain.intersection(layer.names)), *patterns, *sorted(self._plain & layer.classes)]
        return found[0] if found else None
