"""Reads and writes .npy and .safetensors files, and reads text. Nothing is ever unpickled."""

import codecs
import contextlib
import io
import json
import os
import re
import secrets
import shutil
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from gemmsmith._cli.buffers import Array
from gemmsmith._dtypes import NUMPY_DTYPES

_BFLOAT16, _E4M3, _E5M2 = (NUMPY_DTYPES[name] for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2"))
# The scales of MX formats, and pairs of e2m1, are read as their bytes.
_BYTE_TYPES = {"F8_E4M3": _E4M3, "F8_E5M2": _E5M2, "F8_E8M0": np.dtype(np.uint8), "F4": np.dtype(np.uint8)}
# NumPy stores these types of ml_dtypes as opaque bytes.
_OPAQUE_TYPES = {np.dtype("V2"): _BFLOAT16, np.dtype("V1"): _E4M3}
_NPY_HEADER_BYTES = 4096
_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK\x03\x04"
_SUFFIXES = (".npy", ".safetensors")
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
def _open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a valid .npy or .safetensors file ({error}).") from None


def _some_of(keys: Sequence[str]) -> str:
    return ", ".join(keys[:5]) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "") or "nothing"


def _map_bytes(path: Path, key: str) -> Array:
    """A tensor of a file that the library has checked, but cannot give to NumPy."""
    with path.open("rb") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
    entry = json.loads(header)[key]
    start, stop = (8 + len(header) + offset for offset in entry["data_offsets"])
    shape = entry["shape"]
    if entry["dtype"] == "F4":
        if shape[-1] % 2:
            raise ValueError(f"{path}:{key} is {tuple(shape)} of F4, but its rows must be whole bytes. Pad them.")
        shape[-1] //= 2
    return np.asarray(np.memmap(path, np.uint8, "r"))[start:stop].view(_BYTE_TYPES[entry["dtype"]]).reshape(shape)


def _read_safetensors(path: Path, key: str | None) -> Array:
    with _open_safetensors(path) as file:
        keys = list(file.keys())
        if key is None and len(keys) == 1:
            key = keys[0]
        if key not in keys:
            wanted = "Choose a tensor with FILE:KEY." if key is None else f"It has no {key!r}."
            raise ValueError(f"{path} holds {_some_of(keys)}. {wanted}")
        stored = file.get_slice(key).get_dtype()
        if stored in _BYTE_TYPES:
            return _map_bytes(path, str(key))
        if not re.fullmatch(r"BOOL|BF16|F(16|32|64)|[IU](8|16|32|64)", stored):
            raise TypeError(
                f"{path}:{key} has the type {stored}, but only e2m1, e4m3, e5m2, e8m0, wider floats, integers and "
                "bools are read."
            )
        array: Array = file.get_tensor(key)
        return array


def _map_npy(path: Path) -> Array:
    """Mapping refuses a header that promises more than the file holds, before anything is allocated."""
    with path.open("rb") as file:
        start = file.read(_NPY_HEADER_BYTES)
    if not re.match(rb"\x93NUMPY\x01\x00..\{'descr': '[<|]f1'", start, re.DOTALL):
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    # NumPy saves float8_e5m2 under a name that it cannot load.
    header = io.BytesIO(start[8:10] + start[10:].replace(b"f1'", b"u1'", 1))
    shape, is_fortran, _ = np.lib.format.read_array_header_1_0(header)
    return np.asarray(np.memmap(path, np.uint8, "r", 8 + header.tell(), shape, "F" if is_fortran else "C")).view(_E5M2)


def _read_npy(path: Path) -> Array:
    try:
        array = _map_npy(path)
    except Exception as error:  # A damaged header can fail in NumPy's tokenizer, parser or arithmetic.
        raise ValueError(f"{path} is not a valid .npy file of numbers ({error}).") from None
    if array.dtype in _OPAQUE_TYPES:
        return array.view(_OPAQUE_TYPES[array.dtype])
    if array.dtype == _E5M2:
        return array
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{path} has the type {array.dtype}, but only floats, integers and bools are read.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)


def read(text: str) -> Array:
    """The array at FILE or FILE:KEY, in this machine's byte order."""
    path, key = parse_location(text)
    start = _first_bytes(path)
    if start.startswith(_ZIP_MAGIC):
        raise ValueError(f"{path} is a zip archive, as .npz and .pt files are. Save it as .npy or .safetensors.")
    return _read_npy(path) if start.startswith(_NPY_MAGIC) and key is None else _read_safetensors(path, key)


def holds_opaque_bytes(text: str) -> bool:
    """Whether `read` has only assumed that this array is float8_e4m3fn."""
    path = parse_location(text).path
    return _first_bytes(path).startswith(_NPY_MAGIC) and _map_npy(path).dtype == np.dtype("V1")


def is_tensor_file(text: str) -> bool:
    """Whether the name or the first bytes say that it is no text. A pipe is left unread."""
    path = parse_location(text).path
    start = _first_bytes(path) if path.is_file() else b""
    has_safetensors_header = start[4:9] == b"\0\0\0\0{"
    return path.name.lower().endswith(_SUFFIXES) or start.startswith((_NPY_MAGIC, _ZIP_MAGIC)) or has_safetensors_header


def read_text(path: Path, most_bytes: int, remedy: str) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes, with LF for every line's end. `remedy` is for too long a file."""
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise ValueError(f"{path} is longer than the limit of {most_bytes} bytes. {remedy}")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not text: byte {error.start} cannot be decoded. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _is_npy(path: Path) -> bool:
    return path.name.lower().endswith(".npy")


def _with_ending(location: Location, ending: str) -> Location:
    path, key = location
    if key is None:
        return Location(path.with_name(path.name[:-4] + ending + path.name[-4:]), None)
    return Location(path, key + ending)


def destinations(texts: Sequence[str], part_counts: Sequence[int], inputs: dict[str, str]) -> list[list[Location]]:
    """For each result, where its values go, and then any scales and zero points.

    Faults are found here, before the product is computed. `inputs` has the files that are read, by their arguments.
    """
    count = len(part_counts)
    locations = [parse_location(text) for text in texts]
    if len(locations) == 1 and locations[0].key is None and not _is_npy(locations[0].path):
        locations *= count
    if len(locations) != count:
        raise ValueError(
            f"the number of outputs is {count}, but --out names {len(texts)}. "
            "Give --out once for each, or name one .safetensors file for all."
        )
    for index, (path, key) in enumerate(locations):
        if not path.name.lower().endswith(_SUFFIXES):
            raise ValueError(f"--out is '{path}', but must end in .npy, .safetensors or .safetensors:KEY.")
        if not path.parent.is_dir():
            raise ValueError(f"--out is '{path}', but there is no folder '{path.parent}'.")
        if key is None and not _is_npy(path):
            locations[index] = Location(path, "out" if count == 1 else f"out{index}")
    results = [
        [_with_ending(place, ending) for ending in PART_ENDINGS[:parts]]
        for place, parts in zip(locations, part_counts, strict=True)
    ]
    for result in results:
        _require_no_input_replaced(result, inputs)
    locations = [place for result in results for place in result]
    for path, _ in locations:
        if path.exists() and not path.is_file():
            raise ValueError(f"--out is '{path}', which exists and is not a regular file.")
    keys_by_file = _by_file(locations)
    if sum(len(keys) for keys in keys_by_file.values()) < len(locations):
        raise ValueError("--out names the same place twice.")
    for path, keys in keys_by_file.items():
        if None not in keys and path.exists():
            _require_nothing_lost(path, list(keys))
    return results


def _replaces(written: Location, source: Location) -> bool:
    if not (written.path.is_file() and source.path.is_file() and written.path.samefile(source.path)):
        return False
    if written.key is None:
        return True
    if source.key is not None:
        return written.key == source.key
    with _open_safetensors(source.path) as file:
        return written.key in set(file.keys())


def _require_no_input_replaced(result: Sequence[Location], inputs: dict[str, str]) -> None:
    """The values may replace an input, since --out names their place. It does not name those of the other parts."""
    for place, part in zip(result[1:], ("scales", "zero points"), strict=False):
        for argument, text in inputs.items():
            if _replaces(place, parse_location(text)):
                raise ValueError(
                    f"--out is '{result[0]}', so its {part} would go to '{place}' and replace the input '{text}' "
                    f"({argument}). Choose another name for --out."
                )


def left_beside(results: Sequence[Sequence[Location]], inputs: dict[str, str]) -> Iterator[tuple[Location, Location]]:
    """Each .npy result's file, with a file that is named like its scales or zero points but was not used."""
    used = _by_file([*(place for result in results for place in result), *map(parse_location, inputs.values())])
    for values in (result[0] for result in results if result[0].key is None):
        for other in (_with_ending(values, ending) for ending in PART_ENDINGS[1:]):
            if os.path.isfile(other.path) and Path(os.path.realpath(other.path)) not in used:
                yield values, other


def _by_file(locations: Sequence[Location]) -> dict[Path, dict[str | None, int]]:
    """For each real file, the index of the result under each key. A .npy file's one key is None."""
    files: dict[Path, dict[str | None, int]] = {}
    for index, (path, key) in enumerate(locations):
        files.setdefault(Path(os.path.realpath(path)), {})[key] = index
    return files


def _require_nothing_lost(path: Path, keys: Sequence[str | None]) -> None:
    try:
        with _open_safetensors(path) as file:
            others = sorted(set(file.keys()) - set(keys))
    except ValueError:
        if path.is_file() and path.stat().st_size > 0:
            raise ValueError(f"{path} cannot be read, so writing it might lose tensors. Name a new file.") from None
        return
    if others:
        raise ValueError(f"writing {path} would lose its other tensors ({_some_of(others)}). Name a new file.")


def for_npy(array: Array) -> Array:
    """.npy has no name for bfloat16 or fp8. float32 holds every value of the first, and the second keeps its bytes."""
    if array.dtype == _BFLOAT16:
        return array.astype(np.float32)
    return array.view(np.uint8) if array.dtype in (_E4M3, _E5M2) else array


def _save(file: BinaryIO, arrays: dict[str | None, Array]) -> None:
    if None in arrays:
        # Given a real file, NumPy writes through C's stdio, and does not say why that failed.
        stream: Any = types.SimpleNamespace(write=file.write)
        np.save(stream, for_npy(arrays[None]), allow_pickle=False)
    else:
        file.write(safetensors.numpy.save({str(key): np.asarray(x, order="C") for key, x in arrays.items()}))
    file.flush()
    os.fsync(file.fileno())


def write(locations: Sequence[Location], arrays: Sequence[Array]) -> None:
    """Writes every file, or leaves them all as they were."""
    with contextlib.ExitStack() as cleanup:

        def name_beside(path: Path) -> Path:
            temporary = path.with_name(f".gemmsmith-{secrets.token_hex(8)}.tmp")
            cleanup.callback(_remove, temporary)
            return temporary

        drafts = {}
        for path, indices in _by_file(locations).items():
            drafts[path] = name_beside(path)
            try:
                with drafts[path].open("xb") as file:
                    _save(file, {key: arrays[index] for key, index in indices.items()})
                if path.exists():
                    shutil.copymode(path, drafts[path])
            except OSError as error:
                raise OSError(error.errno, error.strerror or str(error), str(path)) from None

        with contextlib.ExitStack() as undo:
            for position, (path, draft) in enumerate(drafts.items(), start=1):
                if not path.exists():
                    undo.callback(_remove, path)
                elif position < len(drafts):  # A later file may yet fail, and then this one has to come back.
                    undo.callback(path.replace(name_beside(path)).replace, path)
                draft.replace(path)
            undo.pop_all()


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
