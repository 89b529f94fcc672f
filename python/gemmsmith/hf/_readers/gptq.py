"""GPTQ. The words of `qweight` run along K, and `g_idx` has each input's group."""

import re
from collections.abc import Mapping
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.hf._readers.fields import one_of, refuse, word_of
from gemmsmith.hf._readers.integers import bytes_of, claim_order, codes_of, integer_weight, signed
from gemmsmith.hf._readers.qweight import QweightReader, claim_groups
from gemmsmith.hf._readers.reader import Entry, contradicts
from gemmsmith.hf._schemes import Scheme
from gemmsmith.hf._stored import Stored

_ONES = {4: 0x11111111, 8: 0x01010101}
_BORROWING_RELEASES = (0, 9, 0), (7, 7, 0)
"""The first and the last release of GPTQModel that are known to subtract `_ONES` from whole words."""


def _is_known_to_borrow(fields: Mapping[str, Any]) -> bool:
    """By `meta.quantizer`, which lists the writers as in "gptqmodel:4.2.5" or "gptqmodel:5.0.0-dev"."""
    meta, (first, last) = fields.get("meta"), _BORROWING_RELEASES
    writers = str(meta.get("quantizer")) if isinstance(meta, Mapping) else ""
    if found := re.search(r"gptqmodel:(\d+)\.(\d+)\.(\d+)([-+.\w]*)", writers):
        release = tuple(map(int, found.groups()[:3]))
        return first <= release < last or (release == last and not found[4])
    return False


class Gptq(QweightReader):
    def __init__(self, fields: Mapping[str, Any]) -> None:
        one_of(fields, "is_marlin_format", False, None)
        names = [name for name in ("checkpoint_format", "format") if fields.get(name)]
        layouts = {word_of(fields, name, "gptq", "gptq_v2") for name in names}
        if len(layouts) > 1:
            refuse("the checkpoint's format and its checkpoint_format differ")
        self._is_v2, self._borrows = "gptq_v2" in layouts, _is_known_to_borrow(fields)
        super().__init__(fields)

    def scheme_of(self, fields: Mapping[str, Any]) -> Scheme:
        return super().scheme_of(fields)._replace(has_zero_points=not one_of(fields, "sym", True, False))

    def _zero_points(self, words: torch.Tensor, bits: int, width: int) -> torch.Tensor:
        """As (N, groups). Version 1 stores each less one."""
        words = words if self._is_v2 else words + _ONES[bits]
        return signed(codes_of(bytes_of(words), bits)[:, :width], bits).T

    def _check_zeros(self, key: str, words: torch.Tensor, scheme: Scheme, width: int) -> None:
        """In version 1, a zero point of 0 borrows from the next in its word, spoils it or leaves it, by the writer."""
        bits = scheme.bits
        if not scheme.has_zero_points:
            if self._zero_points(words, bits, width).any():
                version = "gptq_v2" if self._is_v2 else "gptq"
                contradicts(key, f"is not what symmetric weights have in the format '{version}'")
        elif not self._is_v2 and not self._borrows:
            codes = codes_of(bytes_of(words), bits).reshape(-1, 32 // bits)
            if (codes[..., :-1] == (1 << bits) - 1).any():
                refuse(
                    f"'{key}' has a zero point of 0, which is ambiguous in the format 'gptq': writers store it in "
                    "different ways, and meta.quantizer names none that is known. The format 'gptq_v2' has one meaning"
                )

    def claim(self, entry: Entry) -> Stored:
        (fields, scheme), files = self.config_of(entry), entry.files
        words, width = entry.matrix_shape(torch.int32)
        depth = words * 32 // scheme.bits
        scales, zeros = claim_groups(entry, scheme, width, depth)
        self._check_zeros(zeros, files.read(zeros), scheme, width)
        is_reordered = fields.get("desc_act") and scheme.groups_in(depth) > 1
        groups = (entry.need if is_reordered else entry.take)(entry.beside("g_idx"))
        order = claim_order(entry, scheme, depth, groups) if groups else None

        def read(device: torch.device) -> gs.Quantized:
            shifts = (
                self._zero_points(files.read(zeros, device), scheme.bits, width) if scheme.has_zero_points else None
            )
            octets = bytes_of(files.read(entry.key, device).T)
            return integer_weight(scheme, octets, files.read(scales, device).T, shifts, order)

        return Stored(entry.keys, scheme, (width, depth), read, is_out_by_in=True, order=order)
