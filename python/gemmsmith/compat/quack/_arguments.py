"""Checks QuACK's arguments under their own names, and turns them into inputs and outputs of an epilogue."""

import numbers
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gemmsmith.compat.quack._epilogues import GATED, PLAIN

Scalar: TypeAlias = float | Tensor
Shape: TypeAlias = tuple[int, ...]


def refuse_varlen(call: str, **arguments: Tensor | None) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(
                f"{call}: '{name}' was given, but variable lengths and gathers are not supported yet. "
                "Leave it None, and make one call per group on that group's rows."
            )


def is_gated(call: str, activation: str | None) -> bool:
    if not isinstance(activation, str | None) or (activation not in PLAIN and activation not in GATED):
        names = ", ".join(map(repr, [*PLAIN, *GATED]))
        raise ValueError(f"{call}: 'activation' is {activation!r}, but must be one of {names}.")
    return activation in GATED


def shape_of(call: str, name: str, tensor: Any) -> Shape:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{call}: '{name}' is a {type(tensor).__name__}, but must be a torch.Tensor.")
    return tuple(tensor.shape)


def require_shape(call: str, name: str, tensor: Tensor, *allowed: Shape) -> Tensor:
    shape = shape_of(call, name, tensor)
    if shape not in allowed:
        wanted = " or ".join(map(str, dict.fromkeys(allowed)))
        raise ValueError(f"{call}: '{name}' is {shape}, but these operands need it to be {wanted}.")
    return tensor


def one_element(call: str, name: str, tensor: Tensor) -> Tensor:
    if tensor.numel() != 1:
        raise ValueError(f"{call}: '{name}' is {tuple(tensor.shape)}, but must be a number or have one element.")
    return tensor.view(())


def factor(call: str, name: str, value: Scalar) -> Scalar | None:
    """alpha or beta as an input, or None for a host 1, which needs no multiplication."""
    if isinstance(value, Tensor):
        return one_element(call, name, value)
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{call}: '{name}' is {value!r}, but must be a number or a tensor of one element.")
    return None if value == 1 else float(value)


class Product(NamedTuple):
    """The sizes of one call's A @ B, which decide the shapes of its other tensors."""

    call: str
    batch: Shape
    m: int
    n: int

    @classmethod
    def of(cls, call: str, A: Tensor, B: Tensor, *, b_is_nk: bool = False) -> "Product":
        a, b = shape_of(call, "A", A), shape_of(call, "B", B)
        k_axis, n_axis = (-1, -2) if b_is_nk else (-2, -1)
        has_matrices = len(a) in (2, 3) and len(b) in (2, 3)
        if not has_matrices or a[-1] != b[k_axis] or (len(a) == len(b) == 3 and a[0] != b[0]):
            raise ValueError(
                f"{call}: 'A' is {a} and 'B' is {b}, but they must be (L, M, K) and "
                f"{'(L, N, K)' if b_is_nk else '(L, K, N)'}, where either may leave out L."
            )
        return cls(call, a[:-2] or b[:-2], a[-2], b[n_axis])

    @property
    def shape(self) -> Shape:
        return (*self.batch, self.m, self.n)

    def postact_shape(self, activation: str | None) -> Shape:
        """The shape of the activation of the product."""
        if not is_gated(self.call, activation):
            return self.shape
        if self.n % 2:
            raise ValueError(f"{self.call}: N is {self.n}, but {activation!r} pairs up columns, so it must be even.")
        return (*self.batch, self.m, self.n // 2)

    def preact_shapes(self, activation: str | None) -> tuple[Shape, ...]:
        """What the activation's input may be if the product is its output's gradient: pairs along N, then along M."""
        if not is_gated(self.call, activation):
            return (self.shape,)
        return (*self.batch, self.m, 2 * self.n), (*self.batch, 2 * self.m, self.n)

    def matrix(self, name: str, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else require_shape(self.call, name, tensor, self.shape)

    def _vector(self, name: str, tensor: Tensor, length: int) -> Tensor:
        require_shape(self.call, name, tensor, (length,), (*(self.batch or (1,)), length))
        return tensor if self.batch or tensor.ndim == 1 else tensor[0]

    def row_vector(self, name: str, tensor: Tensor | None) -> Tensor | None:
        """(N) or (L, N), as a matrix of one row."""
        return None if tensor is None else self._vector(name, tensor, self.n).unsqueeze(-2)

    def column_vector(self, name: str, tensor: Tensor | None) -> Tensor | None:
        """(M) or (L, M), as a matrix of one column."""
        return None if tensor is None else self._vector(name, tensor, self.m).unsqueeze(-1)

    def output(
        self,
        name: str,
        given: Tensor | None,
        shape: Shape,
        dtype: torch.dtype | None,
        like: Tensor,
        *,
        m_major: bool = False,
    ) -> Tensor:
        """The caller's tensor, or a new one, of `like`'s type unless `dtype` says otherwise."""
        if not isinstance(dtype, torch.dtype | None):
            raise TypeError(
                f"{self.call}: the type asked for '{name}' is {dtype!r}, but must be a torch.dtype. "
                "Block-scaled outputs are not supported."
            )
        if given is None:
            if m_major:
                return like.new_empty(size=(*shape[:-2], shape[-1], shape[-2]), dtype=dtype).mT
            return like.new_empty(size=shape, dtype=dtype)
        require_shape(self.call, name, given, shape)
        if dtype not in (None, given.dtype):
            raise ValueError(f"{self.call}: '{name}' is {given.dtype}, but {dtype} was asked for. Leave the type out.")
        return given
