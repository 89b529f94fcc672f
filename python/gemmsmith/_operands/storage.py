"""Views and small tensors in a tensor's own framework, for the parts of a `Quantized`. Dynamo can trace PyTorch's."""

import sys
from typing import Any

import numpy as np

from gemmsmith._dtypes import NAMES, STORED_DTYPES
from gemmsmith._frameworks import CuPy, Foreign, Tensor, adapter_for, as_number, is_tensor
from gemmsmith._native import Buffer

_ALIGNMENT = 128


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def needs_gradient(value: Any) -> bool:
    return bool(is_torch(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled())


def _is_array(tensor: Tensor) -> bool:
    """Whether it has NumPy's attributes and indexing, which a bare DLPack producer lacks."""
    return hasattr(tensor, "swapaxes")


def _is_cupy(tensor: Tensor) -> bool:
    kind: type = type(tensor)
    return isinstance(adapter_for(kind), CuPy)


def describe(value: Any) -> tuple[tuple[int, ...], str] | None:
    """The shape and the name of the type, or None if `value` is not a tensor."""
    if is_torch(value):
        return tuple(value.shape), str(value.dtype).removeprefix("torch.")
    if isinstance(value, (int, float)) or not is_tensor(value):
        return None
    if _is_array(value):
        return tuple(value.shape), NAMES.get(value.dtype) or value.dtype.name
    buffer = Foreign().export(value, "describe")
    return buffer.shape, buffer.dtype


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    shape = getattr(tensor, "shape", None)
    return Foreign().export(tensor, "describe").shape if shape is None else tuple(shape)


def type_of(tensor: Tensor) -> str:
    description = describe(tensor)
    assert description is not None
    return description[1]


def device_of(tensor: Tensor) -> Any:
    if isinstance(tensor, Buffer):
        return "cpu" if tensor.gpu is None else f"cuda:{tensor.gpu}"
    return getattr(tensor, "device", "cpu")


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    """Of a tensor of bytes."""
    if is_torch(tensor):
        return tuple(tensor.stride())
    return tuple(tensor.strides) if hasattr(tensor, "strides") else Foreign().export(tensor, "describe").strides


def flattened(tensor: Tensor) -> Tensor:
    """A view with the last two axes as one, which their strides allow."""
    *leading, count, size = shape_of(tensor)
    if _is_array(tensor):
        return tensor.reshape(*leading, count * size)
    buffer = Foreign().export(tensor, "read")
    return Foreign().adopt(
        tensor, buffer.window(0, (*leading, count * size), buffer.strides[:-2] + buffer.strides[-1:])
    )


def reinterpreted(storage: Tensor, dtype: str) -> Tensor:
    """A tensor of one-byte elements, as another type of that size."""
    if is_torch(storage):
        return storage.view(getattr(sys.modules["torch"], dtype))
    if _is_array(storage):
        return storage.view(STORED_DTYPES[dtype])
    return Foreign().adopt(storage, Foreign().export(storage, "read").viewed(dtype))


def filled(like: Tensor, shape: tuple[int, ...], number: float, dtype: str) -> Tensor:
    """A new tensor of `like`'s framework and device."""
    if is_torch(like):
        return like.new_full(shape, number, dtype=getattr(sys.modules["torch"], dtype))
    if _is_cupy(like):
        cupy: Any = sys.modules["cupy"]
        with cupy.cuda.Device(like.device.id):
            return cupy.full(shape, number, STORED_DTYPES[dtype])
    array = np.full(shape, number, STORED_DTYPES[dtype])
    if isinstance(like, np.ndarray):
        return array
    copy = Foreign().export(array, "read").copy(Foreign().export(like, "describe").gpu)
    return Foreign().adopt(like, copy)


def copied(tensor: Tensor) -> Tensor:
    """In memory of its own, and with no history."""
    if is_torch(tensor):
        return tensor.detach().clone()
    if _is_array(tensor):
        return tensor.copy(order="K")
    buffer = Foreign().export(tensor, "read")
    return Foreign().adopt(tensor, buffer.copy(buffer.gpu))


def is_abstract(tensor: Tensor) -> bool:
    """Whether it is being traced by PyTorch, or has no memory."""
    if not is_torch(tensor):
        return False
    torch = sys.modules["torch"]
    return bool(torch.compiler.is_compiling() or tensor.is_meta or torch._subclasses.fake_tensor.is_fake(tensor))


def aligned_zeros(like: Tensor, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> Tensor:
    """A new tensor on `like`'s device, in `size` bytes that start at a multiple of 128.

    A bare DLPack producer gets an unfilled buffer of the engine's, since its framework may not take such strides.
    """
    width = STORED_DTYPES[dtype].itemsize
    if is_torch(like):
        torch = sys.modules["torch"]
        memory = like.new_zeros(size + _ALIGNMENT, dtype=torch.uint8)
        start = -memory.data_ptr() % _ALIGNMENT
        return memory[start : start + size].view(getattr(torch, dtype)).as_strided(shape, strides).detach()
    if not isinstance(like, np.ndarray) and not _is_cupy(like):
        gpu = Foreign().export(like, "describe").gpu
        return Buffer.empty([size // width], dtype, gpu).window(0, shape, strides)
    memory = filled(like, (size + _ALIGNMENT,), 0, "uint8")
    start = -(memory.data.ptr if _is_cupy(like) else memory.ctypes.data) % _ALIGNMENT
    layout: Any = {"shape": shape, "dtype": f"u{width}", "strides": tuple([stride * width for stride in strides])}
    if _is_cupy(like):
        return sys.modules["cupy"].ndarray(memptr=memory.data + start, **layout).view(STORED_DTYPES[dtype])
    return np.ndarray(buffer=memory, offset=start, **layout).view(STORED_DTYPES[dtype])


def transposed(tensor: Tensor) -> Tensor:
    """The last two axes exchanged. As in broadcasting, a vector is a row, and a scalar stays one."""
    if _is_array(tensor):
        rank = tensor.ndim
        return tensor.swapaxes(-1, -2) if rank > 1 else tensor[:, None] if rank else tensor
    buffer = Foreign().export(tensor, "read")
    if len(buffer.shape) == 1:
        return Foreign().adopt(tensor, buffer.window(0, (*buffer.shape, 1), (*buffer.strides, 1)))
    return Foreign().adopt(tensor, buffer.transposed()) if buffer.shape else tensor


def selected(tensor: Tensor, index: int | slice) -> Tensor:
    """`tensor[index]`, of a tensor with two axes or more."""
    if _is_array(tensor):
        return tensor[index]
    buffer = Foreign().export(tensor, "read")
    (size, *shape), (stride, *strides) = buffer.shape, buffer.strides
    chosen = range(size)[index]
    if isinstance(chosen, range):
        view = buffer.window(chosen.start * stride, (len(chosen), *shape), (chosen.step * stride, *strides))
    else:
        view = buffer.window(chosen * stride, shape, strides)
    return Foreign().adopt(tensor, view)


def moved(owner: str, tensor: Tensor, device: Any) -> Tensor:
    """`tensor` on a device of its own framework. CuPy's tensors become NumPy's on "cpu"."""
    if is_torch(tensor):
        if not isinstance(device, (str, int, sys.modules["torch"].device)):
            remedy = {"Sparse24": "use .to_dense", "Quantized": "use .dequantize"}.get(
                owner, "convert its tensors first"
            )
            raise TypeError(f"{owner}.to: 'device' is {device!r}, but must be a device. For a type, {remedy}.")
        return tensor.to(device=device)
    if _is_cupy(tensor):
        if device == "cpu":
            return tensor.get()
        cupy: Any = sys.modules["cupy"]
        if isinstance(device, str):
            device = None if device == "cuda" else int(device.removeprefix("cuda:"))
        with cupy.cuda.Device(getattr(device, "id", device)):
            return cupy.asarray(tensor)
    if isinstance(tensor, np.ndarray):
        if device == "cpu":
            return tensor
    elif hasattr(tensor, "to_device"):
        return tensor.to_device(device)
    raise ValueError(
        f"{owner}.to: 'device' is {device!r}, where a tensor of type {type(tensor).__name__} cannot go. "
        f"Make the {owner} from PyTorch or CuPy tensors."
    )


def can_assign(target: Tensor, source: Any) -> bool:
    if isinstance(target, np.ndarray):
        return target.flags.writeable and (isinstance(source, np.ndarray) or not is_tensor(source))
    if is_torch(target):
        return is_torch(source) or as_number(source) is not None
    return _is_cupy(target) and (_is_cupy(source) or not is_tensor(source))


def assign(target: Tensor, source: Any) -> None:
    """Copies a tensor that broadcasts against `target`, or a number, into it."""
    number = None if is_torch(source) else as_number(source)
    if not is_torch(target):
        target[...] = source if number is None else number
    elif number is None:
        target.copy_(source.detach())
    else:
        target.fill_(number)
