"""The tensors of a `Quantized` whose format has groups, from the types and shapes in which checkpoints have them."""

from gemmsmith._dtypes import FORMATS, GROUP_STEP, GROUPED_FORMATS, MX_FORMATS
from gemmsmith._frameworks import Tensor
from gemmsmith._operands import storage


def implied_format(values: str, scales: str) -> str | None:
    """The first format whose own type of scales these are, or else the first MX one that can have such values."""
    for name in GROUPED_FORMATS:
        own = FORMATS[name]
        if own.group and values in (own.values, own.stored) and scales in (own.scales, "uint8"):
            return name
    for name in MX_FORMATS:
        if values == FORMATS[name].values != FORMATS[name].stored:
            return name
    return None


def checked_block(call: str, format: str, block: tuple[int, int] | None, may_transpose: bool) -> tuple[int, int]:
    group = FORMATS[format].group
    if group and block is None:
        return 1, group
    if block is not None:
        if block[0] == 1 and _is_length(block[1], group):
            return 1, group or block[1]
        if may_transpose and block[1] == 1 and _is_length(block[0], group):
            return group or block[0], 1
    if group:
        raise ValueError(f"{call}: 'block' is {block}, but {format} has blocks of {(1, group)}. Leave 'block' out.")
    raise ValueError(
        f"{call}: 'block' is {block}, but {format} has blocks of (1, g), where g is a multiple of {GROUP_STEP} or -1. "
        f"Pass one such as (1, {FORMATS[format].default_group}), for a weight of (N, K)."
    )


def _is_length(size: int, group: int) -> bool:
    return size == group if group else size == -1 or size % GROUP_STEP == 0


def stored_scales(scales: Tensor, dtype: str, format: str) -> Tensor:
    """A view of scales of one byte, in the type that `format` keeps them in."""
    own = FORMATS[format]
    if dtype not in ("uint8", own.scales):
        remedy = "Pass the byte e + 127 for a scale of 2^e." if format in MX_FORMATS else "Convert them."
        raise TypeError(
            f"Quantized: 'scales' is {dtype or repr(scales)}, but those of {format} must be uint8 or {own.scales}. "
            + remedy
        )
    return scales if dtype == scales_type(format) else storage.reinterpreted(scales, scales_type(format))


def scales_type(format: str) -> str:
    """The type in which frameworks hold the scales that `quantize` finds."""
    return "uint8" if format in MX_FORMATS else FORMATS[format].scales


def real_shape(stored: tuple[int, ...], format: str, block: tuple[int, int] | None) -> tuple[int, ...]:
    """The shape of the real values, from that of the tensor that holds them."""
    count = FORMATS[format].packing
    if count == 1 or block is None:
        return stored
    return (*stored[:-1], count * stored[-1]) if block[0] == 1 else (*stored[:-2], count * stored[-2], stored[-1])


def stored_values(
    values: Tensor, shape: tuple[int, ...], dtype: str, format: str, scales_shape: tuple[int, ...]
) -> Tensor:
    """A view of `values` in the type that `format` keeps them in, with no axis for the bytes of a block."""
    own = FORMATS[format]
    if dtype not in ("uint8", own.values):
        wanted = "uint8 with two elements in each byte" if own.packing > 1 else f"{own.stored} or uint8"
        raise TypeError(
            f"Quantized: 'values' is {dtype}, but those of {format} must be {wanted}. Use gs.quantize to make them."
        )
    if not shape:
        raise ValueError(f"Quantized: 'values' has no axes, but {format} needs one for its blocks. Reshape it.")
    values = values if dtype == own.stored else storage.reinterpreted(values, own.stored)
    if own.packing == 1 or not own.group or shape != (*scales_shape, own.group // own.packing) or not scales_shape:
        return values
    strides = storage.strides_of(values)
    if shape[-2] > 1 and 0 not in shape and strides[-2] != shape[-1] * strides[-1]:
        raise ValueError(
            f"Quantized: 'values' is {shape} with strides {strides}, but the blocks of a row must follow each other. "
            "Reshape it to (..., N, K/2)."
        )
    return storage.flattened(values)
