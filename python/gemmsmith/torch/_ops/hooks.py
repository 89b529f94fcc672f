"""PyTorch's adapter: how the engine reads and makes its tensors, and where it hands a call to PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

from gemmsmith import _native
from gemmsmith._dtypes import unsupported
from gemmsmith._frameworks import Hooks, Tensor, Use, borrow
from gemmsmith._native import Buffer
from gemmsmith.torch import _autograd
from gemmsmith.torch._ops import calls, fp8_cache, modes, origins
from gemmsmith.torch._ops.operators import DTYPES, NAMES

_PLAIN = (torch.Tensor, torch.nn.Parameter)
# The allocators of Inductor's generated code skip the dispatcher, which halves their time.
_empty_on_cpu, _empty_on_gpu = torch._C._dynamo.guards._empty_strided_cpu, torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


class Torch(Hooks):
    signs = modes.SIGNS
    is_grad_enabled = staticmethod(torch.is_grad_enabled)
    # Autograd notices that a saved tensor was overwritten only through its version counter.
    mark_written = staticmethod(torch._C._increment_version)
    attach = staticmethod(_autograd.attach)
    with_fp8_cache = staticmethod(fp8_cache.with_cache)

    def any_is_abstract(self, leaves: tuple[Any, ...], out: Any) -> bool:
        return any(map(modes.is_abstract, (*leaves, *(out or ()))))

    def call(self, recipe: _native.Recipe, arguments: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
        return calls.call(calls.facts_of(recipe), arguments, out)

    def trace(self, write: Callable[..., str], constants: tuple[Any, ...], arguments: Any, out: Any) -> tuple[Any, ...]:
        return calls.call(self.evaluate(calls.facts_for, write, *constants), arguments, out)

    def evaluate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        from gemmsmith.torch._ops import dynamo  # It takes seconds to import. Dynamo runs the statement for real.

        return dynamo.evaluate(function, *arguments)

    def origins_for(self, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        return origins.origins_for(arguments)

    def has_own_memory(self, kind: Any) -> bool:
        return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__

    def exchange_api(self, kind: type) -> object:
        return getattr(kind, "__dlpack_c_exchange_api__", None) if self.has_own_memory(kind) else None

    def export(self, tensor: Tensor, use: Use) -> Buffer:
        if tensor.is_nested or tensor.layout != torch.strided:
            layout = "nested" if tensor.is_nested else tensor.layout
            raise TypeError(f"has the layout {layout}, but must be a dense, strided tensor. Convert it first.")
        if tensor.dtype not in NAMES:
            raise unsupported(tensor.dtype)
        gpu = tensor.device.index if tensor.is_cuda else None
        if use == "describe":
            plain = self.has_own_memory(type(tensor))
            address = tensor.data_ptr() if plain else 0
        else:
            tensor = self._in_memory(tensor, use)
            address = tensor.data_ptr()
        return borrow(tensor, address, NAMES[tensor.dtype], list(tensor.stride()), gpu)

    def _in_memory(self, tensor: Tensor, use: Use) -> Tensor:
        """`tensor`, or a copy whose memory really holds its values."""
        if tensor.device.type not in ("cpu", "cuda"):
            raise ValueError(f"is on the device '{tensor.device}', but must be on the CPU or a CUDA device.")
        if isinstance(tensor, torch.sparse.SparseSemiStructuredTensor):
            raise TypeError("is a SparseSemiStructuredTensor, which is read only by gs.sparse24. Pass what that gives.")
        if type(tensor).__name__ == "AsyncCollectiveTensor":
            tensor = tensor.wait()
        if not self.has_own_memory(type(tensor)) or not torch._C._has_storage(tensor):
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

    def empty(self, like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Tensor:
        if type(like) in _PLAIN:
            gpu = like.get_device()
            if gpu < 0:
                return _empty_on_cpu(shape, strides, DTYPES[dtype])
            if gpu == torch._C._cuda_getDevice():
                return _empty_on_gpu(shape, strides, DTYPES[dtype])
        elif type(like).__name__ == "AsyncCollectiveTensor":
            return self.empty(like.elem, shape, strides, dtype)
        # PyTorch parses a size about twice as fast when it comes by keyword.
        return like.new_empty_strided(size=shape, stride=strides, dtype=DTYPES[dtype])

    def stream(self, gpu: int) -> int:
        return int(torch.cuda.current_stream(gpu).cuda_stream)
