"""Remembers what was made of an activation, which may be any callable."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Result = TypeVar("Result")


def remembered(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function` with a cache, which arguments that have no hash go past.

    The cache is bounded, because a lambda written in a call is a new activation each time.
    """
    cached = functools.lru_cache(maxsize=256)(function)

    def call(*arguments: Any) -> Result:
        try:
            return cached(*arguments)
        except TypeError:
            if all(isinstance(argument, Hashable) for argument in arguments):
                raise
        return function(*arguments)

    return call
