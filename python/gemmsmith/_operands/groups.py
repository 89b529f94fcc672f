"""The tensors of a `Quantized` whose format has groups, from the types and shapes in which checkpoints have them."""

from gemmsmith._dtypes import FORMATS, GROUPED_FORMATS
from gemmsmith._frameworks import Tensor
from gemmsmith._operands import storage


def implied_format(values: str, scales: str) -> str | None:
    """The first format with groups that tensors of these types can have. Either may be its plain bytes."""
    for name in GROUPED_FORMATS:
        own = FORMATS[name]
        if values in (own.values, own.stored) and (scales in (own.scales, "uint8") or values != own.stored):
            return name
    return None


def checked_block(call: str, format: str, block: tuple[int, int] | None, may_transpose: bool) -> tuple[int, int]:
    group = FORMATS[format].group
    if block is None or (block[0] == 1 and block[1] == group):
        return 1, group
    if may_transpose and block[0] == group and block[1] == 1:
        return group, 1
    raise ValueError(f"{call}: 'block' is {block}, but {format} has blocks of {(1, group)}. Leave 'block' out.")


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
    if own.packing == 1 or shape != (*scales_shape, own.group // own.packing) or not scales_shape:
        return values
    strides = storage.strides_of(values)
    if shape[-2] > 1 and 0 not in shape and strides[-2] != shape[-1] * strides[-1]:
        raise ValueError(
            f"Quantized: 'values' is {shape} with strides {strides}, but the blocks of a row must follow each other. "
            "Reshape it to (..., N, K/2)."
        )
    return storage.flattened(values)
