"""Autograd, autocast and tracing for PyTorch. This package is imported by the first call that needs one of them."""

from typing import Any

import torch

from gemmsmith import _native, _pytree  # noqa: F401
from gemmsmith._options import Options
from gemmsmith._per_group import PerGroup
from gemmsmith._torch import autograd, operators, origins, quantize, sparse  # noqa: F401
from gemmsmith._torch.arguments import DTypeNames, autocast, has_only_torch, leaves_of

__all__ = ["is_traced", "run"]


def is_traced(x: Any, name: str) -> bool:
    operators.refuse_jit(name)
    return isinstance(x, torch.Tensor) and operators.is_traced()


def run(
    epilogue: _native.Epilogue,
    a: Any,
    b: Any,
    inputs: tuple[Any, ...],
    out: Any,
    dtypes: DTypeNames,
    options: Options,
) -> tuple[Any, ...]:
    """A front end's call, made where PyTorch has some say in it."""
    if type(a) is torch.Tensor and type(b) is torch.Tensor:
        return _run(epilogue, a, b, inputs, out, dtypes, options)
    return origins.tied(epilogue.name, lambda: _run(epilogue, a, b, inputs, out, dtypes, options), (a, b), out)  # type: ignore[no-any-return]


def _run(
    epilogue: _native.Epilogue, a: Any, b: Any, inputs: tuple[Any, ...], out: Any, dtypes: DTypeNames, options: Options
) -> tuple[Any, ...]:
    operators.refuse_jit(epilogue.name)
    arguments = leaves_of(a, b, *inputs)
    autograd.refuse_tangents(epilogue.name, (*arguments, *(out if isinstance(out, tuple | list) else [out])))
    if out is not None:
        autograd.refuse_out(epilogue.name, arguments, out)
    elif not isinstance(b, PerGroup) and all(map(torch.is_tensor, leaves_of(a, b))):
        a, b = autocast(a, b)
    if not has_only_torch(a, b, inputs, options):
        outputs = _native.run(epilogue, a, b, inputs, out, dtypes, options)
        if outputs is None:
            raise TypeError(
                f"{epilogue.name}: an argument requires grad, so all the others must be PyTorch tensors or numbers. "
                "Convert them with torch.from_dlpack, or make the call under torch.no_grad()."
            )
        return outputs
    # The operator is differentiable too, and an exported graph can be trained only if it holds that.
    if out is not None or operators.is_traced():
        return operators.launch(epilogue, a, b, inputs, out, dtypes, options)
    return autograd.product(epilogue, a, b, inputs, dtypes, options)
