"""What a run of some Python code read from its surroundings, as a function that quickly reads the same again."""

import keyword
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

Reader: TypeAlias = Callable[..., tuple[Hashable, ...] | None]
"""Takes the roots. It gives the scalars that the code would read now, or None if anything else has changed."""


class Reads:
    """A straight-line program over the *roots*, which are the objects that the code was given.

    Each value has a variable, and nothing is read twice. Expected values, and names other than plain identifiers, are
    constants of the program, and never part of its text.
    """

    def __init__(self, root_count: int) -> None:
        self.roots = [f"root{index}" for index in range(root_count)]
        self.scalars: list[Hashable] = []
        self.names: set[str] = set()
        """Of the attributes, globals and closure variables that were read, with "[]" for any item of a list or
        a dict, "<cell>" for any closure variable, and "<module>" for any module's children, tensors and hooks."""
        self._lines: dict[str, str] = {}
        """By the expression that each reads, or else by itself."""
        self._results: list[str] = []
        self._constants: dict[int, tuple[str, Any]] = {}

    def __len__(self) -> int:
        return len(self._lines)

    def constant(self, value: Any) -> str:
        return self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))[0]

    def attribute(self, owner: str, name: str) -> str:
        """The expression for it. Python reads one that is spelled out several times as fast."""
        is_plain = type(name) is str and name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return f"{owner}.{name}" if is_plain else f"getattr({owner}, {self.constant(name)})"

    def variable(self, expression: str) -> str:
        return self._lines.setdefault(expression, f"v{len(self._lines)} = {expression}").partition(" ")[0]

    def require(self, condition: str) -> None:
        line = f"if not ({condition}): return None"
        self._lines[line] = line

    def depend_on(self, expression: str, value: Hashable) -> None:
        """`value` is the scalar that `expression` now gives."""
        is_float = isinstance(value, float)
        # The two zeros are equal, but are not the same constant.
        result = f"({expression} or repr({expression}))" if is_float else expression
        if result not in self._results:
            self._results.append(result)
            self.scalars.append(value or repr(value) if is_float else value)

    def key(self) -> Hashable:
        """Equal for equal programs, as long as one of them is kept."""
        return tuple(self._lines), tuple(self._results), tuple(self._constants)

    def reader(self) -> Reader:
        lines = [*self._lines.values(), f"return ({''.join(result + ', ' for result in self._results)})"]
        body = "".join(f"  {line}\n" for line in lines)
        scope = dict(self._constants.values())
        exec(f"def read({', '.join(self.roots)}):\n try:\n{body} except Exception:\n  return None\n", scope)
        return scope["read"]  # type: ignore[no-any-return]
