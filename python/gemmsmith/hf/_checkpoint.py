"""The quantized weights of a checkpoint's files, and the place of each in a model."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import safetensors
import torch
from transformers.conversion_mapping import get_model_conversion_mapping

import gemmsmith as gs
from gemmsmith.hf._compressed import real_scales
from gemmsmith.hf._schemes import Scheme, refuse

_STORED_TYPES = {"float8_e4m3fn": "F8_E4M3", "int8": "I8", "mxfp4": "U8"}


class Stored(NamedTuple):
    """The keys of one weight. `name` is what its values would be called if they were not quantized."""

    name: str
    values: str
    scales: str

    @property
    def layer(self) -> str:
        return self.name.removesuffix(".weight")


class Place(NamedTuple):
    """A parameter of the model, and which piece of it a stored weight is."""

    parameter: str
    part: int = 0
    parts: int = 1
    expert: int | None = None


class Checkpoint:
    def __init__(self, paths: Sequence[str]) -> None:
        self._files: dict[str, Any] = {}
        for path in paths:
            if not str(path).endswith(".safetensors"):
                refuse(f"'{path}' is not a safetensors file")
            file: Any = safetensors.safe_open(path, "pt")
            self._files |= dict.fromkeys(file.keys(), file)

    def _type(self, key: str) -> str:
        return str(self._files[key].get_slice(key).get_dtype())

    def weights(self) -> Iterator[Stored]:
        for key in self._files:
            if key.endswith("_blocks") and self._type(key) == "U8":
                name = key.removesuffix("_blocks")
                yield Stored(name, key, self._key(key, name + "_scales"))
            elif key.endswith((".weight", "_proj")) and self._type(key).startswith(("F8", "I8", "U8")):
                yield Stored(key, key, self._key(key, key + "_scale_inv", key + "_scale"))

    def _key(self, owner: str, *choices: str) -> str:
        for key in choices:
            if key in self._files:
                return key
        raise ValueError(f"load_model: '{owner}' is quantized, but the checkpoint has no '{choices[0]}'.")

    def _tensor(self, key: str) -> torch.Tensor:
        return self._files[key].get_tensor(key)  # type: ignore[no-any-return]

    def number(self, stored: Stored, *suffixes: str) -> torch.Tensor:
        """What a layer keeps beside its weight under one of these names, with no axes."""
        key = self._key(stored.name, *(f"{stored.layer}.{suffix}" for suffix in suffixes))
        tensor = self._tensor(key)
        if tensor.numel() != 1:
            refuse(f"'{key}' is {tuple(tensor.shape)}, and not one number")
        return tensor.reshape(())

    def read(self, stored: Stored, scheme: Scheme) -> gs.Quantized:
        """A view of the file's memory."""
        if self._type(stored.values) != _STORED_TYPES[scheme.format]:
            refuse(f"'{stored.values}' is {self._type(stored.values)}, but its scheme says {scheme.format}")
        values, scales = self._tensor(stored.values), self._tensor(stored.scales)
        if scheme.format != "mxfp4":
            scales = real_scales(scales)
            if scheme.block is None and scales.dim() < values.dim():
                scales = scales.reshape(*scales.shape, *[1] * (values.dim() - scales.dim()))
        try:
            return gs.Quantized(values, scales, block=scheme.block, format=scheme.format)
        except (TypeError, ValueError) as error:
            raise ValueError(f"load_model: '{stored.scales}' does not fit '{stored.values}'. {error}") from None


class Places:
    """Follows transformers' own rules for the names of a model's checkpoints, such as Mixtral's w1, w2 and w3."""

    def __init__(self, model: Any) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if not hasattr(rule, "operations")]
        self._converters: list[Any] = [rule for rule in rules if hasattr(rule, "operations")]
        self._prefix = f"{model.base_model_prefix}."
        self._parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}

    def of(self, key: str) -> Place | None:
        """None if the model has no use for it, as for a layer that it leaves out."""
        name = key
        for renaming in self._renamings:
            name = renaming.rename_source_key(name)[0]
        place, operations = Place(name), []
        for converter in self._converters:
            target, pattern = converter.rename_source_key(name)
            if pattern is not None:
                expert, sources = re.search(r"\.(\d+)\.\w+\.weight$", name), converter.source_patterns
                place = Place(target, sources.index(pattern), len(sources), int(expert[1]) if expert else None)
                operations = [(type(x).__name__, getattr(x, "dim", None)) for x in converter.operations]
                break
        names = place.parameter, self._prefix + place.parameter, place.parameter.removeprefix(self._prefix)
        parameter = next((name for name in names if name in self._parameters), None)
        stacking = [("MergeModulelist", 0), ("Concatenate", 1)][: place.parts]
        if parameter and operations and (operations != stacking or place.expert is None or place.parts > 2):
            refuse(f"'{key}' is quantized, but this model rearranges it by {', '.join(x for x, _ in operations)}")
        return None if parameter is None else place._replace(parameter=parameter)
