"""Where the results of `run` go, and whether anything would be lost there."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from gemmsmith._cli.files import (
    PART_ENDINGS,
    SUFFIXES,
    Location,
    by_file,
    is_npy,
    is_same,
    open_safetensors,
    parse_location,
    some_of,
    with_ending,
)


def chosen(texts: Sequence[str], part_counts: Sequence[int], inputs: dict[str, str]) -> list[list[Location]]:
    """For each result, where its values go, and then any scales and zero points.

    Faults are found here, before the product is computed. `inputs` has the files that are read, by their arguments.
    """
    count = len(part_counts)
    locations = [parse_location(text) for text in texts]
    if len(locations) == 1 and locations[0].key is None and not is_npy(locations[0].path):
        locations *= count
    if len(locations) != count:
        raise ValueError(
            f"the number of outputs is {count}, but --out names {len(texts)}. "
            "Give --out once for each, or name one .safetensors file for all."
        )
    for index, (path, key) in enumerate(locations):
        if not path.name.lower().endswith(SUFFIXES):
            raise ValueError(f"--out is '{path}', but must end in .npy, .safetensors or .safetensors:KEY.")
        if not path.parent.is_dir():
            raise ValueError(f"--out is '{path}', but there is no folder '{path.parent}'.")
        if key is None and not is_npy(path):
            locations[index] = Location(path, "out" if count == 1 else f"out{index}")
    results = [
        [with_ending(place, ending) for ending in PART_ENDINGS[:parts]]
        for place, parts in zip(locations, part_counts, strict=True)
    ]
    for result in results:
        _require_no_input_replaced(result, inputs)
    locations = [place for result in results for place in result]
    for path, _ in locations:
        if path.exists() and not path.is_file():
            raise ValueError(f"--out is '{path}', which exists and is not a regular file.")
    keys_by_file = by_file(locations)
    if sum(len(keys) for keys in keys_by_file.values()) < len(locations):
        raise ValueError("--out names the same place twice.")
    for path, keys in keys_by_file.items():
        if None not in keys and path.exists():
            _require_nothing_lost(path, list(keys))
    return results


def _require_no_input_replaced(result: Sequence[Location], inputs: dict[str, str]) -> None:
    """The values may replace an input, since --out names their place. It does not name those of the other parts."""
    for place, part in zip(result[1:], ("scales", "zero points"), strict=False):
        for argument, text in inputs.items():
            if is_same(place, parse_location(text)):
                raise ValueError(
                    f"--out is '{result[0]}', so its {part} would go to '{place}' and replace the input '{text}' "
                    f"({argument}). Choose another name for --out."
                )


def left_beside(results: Sequence[Sequence[Location]], inputs: dict[str, str]) -> Iterator[tuple[Location, Location]]:
    """Each .npy result's file, with a file that is named like its scales or zero points but was not used."""
    used = by_file([*(place for result in results for place in result), *map(parse_location, inputs.values())])
    for values in (result[0] for result in results if result[0].key is None):
        for other in (with_ending(values, ending) for ending in PART_ENDINGS[1:]):
            if os.path.isfile(other.path) and Path(os.path.realpath(other.path)) not in used:
                yield values, other


def _require_nothing_lost(path: Path, keys: Sequence[str | None]) -> None:
    try:
        with open_safetensors(path) as file:
            others = sorted(set(file.keys()) - set(keys))
    except ValueError:
        if path.is_file() and path.stat().st_size > 0:
            raise ValueError(f"{path} cannot be read, so writing it might lose tensors. Name a new file.") from None
        return
    if others:
        raise ValueError(f"writing {path} would lose its other tensors ({some_of(others)}). Name a new file.")
