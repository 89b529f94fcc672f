"""gpt-oss's experts: stacks of `_blocks`, (E, N, K/32, 16), beside their `_scales`."""

from collections.abc import Mapping
from typing import Any

from gemmsmith.hf._readers.reader import Entry, Reader
from gemmsmith.hf._readers.scaled import claim_scaled, need_scales
from gemmsmith.hf._schemes import MXFP4
from gemmsmith.hf._stored import Stored


class Mxfp4(Reader):
    ending = "_blocks", ""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        """It has no variants."""

    def claim(self, entry: Entry) -> Stored:
        scales = need_scales(entry) if entry.key == entry.name else entry.need(entry.name + "_scales")
        return claim_scaled(entry, MXFP4, scales)._replace(is_out_by_in=True)
