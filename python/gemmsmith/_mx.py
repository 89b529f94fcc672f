"""The tensors of an MX `Quantized`, from the types and shapes in which checkpoints have them."""

from collections.abc import Sequence

from gemmsmith import _storage
from gemmsmith._dtypes import MX_BLOCK, MX_FORMATS
from gemmsmith._frameworks import Tensor

SCALE_TYPES = ("uint8", "float8_e8m0fnu")
_PAIRS = "float4_e2m1fn_x2"
_BLOCK_BYTES = 16


def implied_format(values: str, scales: str) -> str | None:
    """The MX format that tensors of these types have, if any."""
    if values == _PAIRS or (values == "uint8" and scales in SCALE_TYPES):
        return "mxfp4"
    if scales not in SCALE_TYPES:
        return None
    return "mxfp8" if values == "float8_e4m3fn" else "mxfp8_e5m2" if values == "float8_e5m2" else None


def checked_block(call: str, format: str, block: tuple[int, int] | None, may_transpose: bool) -> tuple[int, int]:
    if block is None or (block[0] == 1 and block[1] == 32):
        return MX_BLOCK
    if may_transpose and block[0] == 32 and block[1] == 1:
        return 32, 1
    raise ValueError(f"{call}: 'block' is {block}, but {format} has blocks of {MX_BLOCK}. Leave 'block' out.")


def real_shape(stored: tuple[int, ...], format: str, block: tuple[int, int] | None) -> tuple[int, ...]:
    """The shape of the real values, from that of the tensor that holds them."""
    if format != "mxfp4" or block is None:
        return stored
    return (*stored[:-1], 2 * stored[-1]) if block[0] == 1 else (*stored[:-2], 2 * stored[-2], stored[-1])


def stored_shape(real: Sequence[int], format: str) -> tuple[int, ...]:
    """Its inverse, for blocks along the last axis."""
    return (*real[:-1], real[-1] // 2) if format == "mxfp4" else tuple(real)


def stored_values(
    values: Tensor, shape: tuple[int, ...], dtype: str, format: str, scales_shape: tuple[int, ...]
) -> Tensor:
    """A view of `values` in the type that `format` keeps them in, with no axis for the bytes of a block."""
    stored = MX_FORMATS[format]
    if dtype not in ("uint8", _PAIRS if format == "mxfp4" else stored):
        wanted = "uint8 with two elements in each byte" if format == "mxfp4" else f"{stored} or uint8"
        raise TypeError(
            f"Quantized: 'values' is {dtype}, but those of {format} must be {wanted}. Use gs.quantize to make them."
        )
    if not shape:
        raise ValueError(f"Quantized: 'values' has no axes, but {format} needs one for its blocks. Reshape it.")
    values = values if dtype == stored else _storage.reinterpreted(values, stored)
    if format != "mxfp4" or shape != (*scales_shape, _BLOCK_BYTES) or not scales_shape:
        return values
    strides = _storage.strides_of(values)
    if shape[-2] > 1 and 0 not in shape and strides[-2] != _BLOCK_BYTES * strides[-1]:
        raise ValueError(
            f"Quantized: 'values' is {shape} with strides {strides}, but the blocks of a row must follow each other. "
            "Reshape it to (..., N, K/2)."
        )
    return _storage.flattened(values)
