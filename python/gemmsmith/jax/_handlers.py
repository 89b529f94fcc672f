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
import shutil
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


def _keep(built: Path, folder: Path, stem: str) -> None:
    """Its name ends in the digest of its content. A cache that cannot be written is done without."""
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as own:
            os.replace(shutil.copy(built, own), folder / f"{stem}-{_digest(built.read_bytes())}.so")


def _load() -> ctypes.CDLL:
    # The native module has loaded this library, so the handlers find it by its name wherever they lie.
    library = min(_PACKAGE.glob("libgemmsmith.so.*"))
    headers = sorted(Path(jax.ffi.include_dir(), "xla/ffi/api").glob("*.h"))
    system = f"{library.name} {platform.machine()} {platform.libc_ver()}".encode()
    stem = _digest(system, *(file.read_bytes() for file in (_SOURCE, *headers)))
    cache = _native.cache_folder()
    with contextlib.suppress(OSError):
        for kept in cache.glob(f"jax/{stem}-*.so") if cache else ():
            if kept.stem == f"{stem}-{_digest(kept.read_bytes())}":
                return ctypes.CDLL(str(kept.resolve()))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "handlers.so")
        _compile(library, built)
        if cache:
            _keep(built, cache / "jax", stem)
        return ctypes.CDLL(str(built))


def register() -> None:
    handlers = _load()
    for name, handler in (("cpu", handlers.gemmsmith_xla_cpu), ("CUDA", handlers.gemmsmith_xla_cuda)):
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform=name)
