"""Checks that several of the calls make."""

import numbers
from typing import Any, TypeVar

from torch import Tensor

from gemmsmith.compat._calls import Shape, shape_of
from gemmsmith.compat.triton_kernels.numerics import InFlexData, OutFlexData

Kind = TypeVar("Kind")


def require_instance(call: str, name: str, value: Any, kind: type[Kind]) -> Kind:
    if not isinstance(value, kind):
        found = f"{type(value).__module__}.{type(value).__name__}"
        raise TypeError(f"{call}: '{name}' is a {found}, but must be a {kind.__module__}.{kind.__name__}.")
    return value


def require_count(call: str, name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{call}: '{name}' is {value!r}, but must be an integer.")
    if not least <= int(value) <= most:
        raise ValueError(f"{call}: '{name}' is {value}, but must be from {least} to {most}.")
    return int(value)


def unscaled_shape(call: str, name: str, tensor: Tensor) -> Shape:
    shape = shape_of(call, name, tensor)
    if tensor.element_size() == 1:
        raise NotImplementedError(
            f"{call}: '{name}' is {tensor.dtype}, but fp8 and MX tensors are not supported. Dequantise it to bfloat16."
        )
    return shape


def refuse_scaling(call: str, name: str, value: object) -> None:
    if value is not None and value is not False:
        raise NotImplementedError(
            f"{call}: 'precision_config.{name}' is set, but scaled formats are not supported. "
            "Leave it at its default, and pass tensors that hold their real values."
        )


def refuse_flex_scales(call: str, name: str, data: InFlexData | OutFlexData) -> None:
    for field in ("scale", "expected_scale", "actual_scale", "checksum_scale"):
        refuse_scaling(call, f"flex_ctx.{name}.{field}", getattr(data, field, None))
