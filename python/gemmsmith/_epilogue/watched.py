"""Results of users' Python code, kept for as long as all that the code read stays the same."""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from gemmsmith._epilogue.reads import Reader
from gemmsmith._epilogue.sandbox import Sandbox

Result = TypeVar("Result")

ANYTHING = "<anything>"
"""Among the names read, for code that the sandbox could not follow."""

_MOST_READERS = 16
_MOST_RESULTS = 256
_names_read: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("names_read", default=None)


class _Entry(NamedTuple):
    read: Reader
    results: dict[Any, Any]
    key: Hashable
    names: set[str]


class Watched(Generic[Result]):
    """It holds none of the objects that were read, so equal objects share a result, and all of them can be freed."""

    def __init__(self, sandbox: type[Sandbox] = Sandbox) -> None:
        self._sandbox = sandbox
        self._entries: list[_Entry] = []

    def get(self, run: Callable[..., Result], *roots: Any) -> Result | None:
        """`run(*roots)`, computed on stand-ins. None if it fails on those, or does what they cannot follow."""
        for entry in self._entries:
            scalars = entry.read(*roots)
            if scalars in entry.results:
                break
        else:
            entry, scalars = self._add(run, roots)
        result: Result | None = entry.results.get(scalars)
        if (names := _names_read.get()) is not None:
            names |= {ANYTHING} if result is None else {*entry.names, "<result>"}
        return result

    def _add(self, run: Callable[..., Result], roots: tuple[Any, ...]) -> tuple[_Entry, tuple[Hashable, ...]]:
        sandbox, result = self._sandbox(len(roots)), None
        reads = sandbox.reads
        with contextlib.suppress(Exception):  # The caller runs the real code, which raises any error of its own.
            paths = [(), *[None] * (len(roots) - 1)]
            result = run(*map(sandbox.enter, roots, reads.roots, paths))
        sandbox.finish()
        key, scalars = reads.key(), tuple(reads.scalars)
        entry = next((x for x in self._entries if x.key == key), None) or _Entry(reads.reader(), {}, key, reads.names)
        if sandbox.has_effects and result is not None and not sandbox.refusal:
            # They take place once for each result, and are no change that calls for another.
            result, scalars = run(*roots), entry.read(*roots) or scalars
        if len(entry.results) == _MOST_RESULTS:
            entry.results.clear()
        entry.results[scalars] = None if sandbox.refusal else result
        self._entries = [entry, *[x for x in self._entries if x is not entry][: _MOST_READERS - 1]]
        return entry, scalars


@contextlib.contextmanager
def noting_names() -> Iterator[set[str]]:
    """Collects the names that the results asked for meanwhile depend on. See `Reads.names`.

    It stays empty only if none was asked for.
    """
    names: set[str] = set()
    token = _names_read.set(names)
    try:
        yield names
    finally:
        _names_read.reset(token)
