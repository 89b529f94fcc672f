"""What a run of some Python code read from its surroundings, as a function that quickly reads the same again."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

Reader: TypeAlias = Callable[..., tuple[Hashable, ...] | None]
"""Takes the roots. It gives the scalars that the code would read now, or None if anything else has changed."""


class Reads:
    """A straight-line program over the *roots*, which are the objects that the code was given.

    Each value has a variable. Names and expected values are constants of the program, and never part of its text.
    """

    def __init__(self, root_count: int) -> None:
        self.roots = [f"root{index}" for index in range(root_count)]
        self.scalars: list[Hashable] = []
        self.names: set[str] = set()
        """Of the attributes, globals and closure variables that were read, with "[]" for any item of a list or
        a dict, "<cell>" for any closure variable, and "<module>" for any module's children, tensors and hooks."""
        self._lines: list[str] = []
        self._results: list[str] = []
        self._constants: list[Any] = []

    def __len__(self) -> int:
        return len(self._lines)

    def constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def variable(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        return name

    def require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return None")

    def depend_on(self, expression: str, value: Hashable) -> None:
        """`value` is the scalar that `expression` now gives."""
        is_float = isinstance(value, float)
        # The two zeros are equal, but are not the same constant.
        self._results.append(f"({expression} or repr({expression}))" if is_float else expression)
        self.scalars.append(value or repr(value) if is_float else value)

    def key(self) -> Hashable:
        """Equal for equal programs, as long as one of them is kept."""
        return tuple(self._lines), tuple(self._results), tuple(map(id, self._constants))

    def reader(self) -> Reader:
        lines = [*self._lines, f"return ({''.join(result + ', ' for result in self._results)})"]
        body = "".join(f"  {line}\n" for line in lines)
        scope = {f"c{index}": value for index, value in enumerate(self._constants)}
        exec(f"def read({', '.join(self.roots)}):\n try:\n{body} except Exception:\n  return None\n", scope)
        return scope["read"]  # type: ignore[no-any-return]
