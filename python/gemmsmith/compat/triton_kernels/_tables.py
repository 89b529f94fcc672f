"""The tables that describe a routing, but that a product does not need. Each is built when it is first read.

Nothing here reads a tensor back from its device.
"""

from functools import cached_property
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor

TILE_ROWS = (16, 32, 64, 128)
Record = TypeVar("Record", bound="Deferred")
SlotOrder: TypeAlias = Literal["same", "live", "expert"]
"""A token's slots are its choices as they stand, or with the live ones first, or by ascending expert."""


class Deferred:
    """A base of dataclasses whose instances may leave fields to a `source`, under the names in `_source_names`."""

    _source_names: ClassVar[dict[str, str]]
    _source: Any = None

    @classmethod
    def _backed_by(cls: type[Record], source: object, **fields: Any) -> Record:
        record = object.__new__(cls)
        for name, value in {**fields, "_source": source}.items():
            setattr(record, name, value)
        return record

    def __getattr__(self, name: str) -> Any:
        if name in self._source_names and self._source is not None:
            return getattr(self._source, self._source_names[name])
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def prefix_sums(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


def most_tiles(rows: int, experts: int, tile_rows: int) -> int:
    """The worst routing gives all experts but the last a single row."""
    alone = min(rows, experts - 1)
    return alone + -(-(rows - alone) // tile_rows)


class Tiles:
    """How the rows of each expert divide into tiles."""

    def __init__(self, offsets: Tensor, rows: int) -> None:
        self._offsets, self._rows = offsets, rows

    @cached_property
    def counts(self) -> Tensor:
        return self._offsets.diff()

    @cached_property
    def first_tiles(self) -> dict[int, Tensor]:
        return {size: prefix_sums((self.counts + (size - 1)) // size) for size in TILE_ROWS}

    @cached_property
    def owners(self) -> dict[int, Tensor]:
        experts = len(self.counts)
        count = most_tiles(self._rows, experts, TILE_ROWS[0])
        tile = torch.arange(count, dtype=torch.int32, device=self._offsets.device)

        def owners_of(first: Tensor) -> Tensor:
            expert = torch.searchsorted(first[1:], tile, right=True, out_int32=True)
            return torch.where(expert < experts, (tile - first[expert]) * 65536 + expert, -1)

        return {size: owners_of(first) for size, first in self.first_tiles.items()}


class Slots:
    """The maps between slots and sorted rows, in triton_kernels' numbering of a token's slots.

    `tokens` and `rows` come from `gs.sort_by_expert`. Sorted rows do not depend on the order of a token's choices, so
    products can use those two as they stand.
    """

    def __init__(self, offsets: Tensor, tokens: Tensor, rows: Tensor, order: SlotOrder) -> None:
        self.offsets, self.tokens, self.rows, self._order = offsets, tokens, rows, order

    @property
    def were_read(self) -> bool:
        """Whether the caller has the maps, and so may have changed them."""
        return "_maps" in self.__dict__

    @cached_property
    def _maps(self) -> tuple[Tensor, Tensor]:
        """Both at once, so that a change to one cannot leak into the other."""
        rows, count = self.rows, self.rows.numel()
        if self._order != "same":
            # Within a token, a lower expert has a lower row.
            key = (rows < 0).int() if self._order == "live" else rows.masked_fill(rows < 0, count)
            rows = rows.gather(1, key.argsort(dim=1, stable=True))
        rows, slots = rows.flatten(), torch.arange(count, dtype=torch.int32, device=rows.device)
        # A dead slot's row of -1 lands on a spare last entry.
        return rows, rows.new_full((count + 1,), -1).index_put_((rows,), slots)[:-1]

    @property
    def row_of_slot(self) -> Tensor:
        return self._maps[0]

    @property
    def slot_of_row(self) -> Tensor:
        return self._maps[1]
