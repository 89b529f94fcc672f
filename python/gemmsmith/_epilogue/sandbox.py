"""Runs a Python function so that all it depends on is known, and it can change nothing.

The function's own bytecode runs, but its globals, closure and arguments are *stand-ins*, which note each read. Only
scalars and functions that are known to be pure are handed over as they are. Assignments, `append` and `print` are only
noted, as *effects*. Any other step, such as a `try` block or a call of unknown compiled code, makes the function
`Unfit`. So if it runs to its end, it gives the same result whenever its reads give the same values.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gemmsmith._epilogue.reads import Reads

_SCALARS = (type(None), bool, int, float, str, type(...))
_PURE_BUILTINS = (
    *(abs, all, any, bool, divmod, enumerate, float, int, len, list, map, max, min, pow),
    *(range, reversed, round, sorted, str, sum, tuple, zip),
)
# A handler could hide a refusal, and the others reach past the stand-ins.
_REFUSED_OPCODES = (
    "PUSH_EXC_INFO",
    "SETUP_",
    "DELETE_",
    "IMPORT_",
    "MATCH_",
    "LOAD_BUILD",
)
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MOST_READS = 2000
_ABSENT = object()


class Unfit(Exception):
    """Says why the code's result cannot be known from its reads."""


class Known(NamedTuple):
    """What a stand-in stands for."""

    value: Any
    variable: str
    path: tuple[str, ...] | None
    """The attributes that lead to it from the first root, if they do."""


class StandIn:
    """It has no attributes of its own that the code could see."""

    __slots__ = ("_state",)

    def __getattribute__(self, name: str) -> Any:
        return StandIn if name == "__class__" else sandbox_of(self).attribute(self, name)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return sandbox_of(self).call(self, *arguments, **keywords)

    def __getitem__(self, key: Any) -> Any:
        return sandbox_of(self).item(self, key)

    def __contains__(self, key: Any) -> bool:
        return sandbox_of(self)._has(self, key)

    def __len__(self) -> int:
        return len(sandbox_of(self).keys(self))

    def __iter__(self) -> Iterator[Any]:
        return iter([self[key] for key in sandbox_of(self).keys(self)])

    def __bool__(self) -> bool:
        kind = type(known(self).value)
        return not (hasattr(kind, "__bool__") or hasattr(kind, "__len__")) or len(self) > 0

    def __setitem__(self, key: Any, _: Any) -> None:
        sandbox_of(self).write(self, key)

    __setattr__ = __setitem__

    def _refuse(self, *_: Any) -> NoReturn:
        sandbox_of(self).refuse(f"it compares or prints a {type(known(self).value).__name__}")

    __eq__ = __ne__ = __hash__ = __repr__ = __format__ = _refuse


def sandbox_of(stand_in: StandIn) -> "Sandbox":
    return object.__getattribute__(stand_in, "_state")[0]  # type: ignore[no-any-return]


def known(stand_in: StandIn) -> Known:
    return object.__getattribute__(stand_in, "_state")[1]  # type: ignore[no-any-return]


def _is_scalar(value: Any) -> bool:
    kind = type(value)
    is_torchs = any(kind is getattr(sys.modules.get("torch"), name, None) for name in ("dtype", "device"))
    return kind in _SCALARS or is_torchs or isinstance(value, (np.number, np.bool_, np.dtype))


def _is_pure(value: Any, is_root: bool) -> bool:
    if type(value) is FunctionType:
        # A closure of the package's may hold a user's function, and so may a module that makes its own fused ones.
        module = str(value.__globals__.get("__name__"))
        return module == "gemmsmith._epilogue.functions" or (
            module.startswith("gemmsmith.") and not is_root and not value.__closure__
        )
    if type(value) is BuiltinFunctionType and value.__module__ in ("math", "_operator"):
        return True
    is_numpy = isinstance(value, np.ufunc) or (isinstance(value, type) and issubclass(value, np.generic))
    return is_numpy or any(value is builtin for builtin in _PURE_BUILTINS)


def _is_torch(value: Any, *kinds: str) -> bool:
    """Whether it is of one of those classes of torch.nn."""
    return any(isinstance(value, getattr(sys.modules.get("torch.nn"), kind, ())) for kind in kinds)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


class Sandbox:
    def __init__(self, root_count: int) -> None:
        self.reads = Reads(root_count)
        self.refusal: str | None = None
        self.has_effects = False
        self._written: set[tuple[int, Any]] = set()
        self._stand_ins: dict[int, StandIn] = {}
        self._compares_identities = False

    def refuse(self, reason: str) -> NoReturn:
        """The refusal stands even if compiled code swallows the exception."""
        self.refusal = self.refusal or reason
        raise Unfit(reason)

    def effect(self, *_: Any, **__: Any) -> None:
        self.has_effects = True

    def write(self, owner: StandIn, key: Any) -> None:
        """`key` is an attribute or an item, or None for any."""
        self._written.add((id(owner), key if type(key) is str else None))
        self.effect()

    def _require_unwritten(self, owner: StandIn, key: Any) -> None:
        if not self._written.isdisjoint([(id(owner), key), (id(owner), None)]):
            self.refuse("it reads what it has written")

    def replacement(self, function: Any, is_root: bool) -> Any:
        """What the code gets in place of a callable that it need not look into, or None."""
        if function is super:
            return self._super
        if function is print:
            return self.effect
        if function is isinstance:
            return self.is_instance
        return function if function is getattr or function is hasattr or _is_pure(function, is_root) else None

    def enter(self, value: Any, variable: str, path: tuple[str, ...] | None = None) -> Any:
        """What the code gets in place of `value`, which the reader finds in `variable`."""
        reads = self.reads
        if len(reads) > _MOST_READS:
            self.refuse("it reads too much")
        if id(value) in self._stand_ins:
            if variable != (first := known(self._stand_ins[id(value)]).variable):
                reads.require(f"{variable} is {first}")
            return self._stand_ins[id(value)]
        replacement = self.replacement(value, variable in reads.roots) if callable(value) else None
        if replacement is not None or isinstance(value, (type, ModuleType)):
            reads.require(f"{variable} is {reads.constant(value)}")
        else:
            reads.require(f"type({variable}) is {reads.constant(type(value))}")
        if replacement is not None:
            return replacement
        if _is_scalar(value):
            if value is not None:
                reads.depend_on(variable, value)
            return value
        if type(value) is tuple:
            reads.require(f"len({variable}) == {len(value)}")
            return tuple([self.read(item, f"{variable}[{index}]") for index, item in enumerate(value)])
        stand_in = self._stand_ins[id(value)] = object.__new__(StandIn)
        object.__setattr__(stand_in, "_state", (self, Known(value, variable, path)))
        return stand_in

    def read(self, value: Any, expression: str, path: tuple[str, ...] | None = None) -> Any:
        return self.enter(value, self.reads.variable(expression), path)

    def finish(self) -> None:
        """Completes the reads. Objects that `is` told apart must stay apart."""
        found = [known(stand_in) for stand_in in self._stand_ins.values()] if self._compares_identities else []
        for index, first in enumerate(found):
            for second in found[:index]:
                if type(first.value) is type(second.value) and first.variable != second.variable:
                    self.reads.require(f"{first.variable} is not {second.variable}")

    def attribute(self, owner: StandIn, name: str) -> Any:
        value, variable, path = known(owner)
        if name.startswith("__"):
            self.refuse(f"it reads {name}")
        if type(value) is list and name == "append":
            return lambda _: self.write(owner, None)
        if type(value) is dict and name == "get":
            return lambda key, default=None: owner[key] if self._has(owner, key) else default
        self._require_unwritten(owner, name)
        self.reads.names.add(name)
        key, path = self.reads.constant(sys.intern(name)), None if path is None else (*path, name)
        found = inspect.getattr_static(value, name, _ABSENT)
        if isinstance(found, property) and not isinstance(value, type):
            return self.read(found.fget, f"getattr(type({variable}), {key}).fget")(owner)
        # This is where nn.Module.__getattr__ would look, ten times as slowly.
        if found is _ABSENT and _is_torch(value, "Module"):
            if type(value).__getattr__ is not sys.modules["torch.nn"].Module.__getattr__:
                self.refuse(f"{type(value).__name__} has a __getattr__ of its own")
            for table in ("_parameters", "_buffers", "_modules"):
                if name in vars(value)[table]:
                    self.reads.names.add("<module>")
                    self.reads.require(f"{key} not in {variable}.__dict__")
                    return self.read(vars(value)[table][name], f"{variable}.{table}[{key}]", path)
        found = getattr(value, name, _ABSENT)
        if found is _ABSENT:
            self.reads.require(f"not hasattr({variable}, {key})")
            raise AttributeError(name)
        return self.read(found, self.reads.attribute(variable, sys.intern(name)), path)

    def keys(self, owner: StandIn) -> range:
        value, variable, _ = known(owner)
        self._require_unwritten(owner, None)
        if self._lists_modules(owner):
            self.reads.depend_on(f"tuple({variable}._modules)", tuple(value._modules))
        elif type(value) is list:
            self.reads.names.add("[]")
            self.reads.depend_on(f"len({variable})", len(value))
        else:
            self.refuse(f"it goes through a {type(value).__name__}")
        return range(len(value))

    def item(self, owner: StandIn, key: Any) -> Any:
        value, variable, _ = known(owner)
        self._require_unwritten(owner, None)
        if self._lists_modules(owner) and type(key) is int:
            return self.attribute(owner, list(value._modules)[self.keys(owner)[key]])
        if type(value) not in (list, dict) or type(key) not in (int, str):
            self.refuse(f"it indexes a {type(value).__name__}")
        self._require_unwritten(owner, key)
        self.reads.names.add("[]")
        return self.read(value[key], f"{variable}[{self.reads.constant(key)}]")

    def _lists_modules(self, owner: StandIn) -> bool:
        nn = sys.modules.get("torch.nn")
        kind = type(known(owner).value)
        return nn is not None and any(
            all(getattr(kind, name, None) is getattr(base, name) for name in ("__iter__", "__getitem__", "__len__"))
            for base in (nn.Sequential, nn.ModuleList)
        )

    def _super(self, *arguments: Any) -> Any:
        if not arguments:
            frame = sys._getframe(1)
            arguments = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        kind, instance = map(known, arguments)
        return self.read(super(kind.value, instance.value), f"super({kind.variable}, {instance.variable})")

    def _has(self, owner: StandIn, key: Any) -> bool:
        value, variable, _ = known(owner)
        if type(value) is not dict or type(key) not in (int, str):
            self.refuse(f"it searches a {type(value).__name__}")
        self._require_unwritten(owner, key)
        self.reads.names.add("[]")
        self.reads.depend_on(f"{self.reads.constant(key)} in {variable}", key in value)
        return key in value

    def is_instance(self, value: Any, kinds: Any) -> bool:
        def real(x: Any) -> Any:
            return tuple(map(real, x)) if type(x) is tuple else known(x).value if type(x) is StandIn else x

        if callable(value) and type(value) is not StandIn:
            self.refuse("it asks for the class of a function")
        return isinstance(real(value), real(kinds))

    def call(self, callee: StandIn, /, *arguments: Any, **keywords: Any) -> Any:
        value, variable, _ = known(callee)
        if type(value) is FunctionType:
            return self._enclosed(value, variable)(*arguments, **keywords)
        if type(value) is MethodType:
            function = self.read(value.__func__, f"{variable}.__func__")
            return function(self.read(value.__self__, f"{variable}.__self__"), *arguments, **keywords)
        if type(value) is functools.partial:
            first = self.read(value.args, f"{variable}.args")
            keywords = self._entries(value.keywords, f"{variable}.keywords") | keywords
            return self.read(value.func, f"{variable}.func")(*first, *arguments, **keywords)
        method = inspect.getattr_static(type(value), "__call__", None)
        if type(method) is not FunctionType:
            self.refuse(f"it calls {getattr(value, '__name__', type(value).__name__)}")
        if _is_torch(value, "Module") and method is sys.modules["torch.nn"].Module._wrapped_call_impl:
            inner = type(value)._call_impl
            self.reads.require(f"type({variable}).__call__ is {self.reads.constant(method)}")
            self.reads.require(f"type({variable})._call_impl is {self.reads.constant(inner)}")
            if inner is not sys.modules["torch.nn"].Module._call_impl:
                self.refuse(f"{type(value).__name__} has its own way of being called")
            self._require_no_hooks(value, variable)
            return self.attribute(callee, "forward")(*arguments, **keywords)
        return self.read(method, f"type({variable}).__call__")(callee, *arguments, **keywords)

    def _require_no_hooks(self, module: Any, variable: str, kinds: tuple[str, ...] = MODULE_HOOKS) -> None:
        """Of its own of those `kinds`, and none for all modules."""
        shared = sys.modules["torch.nn.modules.module"]
        self.reads.names.add("<module>")
        for owner, source, names in (
            (module, variable, kinds),
            (shared, self.reads.constant(shared), [f"_global{name}" for name in MODULE_HOOKS]),
        ):
            is_free = not any(getattr(owner, name) for name in names)
            self.reads.depend_on(f"not ({' or '.join(f'{source}.{name}' for name in names)})", is_free)
            if not is_free:
                self.refuse(f"its {type(module).__name__} has a hook")

    def _entries(self, table: dict[str, Any] | None, expression: str) -> dict[str, Any]:
        self.reads.require(f"len({expression} or ()) == {len(table or ())}")
        return {key: self.read(x, f"{expression}[{self.reads.constant(key)}]") for key, x in (table or {}).items()}

    def _enclosed(self, function: FunctionType, variable: str) -> FunctionType:
        """The same code among stand-ins."""
        code, reads = function.__code__, self.reads
        reads.require(f"{variable}.__code__ is {reads.constant(code)}")
        scope: dict[str, Any] = {}
        instructions = list(_instructions(code))
        for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
            opcode, name = instruction.opname, instruction.argval
            if following and following.opname == "WITH_EXCEPT_START":
                continue  # No stand-in is a context manager, so only a replacement can be one.
            is_special = "ATTR" in opcode or "METHOD" in opcode
            if opcode.startswith(_REFUSED_OPCODES) or (is_special and str(name).startswith("__")):
                self.refuse(f"{code.co_name} has a step {opcode} {instruction.argrepr}")
            if opcode == "STORE_GLOBAL" or (opcode == "STORE_DEREF" and name in code.co_freevars):
                self.effect()  # It goes to a copy.
            self._compares_identities |= opcode == "IS_OP"
            if opcode == "LOAD_GLOBAL" and name not in scope:
                scope[name] = self._global(function, variable, name)
        reads.names.update(scope, code.co_freevars, ["<cell>"] if code.co_freevars else [])
        cells = [
            CellType(self.read(cell.cell_contents, f"{variable}.__closure__[{index}].cell_contents"))
            for index, cell in enumerate(function.__closure__ or ())
        ]
        # Each read of them calls the process's audit hooks. A call that needs no default would need no new one.
        defaults = function.__defaults__ and self.read(function.__defaults__, f"{variable}.__defaults__")
        enclosed = FunctionType(code, {**scope, "__builtins__": {}}, code.co_name, defaults, tuple(cells))
        if code.co_kwonlyargcount:
            enclosed.__kwdefaults__ = self._entries(function.__kwdefaults__, f"{variable}.__kwdefaults__")
        return enclosed

    def _global(self, function: Any, variable: str, name: str) -> Any:
        key = self.reads.constant(name)
        if name in function.__globals__:
            return self.read(function.__globals__[name], f"{variable}.__globals__[{key}]")
        self.reads.require(f"{key} not in {variable}.__globals__")
        if name not in function.__builtins__:
            self.refuse(f"{name} is not defined")
        return self.read(function.__builtins__[name], f"{variable}.__builtins__[{key}]")
