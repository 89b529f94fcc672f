"""The gradients of the operands of ragged and gathered products. Ragged rows and a ragged K give each other's."""

import functools
from collections.abc import Sequence

import torch

from gemmsmith._options import Options
from gemmsmith._torch import frozen
from gemmsmith._torch.arguments import joined
from gemmsmith._torch.gather import gathered, scattered
from gemmsmith._torch.operands import Dense, Layout, Multiply, gradient_of_a
from gemmsmith._torch.shapes import Size


class _Gathered(Dense):
    """A gather with no groups, which may have batch axes."""

    def of_a(self, dz: torch.Tensor, b_parts: Sequence[torch.Tensor], axis: int, layout: Layout) -> torch.Tensor:
        def in_float32(a: torch.Tensor, b: torch.Tensor, dtype: str = "float32") -> torch.Tensor:
            return self.multiply(a, b, dtype)

        *batch, count, depth = layout.shape
        rows = gradient_of_a(in_float32, dz, b_parts, axis, Layout((*batch, dz.shape[-2], depth), False))
        assert self.options.gather is not None
        return scattered(rows.float(), self.options.gather, count).to(dz.dtype)

    def of_parts(
        self, a: torch.Tensor, dz: torch.Tensor, axis: int, layouts: Sequence[Layout], wanted: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        assert self.options.gather is not None
        return super().of_parts(gathered(a, self.options.gather), dz, axis, layouts, wanted)


class _Ragged(Dense):
    def _rows_at_source(
        self, left: object, right: object, offsets: object, count: Size, dtype: torch.dtype
    ) -> torch.Tensor:
        """A product with ragged rows, each added to the one of `count` that it was gathered from."""
        options = self.options._replace(offsets=offsets, k_offsets=None, gather=None)
        if self.options.gather is None:
            return self.multiply(left, right, str(dtype).removeprefix("torch."), options=options)
        rows = self.multiply(left, right, "float32", options=options)
        return scattered(rows, self.options.gather, count).to(dtype)


class _RaggedRows(_Ragged):
    def of_a(self, dz: torch.Tensor, b_parts: Sequence[torch.Tensor], axis: int, layout: Layout) -> torch.Tensor:
        b_transposed = joined([part.mT for part in b_parts], -3 - axis)
        return self._rows_at_source(dz, b_transposed, self.options.offsets, layout.shape[0], dz.dtype)

    def of_b(self, a: torch.Tensor, dz: torch.Tensor, layout: Layout) -> torch.Tensor:
        options = self.options._replace(offsets=None, k_offsets=self.options.offsets)
        multiply = functools.partial(self.multiply, options=options)
        if layout.is_column_major and options.gather is None:
            return multiply(dz.mT, a).mT
        return multiply(a.mT, dz, column_major=layout.is_column_major)  # Only the first operand can be gathered.


class _RaggedDepth(_Ragged):
    def of_a(self, dz: torch.Tensor, b_parts: Sequence[torch.Tensor], axis: int, layout: Layout) -> torch.Tensor:
        b_parts = [frozen.widened(part, dz.dtype) for part in b_parts]
        if len(b_parts) > 1 and not all(map(torch.is_tensor, b_parts)):
            raise NotImplementedError(
                "matmul: 'b' is a concat with scales for each group of 'k_offsets', which gives 'a' no gradient. "
                "Join the parts beforehand."
            )
        b = b_parts[0] if len(b_parts) == 1 else torch.cat(tuple(b_parts), axis)
        return self._rows_at_source(b, dz.mT, self.options.k_offsets, layout.shape[1], dz.dtype).mT

    def of_parts(
        self, a: torch.Tensor, dz: torch.Tensor, axis: int, layouts: Sequence[Layout], wanted: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        db = self.multiply(a.mT, dz, options=self.options._replace(offsets=self.options.k_offsets, k_offsets=None))
        return [db] if len(layouts) == 1 else [*db.split_with_sizes([layout.shape[axis] for layout in layouts], axis)]


def rule_for(multiply: Multiply, options: Options) -> Dense:
    """How to find the operands' gradients for a call that had the indices in `options`."""
    if options.offsets is not None:
        return _RaggedRows(multiply, options)
    if options.k_offsets is not None:
        return _RaggedDepth(multiply, options)
    return (Dense if options.gather is None else _Gathered)(multiply, options)
