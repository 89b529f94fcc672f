"""Which rows of x meet which matrix of w, and where their results go."""

from typing import Any, NamedTuple

from torch import Tensor

import gemmsmith as gs
from gemmsmith.compat._calls import Shape, index_count, require_shape, shape_of
from gemmsmith.compat.triton_kernels._checks import require_count, require_instance
from gemmsmith.compat.triton_kernels._mx import real_shape
from gemmsmith.compat.triton_kernels._tables import Slots
from gemmsmith.compat.triton_kernels.routing import GatherIndx, RoutingData, ScatterIndx, offsets_of

CALL = "matmul_ogs"


def _shortcut(index: GatherIndx | ScatterIndx, top_k: int, x: Tensor) -> Slots | None:
    """What `routing` left on an index, if that still describes it."""
    slots: Slots | None = index._source
    if slots is None or slots.were_read or "src_indx" in index.__dict__:
        return None
    return slots if slots.rows.shape[1] == top_k and slots.rows.device == x.device else None


def _tokens(index: GatherIndx, top_k: int, x: Tensor) -> Tensor:
    if slots := _shortcut(require_instance(CALL, "gather_indx", index, GatherIndx), top_k, x):
        return slots.tokens
    index_count(CALL, "gather_indx.src_indx", index.src_indx, x.device)
    return index.src_indx if top_k == 1 else index.src_indx // top_k


def _rows_by_token(index: ScatterIndx, top_k: int, x: Tensor) -> Tensor:
    if slots := _shortcut(require_instance(CALL, "scatter_indx", index, ScatterIndx), top_k, x):
        return slots.rows
    count = index_count(CALL, "scatter_indx.src_indx", index.src_indx, x.device)
    if count % top_k:
        raise ValueError(
            f"{CALL}: 'scatter_indx.src_indx' has {count} entries, but must have {top_k} for each token, "
            "as 'routing_data.n_expts_act' says."
        )
    return index.src_indx.reshape(count // top_k, top_k)


class Layout(NamedTuple):
    """The checked operands of a call, in the engine's terms."""

    w: Tensor
    shape: Shape
    """Of the product, which has a row for each sorted row."""
    offsets: Tensor | None
    gather: Tensor | None
    scatter: Tensor | None
    """(T, k): the rows that each token sums."""

    @classmethod
    def of(
        cls, x: Tensor, w: Tensor, data: RoutingData | None, gather: GatherIndx | None, scatter: ScatterIndx | None
    ) -> "Layout":
        x_shape, w_shape = tuple(x.shape), real_shape(w, -2)
        if len(x_shape) == 3:
            for name, value in {"routing_data": data, "gather_indx": gather, "scatter_indx": scatter}.items():
                if value is not None:
                    raise ValueError(
                        f"{CALL}: '{name}' was given with an 'x' of {x_shape}, but a batched product takes none. "
                        "Flatten x to (rows, K)."
                    )
        top_k, offsets = 1, None
        if data is not None:
            offsets = offsets_of(CALL, require_instance(CALL, "routing_data", data, RoutingData), x.device)
            top_k = require_count(CALL, "routing_data.n_expts_act", data.n_expts_act, 1)
        matrices = x_shape[:-2] if offsets is None else (offsets.shape[0] - 1,)
        fits = len(x_shape) in (2, 3) and len(w_shape) in (2, 3) and x_shape[-1] == w_shape[-2]
        if not fits or (w_shape[:-2] or (1,)) != (matrices or (1,)):
            rule = "without routing they must be (M, K) and (K, N), or (B, M, K) and (B, K, N)"
            if offsets is not None:
                rule = f"with {matrices[0]} experts in 'routing_data' they must be (rows, K) and ({matrices[0]}, K, N)"
            raise ValueError(f"{CALL}: 'x' is {x_shape} and 'w' is {w_shape}, but {rule}.")
        if x.dtype != w.dtype and x.dtype.itemsize > 1 and w.dtype.itemsize > 1:
            raise TypeError(
                f"{CALL}: 'x' is {x.dtype} and 'w' is {w.dtype}, but they must agree unless one has 8 bits. "
                "Convert one of them."
            )

        tokens = None if gather is None else _tokens(gather, top_k, x)
        count = x_shape[-2] if tokens is None else tokens.shape[0]
        rows = None if scatter is None else _rows_by_token(scatter, top_k, x)
        if w_shape[:-2] != matrices:
            w = w.unsqueeze(0) if matrices else w[0]
        return cls(w, (*x_shape[:-2], count, w_shape[-1]), offsets, tokens, rows)

    def bias(self, bias: Tensor | None) -> Any:
        """(N), or a row for each matrix of w, as an input."""
        if bias is None:
            return None
        require_shape(CALL, "bias", bias, (*(self.w.shape[:-2] or (1,)), self.shape[-1]), self.shape[-1:])
        if bias.ndim == 1 or self.w.ndim == 2:
            return bias
        return bias.unsqueeze(1) if self.offsets is None else gs.per_group(bias)

    def weight_scale(self, scale: Tensor | None) -> Any:
        """One scale, or one for each matrix of w, as an input."""
        if scale is None:
            return None
        name, count = "flex_ctx.rhs_data.scale", self.w.shape[0] if self.w.ndim == 3 else 1
        shape = shape_of(CALL, name, scale)
        if scale.numel() == 1:
            return scale.view(())
        if scale.numel() != count:
            others = f", or {count}: one for each matrix of 'w'" if count > 1 else ", since 'w' is one matrix"
            raise ValueError(f"{CALL}: '{name}' is {shape}, but must have one element{others}.")
        return scale.reshape(count, 1, 1) if self.offsets is None else gs.per_group(scale.reshape(count))

    def column(self, name: str, vector: Tensor | None) -> Tensor | None:
        """A value for each sorted row, as an input."""
        return None if vector is None else require_shape(CALL, name, vector, (self.shape[-2],)).unsqueeze(1)
