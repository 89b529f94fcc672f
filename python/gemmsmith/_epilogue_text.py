"""What the frameworks' shape rules read from an epilogue's canonical text."""

import functools
import re

from gemmsmith import _native


def without_blocks(epilogue: _native.Epilogue) -> str:
    """Its text with one scale for each quantized output that had blocks, which a sketch could not count."""
    text = re.sub(r", block=\([^)]*\)", "", epilogue.text)
    text = re.sub(r"(quantize\(.*, )mxfp\w+\)", r"\1float8_e4m3fn)", text)
    for _, block, _, _, source, _ in epilogue.packings:
        if block is not None and source is not None:
            text = re.sub(rf"\bscale={epilogue.inputs[source]}\b", "scale=1.0", text)
    return text


@functools.lru_cache(maxsize=1024)
def read_elementwise(epilogue: _native.Epilogue) -> tuple[bool, ...]:
    """Which inputs are read other than as a seed, an initial value or blocks' scales, which have axes of their own."""
    body = re.sub(r"(?m)^(version|inputs) .*$|\b(initial|seed)=\w+", "", without_blocks(epilogue))
    names = set(re.findall(r"\b\w+\b(?![(=])", body))
    return tuple(name in names for name in epilogue.inputs)
