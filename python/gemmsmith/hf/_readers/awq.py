"""AWQ's "gemm" layout. `qweight` is (K, N/8), and its words and those of `qzeros` interleave eight outputs."""

from collections.abc import Mapping
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.hf._readers.fields import one_of, word_of
from gemmsmith.hf._readers.integers import bytes_of, codes_of, integer_weight, paired, signed
from gemmsmith.hf._readers.qweight import QweightReader, claim_groups
from gemmsmith.hf._readers.reader import Entry, contradicts
from gemmsmith.hf._schemes import Scheme
from gemmsmith.hf._stored import Stored


def _by_output(words: torch.Tensor) -> torch.Tensor:
    """(N, rows) codes of (rows, N/8) words, whose nibbles are outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
    return codes_of(bytes_of(words), 4).view(len(words), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)


class Awq(QweightReader):
    def scheme_of(self, fields: Mapping[str, Any]) -> Scheme:
        for name in ("version", "format", "checkpoint_format"):
            word_of(fields, name, "gemm")
        if fields.get("backend") == "llm-awq":
            one_of(fields, "backend", "autoawq")
        one_of(fields, "bits", 4)
        return super().scheme_of(fields)

    def claim(self, entry: Entry) -> Stored:
        _, scheme = self.config_of(entry)
        depth, words = entry.matrix_shape(torch.int32)
        if depth % 2:
            contradicts(entry.key, f"has {depth} inputs, but 4-bit weights need an even number")
        scales, zeros = claim_groups(entry, scheme, 8 * words, depth)

        def read(device: torch.device) -> gs.Quantized:
            values, zero_codes = (_by_output(entry.files.read(key, device)) for key in (entry.key, zeros))
            return integer_weight(scheme, paired(values), entry.files.read(scales, device).T, signed(zero_codes, 4))

        return Stored(entry.keys, scheme, (8 * words, depth), read, is_out_by_in=True)
