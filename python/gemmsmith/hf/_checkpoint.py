"""The tensors of a checkpoint's files. Each is claimed once, by whatever reads it, so that none is lost unseen."""

import os
from collections.abc import Iterable, Sequence

import torch
from transformers.core_model_loading import dot_natural_key
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype


def listed(names: Sequence[str]) -> str:
    others = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f"'{name}'" for name in names[:3]) + others


def type_name(tensor: torch.Tensor) -> str:
    """As the header of a safetensors file has it."""
    return next((name for name, dtype in str_to_torch_dtype.items() if dtype == tensor.dtype), str(tensor.dtype))


def _are_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    is_alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return is_alike and torch.equal(a.reshape(-1).view(torch.uint8), b.reshape(-1).view(torch.uint8))


def read_files(paths: Iterable[str], weights_only: bool) -> dict[str, torch.Tensor]:
    """Views of the files' memory, so nothing is read until it is used."""
    tensors: dict[str, torch.Tensor] = {}
    for path in paths:
        if not os.path.isfile(path):
            raise ValueError(f"load_model: the checkpoint lacks its shard '{path}'. Download or copy it again.")
        for key, tensor in load_state_dict(path, weights_only=weights_only, disable_mmap=False).items():
            if key in tensors and not _are_same(tensors[key], tensor):
                raise ValueError(
                    f"load_model: '{key}' is in '{path}' and, with other values, in another shard. "
                    "Check that all the shards are of one checkpoint."
                )
            tensors[key] = tensor
    return tensors


class Checkpoint:
    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._tensors = tensors
        # In transformers' own order, on which some of its rules for names depend.
        self._unclaimed = dict.fromkeys(sorted(tensors, key=dot_natural_key))

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def __getitem__(self, key: str) -> torch.Tensor:
        return self._tensors[key]

    def claim(self, *choices: str) -> str | None:
        """The first of these keys that is there and has no reader yet."""
        key = next((key for key in choices if key in self._unclaimed), None)
        if key is not None:
            del self._unclaimed[key]
        return key

    def unclaimed(self) -> list[str]:
        return list(self._unclaimed)
