"""Adapters between each framework's tensors and the engine. The native module calls them.

No framework is imported here: a tensor of one proves that it is already in `sys.modules`. The message of a
ValueError or TypeError from `export` starts at its verb, and the caller puts the call and the argument in front.
"""

import functools
import math
import numbers
import sys
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from gemmsmith._dtypes import STORED_DTYPES, STORED_NAMES, unsupported
from gemmsmith._native import Buffer

Tensor: TypeAlias = Any
"""A PyTorch, NumPy or CuPy tensor, or any DLPack producer."""

Use: TypeAlias = Literal["read", "write", "describe"]

_MAX_RANK = 8
_NARROW_FLOATS = tuple(STORED_DTYPES[name].type for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2"))
_DLPACK_CUDA_DEVICES = (2, 13)  # Device memory and managed memory.


def _borrow(tensor: Tensor, address: int, dtype: str, strides: list[int], gpu: int | None) -> Buffer:
    if len(strides) > _MAX_RANK:
        raise ValueError(f"has {len(strides)} axes, but the limit is {_MAX_RANK}. Merge batch axes with reshape.")
    return Buffer.borrow(tensor, address, dtype, tuple(tensor.shape), strides, gpu)


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


class Adapter:
    """What the native module asks of a framework."""

    is_foreign = False
    is_grad_enabled: Callable[[], bool] | None = None
    mark_written: Callable[[tuple[Tensor]], None] | None = None

    def exchange_api(self, kind: type) -> object:
        """The capsule of DLPack's C exchange API, if tensors of this type may bypass `export`."""
        return None

    def export(self, tensor: Tensor, use: Use) -> Buffer:
        """The tensor, or for reading perhaps a copy of it, in the engine's terms."""
        raise NotImplementedError

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        """A new contiguous tensor on `like`'s device."""
        raise NotImplementedError

    def empty_strided(self, like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Tensor:
        """Likewise with `strides`, which leave no gaps."""
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        tensor = self.empty(like, tuple([shape[axis] for axis in order]), dtype)
        return tensor.transpose([order.index(axis) for axis in range(len(shape))])

    def workspace(self, like: Tensor, size: int) -> Tensor | None:
        """At least `size` bytes, or None to leave that to the engine."""
        return self.empty(like, (-(-size // 4),), "int32")

    def stream(self, gpu: int) -> int:
        """The handle of the current stream on that device."""
        return 0


class Torch(Adapter):
    def __init__(self) -> None:
        torch: Any = sys.modules["torch"]
        self._torch = torch
        self._dtypes = {name: getattr(torch, name) for name in STORED_DTYPES}
        self._names = {dtype: name for name, dtype in self._dtypes.items()}
        self.is_grad_enabled = torch.is_grad_enabled
        self._tensor_type = torch.Tensor
        # The allocators of Inductor's generated code skip the dispatcher, which halves their time.
        allocators = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        self._current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
        self._empty_on_cpu = getattr(allocators, "_empty_strided_cpu", None)
        self._empty_on_gpu = self._current_gpu and getattr(allocators, "_empty_strided_cuda", None)
        # Autograd notices that a saved tensor was overwritten only through its version counter.
        try:
            torch._C._increment_version(())
            self.mark_written = torch._C._increment_version
        except (AttributeError, TypeError):
            self.mark_written = lambda tensors: torch.autograd.graph.increment_version(*tensors)

    def _has_own_memory(self, kind: Any) -> bool:
        """False for subclasses, such as FakeTensor and DTensor, that stand for values kept elsewhere."""
        return kind.__torch_dispatch__ is self._torch.Tensor.__torch_dispatch__

    def exchange_api(self, kind: type) -> object:
        return getattr(kind, "__dlpack_c_exchange_api__", None) if self._has_own_memory(kind) else None

    def export(self, tensor: Tensor, use: Use) -> Buffer:
        if tensor.is_nested or tensor.layout != self._torch.strided:
            layout = "nested" if tensor.is_nested else tensor.layout
            raise TypeError(f"has the layout {layout}, but must be a dense, strided tensor. Convert it first.")
        if tensor.dtype not in self._names:
            raise unsupported(tensor.dtype)
        gpu = tensor.device.index if tensor.is_cuda else None
        if use == "describe":
            plain = self._has_own_memory(type(tensor))
            address = tensor.data_ptr() if plain else 0
        else:
            tensor = self._in_memory(tensor, use)
            address = tensor.data_ptr()
        return _borrow(tensor, address, self._names[tensor.dtype], list(tensor.stride()), gpu)

    def _in_memory(self, tensor: Tensor, use: Use) -> Tensor:
        """`tensor`, or a copy whose memory really holds its values."""
        if tensor.device.type not in ("cpu", "cuda"):
            raise ValueError(f"is on the device '{tensor.device}', but must be on the CPU or a CUDA device.")
        if isinstance(tensor, self._torch.sparse.SparseSemiStructuredTensor):
            raise TypeError("is a SparseSemiStructuredTensor, which is read only by gs.sparse24. Pass what that gives.")
        if type(tensor).__name__ == "AsyncCollectiveTensor":
            tensor = tensor.wait()
        if not self._has_own_memory(type(tensor)) or not self._torch._C._has_storage(tensor):
            raise TypeError(
                f"is a {type(tensor).__name__} with no memory of its own, as under vmap or tracing. "
                "Pass the plain tensor that holds its values."
            )
        if tensor.is_neg() or tensor._is_zerotensor():
            if use == "write":
                raise ValueError("is a lazily negated or zero tensor, which cannot be written. Pass a plain one.")
            return tensor.detach().clone()
        if tensor.numel() and not tensor.untyped_storage().data_ptr():
            raise ValueError("has no memory: its storage has been freed.")
        if use == "read" and tensor.data_ptr() % tensor.element_size():  # As one that is mapped from a file may be.
            return tensor.detach().clone()
        return tensor

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str, strides: tuple[int, ...] = ()) -> Tensor:
        strides = strides or dense_strides(shape)
        if type(like) is self._tensor_type:
            gpu = like.get_device()
            if gpu < 0 and self._empty_on_cpu:
                return self._empty_on_cpu(shape, strides, self._dtypes[dtype])
            if gpu >= 0 and self._empty_on_gpu and gpu == self._current_gpu():
                return self._empty_on_gpu(shape, strides, self._dtypes[dtype])
        elif type(like).__name__ == "AsyncCollectiveTensor":
            return self.empty(like.elem, shape, dtype, strides)
        # PyTorch parses a size about twice as fast when it comes by keyword.
        return like.new_empty_strided(size=shape, stride=strides, dtype=self._dtypes[dtype])

    def empty_strided(self, like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Tensor:
        return self.empty(like, shape, dtype, strides)

    def stream(self, gpu: int) -> int:
        return int(self._torch.cuda.current_stream(gpu).cuda_stream)


class _Arrays(Adapter):
    """What NumPy and CuPy share: NumPy's dtypes, and strides in bytes."""

    def locate(self, array: Tensor) -> tuple[int, int | None]:
        """The address of the first element, and its GPU."""
        raise NotImplementedError

    def aligned_copy(self, array: Tensor) -> Tensor:
        raise NotImplementedError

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
            return _borrow(tensor, address, name, [stride // size for stride in tensor.strides], gpu)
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

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        return np.empty(shape, STORED_DTYPES[dtype])


class CuPy(_Arrays):
    def __init__(self) -> None:
        self._cupy: Any = sys.modules["cupy"]

    def locate(self, array: Tensor) -> tuple[int, int | None]:
        return array.data.ptr, array.device.id

    def aligned_copy(self, array: Tensor) -> Tensor:
        raise ValueError("has elements that are misaligned or in a foreign byte order, which a GPU cannot load.")

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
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


_FRAMEWORKS = (("torch", "Tensor", Torch), ("numpy", "ndarray", NumPy), ("cupy", "ndarray", CuPy))
_adapters: dict[type[Adapter], Adapter] = {}


@functools.cache
def adapter_for(kind: type) -> Adapter | None:
    """The one adapter of the framework that tensors of type `kind` belong to, or None if they are not tensors."""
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
