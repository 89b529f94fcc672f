"""Checks that several of the calls make."""

import numbers
from typing import Any, TypeVar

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


def require_axis(call: str, name: str, value: Any, axes: int) -> int:
    """The axis, counted from the first."""
    if not axes:
        raise ValueError(f"{call}: the tensor has no axes, so '{name}' names none. Pass at least a vector.")
    return require_count(call, name, value, -axes, axes - 1) % axes
