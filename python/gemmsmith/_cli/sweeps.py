"""The calls of a program at many sizes, from its runs at a few."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from gemmsmith import _native
from gemmsmith._frameworks import dense_strides

Calls: TypeAlias = tuple[Any, ...]
"""Each is a recipe's text and the other arguments of `_native.describe`, in nested tuples."""
_BACKWARD = re.compile(r"backward .*?\bresults=(\d+) .*?\bof=(.*)", re.DOTALL)


@dataclasses.dataclass(frozen=True, slots=True)
class _Linear:
    """An integer that grows with the size."""

    start: int
    slope: int


@dataclasses.dataclass(frozen=True, slots=True)
class _Varying:
    """A tuple with something in it that varies."""

    parts: tuple[Any, ...]


class _Unlike(Exception):
    pass


def _between(low: Any, high: Any, first: int, last: int) -> Any:
    """The pattern that is `low` at the size `first`, and `high` at `last`."""
    if low == high:
        return low
    if type(low) is type(high) is tuple and len(low) == len(high):
        return _Varying(tuple(_between(x, y, first, last) for x, y in zip(low, high, strict=True)))
    if type(low) is type(high) is int and (high - low) % (last - first) == 0:
        slope = (high - low) // (last - first)
        return _Linear(low - slope * first, slope)
    raise _Unlike


def _at(pattern: Any, size: int) -> Any:
    if type(pattern) is _Varying:
        return tuple([_at(part, size) for part in pattern.parts])
    return pattern.start + pattern.slope * size if type(pattern) is _Linear else pattern


def _without_results(call: Any) -> Any:
    """A backward pass loses the forward pass's results, which may be padded, and follow from its leaves."""
    text, forms, leaves, out = call
    count = int(found[1]) if (found := _BACKWARD.match(text)) else 0
    first = len(leaves) - 2 * count
    return text, forms, (*leaves[:first], *[None] * count, *leaves[first + count :]), out


class Sweeps:
    def __init__(self) -> None:
        self._sizes: dict[Any, set[int]] = {}
        """By the pattern of each distinct call."""

    def add(self, run: Callable[[int], Calls], sizes: Sequence[int]) -> None:
        """Where the program's calls at both ends of a range predict those in its middle, it is not run in between."""
        calls_at = functools.cache(lambda size: tuple(map(_without_results, run(size))))
        # An axis of one element broadcasts, and may have any stride.
        ranges = [sizes[:1], sizes[1:]]
        while ranges:
            own = ranges.pop()
            if not own:
                continue
            half = len(own) // 2
            try:
                whole = _between(calls_at(own[0]), calls_at(own[-1]), own[0], own[-1])
                if any(_at(whole, size) != calls_at(size) for size in (own[half - 1], own[half])):
                    raise _Unlike
            except _Unlike:
                ranges += own[:half], own[half:]
                continue
            for pattern in whole.parts if type(whole) is _Varying else whole:
                self._sizes.setdefault(pattern, set()).update(own if type(pattern) is _Varying else own[:1])

    def parts(self) -> Iterator[Iterator[Any]]:
        """The calls. Small and large sizes take different kernels, so each part has something else to compile."""
        for bits in range(1, max(map(max, self._sizes.values()), default=0).bit_length() + 1):
            for pattern, sizes in self._sizes.items():
                yield map(functools.partial(_at, pattern), sorted(x for x in sizes if x.bit_length() == bits))


@functools.cache
def _recipe(text: str) -> _native.Recipe:
    return _native.Recipe(text.encode())


def _sketch(result: _native.Result | None) -> Any:
    if result is None or not result.is_column_major:
        return result and (result.shape, result.dtype)
    *others, rows, columns = result.shape
    return result.shape, result.dtype, (*dense_strides((*others, columns, rows))[:-2], 1, rows)


def lines_of(calls: Iterable[Any]) -> Iterator[str]:
    for text, forms, leaves, out in calls:
        if found := _BACKWARD.match(text):
            first = len(leaves) - 2 * int(found[1])
            results = _native.describe(_recipe(found[2]), forms, leaves[:first]).results
            leaves = *leaves[:first], *map(_sketch, results), *leaves[first + len(results) :]
        yield from _native.describe(_recipe(text), forms, leaves, out).problems
