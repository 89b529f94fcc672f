"""QuACK's `concat_layout`: tensors that store gate and up one after the other, in a product that interleaves them.

A named tensor is stacked along its non-contiguous axis, so its strides decide whether that is M, N or K.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gemmsmith.compat.quack._arguments import Product

ConcatLayout: TypeAlias = Sequence[str] | str | None

_AXES = {"A": "MK", "B": "KN", "C": "MN", "out": "MN", "bias": "NN"}


class Tensors(NamedTuple):
    """The tensors of a forward product. `bias` is a matrix of one row."""

    A: Tensor
    B: Tensor
    C: Tensor | None
    bias: Tensor | None
    out: Tensor | None
    postact: Tensor | None = None


def _stacked_axes(product: Product, concat_layout: Sequence[str] | str, tensors: Tensors) -> dict[str, str]:
    """The axis, "M", "N" or "K", of each stacked tensor."""
    call, axes = product.call, {}
    for name in concat_layout.split(",") if isinstance(concat_layout, str) else concat_layout:
        if name not in _AXES:
            raise ValueError(f"{call}: 'concat_layout' has {name!r}, but its names must be among {tuple(_AXES)}.")
        tensor = getattr(tensors, name)
        if tensor is None:
            continue
        dim = -2 if name != "bias" and tensor.stride(-1) == 1 else -1
        axes[name] = _AXES[name][dim]
        if axes[name] == product.varlen.axis:
            raise ValueError(
                f"{call}: 'concat_layout' splits {name} in halves along {axes[name]}, the axis whose stride is not 1, "
                f"but 'cu_seqlens_{axes[name].lower()}' divides that axis into groups. Leave {name!r} out."
            )
        if tensor.shape[dim] % 2:
            raise ValueError(
                f"{call}: 'concat_layout' splits {name} in halves along {axes[name]}, but {axes[name]} is "
                f"{tensor.shape[dim]}, which is odd. A matrix is split along the axis whose stride is not 1."
            )
    if "out" in axes and tensors.C is tensors.out:
        axes["C"] = axes["out"]
    return axes


def _by_parity(tensor: Tensor, dim: int, is_stacked: bool) -> Tensor:
    """A view with axis `dim` split into (2, half), in which [b, j] is the logical index 2j + b."""
    half = tensor.shape[dim] // 2
    if is_stacked:
        return torch.unflatten(tensor, dim, (2, half))
    return torch.unflatten(tensor, dim, (half, 2)).transpose(dim - 1, dim)


def _reordered(tensor: Tensor, dim: int, is_stacked: bool) -> Tensor:
    """A copy that is interleaved along `dim` if the tensor is stacked, and the other way round."""
    view = _by_parity(tensor, dim, is_stacked)
    return (view.transpose(dim - 1, dim) if is_stacked else view).flatten(dim - 1, dim)


def _with_one_k_order(tensors: Tensors, axes: dict[str, str]) -> Tensors:
    """Any order of K gives the same sum if both operands have it, so at most the smaller one has to be copied."""
    in_a, in_b = axes.get("A") == "K", axes.get("B") == "K"
    if in_a == in_b:
        return tensors
    if tensors.A.numel() <= tensors.B.numel():
        return tensors._replace(A=_reordered(tensors.A, -1, in_a))
    return tensors._replace(B=_reordered(tensors.B, -2, in_b))


def _transposed(tensors: Tensors) -> Tensors:
    return Tensors(tensors.B.mT, tensors.A.mT, *(None if tensor is None else tensor.mT for tensor in tensors[2:]))


def _with_row_parity_as_batch(tensors: Tensors, stacked: Sequence[str]) -> Tensors:
    def split(name: str, tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(-3) if name in ("B", "bias") else _by_parity(tensor, -2, name in stacked)

    return tensors._replace(**{name: split(name, x) for name, x in tensors._asdict().items() if x is not None})


def _with_outs_row_order(tensors: Tensors, stacked: Sequence[str]) -> Tensors:
    """Rows are independent, so they may come in any order that A, C and the output agree on."""
    others = {name: getattr(tensors, name) for name in ("A", "C") if (name in stacked) != ("out" in stacked)}
    return tensors._replace(**{name: _reordered(x, -2, name in stacked) for name, x in others.items() if x is not None})


def arrange(
    product: Product, concat_layout: ConcatLayout, tensors: Tensors, *, gated: bool = False
) -> tuple[Tensors, str]:
    """Tensors of the same product in which only columns are stacked, and the epilogue's `stacked` for them."""
    if not concat_layout:
        return tensors, ""
    axes = _stacked_axes(product, concat_layout, tensors)
    tensors = _with_one_k_order(tensors, axes)
    rows, columns = ([name for name in _AXES if axes.get(name) == axis] for axis in "MN")
    if rows and not (columns or gated or product.varlen.A_idx is not None):
        # This is a weight gradient, whose A is M-major: every second row of that could be read only through a copy.
        tensors, columns = _transposed(tensors), rows
    elif rows and product.varlen.axis:
        tensors = _with_outs_row_order(tensors, rows)
    elif rows:
        tensors = _with_row_parity_as_batch(tensors, rows)
    return tensors, ",".join("acc" if name in ("A", "B") else name for name in columns)
