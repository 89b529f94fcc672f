"""Reads tensors from .npy and .safetensors files. Nothing is ever unpickled."""

import io
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gemmsmith._cli.buffers import Array
from gemmsmith._cli.files import SUFFIXES, Location, open_safetensors, parse_location, some_of
from gemmsmith._cli.labels import E2M1_PAIRS, E8M0, METADATA_KEY, NPY_PREFIX, Label
from gemmsmith._dtypes import NUMPY_DTYPES

_BFLOAT16, _E4M3, _E5M2 = (NUMPY_DTYPES[name] for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2"))
_BYTE_TYPES: dict[str, np.dtype[Any]] = {"F8_E4M3": _E4M3, "F8_E5M2": _E5M2, "F8_E8M0": E8M0, "F4": E2M1_PAIRS}
OPAQUE = np.dtype("V1")
"""How NumPy saves float8_e4m3fn, and a dozen other types of ml_dtypes. Of two bytes, there is only bfloat16."""
_NPY_HEADER_BYTES = 4096
_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK\x03\x04"


class Tensor(NamedTuple):
    text: str
    """What the command line calls it."""
    place: Location
    array: Array
    label: Label | None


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
    data: Array = np.asarray(np.memmap(path, np.uint8, "r"))[start:stop]
    return data.view(_BYTE_TYPES[entry["dtype"]]).reshape(shape)


def _safetensors_label(path: Path, metadata: dict[str, str], key: str | None) -> str | None:
    try:
        label = json.loads(metadata.get(METADATA_KEY, "{}")).get(key)
    except (ValueError, AttributeError):
        raise ValueError(f"the metadata {METADATA_KEY!r} of {path} is no JSON object. Save it without that.") from None
    return None if label is None else str(label)


def _read_safetensors(path: Path, key: str | None) -> tuple[Location, Array, str | None]:
    with open_safetensors(path) as file:
        keys = list(file.keys())
        if key is None and len(keys) == 1:
            key = keys[0]
        if key not in keys:
            wanted = "Choose a tensor with FILE:KEY." if key is None else f"It has no {key!r}."
            raise ValueError(f"{path} holds {some_of(keys)}. {wanted}")
        place, stored = Location(path, key), file.get_slice(key).get_dtype()
        label = _safetensors_label(path, file.metadata() or {}, key)
        if stored in _BYTE_TYPES:
            return place, _map_bytes(path, str(key)), label
        if not re.fullmatch(r"BOOL|BF16|F(16|32|64)|[IU](8|16|32|64)", stored):
            raise TypeError(
                f"{path}:{key} has the type {stored}, but only e2m1, e4m3, e5m2, e8m0, wider floats, integers and "
                "bools are read."
            )
        return place, file.get_tensor(key), label


def _map_npy(path: Path, start: bytes) -> Array:
    """Mapping refuses a header that promises more than the file holds, before anything is allocated."""
    if not re.match(rb"\x93NUMPY\x01\x00..\{'descr': '[<|]f1'", start, re.DOTALL):
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    # NumPy saves float8_e5m2 under a name that it cannot load.
    header = io.BytesIO(start[8:10] + start[10:].replace(b"f1'", b"u1'", 1))
    shape, is_fortran, _ = np.lib.format.read_array_header_1_0(header)
    return np.asarray(np.memmap(path, np.uint8, "r", 8 + header.tell(), shape, "F" if is_fortran else "C")).view(_E5M2)


def _read_npy(path: Path, start: bytes) -> Array:
    try:
        array = _map_npy(path, start)
    except Exception as error:  # A damaged header can fail in NumPy's tokenizer, parser or arithmetic.
        raise ValueError(f"{path} is not a valid .npy file of numbers ({error}).") from None
    if array.dtype == np.dtype("V2"):
        return array.view(_BFLOAT16)
    if array.dtype in (_E5M2, OPAQUE):
        return array
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{path} has the type {array.dtype}, but only floats, integers and bools are read.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_NPY_HEADER_BYTES)


def _npy_label(start: bytes) -> str | None:
    header = start[10 : 10 + int.from_bytes(start[8:10], "little")].decode("latin-1")
    return header.partition(NPY_PREFIX)[2].strip() or None


def read(text: str) -> Tensor:
    """The tensor at FILE or FILE:KEY, in this machine's byte order, and in the type that its label gives its bytes."""
    place = parse_location(text)
    start = _first_bytes(place.path)
    if start.startswith(_ZIP_MAGIC):
        raise ValueError(f"{place.path} is a zip archive, as .npz and .pt files are. Save it as .npy or .safetensors.")
    if start.startswith(_NPY_MAGIC) and place.key is None:
        array, label_text = _read_npy(place.path, start), _npy_label(start)
    else:
        place, array, label_text = _read_safetensors(*place)
    label = None if label_text is None else Label.parse(label_text, place)
    # A program that converts a file's tensors may have kept its metadata.
    if label is None or array.dtype not in (np.uint8, label.dtype):
        return Tensor(text, place, array, None)
    return Tensor(text, place, array.view(label.dtype), label)


def is_tensor_file(text: str) -> bool:
    """Whether the name or the first bytes say that it is no text. A pipe is left unread."""
    path = parse_location(text).path
    start = _first_bytes(path) if path.is_file() else b""
    has_safetensors_header = start[4:9] == b"\0\0\0\0{"
    return path.name.lower().endswith(SUFFIXES) or start.startswith((_NPY_MAGIC, _ZIP_MAGIC)) or has_safetensors_header
