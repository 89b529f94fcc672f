"""Writes tensors to .npy and .safetensors files, all or none."""

import contextlib
import io
import json
import os
import secrets
import shutil
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy

from gemmsmith._cli.buffers import Array
from gemmsmith._cli.files import Location, by_file
from gemmsmith._cli.labels import METADATA_KEY, NPY_PREFIX, Label
from gemmsmith._dtypes import NUMPY_DTYPES

_BFLOAT16, _E4M3, _E5M2 = (NUMPY_DTYPES[name] for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2"))


def for_npy(array: Array) -> Array:
    """.npy has no name for bfloat16 or fp8. float32 holds every value of the first, and the second keeps its bytes."""
    if array.dtype == _BFLOAT16:
        return array.astype(np.float32)
    return array.view(np.uint8) if array.dtype in (_E4M3, _E5M2) else array


def _save_npy(file: BinaryIO, array: Array, label: Label | None) -> None:
    if label is None:
        # Given a real file, NumPy writes through C's stdio, and does not say why that failed.
        stream: Any = types.SimpleNamespace(write=file.write)
        np.save(stream, array, allow_pickle=False)
        return
    plain = io.BytesIO()
    np.lib.format.write_array_header_1_0(plain, np.lib.format.header_data_from_array_1_0(array))
    # Ten bytes hold the magic, the version and the header's length. The data starts at a multiple of 64.
    start, header = plain.getvalue()[:8], plain.getvalue()[10:].rstrip() + f"{NPY_PREFIX}{label}".encode()
    header += b" " * (-(len(header) + 11) % 64) + b"\n"
    file.write(start + len(header).to_bytes(2, "little") + header)
    file.write(array.tobytes("A"))


def _save(file: BinaryIO, arrays: dict[str | None, Array], labels: dict[str | None, Label | None]) -> None:
    if None in arrays:
        _save_npy(file, for_npy(arrays[None]), labels[None])
    else:
        texts = {key: str(label) for key, label in labels.items() if label}
        tensors = {str(key): np.asarray(array, order="C") for key, array in arrays.items()}
        file.write(safetensors.numpy.save(tensors, {METADATA_KEY: json.dumps(texts)} if texts else None))
    file.flush()
    os.fsync(file.fileno())


def write(locations: Sequence[Location], arrays: Sequence[Array], labels: Sequence[Label | None]) -> None:
    """Writes every file, or leaves them all as they were."""
    with contextlib.ExitStack() as cleanup:

        def name_beside(path: Path) -> Path:
            temporary = path.with_name(f".gemmsmith-{secrets.token_hex(8)}.tmp")
            cleanup.callback(_remove, temporary)
            return temporary

        drafts = {}
        for path, indices in by_file(locations).items():
            drafts[path] = name_beside(path)
            try:
                with drafts[path].open("xb") as file:
                    _save(
                        file,
                        {key: arrays[i] for key, i in indices.items()},
                        {key: labels[i] for key, i in indices.items()},
                    )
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
