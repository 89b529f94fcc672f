"""The options that make a product ragged or gathered."""

import argparse
from typing import Any, NamedTuple

import numpy as np

from gemmsmith._cli import lists
from gemmsmith._cli.buffers import Array, placeholder, upload
from gemmsmith._cli.options import size_from
from gemmsmith._native import Buffer
from gemmsmith._operands.per_group import PerGroup

_MAX_GROUPS = 32768


def add_arguments(parser: argparse.ArgumentParser, *, from_sizes: bool) -> None:
    """A command that works `from_sizes` can also make up the offsets, and always makes up the indices."""
    axis = parser.add_mutually_exclusive_group()
    axis.add_argument("--offsets", metavar="LIST", help="ragged rows: a file of E + 1 offsets, or such as 0,16,40")
    axis.add_argument("--k-offsets", metavar="LIST", help="ragged K, likewise")
    if from_sizes:
        count = size_from(1, _MAX_GROUPS)
        axis.add_argument("--groups", type=count, metavar="E", help="ragged rows, dealt at random to E groups")
        axis.add_argument("--k-groups", type=count, metavar="E", help="ragged K, likewise")
        parser.add_argument(
            "--gather", type=size_from(1), metavar="COUNT", help="draw a's rows, or its ragged K, at random from COUNT"
        )
    else:
        parser.add_argument("--gather", metavar="LIST", help="indices into a's rows, or with --k-offsets its columns")


def _checked_offsets(flag: str, text: str | None, end: int) -> Array | None:
    """A GPU would not say that these are wrong."""
    offsets = lists.read(flag, text)
    if offsets is None:
        return None
    if not 2 <= len(offsets) <= _MAX_GROUPS + 1:
        raise ValueError(f"{flag} has {len(offsets)} entries, but must have E + 1, for 1 to {_MAX_GROUPS} groups.")
    is_wrong = np.append(offsets[0] != 0, offsets[1:] < offsets[:-1]) | (offsets > end)
    if is_wrong.any():
        raise ValueError(
            f"{flag} has {offsets[is_wrong.argmax()]} at position {is_wrong.argmax()}, "
            f"but offsets must start at 0, never decrease, and be at most {end}."
        )
    return offsets


def _dealt(total: int, groups: int | None) -> Array | None:
    if groups is None:
        return None
    return np.append(0, np.random.default_rng(0).multinomial(total, [1 / groups] * groups).cumsum()).astype(np.int32)


class Indices(NamedTuple):
    """A product's offsets and indices, on the host."""

    offsets: Array | None
    k_offsets: Array | None
    gather: Array | None

    @classmethod
    def for_operand(cls, args: argparse.Namespace, a_shape: tuple[int, ...]) -> "Indices":
        gather = lists.read("--gather", args.gather)
        m, k = (1, 1, *a_shape)[-2:] if gather is None else (len(gather), len(gather))
        offsets = _checked_offsets("--offsets", args.offsets, m)
        return cls(offsets, _checked_offsets("--k-offsets", args.k_offsets, k), gather)

    @classmethod
    def for_sizes(cls, args: argparse.Namespace) -> "Indices":
        """The offsets. `gather` is left for the caller, since it may be too long to hold."""
        offsets = (
            _checked_offsets("--offsets", args.offsets, args.m) if args.groups is None else _dealt(args.m, args.groups)
        )
        k_offsets = (
            _dealt(args.k, args.k_groups) if args.k_groups else _checked_offsets("--k-offsets", args.k_offsets, args.k)
        )
        indices = cls(offsets, k_offsets, None)
        if indices.groups and args.batch is not None:
            raise ValueError(f"--batch is {args.batch}, but a product with groups has no batch. Leave it out.")
        return indices

    @property
    def bounds(self) -> Array | None:
        """The offsets of whichever axis is ragged."""
        return self.k_offsets if self.offsets is None else self.offsets

    @property
    def groups(self) -> int | None:
        return None if self.bounds is None else len(self.bounds) - 1

    def operand_shapes(self, args: argparse.Namespace) -> tuple[tuple[int, ...], tuple[int, ...]]:
        batch = () if args.batch is None else (args.batch,)
        a = (args.gather or args.m, args.k) if self.k_offsets is None else (args.m, args.gather or args.k)
        return (*batch, *a), (*(batch if self.offsets is None else (len(self.offsets) - 1,)), args.k, args.n)

    def gathered_count(self, args: argparse.Namespace) -> int:
        return int(args.m if self.k_offsets is None else args.k)

    def with_random_gather(self, args: argparse.Namespace, generator: np.random.Generator) -> "Indices":
        if not args.gather:
            return self
        return self._replace(gather=generator.integers(0, args.gather, self.gathered_count(args), np.int32))

    def uploaded(self, gpu: int | None) -> tuple[Buffer | None, ...]:
        return tuple(x if x is None else upload(x, gpu) for x in self)

    def described(self, args: argparse.Namespace, gpu: int | None) -> tuple[Buffer | None, ...]:
        """The same with no memory behind them, for a command that works from sizes."""
        lengths = [x if x is None else len(x) for x in self[:2]] + [args.gather and self.gathered_count(args)]
        return tuple(length if length is None else placeholder((length,), "int32", gpu) for length in lengths)

    def per_group_inputs(self, names: list[str], marked: list[str]) -> list[bool]:
        """For each of an epilogue's inputs, whether --per-group names it."""
        for name in marked:
            if name not in names:
                raise ValueError(f"--per-group names {name!r}, but the inputs are: {', '.join(names) or 'none'}.")
            if self.groups is None:
                raise ValueError(f"--per-group names {name!r}, but the product has no groups. Add --offsets.")
        return [name in marked for name in names]


def marked(name: str, value: Any, is_per_group: bool) -> Any:
    if is_per_group and isinstance(value, int | float):
        raise ValueError(f"--per-group names {name!r}, but that is the number {value}, which all groups share.")
    return PerGroup(value) if is_per_group else value
