"""The operators that stand for `gs.quantize` and `Quantized.dequantize` in PyTorch's graphs. None has a derivative."""

from collections.abc import Sequence
from typing import Any

import torch

from gemmsmith import _native
from gemmsmith._dtypes import MX_FORMATS
from gemmsmith._mx import stored_shape
from gemmsmith._quantized import Block, Quantized, block_counts, tensors_of
from gemmsmith._torch.arguments import constant_block, quantized_of
from gemmsmith._torch.operators import LIBRARY
from gemmsmith._torch.shapes import scale_layout

# `block` is empty if there is none. The results are the values and, unless `scale` is given, scales and zero points.
_CALL = "Tensor x, str format, int[] block, Tensor? scale, bool power_of_two"
LIBRARY.define(f"quantize({_CALL}, int count) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
LIBRARY.define(f"quantize_out({_CALL}, Tensor(a!)[] out) -> ()", tags=torch.Tag.pt2_compliant_tag)
LIBRARY.define("dequantize(Tensor[] tensors, int[] block, str dtype) -> Tensor", tags=torch.Tag.pt2_compliant_tag)


def quantize(
    x: torch.Tensor, format: str, block: Block | None, scale: Any, power_of_two: bool, out: tuple[Any, ...]
) -> tuple[torch.Tensor, ...]:
    """`out` has a tensor for each result, or None for each."""
    call = x.detach(), format, constant_block(block), None if scale is None else scale.detach(), power_of_two
    if out[0] is None:
        return tuple(torch.ops.gemmsmith.quantize.default(*call, len(out)))
    torch.ops.gemmsmith.quantize_out.default(*call, list(out))
    return out


def dequantize(x: Quantized, dtype: str) -> torch.Tensor:
    result: torch.Tensor = torch.ops.gemmsmith.dequantize.default(list(tensors_of(x)), constant_block(x.block), dtype)
    return result


def _block(sizes: Sequence[int]) -> Block | None:
    return (sizes[0], sizes[1]) if sizes else None


def _quantize(x: Any, format: str, block: Sequence[int], scale: Any, power_of_two: bool, count: int) -> list[Any]:
    return list(_native.quantize(x, format, _block(block), scale, power_of_two, (None,) * count))


def _quantize_out(x: Any, format: str, block: Sequence[int], scale: Any, power_of_two: bool, out: Any) -> None:
    _native.quantize(x, format, _block(block), scale, power_of_two, tuple(out))


def _quantized(tensors: Sequence[Any], block: Sequence[int]) -> Quantized:
    return quantized_of(tensors[0], tensors[1], block, tensors[2] if len(tensors) == 3 else None)


def _dequantize(tensors: Sequence[Any], block: Sequence[int], dtype: str) -> Any:
    return _native.dequantize(_quantized(tensors, block), dtype)


def _fake_quantize(x: Any, format: str, block: Sequence[int], scale: Any, power_of_two: bool, count: int) -> list[Any]:
    if block and format not in MX_FORMATS and x.dim() < 2:
        raise ValueError(f"quantize: 'x' is {tuple(x.shape)}, but a 'block' needs two axes. Leave 'block' out.")
    if format in MX_FORMATS:
        values = x.new_empty(stored_shape(x.shape, format), dtype=getattr(torch, MX_FORMATS[format]))
        return [values, x.new_empty(block_counts(tuple(x.shape), _block(block)), dtype=torch.uint8)]
    layout = scale_layout(x.shape, _block(block))
    scales = [x.new_empty_strided(*layout, dtype=dtype) for dtype in (torch.float32, torch.int32)[: count - 1]]
    return [x.new_empty(x.shape, dtype=getattr(torch, format)), *scales]


def _fake_dequantize(tensors: Sequence[Any], block: Sequence[int], dtype: str) -> Any:
    return tensors[0].new_empty(_quantized(tensors, block).shape, dtype=getattr(torch, dtype))


LIBRARY.impl("quantize", _quantize, "CompositeExplicitAutograd")
LIBRARY.impl("quantize_out", _quantize_out, "CompositeExplicitAutograd")
LIBRARY.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
torch.library.register_fake("gemmsmith::quantize", _fake_quantize, lib=LIBRARY)
torch.library.register_fake("gemmsmith::quantize_out", lambda *arguments: None, lib=LIBRARY)
torch.library.register_fake("gemmsmith::dequantize", _fake_dequantize, lib=LIBRARY)
