"""The one way from a front end into the engine."""

from typing import Any

from gemmsmith import _native
from gemmsmith._dtypes import DType, dtype_name
from gemmsmith._frameworks import Tensor


def _dtype_names(out_dtype: DType, call: str) -> str | tuple[str | None, ...]:
    if isinstance(out_dtype, tuple | list):
        return tuple(None if dtype is None else dtype_name(dtype, call, "out_dtype") for dtype in out_dtype)
    return dtype_name(out_dtype, call, "out_dtype")


def run(
    epilogue: _native.Epilogue,
    a: Tensor,
    b: Tensor,
    inputs: tuple[Any, ...],
    out: Any,
    out_dtype: DType,
    precision: str,
    max_sms: int | None,
    config: str | None,
) -> tuple[Tensor, ...]:
    """Computes `epilogue(a @ b, *inputs)`, and returns every output."""
    if out_dtype is not None:
        out_dtype = _dtype_names(out_dtype, epilogue.name)
    outputs = _native.run(epilogue, a, b, inputs, out, out_dtype, precision, max_sms, config)
    if outputs is None:
        raise RuntimeError(
            f"{epilogue.name}: an argument requires grad, but gemmsmith does not record gradients. "
            "Call it under torch.no_grad() or torch.inference_mode(), or detach the tensor."
        )
    return outputs


def explain(
    epilogue: _native.Epilogue,
    a: Tensor,
    b: Tensor,
    inputs: tuple[Any, ...],
    out: Any,
    out_dtype: DType,
    precision: str,
    max_sms: int | None,
    config: str | None,
    arch: str | None,
) -> _native.Explanation:
    """Describes what `run` would do, on the operands' device or on `arch`."""
    if not isinstance(arch, str | None):
        raise TypeError(f"explain: 'arch' is {arch!r}, but must be None or a name such as 'sm_90' or 'cpu'.")
    if out_dtype is not None:
        out_dtype = _dtype_names(out_dtype, epilogue.name)
    return _native.explain(epilogue, a, b, inputs, out, out_dtype, precision, max_sms, config, arch or "")
