"""What AWQ and GPTQ share: their configs' widths and groups, and a layer's `qweight`, `qzeros` and `scales`."""

from collections.abc import Mapping
from typing import Any

import torch

from gemmsmith.hf._readers.fields import checked_group, checked_pattern, one_of, table_of
from gemmsmith.hf._readers.reader import FLOATS, Entry, Reader, contradicts
from gemmsmith.hf._schemes import Scheme


class QweightReader(Reader):
    ending = ".qweight", ".weight"

    def __init__(self, fields: Mapping[str, Any]) -> None:
        one_of(fields, "pack_dtype", "int32")
        for name in ("rotation", "activation", "adapter"):
            one_of(fields, name, None, {})
        self._usual = fields, self.scheme_of(fields)
        self._special = []
        for pattern, changes in table_of(fields, "dynamic").items():
            own = {**fields, **changes}
            found = None if pattern.startswith("-:") else (own, self.scheme_of(own))
            text = pattern[2:] if pattern.startswith(("-:", "+:")) else pattern
            self._special.append((checked_pattern("dynamic", text), found))

    def scheme_of(self, fields: Mapping[str, Any]) -> Scheme:
        bits = one_of(fields, "bits", 4, 8)
        block = checked_group("group_size", fields.get("group_size", 128), bits)
        return Scheme(f"int{bits}", block, has_zero_points=True)

    def config_of(self, entry: Entry) -> tuple[Mapping[str, Any], Scheme]:
        """With the changes of the first pattern in `dynamic` that matches the layer."""
        if entry.key != entry.beside("qweight"):
            contradicts(entry.key, f"is quantized, but the config would have it stored as '{entry.beside('qweight')}'")
        found = next((x for pattern, x in self._special if pattern.match(entry.layer.names[0])), self._usual)
        return found or contradicts(entry.key, "is quantized, but the config's 'dynamic' leaves its layer out")


def claim_groups(entry: Entry, scheme: Scheme, width: int, depth: int) -> tuple[str, str]:
    """The keys of the scales, (groups, N), and of the zero points, whose words run along N."""
    groups, words = scheme.groups_in(depth), -(-width * scheme.bits // 32)
    scales = entry.checked(entry.need(entry.beside("scales")), (groups, width), *FLOATS)
    zeros = entry.checked(entry.need(entry.beside("qzeros")), (groups, words), torch.int32)
    # AutoGPTQ gives a bias of zeros to each layer that has none.
    if entry.files.is_unclaimed(bias := entry.beside("bias")) and not entry.files.read(bias).any():
        entry.take(bias)
    return scales, zeros
