"""Defaults of dataclass fields that are objects.

Dynamo can trace neither a `default_factory` nor an object as a default, so such a field is filled in afterwards.
"""

from collections.abc import Callable
from typing import Any

FILLED_IN: Any = None


def fill_in(record: object, **factories: Callable[[], object]) -> None:
    for name, factory in factories.items():
        if getattr(record, name) is FILLED_IN:
            object.__setattr__(record, name, factory())
