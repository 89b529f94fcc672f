"""The fused functions that carry the caller's activation and epilogue."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith import Value
from gemmsmith._dispatch import constant
from gemmsmith.compat.triton_kernels import _mx
from gemmsmith.compat.triton_kernels._flexpoint import Output, add_checksum, fitting_scale, scaled_down
from gemmsmith.compat.triton_kernels._layout import CALL

Function: TypeAlias = Callable[..., Value]
Product: TypeAlias = Callable[..., Any]


class Terms(NamedTuple):
    """What makes the activation's input of the product, and `gammas`, which multiplies its result."""

    lhs_scale: Any = None
    rhs_scale: Any = None
    bias: Any = None
    betas: Any = None
    out_alpha: Any = None
    gammas: Any = None


class Step(NamedTuple):
    """A function of the caller's, and its arguments after the first."""

    function: Function | None = None
    values: Sequence[Any] = ()


NO_STEP = Step()


def _keywords(epilogue: Function, dtype: torch.dtype, given: int) -> dict[str, Any]:
    """What an epilogue is told, if it asks. There is no tile to number, so the whole result counts as tile 0."""
    parameters = list(inspect.signature(epilogue).parameters.values())
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    names = [parameter.name for parameter in parameters[given:]]
    return {name: value for name, value in {"target_dtype": dtype, "pid": 0}.items() if takes_any or name in names}


def _times(value: Value, factor: Value | None) -> Value:
    return value if factor is None else value * factor


def _formula(activation: Function | None, count: int, epilogue: Function | None, dtype: torch.dtype) -> Product:
    """The first `count` of `values` are the activation's, and the rest the epilogue's."""

    def matmul_ogs(
        acc: Value,
        lhs_scale: Value | None,
        rhs_scale: Value | None,
        bias: Value | None,
        betas: Value | None,
        out_alpha: Value | None,
        gammas: Value | None,
        expected_scale: Value | None,
        actual_scale: Value | None,
        saturates: bool,
        has_checksum: bool,
        *values: Any,
    ) -> list[Value]:
        o = _times(acc, rhs_scale if lhs_scale is None else _times(lhs_scale, rhs_scale))
        if bias is not None:
            o = o + _times(bias, betas)
        o = _times(o, out_alpha)
        if activation is not None:
            o = activation(o, *values[:count])
        o = _times(o, gammas)
        y = scaled_down(o, expected_scale, saturates, dtype)
        if epilogue is not None:
            y = epilogue(y, *values[count:], **_keywords(epilogue, dtype, 1 + len(values[count:])))
        fitting = [] if actual_scale is None else [fitting_scale(o, actual_scale, dtype)]
        return [y, *fitting, *[o] * has_checksum]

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
def matmul_ogs(acc: Value, activation: str, count: str, epilogue: str, dtype: str, *inputs: Any) -> Any:
    return _formula(*(_settings[name] for name in (activation, count, epilogue, dtype)))(acc, *inputs)


def _product(activation: Function | None, count: int, epilogue: Function | None, dtype: torch.dtype) -> Product:
    if not torch.compiler.is_dynamo_compiling():
        return _fused(activation, count, epilogue, dtype)
    names = [constant(_enrol, setting) for setting in (activation, count, epilogue, dtype)]
    return lambda a, b, *inputs, **options: matmul_ogs(a, b, *names, *inputs, **options)


def _require_width(result: Tensor, width: int) -> None:
    if result.shape[-1] != width:
        raise ValueError(
            f"{CALL}: 'fused_activation' and 'epilogue' make {result.shape[-1]} columns, but N / reduction_n is "
            f"{width}. An activation splits its columns with gs.pairs(z, reduction_n), and an epilogue keeps them."
        )


def multiply(
    x: Tensor | gs.Quantized,
    w: Tensor | gs.Quantized,
    terms: Terms,
    activation: Step,
    output: Output,
    epilogue: Step = NO_STEP,
    *,
    width: int | None = None,
    out: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Runs the formula of a row, updates the scales that `output` reports, and gives the result in its stored type.

    Nothing of the caller's changes unless the result has `width` columns. An MX result needs `out`.
    """
    fused = _product(activation.function, len(activation.values), epilogue.function, output.dtype)
    has_checksum, is_reinterpreted = output.checksum is not None, output.stored != output.dtype
    target: Any = out.view(output.dtype) if is_reinterpreted and out is not None else out
    if output.mx_scales is not None:
        target = _mx.quantized(CALL, ("y", "precision_config.out_scale"), target, output.mx_scales, -1)
    # The engine checks the width of `out` first. Without one, the width is known only from the result.
    has_function = activation.function is not None or epilogue.function is not None
    reports_later = has_function and width is not None and out is None
    reports = [] if output.actual is None else [None if reports_later else output.actual]
    results = fused(
        x,
        w,
        *terms,
        *(output.expected, output.actual, output.saturates, has_checksum),
        *activation.values,
        *epilogue.values,
        out=(target, *reports, *[None] * has_checksum),
        out_dtype=(
            output.dtype if output.mx_scales is None else None,
            *[torch.float32] * (len(reports) + has_checksum),
        ),
        **options,
    )
    if width is not None:
        _require_width(results[0], width)
    if output.actual is not None and reports_later:
        output.actual.copy_(results[1])
    if output.checksum is not None:
        add_checksum(output.checksum, results[-1])
    if out is not None:
        return out
    result: Tensor = results[0]
    return result.view(output.stored) if is_reinterpreted else result


def apply_to(
    matrix: Tensor,
    scale: Tensor | None,
    activation: Step,
    output: Output,
    epilogue: Step = NO_STEP,
    *,
    offsets: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`multiply` with `scale * matrix` as the bias of an empty product."""
    a = matrix.new_empty((matrix.shape[0], 0), dtype=torch.bfloat16)
    b = a.new_empty((0, matrix.shape[1]) if offsets is None else (offsets.shape[0] - 1, 0, matrix.shape[1]))
    return multiply(a, b, Terms(bias=matrix, betas=scale), activation, output, epilogue, offsets=offsets, **options)
