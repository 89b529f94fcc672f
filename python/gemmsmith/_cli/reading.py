"""Reads tensors from .npy and .safetensors files. Nothing is ever unpickled."""

import io
import json
import re
from pathlib import Path

import numpy as np

from gemmsmith._cli.buffers import Array
from gemmsmith._cli.files import SUFFIXES, open_safetensors, parse_location, some_of
from gemmsmith._dtypes import NUMPY_DTYPES

_BFLOAT16, _E4M3, _E5M2 = (NUMPY_DTYPES[name] for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2"))
# The scales of MX formats, and pairs of e2m1, are read as their bytes.
_BYTE_TYPES = {"F8_E4M3": _E4M3, "F8_E5M2": _E5M2, "F8_E8M0": np.dtype(np.uint8), "F4": np.dtype(np.uint8)}
# NumPy stores these types of ml_dtypes as opaque bytes.
_OPAQUE_TYPES = {np.dtype("V2"): _BFLOAT16, np.dtype("V1"): _E4M3}
_NPY_HEADER_BYTES = 4096
_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK\x03\x04"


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
    with open_safetensors(path) as file:
        keys = list(file.keys())
        if key is None and len(keys) == 1:
            key = keys[0]
        if key not in keys:
            wanted = "Choose a tensor with FILE:KEY." if key is None else f"It has no {key!r}."
            raise ValueError(f"{path} holds {some_of(keys)}. {wanted}")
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
    return path.name.lower().endswith(SUFFIXES) or start.startswith((_NPY_MAGIC, _ZIP_MAGIC)) or has_safetensors_header
