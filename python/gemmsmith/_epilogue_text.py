"""Reads and rewrites an epilogue's canonical text, which is all that a framework's graph holds of it."""

import ast
import functools
import itertools
import re

from gemmsmith import _native


def without_blocks(epilogue: _native.Epilogue) -> str:
    """Its text with one scale for each quantized output that had blocks, which a sketch could not count."""
    text = re.sub(r", block=\([^)]*\)", "", epilogue.text)
    text = re.sub(r"(quantize\(.*?, )mxfp\w+\)", r"\1float8_e4m3fn)", text)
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


def without_initial_values(text: str) -> str:
    return re.sub(r", initial=[^,)]*", "", text)


def sees_axes(text: str) -> bool:
    """Whether an epilogue's results would change with an axis more or less."""
    return re.search(r"\b(sum|amax|absmax|quantize)\(|\bseed=", text) is not None


def quantizing(text: str, format: str, block: tuple[int, int], symmetric: bool) -> str:
    """The text with its one output quantized."""
    body, result = text.rsplit("return ", 1)
    return f"{body}return quantize({result.strip()}, {format}, block={block}, symmetric={symmetric})"


@functools.lru_cache(maxsize=256)
def with_outputs(text: str, wanted: tuple[bool, ...], name: str) -> _native.Epilogue:
    """The epilogue of a canonical text, with only some of its outputs.

    An exported graph holds text and not the activation, and learns which gradients are wanted only when it is trained.
    """
    body, results = text.rsplit("return ", 1)
    outputs = ast.parse(results, mode="eval").body
    assert isinstance(outputs, ast.Tuple)
    kept = [results[x.col_offset : x.end_col_offset] for x in itertools.compress(outputs.elts, wanted)]
    return _native.Epilogue.parse(f"{body}return {', '.join(kept)}".encode(), name)
