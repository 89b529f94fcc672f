"""Reads and writes .npy and .safetensors files. Nothing is ever unpickled."""

import contextlib
import io
import json
import os
import re
import secrets
import shutil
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


class Location(NamedTuple):
    path: Path
    key: str | None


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


def read(text: str) -> Array:
    """The array at FILE or FILE:KEY, in this machine's byte order."""
    path, key = parse_location(text)
    with path.open("rb") as file:
        magic = file.read(6)
    if magic.startswith(b"PK\x03\x04"):
        raise ValueError(f"{path} is a zip archive, as .npz and .pt files are. Save it as .npy or .safetensors.")
    return _read_npy(path) if magic == b"\x93NUMPY" and key is None else _read_safetensors(path, key)


def _is_npy(path: Path) -> bool:
    return path.name.lower().endswith(".npy")


def _with_ending(location: Location, ending: str) -> Location:
    path, key = location
    if key is None:
        return Location(path.with_name(path.name[:-4] + ending + path.name[-4:]), None)
    return Location(path, key + ending)


def destinations(texts: Sequence[str], parts: Sequence[Sequence[str]]) -> list[Location]:
    """Where each tensor goes. A result has one for each of its `parts`, whose name ends in that.

    Faults are found here, before the product is computed.
    """
    count = len(parts)
    locations = [parse_location(text) for text in texts]
    if len(locations) == 1 and locations[0].key is None and not _is_npy(locations[0].path):
        locations *= count
    if len(locations) != count:
        raise ValueError(
            f"the number of outputs is {count}, but --out names {len(texts)}. "
            "Give --out once for each, or name one .safetensors file for all."
        )
    for index, (path, key) in enumerate(locations):
        if not path.name.lower().endswith((".npy", ".safetensors")):
            raise ValueError(f"--out is '{path}', but must end in .npy, .safetensors or .safetensors:KEY.")
        if not path.parent.is_dir():
            raise ValueError(f"--out is '{path}', but there is no folder '{path.parent}'.")
        if key is None and not _is_npy(path):
            locations[index] = Location(path, "out" if count == 1 else f"out{index}")
    locations = [
        _with_ending(place, ending) for place, endings in zip(locations, parts, strict=True) for ending in endings
    ]
    for path, _ in locations:
        if path.exists() and not path.is_file():
            raise ValueError(f"--out is '{path}', which exists and is not a regular file.")
    keys_by_file = _by_file(locations)
    if sum(len(keys) for keys in keys_by_file.values()) < len(locations):
        raise ValueError("--out names the same place twice.")
    for path, keys in keys_by_file.items():
        if None not in keys and path.exists():
            _require_nothing_lost(path, list(keys))
    return locations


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
        np.save(file, for_npy(arrays[None]), allow_pickle=False)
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
