"""Where a tensor lies, as FILE or FILE:KEY, and the text of a file."""

import codecs
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

_UTF16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
SUFFIXES = (".npy", ".safetensors")
PART_ENDINGS = ("", "_scale", "_zero_point")
"""What the names of a quantized result's tensors end in. Checkpoints use the same endings."""


class Location(NamedTuple):
    path: Path
    key: str | None

    def __str__(self) -> str:
        return str(self.path) if self.key is None else f"{self.path}:{self.key}"


def parse_location(text: str) -> Location:
    """FILE or FILE:KEY. Both parts may hold colons, so only one that follows the suffix separates them."""
    match = re.fullmatch(r"(.*?\.safetensors):(.+)", text, re.DOTALL | re.IGNORECASE)
    if match and not os.path.isfile(text):
        return Location(Path(match[1]), match[2])
    return Location(Path(text), None)


@contextlib.contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a valid .npy or .safetensors file ({error}).") from None


def some_of(keys: Sequence[str]) -> str:
    return ", ".join(keys[:5]) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "") or "nothing"


def is_npy(path: Path) -> bool:
    return path.name.lower().endswith(".npy")


def with_ending(location: Location, ending: str) -> Location:
    path, key = location
    if key is None:
        return Location(path.with_name(path.name[:-4] + ending + path.name[-4:]), None)
    return Location(path, key + ending)


def exists(place: Location) -> bool:
    if place.key is None or not os.path.isfile(place.path):
        return os.path.isfile(place.path)
    with open_safetensors(place.path) as file:
        return place.key in set(file.keys())


def is_same(place: Location, named: Location) -> bool:
    """Whether `named`, which may leave out the key of a file's one tensor, is the existing `place`."""
    if not (place.path.is_file() and named.path.is_file() and place.path.samefile(named.path)):
        return False
    if place.key is None:
        return True
    return exists(place) if named.key is None else place.key == named.key


def by_file(locations: Sequence[Location]) -> dict[Path, dict[str | None, int]]:
    """For each real file, the index of the result under each key. A .npy file's one key is None."""
    files: dict[Path, dict[str | None, int]] = {}
    for index, (path, key) in enumerate(locations):
        files.setdefault(Path(os.path.realpath(path)), {})[key] = index
    return files


def read_text(path: Path, most_bytes: int, remedy: str, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that PowerShell writes, with LF for every line's end. `remedy` is for too long a file."""
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise ValueError(f"{path} is longer than the limit of {most_bytes} bytes. {remedy}")
    try:
        text = data.decode("utf-16" if data.startswith(_UTF16_MARKS) else "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not text: byte {error.start} cannot be decoded. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
