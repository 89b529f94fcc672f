"""The operators that stand for `gs.sparse24` and `Sparse24.to_dense` in PyTorch's graphs. Neither has a derivative."""

import operator

import torch

from gemmsmith import _native
from gemmsmith._sparse import Sparse24, stored_shapes
from gemmsmith._sparsify import compressed
from gemmsmith._torch.operators import define


def sparse24(b: torch.Tensor, prune: bool) -> list[torch.Tensor]:
    return list(torch.ops.gemmsmith.sparse24.default(b.detach(), prune))


def lines(sparse: Sparse24) -> torch.Tensor:
    """The dense values, with K last."""
    tensors = sparse._values, sparse._positions
    result: torch.Tensor = torch.ops.gemmsmith.sparse24_lines.default(*tensors, operator.index(sparse._depth))
    return result


def _fake_sparse24(b: torch.Tensor, prune: bool) -> list[torch.Tensor]:
    values, positions = stored_shapes(tuple(b.shape), b.dtype.itemsize)
    return [b.new_empty(values), b.new_empty(positions, dtype=torch.int64)]


def _lines(values: torch.Tensor, positions: torch.Tensor, depth: int) -> torch.Tensor:
    result: torch.Tensor = _native.sparse24_lines(Sparse24(values, positions, None, None, depth, True))
    return result


def _fake_lines(values: torch.Tensor, positions: torch.Tensor, depth: int) -> torch.Tensor:
    return values.new_empty((*values.shape[:-1], depth))


define("sparse24(Tensor b, bool prune) -> Tensor[]", compressed, _fake_sparse24)
define("sparse24_lines(Tensor values, Tensor positions, int depth) -> Tensor", _lines, _fake_lines)
