"""The operators that the pass puts into graphs. Autograd has been traced by then, so they have no derivatives."""

from typing import Any

import torch

from gemmsmith._sparse import sparse_tensors, stored_shapes
from gemmsmith._sparsify import sparse24
from gemmsmith._torch.operators import _CALL, _LATER_OPTIONS, LIBRARY, _fake_fused, _fused


def _from_cutlass(packed: torch.Tensor, meta: torch.Tensor) -> list[torch.Tensor]:
    return list(sparse_tensors(sparse24((packed.detach(), meta))))


def _fake_from_cutlass(packed: torch.Tensor, meta: torch.Tensor) -> list[torch.Tensor]:
    values, positions = stored_shapes((2 * packed.shape[1], packed.shape[0]), packed.dtype.itemsize)
    return [packed.new_empty(values), packed.new_empty(positions, dtype=torch.int64)]


def _define(schema: str, compute: Any, fake: Any, *tags: torch.Tag) -> Any:
    name = LIBRARY.define(schema, tags=tags)
    LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmsmith::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.gemmsmith, name).default


COMPILED = _define(f"compiled({_CALL}, str dtypes, {_LATER_OPTIONS}) -> Tensor[]", _fused, _fake_fused)
# The conversion waits for its check of the metadata, so a CUDA graph cannot hold it.
FROM_CUTLASS = _define(
    "sparse24_from_cutlass(Tensor packed, Tensor meta) -> Tensor[]",
    _from_cutlass,
    _fake_from_cutlass,
    torch.Tag.cudagraph_unsafe,
)
