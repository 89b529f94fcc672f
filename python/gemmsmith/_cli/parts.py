"""Keeps quantized values from being used without their scales and zero points."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gemmsmith._cli import files, reading
from gemmsmith._cli.files import Location
from gemmsmith._cli.reading import Tensor

_NOUNS = {"scale": "scales", "zero_point": "zero points", "global_scale": "a global scale"}
_NEUTRAL = {"scale": 1, "zero_point": 0, "global_scale": 1}
_ENDINGS = {"scale": ("_scale", "_scale_inv"), "zero_point": ("_zero_point",), "global_scale": ("_scale_2",)}


class Inputs(NamedTuple):
    """What an epilogue has to apply scales and zero points with, if it does so by itself."""

    places: Sequence[Location] = ()
    can_multiply: bool = False


def beside(tensor: Tensor) -> dict[str, Location]:
    """Where its scales and other parts belong. Without a label, only the names of its neighbours can tell."""
    if tensor.label is not None:
        return {part: files.with_ending(tensor.place, f"_{part}") for part in _NOUNS if part in tensor.label.parts}
    if tensor.array.itemsize > 1 or tensor.array.dtype == bool:
        return {}
    places = ((part, files.with_ending(tensor.place, ending)) for part in _NOUNS for ending in _ENDINGS[part])
    return {part: place for part, place in places if files.exists(place)}


def _unused(tensor: Tensor, inputs: Inputs) -> dict[str, Location]:
    """The parts that would change the values, and that are no input of the epilogue."""

    def is_needed(part: str, place: Location) -> bool:
        if not files.exists(place):
            return True
        if any(files.is_same(place, named) for named in inputs.places):
            return False
        array = reading.read(str(place)).array
        return array.dtype.kind == "V" or bool(np.any(array != _NEUTRAL[part]))

    return {part: place for part, place in beside(tensor).items() if is_needed(part, place)}


def _has_given_scale(tensor: Tensor) -> bool:
    return tensor.label is not None and "given_scale" in tensor.label.parts


def _described(parts: dict[str, Location]) -> str:
    return " and ".join(
        f"{_NOUNS[part]} in {place}{'' if files.exists(place) else ', which is missing'}"
        for part, place in parts.items()
    )


def require_for_operand(x: str, tensor: Tensor, given: dict[str, str | None], inputs: Inputs) -> None:
    """`given` has the values of --scale-X, --zero-point-X and --global-scale-X, by part."""
    if _has_given_scale(tensor) and given["scale"] is None:
        raise ValueError(
            f"{x} is {tensor.text}, whose values were divided by the scale= of quantize(). Give that with "
            f"--scale-{x}, or use the values as they are with --scale-{x} 1."
        )
    if missing := {part: place for part, place in _unused(tensor, inputs).items() if given[part] is None}:
        flags = {part: f"--{part.replace('_', '-')}-{x}" for part in missing}
        raise ValueError(
            f"{x} is {tensor.text}, which is quantized, with {_described(missing)}. Without those its values are "
            f"wrong. Add {' '.join(f'{flags[part]} {place}' for part, place in missing.items())}, or use the values "
            f"as they are with {' '.join(f'{flags[part]} {_NEUTRAL[part]}' for part in missing)}."
        )


def require_for_value(argument: str, tensor: Tensor, inputs: Inputs) -> None:
    if _has_given_scale(tensor) and not inputs.can_multiply:
        raise ValueError(
            f"{argument} is {tensor.text}, whose values were divided by the scale= of quantize(). Multiply them by "
            "it in an --epilogue, or use a tensor that is not quantized."
        )
    if missing := _unused(tensor, inputs):
        raise ValueError(
            f"{argument} is {tensor.text}, which is quantized, with {_described(missing)}. Without those its values "
            "are wrong. Give each part to an --epilogue that applies it, or use a tensor that is not quantized."
        )
