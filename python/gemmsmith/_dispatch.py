"""The one way from a front end into the engine: a recipe, its arguments, and perhaps tensors for its results."""

import operator
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args

from gemmsmith import _native
from gemmsmith._dtypes import dtype_name
from gemmsmith._frameworks import Tensor, compiling_framework, hooks_for

Precision: TypeAlias = Literal["default", "tf32", "fast"]
Fp8: TypeAlias = Literal["tensor", "row", "block", "tensor:always", "row:always", "block:always"]
Outputs: TypeAlias = tuple[Tensor | None, ...] | None


def call(
    write: Callable[..., str], constants: tuple[Any, ...], arguments: tuple[Any, ...], out: Outputs = None
) -> tuple[Any, ...]:
    """The results of the recipe whose text is `write(*constants)`. That also checks the constants, once."""
    framework = compiling_framework()
    if framework is not None:
        return framework.trace(write, constants, arguments, out)
    return _native.run(write, constants, arguments, out)


def call_in_fp8(
    write: Callable[..., str], constants: tuple[Any, ...], arguments: tuple[Any, ...], out: Outputs = None
) -> tuple[Any, ...]:
    """The same for a recipe with the field `fp8`."""
    if compiling_framework() is None and (hooks := hooks_for(arguments[0])) is not None:
        arguments = hooks.with_fp8_cache(_native.recipe_of(write, constants), arguments)
    return call(write, constants, arguments, out)


def fp8_field(call: str, fp8: Any) -> str:
    if fp8 is not None and not (isinstance(fp8, str) and fp8 in get_args(Fp8)):
        raise ValueError(f"{call}: 'fp8' is {fp8!r}, but must be None, 'tensor', 'row' or 'block'.")
    return "" if fp8 is None else f"fp8={fp8}"


def constant(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, which a compiler computes as it traces, and guards."""
    framework = compiling_framework()
    return function(*arguments) if framework is None else framework.evaluate(function, *arguments)


def word(text: str) -> str:
    """A user's text as the value of one field. No name that the engine knows is as long, or has a space."""
    return text[:1024].replace(" ", "?").replace("\t", "?")


def check_flag(call: str, name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{call}: '{name}' is {value!r}, but must be True or False.")


def option_fields(call: str, precision: Any, batch_invariant: Any, max_sms: Any, config: Any = None) -> str:
    """The fields that every recipe with a product has, checked."""
    if not isinstance(precision, str) or precision not in ("default", "tf32", "fast"):
        raise ValueError(f"{call}: 'precision' is {precision!r}, but must be 'default', 'tf32' or 'fast'.")
    check_flag(call, "batch_invariant", batch_invariant)
    fields = f"version=1 precision={precision} batch_invariant={batch_invariant:d}"
    if max_sms is not None:
        if isinstance(max_sms, bool) or not hasattr(max_sms, "__index__"):
            raise TypeError(f"{call}: 'max_sms' is {max_sms!r}, but must be an integer or None.")
        if operator.index(max_sms) < 1:
            raise ValueError(
                f"{call}: 'max_sms' is {max_sms}, but it must be at least 1. Leave it out to use every SM."
            )
        fields += f" max_sms={min(operator.index(max_sms), 2**31 - 1)}"
    if not isinstance(config, str | None):
        raise TypeError(f"{call}: 'config' is {config!r}, but must be None or a name that explain() prints.")
    return f"{fields} config={word(config)}" if config else fields


def type_field(call: str, out_dtype: Any, count: int = 1) -> str:
    names = [
        "" if x is None else dtype_name(x, call, "out_dtype") for x in per_output(call, "out_dtype", out_dtype, count)
    ]
    return f"out_dtype={','.join(names)}"


def per_output(call: str, argument: str, value: Any, count: int) -> tuple[Any, ...]:
    """`out` or `out_dtype` with one entry for each output."""
    if not isinstance(value, (tuple, list)):
        if argument == "out_dtype" or value is None or count == 1:
            return (value,) * count
        got = "is a single value"
    elif len(value) == count:
        return tuple(value)
    else:
        got = f"has length {len(value)}"
    raise ValueError(
        f"{call}: '{argument}' {got}, but the number of outputs is {count}. "
        "Pass a tuple with one entry, which may be None, for each."
    )
