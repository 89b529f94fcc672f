"""Memory in which a layer leaves its weights' fp8 copies for the next microbatch.

No counter of PyTorch's sees every write to a weight. So the engine checks a fingerprint of each tile in each call, and
all that is decided here is whether the memory is worth having.
"""

import dataclasses
import math
import os
import re
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gemmsmith import _native
from gemmsmith._operands.protocol import tensors_of, untracked
from gemmsmith.torch._ops import modes

_TILE, _WORDS_OF_A_TILE = 128, 34 * 1024 // 4
_WEIGHT = re.compile(r"w_in|w_out|(?!.*norm).*weight")
_MOST_IDLE_CALLS = 8
"""A step's first microbatch finds no gradient. After more such calls in a row, nothing is being accumulated."""
_MOST_ENTRIES = 16
_MARK = "_is_gemmsmith_fp8_cache"


@dataclasses.dataclass
class _Entry:
    memory: torch.Tensor
    idle_calls: int = 0


_entries: Any = WeakIdKeyDictionary()
"""By the first weight, and then by all that decides what lies where in the memory."""


def is_cache(leaf: Any) -> bool:
    return type(leaf) is torch.Tensor and _MARK in leaf.__dict__


def _accumulates(weight: torch.Tensor) -> bool:
    return weight.is_leaf and weight.requires_grad and (weight.grad is not None or hasattr(weight, "main_grad"))


def _allocated(recipe: _native.Recipe, arguments: tuple[Any, ...], weights: list[torch.Tensor]) -> _Entry | None:
    tiles = sum(math.prod((*x.shape[:-2], *(-(-size // _TILE) for size in x.shape[-2:]))) for x in weights)
    try:
        problems = _native.describe(recipe, *untracked(arguments)).problems
        if tiles * _WORDS_OF_A_TILE >= 2**31 or not any("float8" in line for line in problems):
            return None
        memory = torch.zeros(tiles * _WORDS_OF_A_TILE, dtype=torch.int32, device=weights[0].device)
    except (TypeError, ValueError, torch.OutOfMemoryError):  # The call itself raises for a bad argument.
        return None
    setattr(memory, _MARK, True)
    return _Entry(memory)


def with_cache(recipe: _native.Recipe, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The same arguments, and a cache as the recipe's last if that is worth it."""
    if not torch.is_grad_enabled() or modes.is_traced() or os.environ.get("GEMMSMITH_FP8_CACHE") == "0":
        return arguments
    named = [x for x, (name, _) in zip(arguments, recipe.parameters, strict=False) if _WEIGHT.fullmatch(name)]
    weights = [x for x in tensors_of(*named) if modes.is_plain(x) and x.dim() > 1 and not modes.is_abstract(x)]
    # A CUDA graph would outlive the memory.
    if not weights or (weights[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return arguments
    owners = [x if x._base is None else x._base for x in weights]
    layouts = tuple(
        (id(owner), x.storage_offset(), x.shape, x.stride(), x.dtype) for owner, x in zip(owners, weights, strict=True)
    )
    key = recipe.text, layouts, torch.cuda.current_stream(weights[0].device) if weights[0].is_cuda else None
    entries, accumulates = _entries.get(owners[0], {}), any(map(_accumulates, owners))
    entry = entries.get(key) or (_allocated(recipe, arguments, weights) if accumulates else None)
    if entry is None:
        return arguments
    entry.idle_calls = 0 if accumulates else entry.idle_calls + 1
    kept = [item for item in (entries | {key: entry}).items() if item[1].idle_calls <= _MOST_IDLE_CALLS]
    _entries[owners[0]] = dict(kept[-_MOST_ENTRIES:])
    return *arguments, *[None] * (len(recipe.parameters) - len(arguments) - 1), entry.memory
