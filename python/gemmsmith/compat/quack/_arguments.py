"""Checks QuACK's arguments under their own names, and turns them into inputs and outputs of an epilogue."""

import numbers
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gemmsmith.compat._calls import Shape, require_shape, shape_of
from gemmsmith.compat.quack._epilogues import GATED, PLAIN
from gemmsmith.compat.quack._varlen import Varlen

Scalar: TypeAlias = float | Tensor
_MOST_SPLITS = 256


def is_gated(call: str, activation: str | None) -> bool:
    if not isinstance(activation, str | None) or (activation not in PLAIN and activation not in GATED):
        names = ", ".join(map(repr, [*PLAIN, *GATED]))
        raise ValueError(f"{call}: 'activation' is {activation!r}, but must be one of {names}.")
    return activation in GATED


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


def _split_config(split_k: int | None) -> str | None:
    """QuACK's default of 1 leaves the choice to the planner, as None does."""
    is_asked = isinstance(split_k, numbers.Integral) and split_k > 1
    return f"split{min(int(split_k or 1), _MOST_SPLITS)}" if is_asked else None


def _operand_rule(varlen: Varlen, groups: int | None, b_axes: str) -> str:
    if varlen.axis is None:
        return f"they must be (L, M, K) and (L, {b_axes}), where either may leave out L"
    if varlen.axis == "M":
        return f"under a 'cu_seqlens_m' of {groups} groups they must be (M, K) and ({groups}, {b_axes})"
    if varlen.A_idx is None:
        return f"under 'cu_seqlens_k' they must be (M, K) and ({b_axes})"
    return f"under 'cu_seqlens_k' they must be (M, any) and ({b_axes}), where K is {len(varlen.A_idx)} as in 'A_idx'"


class Product(NamedTuple):
    """The sizes of one call's A @ B, which decide the shapes of its other tensors."""

    call: str
    batch: Shape
    m: int
    n: int
    varlen: Varlen
    groups: int | None
    """L, if the lengths vary."""
    config: str | None

    @classmethod
    def of(
        cls, call: str, A: Tensor, B: Tensor, varlen: Varlen, *, b_is_nk: bool = False, split_k: int | None = 1
    ) -> "Product":
        a, b = shape_of(call, "A", A), shape_of(call, "B", B)
        groups = varlen.count_groups(call, A)
        if len(a) in (2, 3) and len(b) in (2, 3):
            m, a_depth = a[-2:]
            b_depth, n = (b[-1], b[-2]) if b_is_nk else b[-2:]
            if varlen.A_idx is not None:
                m, a_depth = (varlen.A_idx.shape[0], a_depth) if varlen.axis == "M" else (m, varlen.A_idx.shape[0])
            if groups is None:
                batch, fits = a[:-2] or b[:-2], len(a) != len(b) or a[:-2] == b[:-2]
            elif varlen.axis == "M":
                batch, fits = (), len(a) == 2 and b[:-2] in ((), (groups,))
            else:
                batch, fits = (groups,), len(a) == len(b) == 2
            if fits and a_depth == b_depth:
                return cls(call, batch, m, n, varlen, groups, _split_config(split_k))
        rule = _operand_rule(varlen, groups, "N, K" if b_is_nk else "K, N")
        raise ValueError(f"{call}: 'A' is {a} and 'B' is {b}, but {rule}.")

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
        along_n, along_m = (*self.batch, self.m, 2 * self.n), (*self.batch, 2 * self.m, self.n)
        return (along_n,) if self.varlen.axis == "M" else (along_n, along_m)

    def matrix(self, name: str, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else require_shape(self.call, name, tensor, self.shape)

    def _vector(self, name: str, tensor: Tensor, batch: Shape, length: int) -> Tensor:
        require_shape(self.call, name, tensor, (length,), (*(batch or (1,)), length))
        return tensor if batch or tensor.ndim == 1 else tensor[0]

    def row_vector(self, name: str, tensor: Tensor | None) -> Tensor | None:
        """(N) or (L, N), as a matrix of one row."""
        batch = self.batch if self.groups is None else (self.groups,)
        return None if tensor is None else self._vector(name, tensor, batch, self.n).unsqueeze(-2)

    def column_vector(self, name: str, tensor: Tensor | None) -> Tensor | None:
        """(M) or (L, M), as a matrix of one column."""
        return None if tensor is None else self._vector(name, tensor, self.batch, self.m).unsqueeze(-1)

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
        """The caller's tensor, or a new one, of `like`'s type unless `dtype` says otherwise.

        With ragged rows a new one is only described, on the meta device. The engine allocates it, and so clears the
        rows that belong to no group.
        """
        if not isinstance(dtype, torch.dtype | None):
            raise TypeError(
                f"{self.call}: the type asked for '{name}' is {dtype!r}, but must be a torch.dtype. "
                "Block-scaled outputs are not supported."
            )
        if given is None:
            if m_major:
                return like.new_empty(size=(*shape[:-2], shape[-1], shape[-2]), dtype=dtype).mT
            return like.new_empty(size=shape, dtype=dtype, device="meta" if self.varlen.axis == "M" else None)
        require_shape(self.call, name, given, shape)
        if dtype not in (None, given.dtype):
            raise ValueError(f"{self.call}: '{name}' is {given.dtype}, but {dtype} was asked for. Leave the type out.")
        return given
