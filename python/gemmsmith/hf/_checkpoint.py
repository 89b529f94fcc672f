"""The tensors of a checkpoint's files. Each is claimed once, by whatever reads it, so that none is lost unseen."""

import json
import os
from collections.abc import Iterable, Sequence

import torch
from transformers.core_model_loading import dot_natural_key
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype


def listed(names: Sequence[str]) -> str:
    others = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f"'{name}'" for name in names[:3]) + others


def type_name(dtype: torch.dtype) -> str:
    """As the header of a safetensors file has it."""
    return next((name for name, own in str_to_torch_dtype.items() if own == dtype), str(dtype))


def _are_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    is_alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return is_alike and torch.equal(a.reshape(-1).view(torch.uint8), b.reshape(-1).view(torch.uint8))


def _offsets_in(path: str) -> dict[str, int]:
    """Where each tensor of a safetensors file starts."""
    with open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    return {key: 8 + size + own["data_offsets"][0] for key, own in header.items() if key != "__metadata__"}


class Checkpoint:
    def __init__(self, paths: Iterable[str], weights_only: bool) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        self._sources: dict[str, tuple[str, int] | torch.Tensor] = {}
        """A file and an offset, or a view of a pickled checkpoint."""
        for path in paths:
            self._add_shard(path, weights_only)
        # In transformers' own order, on which some of its rules for names depend.
        self._unclaimed = dict.fromkeys(sorted(self._tensors, key=dot_natural_key))

    def _add_shard(self, path: str, weights_only: bool) -> None:
        if not os.path.isfile(path):
            raise ValueError(f"load_model: the checkpoint lacks its shard '{path}'. Download or copy it again.")
        tensors = load_state_dict(path, weights_only=weights_only, disable_mmap=False)
        starts = _offsets_in(path) if os.fspath(path).endswith(".safetensors") else {}
        for key, tensor in tensors.items():
            if key not in self._tensors:
                self._tensors[key] = tensor.to("meta")
                self._sources[key] = (path, starts[key]) if key in starts else tensor
            elif not _are_same(self.read(key), tensor):
                raise ValueError(
                    f"load_model: '{key}' is in '{path}' and, with other values, in another shard. "
                    "Check that all the shards are of one checkpoint."
                )

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def __getitem__(self, key: str) -> torch.Tensor:
        """Only its shape and its type, on the meta device."""
        return self._tensors[key]

    def read(self, key: str, device: torch.device | str = "cpu") -> torch.Tensor:
        """A copy. The pages of a mapped file would count as the process's memory until loading ends."""
        view, source = self._tensors[key], self._sources[key]
        if isinstance(source, torch.Tensor):
            return source.to(device, copy=True)
        if not view.numel():
            return torch.empty_like(view, device=device)
        (path, start), octets = source, torch.empty(view.nbytes, dtype=torch.uint8, device="cpu")
        with open(path, "rb") as file:
            file.seek(start)
            if file.readinto(octets.numpy().data) != view.nbytes:
                raise ValueError(f"load_model: '{path}' ends within '{key}'. Download or copy it again.")
        return octets.view(view.dtype).view(view.shape).to(device)

    def is_unclaimed(self, key: str) -> bool:
        return key in self._unclaimed

    def claim(self, *choices: str) -> str | None:
        """The first of these keys that is there and has no reader yet."""
        key = next((key for key in choices if key in self._unclaimed), None)
        if key is not None:
            del self._unclaimed[key]
        return key

    def unclaimed(self) -> list[str]:
        return list(self._unclaimed)
