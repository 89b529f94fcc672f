"""The front ends as Dynamo traces them. Epilogues are made while it compiles, and reach its graph as text.

Dynamo runs an import statement for real, so the operators are registered even if its call is the first one.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables import NNModuleVariable, UserDefinedObjectVariable
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._dynamo.variables.functions import FunctoolsPartialVariable, UserMethodVariable
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import get_hash_for_files
from torch.fx.experimental.symbolic_shapes import has_static_value

from gemmsmith import _native
from gemmsmith._dispatch import dtype_names
from gemmsmith._dtypes import DType
from gemmsmith._options import Options
from gemmsmith._per_group import PerGroup
from gemmsmith._quantized_inputs import has_quantized, real_inputs, scaling_text
from gemmsmith._torch import autograd, operators, origins
from gemmsmith._torch.arguments import autocast, leaves_of, values_of
from gemmsmith._watched import ANYTHING, noting_names

# Dynamo compiles under a lock, so one slot serves every thread.
_pinned: list[Any] = [None]
_MODULE_TABLE = re.compile(r"\b_(modules|parameters|buffers|\w+_hooks)\W*$")
_IN_PLACE = re.compile(r".*[^_]_|setitem|i(add|sub|mul|truediv|pow)")

# Inductor's caches hold what our operators were taken apart into, so their key must change with our code.
_sources = tuple(sorted(map(str, Path(__file__).parents[1].rglob("*.py"))))
BUILD = get_hash_for_files(_sources, _native.version()).hex()
inductor_config.unsafe_marked_cacheable_functions["gemmsmith"] = BUILD


def _value_of(variable: Any) -> Any:
    variable = variable.realize()
    if isinstance(variable, (UserDefinedObjectVariable, NNModuleVariable)):
        return variable.value
    if isinstance(variable, UserMethodVariable):
        return MethodType(variable.fn, _value_of(variable.obj))
    if isinstance(variable, SymNodeVariable):
        return variable.evaluate_expr()
    if isinstance(variable, FunctoolsPartialVariable):
        keywords = {name: _value_of(value) for name, value in variable.keywords.items()}
        return functools.partial(_value_of(variable.func), *map(_value_of, variable.args), **keywords)
    return variable.guard_as_python_constant()


def _pin_subject(context: Any) -> None:
    variable = context.get_local("subject")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    _pinned[0] = context, variable


def _guard(source: Any, holds: Callable[[Any], bool]) -> None:
    """Has each call of the compiled code first ask `holds` of the object at `source`, if there is one."""

    def add(builder: Any, guard: Any) -> None:
        # At the root, since Dynamo skips the guards of a module whose own dict has not changed.
        code = f"___holds({'None' if source is None else builder.arg_ref(guard)})"
        scope = {**_get_closure_vars(), "___holds": holds}
        builder.add_python_lambda_leaf_guard_to_root([code], [f"{code}  # gemmsmith traced what it computes"], scope)

    install_guard((source or GlobalStateSource()).make_guard(add))


def _has_pending_write(context: Any, names: set[str]) -> bool:
    """Whether the code being compiled has assigned to one of `names`, which takes effect only after the graph."""
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    effects, targets = (
        output.side_effects,
        (getattr(x.target, "__name__", str(x.target)) for x in output.graph.nodes if x.op.startswith("call")),
    )
    if ANYTHING in names and any(_IN_PLACE.fullmatch(target) for target in targets):
        return True
    for variable in effects.id_to_variable.values():
        kind = variable.mutation_type
        written = (
            set(effects.store_attr_mutations.get(variable, ())) if type(kind) is AttributeMutationExisting else set()
        )
        if "cell_contents" in written:
            written = {getattr(variable, "local_name", None) or "<cell>"}
        if isinstance(kind, ValueMutationExisting) and kind.is_modified:
            is_table = _MODULE_TABLE.search(variable.source.name if variable.source else "")
            written = {"<module>" if is_table else "[]"}
        if written and (ANYTHING in names or not names.isdisjoint(written)):
            return True
    return False


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _call_on_pinned(function: Callable[..., Any], is_proof: bool, *constants: Any) -> Any:
    """The result in a tuple, or None if a graph break has left this to be called with nothing pinned."""
    if _pinned[0] is None:
        return None
    (context, variable), _pinned[0] = _pinned[0], None
    subject, source = _value_of(variable), variable.source
    with noting_names() as names:
        result = function(subject, *constants)
    if is_proof and (source is None or _has_pending_write(context, names)):
        return ((),)
    if names and _has_pending_write(context, names):
        context.graph_break("the compiled code has changed something that a function of gemmsmith's reads")

    def holds(current: Any) -> bool:
        with contextlib.suppress(Exception):  # The next compilation raises it.
            return bool(function(current, *constants) == result)
        return False

    if source is not None and callable(subject) and not names:
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))
    if names:
        _guard(source, holds if source is not None else lambda _: holds(subject))
    return (result,)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def evaluate(function: Callable[..., Any], subject: Any, *constants: Any, is_proof: bool = False) -> Any:
    """`function(subject, *constants)`, computed while compiling. The graph holds only while the result stays the same.

    With `is_proof` the result is () where that cannot be checked.

    `assume_constant_result` alone takes no objects, and would confuse closures of one function, such as gs.relu and
    gs.gelu, because it guards only their code.
    """
    comptime(_pin_subject)
    found = _call_on_pinned(function, is_proof, *constants)
    return _call_eagerly(function, subject, *constants) if found is None else found[0]


def _at_run_time(name: str, value: Any, device: torch.device) -> Any:
    """An operator's float argument is compiled in, so a float that has changed between calls goes in a tensor.

    That tensor must be on the call's device: a CUDA graph would not read one on the host again.
    """
    if isinstance(value, bool) or not isinstance(value, (torch.Tensor, PerGroup, int, float)):
        raise TypeError(f"{name}: under torch.compile an input must be a PyTorch tensor, an int or a float.")
    if isinstance(value, float) and not has_static_value(value):
        return torch.ones((), dtype=torch.float64, device=device) * value
    if isinstance(value, torch.Tensor) and value.dim() == 0 and value.device.type == "cpu" != device.type:
        return torch.ones((), dtype=value.dtype, device=device) * value  # A copy would wait for the GPU.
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
    packed = operators.pack(name, text, a, b, [_at_run_time(name, x, values_of(a).device) for x in inputs], options)
    dtypes = None if out_dtype is None else dtype_names(out_dtype, name)
    return origins.tied(name, lambda: operators.call(packed, count, out, dtypes, options), (a, b), out)  # type: ignore[no-any-return]
