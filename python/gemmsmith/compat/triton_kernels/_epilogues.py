"""The fused functions that carry the caller's activation and epilogue."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith import Value

Function: TypeAlias = Callable[..., Value]
Product: TypeAlias = Callable[..., Any]


def _keywords(epilogue: Function, dtype: torch.dtype, given: int) -> dict[str, Any]:
    """What an epilogue is told, if it asks. There is no tile to number, so the whole result counts as tile 0."""
    parameters = list(inspect.signature(epilogue).parameters.values())
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    names = [parameter.name for parameter in parameters[given:]]
    return {name: value for name, value in {"target_dtype": dtype, "pid": 0}.items() if takes_any or name in names}


def _formula(activation: Function | None, count: int, epilogue: Function | None, dtype: torch.dtype) -> Function:
    def matmul_ogs(
        acc: Value, bias: Value | None, betas: Value | None, gammas: Value | None, out_alpha: Value | None, *values: Any
    ) -> Value:
        z = acc
        if bias is not None:
            z = z + (bias if betas is None else bias * betas)
        if out_alpha is not None:
            z = z * out_alpha
        if activation is not None:
            z = activation(z, *values[:count])
        if gammas is not None:
            z = z * gammas
        if epilogue is not None:
            z = epilogue(z, *values[count:], **_keywords(epilogue, dtype, 1 + len(values[count:])))
        return z

    return matmul_ogs


# Bounded, because a lambda written in the call is a new function each time.
@functools.lru_cache(maxsize=256)
def _fused(*settings: Any) -> gs.Fused:
    return gs.fuse(_formula(*settings))


# Dynamo can neither make a fused function nor look into a cache. So compiled calls share one function, and name
# their settings to it in static arguments.
_settings: dict[str, Any] = {}


def _enrol(setting: Any) -> str:
    _settings[str(id(setting))] = setting
    return str(id(setting))


@gs.fuse
def matmul_ogs(acc: Value, activation: str, count: str, epilogue: str, dtype: str, *inputs: Any) -> Value:
    return _formula(*(_settings[name] for name in (activation, count, epilogue, dtype)))(acc, *inputs)


def fused_rows(activation: Function | None, count: int, epilogue: Function | None, dtype: torch.dtype) -> Product:
    """The formula of a row. The first `count` of its last inputs are the activation's, and the rest the epilogue's."""
    if not torch.compiler.is_dynamo_compiling():
        return _fused(activation, count, epilogue, dtype)
    from gemmsmith._torch import dynamo

    names = [dynamo.evaluate(_enrol, setting) for setting in (activation, count, epilogue, dtype)]
    return lambda a, b, *inputs, **options: matmul_ogs(a, b, *names, *inputs, **options)


def apply_to(fused: Product, matrix: Tensor, *values: Any, offsets: Tensor | None = None, **options: Any) -> Tensor:
    """Runs one of `fused_rows` on a matrix, which is the bias of an empty product."""
    a = matrix.new_empty((matrix.shape[0], 0), dtype=torch.bfloat16)
    b = a.new_empty((0, matrix.shape[1]) if offsets is None else (offsets.shape[0] - 1, 0, matrix.shape[1]))
    result: Tensor = fused(a, b, matrix, None, None, None, *values, offsets=offsets, **options)
    return result
