"""Computes recipes and proofs while Dynamo compiles, and guards what they depend on."""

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
from torch._dynamo.variables import ListVariable, NNModuleVariable, TupleVariable, UserDefinedObjectVariable
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._dynamo.variables.functions import FunctoolsPartialVariable, UserMethodVariable
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import get_hash_for_files

from gemmsmith import _native
from gemmsmith._epilogue.watched import ANYTHING, noting_names

# Dynamo compiles under a lock, so one slot serves every thread.
_pinned: list[Any] = [None]
_MODULE_TABLE = re.compile(r"\b_(modules|parameters|buffers|\w+_hooks)\W*$")
_IN_PLACE = re.compile(r".*[^_]_|setitem|i(add|sub|mul|truediv|pow)")

# Inductor's caches hold the recipes of backward passes, so their key must change with our code.
_package = Path(_native.__file__).parent
_sources = tuple(sorted(map(str, (*_package.rglob("*.py"), *_package.glob("libgemmsmith.so*")))))
BUILD = get_hash_for_files(_sources, _native.version()).hex()
inductor_config.unsafe_marked_cacheable_functions["gemmsmith"] = BUILD


def _value_of(variable: Any) -> Any:
    variable = variable.realize()
    if isinstance(variable, (UserDefinedObjectVariable, NNModuleVariable)):
        return variable.value
    if isinstance(variable, UserMethodVariable):
        return MethodType(variable.fn, _value_of(variable.obj))
    if isinstance(variable, (TupleVariable, ListVariable)):
        return variable.python_type()(map(_value_of, variable.items))
    if isinstance(variable, SymNodeVariable):
        return variable.evaluate_expr()
    if isinstance(variable, FunctoolsPartialVariable):
        keywords = {name: _value_of(value) for name, value in variable.keywords.items()}
        return functools.partial(_value_of(variable.func), *map(_value_of, variable.args), **keywords)
    return variable.guard_as_python_constant()


def _pin_arguments(context: Any) -> None:
    arguments = context.get_local("arguments")._i_will_not_complain_if_bc_breaks_VariableTracker()
    _pinned[0] = context, [variable.realize() for variable in arguments.items]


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
def _call_on_pinned(function: Callable[..., Any], is_proof: bool) -> Any:
    """The result in a tuple, or None if a graph break has left this to be called with nothing pinned."""
    if _pinned[0] is None:
        return None
    (context, variables), _pinned[0] = _pinned[0], None
    (subject, *constants), source = map(_value_of, variables), variables[0].source
    with noting_names() as names:
        try:
            result = function(subject, *constants)
        except (TypeError, ValueError) as error:
            context.graph_break(str(error))  # The call then raises it as it would without the compiler.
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


def evaluate(function: Callable[..., Any], *arguments: Any, is_proof: bool = False) -> Any:
    """`function(*arguments)`, computed while compiling. The graph holds only while the result stays the same.

    The first argument may be any object, and the others are constants. With `is_proof` the result is () where it
    cannot be checked.

    `assume_constant_result` alone takes no objects, and would confuse closures of one function, such as gs.relu and
    gs.gelu, because it guards only their code.
    """
    comptime(_pin_arguments)
    found = _call_on_pinned(function, is_proof)
    return _call_eagerly(function, *arguments) if found is None else found[0]
