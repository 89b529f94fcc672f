"""Adapters between each framework's tensors and the engine. The native module calls them.

No framework is imported here: a tensor of one proves that it is already in `sys.modules`. PyTorch's adapter is part of
`gemmsmith.torch`, which is loaded by name when it is first needed. The message of a ValueError or TypeError from
`export` starts at its verb, and the caller puts the call and the argument in front.
"""

import functools
import importlib
import math
import numbers
import sys
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from gemmsmith._dtypes import STORED_DTYPES, STORED_NAMES, unsupported
from gemmsmith._native import Buffer, Recipe, Work

Tensor: TypeAlias = Any
"""A PyTorch, NumPy or CuPy tensor, or any DLPack producer."""

Use: TypeAlias = Literal["read", "write", "describe"]

_MAX_RANK = 8
_NARROW_FLOATS = tuple(STORED_DTYPES[name].type for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2"))
_DLPACK_CUDA_DEVICES = (2, 13)  # Device memory and managed memory.


def borrow(tensor: Tensor, address: int, dtype: str, strides: list[int], gpu: int | None) -> Buffer:
    if len(strides) > _MAX_RANK:
        raise ValueError(f"has {len(strides)} axes, but the limit is {_MAX_RANK}. Merge batch axes with reshape.")
    return Buffer.borrow(tensor, address, dtype, tuple(tensor.shape), strides, gpu)


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


class Adapter:
    """What the native module asks of a framework."""

    is_foreign = False
    signs: tuple[tuple[Callable[[], object], object], ...] = ()
    """Only `Hooks` have these. While a function gives another value than its own, calls go to their `call`."""
    is_grad_enabled: Callable[[], bool] | None = None
    mark_written: Callable[[tuple[Tensor]], None] | None = None

    def has_own_memory(self, kind: type) -> bool:
        """False if tensors of this type stand for values that are elsewhere, or nowhere. Calls on them go to `call`."""
        return True

    def exchange_api(self, kind: type) -> object:
        """The capsule of DLPack's C exchange API, if tensors of this type may bypass `export`."""
        return None

    def export(self, tensor: Tensor, use: Use) -> Buffer:
        """The tensor, or for reading perhaps a copy of it, in the engine's terms."""
        raise NotImplementedError

    def empty(self, like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Tensor:
        """A new tensor on `like`'s device. It is row-major, but for perhaps its last two axes."""
        raise NotImplementedError

    def workspace(self, like: Tensor, size: int) -> Tensor | None:
        """At least `size` bytes, or None to leave that to the engine."""
        return self.empty(like, (size,), (1,), "int8")

    def stream(self, gpu: int) -> int:
        """The handle of the current stream on that device."""
        return 0


class Hooks(Adapter):
    """The adapter of a framework that follows calls, for gradients or to trace them. It calls `register`."""

    def any_is_abstract(self, leaves: tuple[Any, ...], out: Any) -> bool:
        """Whether one of these has a shape and no values. It is asked when the engine has refused a call."""
        raise NotImplementedError

    def call(self, recipe: Recipe, arguments: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
        """Makes a call in which the framework has a say."""
        raise NotImplementedError

    def attach(self, work: Work, leaves: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
        """Gives the results of a recipe for training their gradients, and returns those that are the caller's."""
        raise NotImplementedError

    def trace(self, write: Callable[..., str], constants: tuple[Any, ...], arguments: Any, out: Any) -> tuple[Any, ...]:
        """This and `evaluate` stand in for those of `_dispatch.py` while the framework compiles the Python code."""
        raise NotImplementedError

    def evaluate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        raise NotImplementedError

    def with_fp8_cache(self, recipe: Recipe, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """The same arguments, perhaps with memory that outlasts the call as the recipe's `fp8_cache`."""
        raise NotImplementedError

    def origins_for(self, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """What a `Quantized` that is computed from `arguments` has to remember of them."""
        raise NotImplementedError


class _Arrays(Adapter):
    """What NumPy and CuPy share: NumPy's dtypes, and strides in bytes."""

    def locate(self, array: Tensor) -> tuple[int, int | None]:
        """The address of the first element, and its GPU."""
        raise NotImplementedError

    def aligned_copy(self, array: Tensor) -> Tensor:
        raise NotImplementedError

    def contiguous(self, like: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        raise NotImplementedError

    def empty(self, like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Tensor:
        if strides == dense_strides(shape):
            return self.contiguous(like, shape, dtype)
        return self.contiguous(like, (*shape[:-2], shape[-1], shape[-2]), dtype).swapaxes(-1, -2)

    def export(self, tensor: Tensor, use: Use) -> Buffer:
        dtype, size = tensor.dtype, tensor.itemsize
        name = STORED_NAMES.get(dtype if dtype.isnative else dtype.newbyteorder())
        if name is None:
            raise unsupported(dtype)
        address, gpu = self.locate(tensor)
        offsets = address
        for stride in tensor.strides:
            offsets |= stride
        if dtype.isnative and offsets % size == 0:
            return borrow(tensor, address, name, [stride // size for stride in tensor.strides], gpu)
        if use == "write":
            raise ValueError("has elements that are misaligned or in a foreign byte order. Pass a plain array.")
        return self.export(self.aligned_copy(tensor), use)


class NumPy(_Arrays):
    def locate(self, array: Tensor) -> tuple[int, int | None]:
        return array.__array_interface__["data"][0], None

    def aligned_copy(self, array: Tensor) -> Tensor:
        # Bytes are swapped by hand, because ml_dtypes' conversions ignore the byte order.
        copy = np.array(array.view(f"u{array.itemsize}"))
        if array.dtype.isnative:
            return copy.view(array.dtype)
        return copy.byteswap(inplace=True).view(array.dtype.newbyteorder())

    def export(self, tensor: Tensor, use: Use) -> Buffer:
        if use == "write" and not tensor.flags.writeable:
            raise ValueError("is read-only, but results are written to it. Pass a writable array.")
        if type(tensor) is not np.ndarray and hasattr(tensor, "mask"):
            raise TypeError("is a masked array, whose mask would be ignored. Pass its .filled(0).")
        return super().export(tensor, use)

    def contiguous(self, like: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        return np.empty(shape, STORED_DTYPES[dtype])


class CuPy(_Arrays):
    def __init__(self) -> None:
        self._cupy: Any = sys.modules["cupy"]

    def locate(self, array: Tensor) -> tuple[int, int | None]:
        return array.data.ptr, array.device.id

    def aligned_copy(self, array: Tensor) -> Tensor:
        raise ValueError("has elements that are misaligned or in a foreign byte order, which a GPU cannot load.")

    def contiguous(self, like: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        with self._cupy.cuda.Device(like.device.id):
            # CuPy makes no array of fp8, but views bytes as one.
            stored = "uint8" if dtype.startswith("float8") else STORED_DTYPES[dtype]
            return self._cupy.empty(shape, stored).view(STORED_DTYPES[dtype])

    def workspace(self, like: Tensor, size: int) -> Tensor | None:
        # CuPy's pool would hand the memory out again while a captured graph still uses it.
        if self._cupy.cuda.get_current_stream(like.device.id).is_capturing():
            return None
        return super().workspace(like, size)

    def stream(self, gpu: int) -> int:
        return int(self._cupy.cuda.get_current_stream(gpu).ptr)


class Foreign(Adapter):
    """Any other DLPack producer, and our own buffers. Calls run on the default stream, and wait for it."""

    is_foreign = True

    def export(self, tensor: Tensor, use: Use) -> Buffer:
        buffer = tensor if isinstance(tensor, Buffer) else Buffer.from_dlpack(self._capsule(tensor))
        if use == "write" and buffer.is_read_only:
            raise ValueError("is read-only, but results are written to it. Pass a writable tensor.")
        return buffer

    def _capsule(self, tensor: Tensor) -> object:
        if not hasattr(tensor, "__dlpack_device__"):
            raise TypeError("has no memory, as under jax.jit. There, only the calls of gemmsmith.jax work.")
        # DLPack's number for CUDA's default stream is 1. The producer makes that stream wait for the tensor.
        stream = {"stream": 1} if tensor.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES else {}
        try:
            try:
                return tensor.__dlpack__(max_version=(1, 0), **stream)
            except TypeError:  # The producer predates DLPack 1.0.
                return tensor.__dlpack__(**stream)
        except BufferError as error:
            raise ValueError(f"could not be exported through DLPack: {error}") from error

    def workspace(self, like: Tensor, size: int) -> Tensor | None:
        return None

    def adopt(self, like: Tensor, buffer: Buffer) -> Tensor:
        """`buffer` as a tensor of `like`'s kind, or as a bare DLPack producer if that has no `from_dlpack`."""
        if isinstance(like, Buffer) or buffer.is_read_only:
            return buffer
        if hasattr(like, "__array_namespace__"):
            namespace = like.__array_namespace__()
        else:
            namespace = sys.modules.get(type(like).__module__.partition(".")[0])
        convert = getattr(namespace, "from_dlpack", None)
        return convert(buffer.share()) if convert else buffer.share()


_FRAMEWORKS = (("numpy", "ndarray", NumPy), ("cupy", "ndarray", CuPy))
_adapters: dict[type[Adapter], Adapter] = {}
_hooks: dict[str, Hooks] = {}


def register(framework: str, hooks: Hooks) -> None:
    _hooks[framework] = hooks


def _load(framework: str) -> None:
    if framework not in _hooks:
        importlib.import_module(f"gemmsmith.{framework}")


_load._dynamo_marked_constant = True  # type: ignore[attr-defined]  # So Dynamo runs it, and does not trace it.


def hooks_for(value: object) -> Hooks | None:
    """Those of a tensor's framework. Once they are loaded, the framework also knows the package's operands."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return None
    _load("torch")
    return _hooks["torch"]


def compiling_framework() -> Hooks | None:
    """The one whose compiler is tracing the calling code."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.compiler.is_dynamo_compiling():
        return None
    _load("torch")
    return _hooks["torch"]


@functools.cache
def adapter_for(kind: type) -> Adapter | None:
    """The one adapter of the framework that tensors of type `kind` belong to, or None if they are not tensors."""
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        _load("torch")
        return _hooks["torch"]
    adapter: type[Adapter]
    for module, tensor_type, adapter in _FRAMEWORKS:
        if issubclass(kind, getattr(sys.modules.get(module), tensor_type, ())):
            return _adapters.setdefault(adapter, adapter())
    if kind is Buffer or (hasattr(kind, "__dlpack__") and not issubclass(kind, np.generic)):
        return _adapters.setdefault(Foreign, Foreign())
    return None


def is_tensor(value: object) -> bool:
    kind: type = type(value)
    return adapter_for(kind) is not None


def as_number(value: Any) -> int | float | None:
    """A real number of any kind as a plain int or float. Anything else, a bool included, gives None."""
    if isinstance(value, bool):
        return None
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) or type(value) in _NARROW_FLOATS:
        return float(value)
    return None
