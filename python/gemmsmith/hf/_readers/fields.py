"""Reads the fields of a `quantization_config`, and refuses by name what it does not know."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from gemmsmith._operands.quantized import Block


def refuse(subject: str) -> NoReturn:
    raise ValueError(f"load_model: {subject}. Load this checkpoint with transformers' from_pretrained.")


def one_of(fields: Mapping[str, Any], name: str, *allowed: Any, within: str = "") -> Any:
    """A field that is absent has the first of the allowed values."""
    value = fields.get(name, allowed[0])
    if value not in allowed:
        refuse(f"the checkpoint's {within}{name} is {value!r}")
    return value


def required(fields: Mapping[str, Any], name: str, *allowed: Any, within: str = "") -> Any:
    return one_of({name: fields.get(name)}, name, *allowed, within=within)


def word_of(fields: Mapping[str, Any], name: str, *allowed: str) -> str:
    """As `one_of`, in any case, and with null for absent."""
    return str(one_of({name: str(fields.get(name) or allowed[0]).lower()}, name, *allowed))


def names_of(fields: Mapping[str, Any], name: str) -> list[str]:
    names = fields.get(name) or []
    if not isinstance(names, list | tuple) or not all(isinstance(x, str) for x in names):
        refuse(f"the checkpoint's {name} is {names!r}")
    return list(names)


def table_of(fields: Mapping[str, Any], name: str) -> Mapping[str, Mapping[str, Any]]:
    """A field that has further fields under each of its keys."""
    table = fields.get(name) or {}
    if not isinstance(table, Mapping) or not all(isinstance(x, Mapping) for x in table.values()):
        refuse(f"the checkpoint's {name} is {table!r}")
    return table


def checked_pattern(name: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error:
        refuse(f"the checkpoint's {name} has {pattern!r}, which is no regular expression")


def checked_block(name: str, value: Any) -> Block:
    if not isinstance(value, list | tuple) or len(value) != 2 or not all(type(n) is int and n > 0 for n in value):
        refuse(f"the checkpoint's {name} is {value!r}")
    return value[0], value[1]


def checked_group(name: str, size: Any, bits: int) -> Block:
    """The block of `size` weights along K, where -1 is a whole row."""
    if type(size) is not int or not (size > 0 or size == -1):
        refuse(f"the checkpoint's {name} is {size!r}")
    if bits == 4 and size > 0 and size % 32:
        refuse(f"the checkpoint's {name} is {size}, but groups of 4-bit integers must be a multiple of 32 long")
    return 1, size
