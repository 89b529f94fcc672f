"""transformers' and vLLM's "fp8": e4m3 weights with a scale for each block, each row or the whole."""

import re
from collections.abc import Mapping
from typing import Any

from gemmsmith._operands.quantized import Block
from gemmsmith.hf._readers.fields import checked_block, names_of, one_of, word_of
from gemmsmith.hf._readers.reader import Entry, Reader
from gemmsmith.hf._readers.scaled import claim_scaled, need_scales
from gemmsmith.hf._schemes import FP8, Inputs, Layer, Scheme
from gemmsmith.hf._stored import Stored


def _block_from(values: tuple[int, ...], scales: tuple[int, ...], default: Block | None) -> Block | None:
    """The blocks that the count of scales implies. `default` if it fits, and also if nothing does."""
    if len(scales) < 2 or len(scales) != len(values):
        return None
    sizes, counts = values[-2:], scales[-2:]
    if default and all(-(-size // own) == count for size, own, count in zip(sizes, default, counts, strict=True)):
        return default
    if counts in ((1, 1), (sizes[0], 1)):
        return None
    rows, columns = (-1 if count <= 1 else size / count for size, count in zip(sizes, counts, strict=True))
    # Any other quotient is more likely to come from a last block that is short.
    is_plain = all(n == -1 or (n == int(n) and int(n).bit_count() == 1) for n in (rows, columns))
    return (int(rows), int(columns)) if is_plain else default


def _is_under(name: str, pattern: str) -> bool:
    """transformers' rule for `modules_to_not_convert`: a pattern of the name's first parts, or the name's end."""
    try:
        return name.endswith(pattern) or bool(re.match(rf"(?:{pattern})(?:$|(?=\.)|(?<=\.))", name))
    except re.error:
        return False


class Fp8(Reader):
    def __init__(self, fields: Mapping[str, Any]) -> None:
        one_of(fields, "fmt", "e4m3")
        one_of(fields, "expert_dtype", "fp8", None)
        self._is_static = word_of(fields, "activation_scheme", "dynamic", "static") == "static"
        self._power_of_two = one_of(fields, "scale_fmt", "float", None, "ue8m0") == "ue8m0" and not self._is_static
        size = fields.get("weight_block_size", (128, 128))
        self._block = None if size is None else checked_block("weight_block_size", size)
        self._states_block = fields.get("weight_block_size") is not None
        self._skipped = names_of(fields, "modules_to_not_convert") or names_of(fields, "ignored_layers")

    def asks_for(self, layer: Layer) -> bool:
        return not any(_is_under(name, pattern) for name in layer.names for pattern in self._skipped)

    def claim(self, entry: Entry) -> Stored:
        scales = need_scales(entry)
        shapes = tuple(entry.files[entry.key].shape), tuple(entry.files[scales].shape)
        block = self._block if self._states_block else _block_from(*shapes, self._block)
        along_k = None if self._is_static else (1, block[1] if block else -1)
        inputs = Inputs(along_k, self._is_static, power_of_two=self._power_of_two)
        return claim_scaled(entry, Scheme(FP8, block, inputs if self.asks_for(entry.layer) else None), scales)
