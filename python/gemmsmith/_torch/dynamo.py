"""The front ends as Dynamo traces them. Epilogues are made while it compiles, and reach its graph as text.

Dynamo runs an import statement for real, so the operators are registered even if its call is the first one.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import UserDefinedObjectVariable
from torch._dynamo.variables.functions import FunctoolsPartialVariable
from torch._dynamo.variables.tensor import SymNodeVariable
from torch.fx.experimental.symbolic_shapes import has_static_value

from gemmsmith._dispatch import dtype_names
from gemmsmith._dtypes import DType
from gemmsmith._options import Options
from gemmsmith._per_group import PerGroup
from gemmsmith._quantized_inputs import has_quantized, real_inputs, scaling_text
from gemmsmith._torch import autograd, operators
from gemmsmith._torch.arguments import autocast, leaves_of

# Dynamo compiles under a lock, so one slot serves every thread.
_pinned: list[Any] = [None]


def _value_of(variable: Any) -> Any:
    variable = variable.realize()
    if isinstance(variable, UserDefinedObjectVariable):
        return variable.value
    if isinstance(variable, SymNodeVariable):
        return variable.evaluate_expr()
    if isinstance(variable, FunctoolsPartialVariable):
        keywords = {name: _value_of(value) for name, value in variable.keywords.items()}
        return functools.partial(_value_of(variable.func), *map(_value_of, variable.args), **keywords)
    return variable.guard_as_python_constant()


def _pin_subject(context: Any) -> None:
    variable = context.get_local("subject")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    _pinned[0] = _value_of(variable)
    if variable.source is not None and callable(_pinned[0]):
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _call_on_pinned(function: Callable[..., Any], *constants: Any) -> Any:
    subject, _pinned[0] = _pinned[0], None
    return function(subject, *constants)


def evaluate(function: Callable[..., Any], subject: Any, *constants: Any) -> Any:
    """`function(subject, *constants)`, computed once while compiling. The graph then holds only for that `subject`.

    `assume_constant_result` alone takes no objects, and would confuse closures of one function, such as gs.relu and
    gs.gelu, because it guards only their code.
    """
    comptime(_pin_subject)
    return _call_on_pinned(function, *constants)


def _at_run_time(name: str, value: Any) -> Any:
    """An operator's float argument is compiled in. A float that has changed between calls goes in a tensor instead."""
    if isinstance(value, bool) or not isinstance(value, (torch.Tensor, PerGroup, int, float)):
        raise TypeError(f"{name}: under torch.compile an input must be a PyTorch tensor, an int or a float.")
    if isinstance(value, float) and not has_static_value(value):
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    return value


def run(
    name: str,
    text: str,
    count: int,
    a: Any,
    b: Any,
    inputs: tuple[Any, ...],
    out: Any,
    out_dtype: DType,
    options: Options,
) -> tuple[torch.Tensor, ...]:
    """Puts a call of the epilogue `text`, which has `count` outputs, in the graph."""
    if has_quantized(inputs):
        text, inputs = real_inputs(name, text, inputs, functools.partial(evaluate, scaling_text))
    if out is None:
        a, b = autocast(a, b)
    else:
        autograd.refuse_out(name, leaves_of(a, b, *inputs), out)
    packed = operators.pack(name, text, a, b, [_at_run_time(name, x) for x in inputs], options)
    return operators.call(packed, count, out, None if out_dtype is None else dtype_names(out_dtype, name), options)
