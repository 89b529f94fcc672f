"""A `Quantized` as an epilogue's input, which stands for its real values. Dynamo can trace `real_inputs`."""

import functools
import re
from typing import Any

from gemmsmith._per_group import PerGroup
from gemmsmith._quantized import Quantized, has_origin, refuse_gradient, tensors_of
from gemmsmith._storage import shape_of

_MAX_INPUTS = 16


def has_quantized(inputs: tuple[Any, ...]) -> bool:
    return any(isinstance(x.tensor if isinstance(x, PerGroup) else x, Quantized) for x in inputs)


def scaling_text(text: str, counts: tuple[int, ...]) -> tuple[str, tuple[bool, ...]]:
    """An epilogue that scales its own inputs, and which of them it does that for.

    `counts` says how many tensors each input would become: 1 for an ordinary one, 2 with scales, 3 with zero points.
    """
    found = re.search(r"(?m)^inputs (.*)$", text)
    if found is None or len(names := found[1].split(", ")) != len(counts):
        return text, (False,) * len(counts)
    body = text[found.end() :]
    stem = "q"
    while re.search(rf"\b{stem}\d", text):
        stem += "q"
    room = _MAX_INPUTS - len(names)
    inputs, statements, is_scaled = [], "", []
    for index, (name, count) in enumerate(zip(names, counts, strict=True)):
        # A keyword, such as a reduction's `initial`, takes an input but no expression.
        is_scaled.append(0 < count - 1 <= room and not re.search(rf"\w={name}\b", body))
        if not is_scaled[-1]:
            inputs.append(name)
            continue
        room -= count - 1
        values, scales, *zero = parts = [f"{stem}{index}_{part}" for part in ("values", "scales", "zero")[:count]]
        inputs += parts
        statements += f"\n{name} = ({' - '.join([values, *zero])}) * {scales}"
    return f"{text[: found.start()]}inputs {', '.join(inputs)}{statements}{body}", tuple(is_scaled)


cached_scaling_text = functools.lru_cache(maxsize=256)(scaling_text)


def real_inputs(name: str, text: str, inputs: tuple[Any, ...], rewrite: Any) -> tuple[str, tuple[Any, ...]]:
    """An epilogue and inputs that compute the same with no `Quantized`. `rewrite` evaluates `scaling_text`.

    Scales that broadcast are applied by the epilogue. With any others, the input is dequantized beforehand.
    """
    counts = tuple([len(tensors_of(x)) if _broadcasts(x) else 1 for x in inputs])
    text, is_scaled = rewrite(text, counts)
    result: list[Any] = []
    for x, scaled in zip(inputs, is_scaled, strict=True):
        if scaled:
            refuse_gradient(name, "an input", x)
            result += tensors_of(x)
        elif isinstance(x, PerGroup) and isinstance(x.tensor, Quantized):
            result.append(PerGroup(x.tensor.dequantize()))
        else:
            result.append(x.dequantize() if isinstance(x, Quantized) else x)
    return text, tuple(result)


def _broadcasts(x: Any) -> bool:
    if not isinstance(x, Quantized) or has_origin(x) or any(len(shape_of(t)) > len(x.shape) for t in tensors_of(x)):
        return False
    return x.block is None or all(size in (1, -1) for size in x.block)
