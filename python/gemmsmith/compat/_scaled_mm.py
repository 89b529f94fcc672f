"""The product of two scaled 8-bit matrices, which vLLM and FlagGems both call `cutlass_scaled_mm`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith import Value
from gemmsmith._quantized import assembled
from gemmsmith.compat._calls import Shape, shape_of

_BLOCK = 128
_FORMATS = {torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2", torch.int8: "int8"}
_RESULT_TYPES = (torch.bfloat16, torch.float16, torch.float32, *_FORMATS)


@gs.fuse
def cutlass_scaled_mm(
    acc: Value,
    scale_a: Value | None,
    scale_b: Value | None,
    bias: Value | None,
    azp_adj: Value | None,
    azp: Value | None,
) -> Value:
    if azp_adj is not None:
        acc = acc - (azp_adj if azp is None else azp * azp_adj)
    if scale_a is not None and scale_b is not None:
        acc = acc * scale_b * scale_a
    return acc if bias is None else acc + bias


def _shaped(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor if tensor.shape == shape else tensor.reshape(shape)


def require_result_type(call: str, name: str, dtype: Any) -> None:
    if dtype not in _RESULT_TYPES:
        raise TypeError(f"{call}: '{name}' is {dtype!r}, but must be one of {', '.join(map(str, _RESULT_TYPES))}.")


class Product(NamedTuple):
    """The checked operands of a call. a is (*rows, K), and b is (K, N)."""

    call: str
    a: Tensor
    b: Tensor
    rows: Shape
    k: int
    n: int

    @classmethod
    def of(cls, call: str, a: Tensor, b: Tensor) -> "Product":
        a_shape, b_shape = shape_of(call, "a", a), shape_of(call, "b", b)
        if len(b_shape) != 2 or a_shape[-1:] != b_shape[:1]:
            raise ValueError(
                f"{call}: 'a' is {a_shape} and 'b' is {b_shape}, but they must be (..., K) and (K, N). "
                "Pass a linear layer's weight as w.T."
            )
        if a.dtype not in _FORMATS or b.dtype not in _FORMATS:
            raise TypeError(
                f"{call}: 'a' is {a.dtype} and 'b' is {b.dtype}, but each must be one of "
                f"{', '.join(_FORMATS.values())}. For other types, use gs.matmul."
            )
        return cls(call, a, b, a_shape[:-1], b_shape[0], b_shape[1])

    def flattened(self) -> "Product":
        if len(self.rows) == 1:
            return self
        m = math.prod(self.rows)
        return Product(self.call, self.a.reshape(m, self.k), self.b, (m,), self.k, self.n)

    def _count(self, name: str, tensor: Tensor, is_real: bool) -> int:
        if not isinstance(tensor, Tensor):
            shape_of(self.call, name, tensor)
        if not (tensor.is_floating_point() if is_real else tensor.dtype in (torch.int32, torch.int64, torch.int8)):
            wanted = "of a float type. Convert it with .float()" if is_real else "int32. Convert it with .int()"
            raise TypeError(f"{self.call}: '{name}' is {tensor.dtype}, but must be {wanted}.")
        return tensor.numel()

    def per_column(self, name: str, tensor: Tensor | None, *, is_real: bool) -> Tensor | None:
        if tensor is None:
            return None
        if self._count(name, tensor, is_real) != self.n:
            raise ValueError(
                f"{self.call}: '{name}' is {tuple(tensor.shape)}, but must have {self.n} elements, "
                "one for each column of 'b'."
            )
        return self._row(tensor)

    def per_row(self, name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        count, m = self._count(name, tensor, is_real=False), math.prod(self.rows)
        if count != 1 and count != m:
            raise ValueError(
                f"{self.call}: '{name}' is {tuple(tensor.shape)}, but must have 1 element, or {m}: "
                "one for each row of 'a'."
            )
        return self._column(tensor)

    # A view costs as much host time as all the checks, so a tensor that broadcasts is passed as it is.
    def _row(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.ndim < 2 else _shaped(tensor, (1, tensor.numel()))

    def _column(self, tensor: Tensor) -> Tensor:
        return self._row(tensor) if tensor.numel() == 1 else _shaped(tensor, (*self.rows, 1))

    def scaled(self, a_name: str, scale_a: Tensor, b_name: str, scale_b: Tensor) -> tuple[Any, Any, Any, Any]:
        """The two operands and the first two inputs of the fused function.

        The pair of scales decides the mode, because block scales of b alone may happen to number N.
        """
        a_count, b_count = self._count(a_name, scale_a, is_real=True), self._count(b_name, scale_b, is_real=True)
        m = math.prod(self.rows)
        if (a_count == m or a_count == 1) and (b_count == self.n or b_count == 1):
            return self.a, self.b, self._column(scale_a), self._row(scale_b)
        depth, width = (self.k + _BLOCK - 1) // _BLOCK, (self.n + _BLOCK - 1) // _BLOCK
        fits_a = scale_a.ndim > 1 and scale_a.shape[-1] == depth and a_count == m * depth
        if not fits_a or scale_b.shape != (depth, width):
            raise ValueError(
                f"{self.call}: '{a_name}' is {tuple(scale_a.shape)} and '{b_name}' is {tuple(scale_b.shape)}, but they "
                f"must have 1 or {m} and 1 or {self.n} elements, or for blocks of {_BLOCK} be {(m, depth)} and "
                f"{(depth, width)}. For other layouts, pass gs.Quantized operands to gs.matmul."
            )
        a = assembled(self.a, _shaped(scale_a, (*self.rows, depth)), (1, _BLOCK), None, _FORMATS[self.a.dtype])
        return a, assembled(self.b, scale_b, (_BLOCK, _BLOCK), None, _FORMATS[self.b.dtype]), None, None
