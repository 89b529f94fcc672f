"""Settles what the one-byte elements of a file stand for, and never guesses."""

import numpy as np

from gemmsmith._cli import files, options, parts, reading
from gemmsmith._cli.buffers import Array
from gemmsmith._cli.labels import E8M0, PAIRS
from gemmsmith._cli.reading import OPAQUE, Tensor
from gemmsmith._dtypes import FORMATS, GROUPED_FORMATS, NUMPY_DTYPES


def formats_of_pairs(array: Array) -> list[str]:
    """The 4-bit formats that its type allows, if it says that it holds such values."""
    return [name for name, own in FORMATS.items() if own.packing > 1 and PAIRS[own.values] == array.dtype]


def _is_unnamed_fp8(tensor: Tensor) -> bool:
    """Whether it is uint8 with no label and with scales beside it, as fp8 and mxfp4 values are stored."""
    return tensor.array.dtype == np.uint8 and parts.beside(tensor).keys() - {"global_scale"} == {"scale"}


def _is_unnamed_e8m0(tensor: Tensor) -> bool:
    """Whether it is uint8 with no label, and named as the scales of a tensor beside it."""
    path, key = tensor.place
    name = path.stem if key is None else key
    owner = name.removesuffix("_scale")
    if tensor.array.dtype != np.uint8 or owner in (name, ""):
        return False
    return files.exists(files.Location(path.with_stem(owner), None) if key is None else files.Location(path, owner))


def as_numbers(argument: str, tensor: Tensor) -> Array:
    """Its elements as numbers, where no option says what its bytes stand for."""
    array, subject = tensor.array, f"{argument} is {tensor.text}"
    is_operand = argument in ("a", "b")
    if formats := formats_of_pairs(array):
        remedy = f"Name their scales with --scale-{argument}." if is_operand else "Only a and b can have 4 bits."
        remedy += f" For {formats[1]}, also pass --dtype-{argument} {formats[1]}." if is_operand and formats[1:] else ""
        raise TypeError(f"{subject}, which holds {formats[0]} values, two in each byte. {remedy}")
    if array.dtype == OPAQUE:
        say = (
            f"If they are float8_e4m3fn, say so with --dtype-{argument} e4m3. Otherwise save" if is_operand else "Save"
        )
        raise TypeError(
            f"{subject}, whose one-byte elements name no type: NumPy saves float8_e4m3fn, float8_e4m3fnuz, int4 and "
            f"others alike. {say} them as float32, or in a .safetensors file."
        )
    if _is_unnamed_fp8(tensor):
        say = f"Say what they are with --dtype-{argument}. " if is_operand else ""
        raise TypeError(
            f"{subject}, which holds uint8 beside the scales {parts.beside(tensor)['scale']}, so its bytes may be fp8 "
            f"or mxfp4, or of another 4-bit format. {say}To use them as numbers, save their values as float32."
        )
    if _is_unnamed_e8m0(tensor):
        raise TypeError(
            f"{subject}, which holds uint8 and is named as scales, so a byte b may stand for 2^(b - 127), as it does "
            "beside MX values. To use them as numbers, save their values as float32."
        )
    return array.astype(np.float32) if array.dtype == E8M0 else array


def of_operand(x: str, tensor: Tensor, dtype: str | None, has_mx_scales: bool) -> Array:
    """An operand's elements. Those that are only bytes in its file need a `dtype` or scales that say what they are."""
    array = tensor.array
    if formats := formats_of_pairs(array):
        if dtype in formats or (has_mx_scales and dtype not in GROUPED_FORMATS and FORMATS[formats[0]].group):
            return array.view(np.uint8)
        if dtype in FORMATS:
            raise TypeError(
                f"{tensor.text} holds {formats[0]}, which is not converted to {dtype}. "
                f"Choose --dtype-{x} {' or '.join(formats)}."
            )
    if array.dtype == OPAQUE and dtype in FORMATS and FORMATS[dtype].values == "float8_e4m3fn":
        return array.view(NUMPY_DTYPES["float8_e4m3fn"])
    if array.dtype == np.uint8 and (has_mx_scales or dtype in FORMATS):
        return array
    return as_numbers(x, tensor)


def mx_scales(text: str | None, *, is_mx: bool) -> Array | None:
    """The bytes of a file of e8m0 scales, or else None. Opaque bytes count if the operand is known to be MX."""
    if text is None or options.as_number(text) is not None:
        return None
    array = reading.read(text).array
    return array.view(np.uint8) if array.dtype in (np.uint8, E8M0) or (is_mx and array.dtype == OPAQUE) else None
