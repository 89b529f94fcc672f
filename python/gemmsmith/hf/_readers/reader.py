"""What a reader is given, and what it must answer."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

import torch

from gemmsmith.hf._checkpoint import Checkpoint, type_name
from gemmsmith.hf._readers.fields import refuse
from gemmsmith.hf._schemes import Layer
from gemmsmith.hf._stored import Stored

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def refuse_incomplete(key: str, *choices: str) -> NoReturn:
    wanted = " or ".join(f"'{x}'" for x in choices)
    raise ValueError(
        f"load_model: '{key}' is quantized, but the checkpoint has no {wanted}. Check that all its shards are there."
    )


def contradicts(key: str, subject: str, remedy: str = "Quantize the model again") -> NoReturn:
    raise ValueError(f"load_model: '{key}' {subject}. {remedy}, or correct the checkpoint's quantization_config.")


class Entry:
    """The stored values of one weight. Through it, a reader claims the tensors that belong to them."""

    def __init__(self, files: Checkpoint, key: str, name: str, layer: Layer, quantize_activations: bool) -> None:
        """`name` is what the key would be if the weight were not quantized."""
        self.files, self.key, self.name, self.layer = files, key, name, layer
        self.quantize_activations = quantize_activations
        self.keys: tuple[str, ...] = (key,)

    def beside(self, suffix: str) -> str:
        """A layer has a key of its own for each, and a stack of experts has its name before each."""
        return self.name.removesuffix("weight") + suffix if self.name.endswith(".weight") else f"{self.name}_{suffix}"

    def take(self, *choices: str) -> str | None:
        """The first of these keys that is there."""
        if key := self.files.claim(*choices):
            self.keys += (key,)
        return key

    def need(self, *choices: str) -> str:
        return self.take(*choices) or refuse_incomplete(self.key, *choices)

    def checked(self, key: str, shape: tuple[int, ...], *types: torch.dtype) -> str:
        """`key`, if its tensor has this shape and one of these types."""
        tensor = self.files[key]
        if tensor.dtype not in types:
            refuse(f"'{key}' is {type_name(tensor.dtype)}, but must be {' or '.join(map(type_name, types))}")
        if tensor.shape != shape:
            contradicts(key, f"is {tuple(tensor.shape)}, but {shape} would fit '{self.key}' and the config")
        return key

    def matrix_shape(self, dtype: torch.dtype) -> tuple[int, int]:
        """Of the stored values, which must be a matrix of this type."""
        shape = tuple(self.files[self.key].shape)
        if len(shape) != 2:
            refuse(f"'{self.key}' is {shape}, but must be a matrix")
        self.checked(self.key, shape, dtype)
        return shape[0], shape[1]


class Reader(abc.ABC):
    ending: ClassVar[tuple[str, str] | None] = None
    """If it renames a quantized weight: how the key ends, and how it would end otherwise."""
    is_frozen = False
    """Whether weights may be stored in floats, which their scales have yet to round."""
    unread: tuple[str, ...] = ()
    """Patterns of the keys that the model does without."""

    @abc.abstractmethod
    def __init__(self, fields: Mapping[str, Any]) -> None:
        """Refuses any variant that it cannot read."""

    @staticmethod
    def wrote(fields: Mapping[str, Any]) -> bool:
        """Whether a config with no `quant_method` is this method's."""
        return False

    def is_disguised(self, files: Checkpoint, key: str) -> bool:
        """Whether a tensor of floats holds the bytes of a quantized weight."""
        return False

    def asks_for(self, layer: Layer) -> bool:
        """Whether the config says that the layer is quantized."""
        return True

    @abc.abstractmethod
    def claim(self, entry: Entry) -> Stored | None:
        """Checks all that it can without reading the values. None for a weight in floats that has no scale."""
