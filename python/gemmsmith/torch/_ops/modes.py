"""What PyTorch lets stand between a layer and its products: subclasses, modes and transforms. Dynamo can trace this."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.jit._trace import is_tracing
from torch.nn.modules import module as every_module
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext

from gemmsmith._dispatch import Precision, option_fields
from gemmsmith._operands.storage import needs_gradient

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_TRACERS = (FakeTensor, FunctionalTensor)
served: dict[torch.device, bool] = {}

# After a graph break Dynamo compiles any function that names `torch`, and it fails on a dispatch key.
_is_key_included = torch._C._dispatch_tls_is_dispatch_key_included  # type: ignore[attr-defined,unused-ignore]
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch  # type: ignore[attr-defined,unused-ignore]
_mode_count = torch._C._len_torch_dispatch_stack
_is_autocast, _jit_trace = torch._C._is_any_autocast_enabled, torch._C._get_tracing_state
_is_profiled = torch._C._autograd._profiler_enabled
# Every call asks these, so none runs Python code. The count of modes leaves out those before dispatch.
SIGNS = (
    (_is_autocast, False),
    (_mode_count, 0),
    (_jit_trace, None),
    (functools.partial(vars(_python_dispatch).get, "_is_in_torch_dispatch_mode"), False),
    (functools.partial(vars(forward_ad).get, "_current_level"), -1),
    (functools.partial(vars(torch.autograd.profiler).get, "_is_profiler_enabled"), False),
)
_NOT_PROFILED = contextlib.nullcontext()

Function = TypeVar("Function")


def _constant(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_traced() -> bool:
    """Whether a dispatch mode, such as a tracer's, has to see each call as an operator."""
    return bool(_mode_count() or _is_key_included(_PRE_DISPATCH))


def is_watched() -> bool:
    return bool(_is_profiled() or is_traced())


def is_abstract(value: Any) -> bool:
    """Whether it is a tensor with a shape and no values."""
    return isinstance(value, _TRACERS) or (isinstance(value, torch.Tensor) and value.is_meta)


def have_symbolic_sizes(arguments: Sequence[Any]) -> bool:
    sizes = [size for x in arguments if isinstance(x, torch.Tensor) for size in x.shape]
    if torch.compiler.is_dynamo_compiling():
        return not all(torch.fx.experimental.symbolic_shapes.has_static_value(size) for size in sizes)
    return any(isinstance(size, torch.SymInt) for size in sizes)


def profiled(name: str, leaves: Sequence[Any]) -> Any:
    """A context in which the profiler sees what runs as the operator of that name."""
    if not _is_profiled():
        return _NOT_PROFILED
    return torch._C._profiler._RecordFunctionFast(f"gemmsmith::{name}", [x for x in leaves if torch.is_tensor(x)])


def refuse_jit(name: str) -> None:
    if _jit_trace():
        raise RuntimeError(f"{name}: torch.jit.trace cannot record this call. Use torch.export.")


def refuse_out(name: str, tensors: Sequence[Any]) -> None:
    if any(needs_gradient(x) for x in tensors):
        raise RuntimeError(
            f"{name}: an argument requires grad, but a call with 'out' cannot be differentiated. "
            "Leave 'out' out, or make the call under torch.no_grad()."
        )


def refuse_tangents(name: str, leaves: Sequence[Any]) -> None:
    if forward_ad._current_level < 0:
        return
    duals = [forward_ad.unpack_dual(x) for x in leaves if torch.is_tensor(x)]  # type: ignore[no-untyped-call]
    if any(dual.tangent is not None for dual in duals):
        raise NotImplementedError(
            f"{name}: an argument has a tangent, but forward-mode differentiation is not supported. Use reverse mode."
        )


def is_distributed(value: Any) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return type(value).__name__ == "DTensor"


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


def has_global_hooks() -> bool:
    """Those that every module runs."""
    forward = len(every_module._global_forward_pre_hooks) + len(every_module._global_forward_hooks)
    return forward + len(every_module._global_backward_pre_hooks) + len(every_module._global_backward_hooks) > 0


def is_transformed() -> bool:
    """Whether torch.func, forward-mode differentiation, torch.jit.trace or a function mode is at work."""
    if has_function_mode():
        return True
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or is_tracing())  # type: ignore[no-untyped-call]


@_constant
def is_exporting() -> bool:
    """Dynamo takes PyTorch's own function to be always true."""
    return bool(torch.compiler.is_exporting())


def autocast_type(device: torch.device) -> torch.dtype | None:
    is_on = device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


@_constant
def is_served(device: torch.device) -> bool:
    """The CPU, and NVIDIA's GPUs from sm_80 on."""
    if device not in served:
        is_nvidia = device.type == "cuda" and torch.version.hip is None
        served[device] = torch.cuda.get_device_capability(device) >= (8, 0) if is_nvidia else device.type == "cpu"
    return served[device]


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
    option_fields(call, "default" if precision is None else precision, batch_invariant, max_sms)
