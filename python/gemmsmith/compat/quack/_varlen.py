"""QuACK's `cu_seqlens_m`, `cu_seqlens_k` and `A_idx`, which are the engine's `offsets`, `k_offsets` and `gather`."""

from typing import NamedTuple

from torch import Tensor

from gemmsmith.compat._calls import index_count


class Varlen(NamedTuple):
    cu_seqlens_m: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    A_idx: Tensor | None = None

    @property
    def axis(self) -> str | None:
        """The axis that the groups divide."""
        if self.cu_seqlens_m is not None:
            return "M"
        return None if self.cu_seqlens_k is None else "K"

    def count_groups(self, call: str, A: Tensor) -> int | None:
        """Checks the three arguments, and gives L unless the product is dense."""
        if self.cu_seqlens_m is not None and self.cu_seqlens_k is not None:
            raise ValueError(f"{call}: 'cu_seqlens_m' and 'cu_seqlens_k' were both given, but at most one may be.")
        name, offsets = ("cu_seqlens_m", self.cu_seqlens_m) if self.axis == "M" else ("cu_seqlens_k", self.cu_seqlens_k)
        if self.A_idx is not None:
            index_count(call, "A_idx", self.A_idx, A.device)
            if offsets is None:
                raise ValueError(
                    f"{call}: 'A_idx' was given alone, but needs 'cu_seqlens_m' or 'cu_seqlens_k' to say which axis it "
                    "indexes. For one group, pass [0, len(A_idx)]."
                )
        if offsets is None:
            return None
        if index_count(call, name, offsets, A.device) == 0:
            raise ValueError(f"{call}: '{name}' is empty, but must hold L + 1 offsets, of which the first is 0.")
        return offsets.shape[0] - 1
