"""Builds and registers the FFI handlers.

XLA refuses a handler that was built on headers newer than its own, and only later, as "not registered". So they are
compiled against the installed jaxlib, once, and kept in the cache.
"""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import jax

from gemmsmith import _native

TARGET = "gemmsmith"
_SOURCE = Path(__file__).with_name("handlers.cpp")
_PACKAGE = Path(_native.__file__).parent


def _digest(*contents: bytes) -> str:
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]


def _compile(library: Path, output: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    includes = f"-I{_PACKAGE / 'jax/include'}", "-isystem", jax.ffi.include_dir()
    command = [*compiler, "-std=c++17", "-O1", "-shared", "-fPIC", *includes, str(_SOURCE), str(library)]
    try:
        subprocess.run([*command, "-o", str(output)], check=True, capture_output=True, text=True, errors="replace")
    except (OSError, subprocess.CalledProcessError) as error:
        raise ImportError(
            f"gemmsmith.jax: its handlers for jax {jax.__version__} could not be compiled by '{compiler[0]}'. Install "
            f"g++, or name a C++ compiler in CXX, or copy the folder jax of {_native.cache_folder()} from a like "
            "machine that has one.\n"
            f"{getattr(error, 'stderr', str(error))[-2000:]}"
        ) from None


def _cached(folder: Path, stem: str) -> bytes | None:
    """A file's name ends in the digest of its content."""
    with contextlib.suppress(OSError):
        for kept in folder.glob(f"{stem}-*.so"):
            code = _native.read_cached_code(kept)
            if code and kept.stem == f"{stem}-{_digest(code)}":
                return code
    return None


def _load() -> ctypes.CDLL:
    # The native module has loaded this library, so the handlers find it by its name wherever they lie.
    library = min(_PACKAGE.glob("libgemmsmith.so.*"))
    headers = sorted(Path(jax.ffi.include_dir(), "xla/ffi/api").glob("*.h"))
    system = f"{library.name} {platform.machine()} {platform.libc_ver()}".encode()
    stem = _digest(system, *(file.read_bytes() for file in (_SOURCE, *headers)))
    cache = _native.cache_folder()
    with tempfile.TemporaryDirectory() as folder:
        # What is loaded is a private copy of the bytes that were checked.
        built = Path(folder, "handlers.so")
        if code := cache and _cached(cache / "jax", stem):
            built.write_bytes(code)
        else:
            _compile(library, built)
            if cache:
                code = built.read_bytes()
                _native.cache_code(cache / "jax" / f"{stem}-{_digest(code)}.so", code)
        return ctypes.CDLL(str(built))


def register() -> None:
    handlers = _load()
    for name, handler in (("cpu", handlers.gemmsmith_xla_cpu), ("CUDA", handlers.gemmsmith_xla_cuda)):
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform=name)
