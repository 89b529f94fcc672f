"""Reads the `quantization_config` of a checkpoint, and refuses by name what it does not know."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

from gemmsmith._operands.quantized import Block

_FP8 = "float8_e4m3fn"
_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "dense", "fakequant")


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

    def in_use(self) -> "Scheme":
        """Without its inputs, unless a product can take both operands in 8 bits."""
        inputs = self.inputs
        depths = [block[1] for block in (self.block, inputs and inputs.block) if block and block[1] != -1]
        fits = inputs is not None and all(depth % 128 == 0 for depth in depths) and (inputs.is_symmetric or not depths)
        return self if fits else self._replace(inputs=None)


class Layer(NamedTuple):
    """What a config may call a layer by."""

    names: tuple[str, ...]
    """In the checkpoint, and in the model."""
    classes: frozenset[str]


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


class Schemes:
    """Gives each layer its scheme. This one has the same for all."""

    is_frozen = False
    """Whether weights may be stored in floats, which their scales have yet to round."""

    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme

    def asks_for(self, layer: Layer) -> bool:
        """Whether the config says that the layer is quantized."""
        return True

    def of(self, layer: Layer, values: tuple[int, ...], scales: tuple[int, ...]) -> Scheme:
        """The scheme of a layer that has values and scales of these shapes."""
        return self._scheme


def _block_from(values: tuple[int, ...], scales: tuple[int, ...], default: Block | None) -> Block | None:
    """The blocks that the count of scales implies. `default` if it fits, and also if nothing does."""
    if len(scales) < 2 or len(scales) != len(values):
        return None
    sizes, counts = values[-2:], scales[-2:]
    if default and all(-(-size // own) == count for size, own, count in zip(sizes, default, counts, strict=True)):
        return default
    if counts in ((1, 1), (sizes[0], 1)):
        return None
    rows, columns = (-1 if count <= 1 else size / count for size, count in zip(sizes, counts, strict=True))
    # Any other quotient is more likely to come from a last block that is short.
    is_plain = all(n == -1 or (n == int(n) and int(n).bit_count() == 1) for n in (rows, columns))
    return (int(rows), int(columns)) if is_plain else default


def _is_under(name: str, pattern: str) -> bool:
    """transformers' rule for `modules_to_not_convert`: a pattern of the name's first parts, or the name's end."""
    try:
        return name.endswith(pattern) or bool(re.match(rf"(?:{pattern})(?:$|(?=\.)|(?<=\.))", name))
    except re.error:
        return False


class _Fp8(Schemes):
    def __init__(self, fields: Mapping[str, Any]) -> None:
        _one_of(fields, "fmt", "e4m3")
        _one_of(fields, "expert_dtype", "fp8", None)
        scaling = {"activation_scheme": str(fields.get("activation_scheme", "dynamic")).lower()}
        self._is_static = _one_of(scaling, "activation_scheme", "dynamic", "static") == "static"
        self._power_of_two = _one_of(fields, "scale_fmt", "float", None, "ue8m0") == "ue8m0" and not self._is_static
        size = fields.get("weight_block_size", (128, 128))
        self._block = None if size is None else _block("weight_block_size", size)
        self._states_block = fields.get("weight_block_size") is not None
        self._skipped = _names(fields, "modules_to_not_convert") or _names(fields, "ignored_layers")

    def asks_for(self, layer: Layer) -> bool:
        return not any(_is_under(name, pattern) for name in layer.names for pattern in self._skipped)

    def of(self, layer: Layer, values: tuple[int, ...], scales: tuple[int, ...]) -> Scheme:
        block = self._block if self._states_block else _block_from(values, scales, self._block)
        along_k = None if self._is_static else (1, block[1] if block else -1)
        inputs = Inputs(along_k, self._is_static, power_of_two=self._power_of_two)
        return Scheme(_FP8, block, inputs if self.asks_for(layer) else None)


def _names(fields: Mapping[str, Any], name: str) -> list[str]:
    names = fields.get(name) or []
    if not isinstance(names, list | tuple) or not all(isinstance(x, str) for x in names):
        refuse(f"the checkpoint's {name} is {names!r}")
    return list(names)


def _with_strategy(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without a strategy, the size of a group implies one."""
    size = fields.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    return {**fields, "strategy": fields.get("strategy") or implied}


def _group(group: Mapping[str, Any]) -> Scheme:
    weights, given = _with_strategy(group.get("weights") or {}), group.get("input_activations")
    _one_of(group, "output_activations", None)
    _one_of({"num_bits": None, **weights}, "num_bits", 8, within="weights.")
    _one_of(group, "format", None, *_FORMATS, within="config_groups' ")
    _one_of(weights, "symmetric", True, within="weights.")
    _one_of(weights, "dynamic", False, None, within="weights.")
    _one_of(weights, "actorder", None, False, "weight", "static", within="weights.")
    kind = _one_of(weights, "type", "int", "float", within="weights.")
    strategy = _one_of(weights, "strategy", "tensor", "channel", "group", "block", within="weights.")
    block = inputs = None
    if strategy == "block":
        block = _block("weights.block_structure", weights.get("block_structure"))
    elif strategy == "group":
        block = _block("weights.group_size", [1, weights.get("group_size")])
    if given:
        given, within = _with_strategy(given), "input_activations."
        _one_of(given, "num_bits", 8, within=within)
        _one_of(given, "type", kind, within=within)
        is_static = not _one_of(given, "dynamic", False, True, within=within)
        is_symmetric = _one_of(given, "symmetric", True, *[False] * (kind == "int"), within=within)
        over = _one_of(given, "strategy", "tensor", *([] if is_static else ["token", "group"]), within=within)
        along_k = _block(within + "group_size", [1, given.get("group_size")]) if over == "group" else (1, -1)
        inputs = Inputs(None if over == "tensor" else along_k, is_static, is_symmetric)
    return Scheme("int8" if kind == "int" else _FP8, block, inputs)


class _Targets:
    """compressed-tensors' list of layers, each by its name, by "re:" and a pattern of names, or by a class."""

    def __init__(self, field: str, targets: Iterable[str]) -> None:
        self._plain = set(targets)
        try:
            self._patterns = {x: re.compile(x[3:]) for x in sorted(self._plain) if x.startswith("re:")}
        except re.error as error:
            refuse(f"the checkpoint's {field} has {error.pattern!r}, which is no regular expression")

    def first(self, layer: Layer) -> str | None:
        """Names come before patterns, and those before classes. Within each, the order is the alphabet's."""
        patterns = [x for x, pattern in self._patterns.items() if any(map(pattern.match, layer.names))]
        found = [*sorted(self._plain.intersection(layer.names)), *patterns, *sorted(self._plain & layer.classes)]
        return found[0] if found else None


class _CompressedTensors(Schemes):
    def __init__(self, fields: Mapping[str, Any]) -> None:
        _one_of(fields, "format", *_FORMATS, "mixed-precision")
        self.is_frozen = _one_of(fields, "quantization_status", "compressed", "frozen") == "frozen"
        _one_of(fields, "kv_cache_scheme", None)
        _one_of(fields, "transform_config", None, {})
        _one_of(fields, "moe_sparsity_config", None, {})
        _one_of(fields.get("sparsity_config") or {}, "format", "dense", within="sparsity_config.")
        groups = fields.get("config_groups")
        if not groups or not isinstance(groups, Mapping) or not all(isinstance(x, Mapping) for x in groups.values()):
            refuse(f"the checkpoint's config_groups is {groups!r}")
        self._by_target: dict[str, Scheme] = {}
        for group in groups.values():  # Of two groups with the same target, the later has it.
            self._by_target |= dict.fromkeys(_names(group, "targets") or ["Linear"], _group(group))
        self._targets = _Targets("targets", self._by_target)
        self._ignored = _Targets("ignore", _names(fields, "ignore"))

    def asks_for(self, layer: Layer) -> bool:
        return self._targets.first(layer) is not None and self._ignored.first(layer) is None

    def of(self, layer: Layer, values: tuple[int, ...], scales: tuple[int, ...]) -> Scheme:
        """A layer that the config does not ask for keeps its inputs as they are, but its weight needs its scales."""
        if target := self._targets.first(layer):
            scheme = self._by_target[target]
            return scheme._replace(inputs=None) if self._ignored.first(layer) else scheme
        scheme, *others = {x._replace(inputs=None) for x in self._by_target.values()}
        if others:
            refuse(f"'{layer.names[0]}' is quantized, but is the target of none of the checkpoint's config_groups")
        return scheme


def read_schemes(fields: Mapping[str, Any]) -> Schemes:
    method = _one_of({"quant_method": None, **fields}, "quant_method", "mxfp4", "fp8", "compressed-tensors")
    if method == "mxfp4":
        return Schemes(Scheme("mxfp4", (1, 32), None))
    return _Fp8(fields) if method == "fp8" else _CompressedTensors(fields)
