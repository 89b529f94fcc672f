"""What PyTorch lets stand between a layer and its products: subclasses, modes and transforms. Dynamo can trace this."""

from typing import Any, TypeVar

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.jit._trace import is_tracing
from torch.utils._device import DeviceContext

from gemmsmith._options import Options, Precision, options_of

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_TRACERS = (FakeTensor, FunctionalTensor)
_served: dict[torch.device, bool] = {}

Function = TypeVar("Function")


def _constant(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_overridden(value: Any) -> bool:
    """Whether it is a tensor whose class gives PyTorch's functions a meaning of its own."""
    kind = type(value)
    if kind is torch.Tensor or kind is torch.nn.Parameter or not isinstance(value, torch.Tensor):
        return False
    if kind in _TRACERS or kind.__name__ == "AsyncCollectiveTensor":
        return False
    has_function = kind.__torch_function__ is not torch._C._disabled_torch_function_impl
    return has_function or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_plain(value: Any) -> bool:
    """Whether it is a dense tensor of a float type that products take."""
    is_dense = isinstance(value, torch.Tensor) and not is_overridden(value) and value.layout is torch.strided
    return is_dense and value.dtype in FLOATS and not value.is_nested


def has_function_mode() -> bool:
    """Other than the default device's and those of PyTorch's tracers, which leave a product as it is."""
    if not torch._C._len_torch_function_stack():
        return False
    kinds = [type(mode) for mode in torch.overrides._get_current_function_mode_stack()]  # type: ignore[no-untyped-call]
    return any(kind is not DeviceContext and not kind.__module__.startswith("torch.") for kind in kinds)


def is_transformed() -> bool:
    """Whether torch.func, forward-mode differentiation, torch.jit.trace or a function mode is at work."""
    if has_function_mode():
        return True
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or is_tracing())  # type: ignore[no-untyped-call]


@_constant
def is_exporting() -> bool:
    """Dynamo takes PyTorch's own function to be always true."""
    return bool(torch.compiler.is_exporting())


def is_batched(cotangent: torch.Tensor) -> bool:
    """As under `is_grads_batched`, or a `vmap` of the backward pass alone."""
    functorch: Any = torch._C._functorch
    return bool(functorch.is_legacy_batchedtensor(cotangent) or functorch.is_functorch_wrapped_tensor(cotangent))


def autocast_type(device: torch.device) -> torch.dtype | None:
    is_on = device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


@_constant
def is_served(device: torch.device) -> bool:
    """The CPU, and NVIDIA's GPUs from sm_80 on."""
    if device not in _served:
        is_nvidia = device.type == "cuda" and torch.version.hip is None
        _served[device] = torch.cuda.get_device_capability(device) >= (8, 0) if is_nvidia else device.type == "cpu"
    return _served[device]


@_constant
def precision_of_switch() -> Precision:
    """What PyTorch allows its own float32 products on a GPU. Dynamo compiles again when that changes."""
    return "tf32" if torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32" else "default"


def precision_for(precision: Precision | None, x: Any) -> Precision:
    """None follows PyTorch's switch for float32 products on a GPU."""
    if precision is not None:
        return precision
    is_float32 = isinstance(x, torch.Tensor) and x.dtype is torch.float32 and x.is_cuda
    return precision_of_switch() if is_float32 and autocast_type(x.device) is None else "default"


def check_options(call: str, precision: Any, batch_invariant: Any, max_sms: Any) -> None:
    """For options that are given long before the first product, which would refuse them too."""
    if precision not in (None, "default", "tf32", "fast"):
        raise ValueError(f"{call}: 'precision' is {precision!r}, but must be None, 'default', 'tf32' or 'fast'.")
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"{call}: 'batch_invariant' is {batch_invariant!r}, but must be True or False.")
    if max_sms is not None and (isinstance(max_sms, bool) or not hasattr(max_sms, "__index__")):
        raise TypeError(f"{call}: 'max_sms' is {max_sms!r}, but must be an integer or None.")
    if max_sms is not None and max_sms < 1:
        raise ValueError(f"{call}: 'max_sms' is {max_sms}, but must be at least 1, or None.")


def layer_options(call: str, x: Any, precision: Precision | None, batch_invariant: bool, max_sms: Any) -> Options:
    return options_of(call, precision_for(precision, x), max_sms, None, None, None, None, batch_invariant)
