"""`gs.fuse`: a product followed by any epilogue."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from gemmsmith import _dispatch, _native
from gemmsmith._dispatch import Precision, option_fields, per_output, type_field
from gemmsmith._dtypes import DType
from gemmsmith._epilogue.tracing import (
    STATIC_TYPES,
    TRACED,
    Trace,
    Tracer,
    positional_parameters,
    required_count,
    traced_default,
)
from gemmsmith._frameworks import Tensor, compiling_framework
from gemmsmith._ops.matmul import explained
from gemmsmith._ops.quantized_outputs import flattened, output_count, regrouped


class Fused:
    """A product and its epilogue, as `gs.fuse` returns them. Call it with `(a, b, *inputs)`."""

    def __init__(self, epilogue: Callable[..., Any] | str) -> None:
        self._epilogue = epilogue
        self._tracers: dict[tuple[object, ...], Tracer] = {}
        # A shortcut for calls with no static argument, whose types alone choose the trace.
        self._tracers_by_type: dict[tuple[type, ...], Tracer] = {}
        self._defaults: tuple[Any, ...] = ()
        if isinstance(epilogue, str):
            self.__name__ = "fused"
            parsed = _native.Epilogue.parse(epilogue.encode(errors="backslashreplace"), self.__name__)
            self._inputs, self._required = parsed.inputs, len(parsed.inputs)
            self._parsed = Trace.of(parsed, output_count(parsed.packings, parsed.output_count) > 1)
            return
        if not callable(epilogue) or isinstance(epilogue, Fused):
            raise TypeError(f"fuse: got {epilogue!r}, but needs a plain function of (acc, *inputs), or epilogue text.")
        # The attributes are left behind, because a built-in function's signature is not this object's.
        functools.update_wrapper(self, epilogue, updated=())
        name = getattr(epilogue, "__name__", "")
        self.__name__ = name if name.isidentifier() else "fused"
        self._signature = _signature_of(epilogue, self.__name__)
        self._inputs = [parameter.name for parameter in positional_parameters(self._signature)[1:]]
        self._required = max(required_count(self._signature) - 1, 0)
        self._defaults = tuple(map(traced_default, positional_parameters(self._signature)[1:]))

    def _specialise(self, inputs: tuple[Any, ...], literally: bool = False) -> tuple[Trace, tuple[Any, ...]]:
        """The trace for these arguments, and the inputs of its epilogue. `literally`, it has no captured ones."""
        if isinstance(self._epilogue, str):
            if len(inputs) != self._required:
                names = ", ".join(["a", "b", *self._inputs])
                raise TypeError(f"fused: got {len(inputs) + 2} positional arguments, but takes ({names}).")
            return self._parsed, inputs
        types = (*map(type, inputs),)
        tracer = self._tracers_by_type.get(types)
        if tracer is None:
            key = tuple([x if isinstance(x, STATIC_TYPES) else TRACED for x in inputs])
            tracer = self._tracers.get(key)
            if tracer is None:
                tracer = self._tracers[key] = Tracer(self._epilogue, self._signature, self.__name__, key)
            inputs = tuple([x for x, role in zip(inputs, key, strict=True) if role is TRACED])
            if len(inputs) == len(key):
                self._tracers_by_type[types] = tracer
        found = tracer.current()[not literally]
        return found, inputs + found.defaults

    def _while_compiling(self, inputs: tuple[Any, ...]) -> tuple[Trace, tuple[Any, ...]]:
        """The same for code that is being traced, in which the inputs are no real values."""
        is_static = [isinstance(x, STATIC_TYPES) and not isinstance(self._epilogue, str) for x in inputs]
        roles = [x if static else 0.0 for x, static in zip(inputs, is_static, strict=True)]
        traced = [x for x, static in zip(inputs, is_static, strict=True) if not static]
        defaults = [x for x in self._defaults[len(inputs) :] if x is not None]
        return Trace(*_dispatch.constant(_describe, self, *roles)), (*traced, *defaults)

    def _results(
        self, found: Trace, inputs: tuple[Any, ...], out: Any, out_dtype: Any, offsets: Any
    ) -> tuple[Any, Any]:
        """The first constants of `product_text`, and the tensors to write."""
        if found.packings:
            out, out_dtype = flattened(self.__name__, found.packings, found.count, inputs, out, out_dtype)
        elif out is not None:
            out = per_output(self.__name__, "out", out, found.count)
        zeroed = 0 if offsets is None else sum([1 << i for i in range(found.count) if out is None or out[i] is None])
        return (found.text, self.__name__, found.count, zeroed, out_dtype), out

    def _refuse_keyword(self, keyword: str) -> NoReturn:
        name, positional = self.__name__, ["a", "b", *self._inputs]
        if keyword in positional:
            raise TypeError(
                f"{name}: '{keyword}' was passed by keyword, but inputs are positional, and keywords are options. "
                f"Call it as {name}({', '.join(positional)})."
            )
        options = [p.name for p in inspect.signature(Fused.__call__).parameters.values() if p.kind == p.KEYWORD_ONLY]
        raise TypeError(f"{name}: '{keyword}' is not an option. The options of a call are {', '.join(options)}.")

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        /,
        *inputs: Any,
        out: Tensor | tuple[Tensor | None, ...] | None = None,
        out_dtype: DType | tuple[DType | None, ...] | None = None,
        offsets: Tensor | None = None,
        k_offsets: Tensor | None = None,
        gather: Tensor | None = None,
        precision: Precision = "default",
        batch_invariant: bool = False,
        max_sms: int | None = None,
        config: str | None = None,
        **unknown: NoReturn,
    ) -> Any:
        """Computes the epilogue of `a @ b`. The options are `gs.matmul`'s.

        With several outputs, `out` is a tuple with a tensor or None for each, and `out_dtype` is such a tuple or one
        type for all of them. A result of `gs.quantize` is one output: its `out` is a `Quantized`, and `out_dtype`
        leaves it alone.
        """
        if unknown:
            self._refuse_keyword(next(iter(unknown)))
        found, inputs = self._specialise(inputs) if compiling_framework() is None else self._while_compiling(inputs)
        constants, targets = self._results(found, inputs, out, out_dtype, offsets)
        constants = *constants, precision, batch_invariant, max_sms, config
        outputs = _dispatch.call(product_text, constants, (a, b, *inputs, offsets, k_offsets, gather), targets)
        if found.packings:
            outputs = regrouped(found.packings, outputs, (a, b), inputs, out)
        return outputs if found.returns_tuple else outputs[0]

    def explain(
        self,
        a: Tensor,
        b: Tensor,
        /,
        *inputs: Any,
        out: Tensor | tuple[Tensor | None, ...] | None = None,
        out_dtype: DType | tuple[DType | None, ...] | None = None,
        offsets: Tensor | None = None,
        k_offsets: Tensor | None = None,
        gather: Tensor | None = None,
        precision: Precision = "default",
        batch_invariant: bool = False,
        max_sms: int | None = None,
        config: str | None = None,
        arch: str | None = None,
        **unknown: NoReturn,
    ) -> _native.Explanation:
        """Describes the same call without running it, as `gs.explain` does."""
        if unknown:
            self._refuse_keyword(next(iter(unknown)))
        found, inputs = self._specialise(inputs)
        constants, targets = self._results(found, inputs, out, out_dtype, offsets)
        recipe = _native.recipe_of(product_text, (*constants, precision, batch_invariant, max_sms, config))
        return explained(recipe, (a, b, *inputs, offsets, k_offsets, gather), targets, arch)

    def text(self, *inputs: Any) -> str:
        """The epilogue's canonical text, which `gs.fuse`, the C++ API and the command read back.

        `inputs` matter only for choosing static arguments. Those left out count as tensors, or take their defaults.
        """
        if isinstance(self._epilogue, str):
            return self._parsed.text
        return self._specialise(inputs + (0.0,) * (self._required - len(inputs)), literally=True)[0].text

    def __repr__(self) -> str:
        return f"<gemmsmith.Fused {self.__name__}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A decorated function has lost its name to this object, so pickle can find only the object by that name.
        module = inspect.getmodule(self._epilogue)
        return self.__name__ if getattr(module, self.__name__, None) is self else (Fused, (self._epilogue,))


def _describe(fused: Fused, *inputs: Any) -> tuple[Any, ...]:
    return fused._specialise(inputs, literally=True)[0][:4]


def product_text(epilogue: str, name: str, count: int, zeroed: int, out_dtype: Any, *options: Any) -> str:
    """`zeroed` has a bit for each output whose rows past the last offset become zeros."""
    fields = (
        f"{option_fields(name, *options)} name={name} zero_unused_rows={zeroed} {type_field(name, out_dtype, count)}"
    )
    # Inductor may print an operator's argument in a comment, which a line break would end.
    return f"product {fields} epilogue=" + epilogue.replace("\n", ";")


def _signature_of(function: Callable[..., Any], name: str) -> inspect.Signature:
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise TypeError(f"fuse: the parameters of {function!r} cannot be read. Wrap it in a def or a lambda.") from None
    parameters = signature.parameters.values()
    if not positional_parameters(signature) and not any(p.kind == p.VAR_POSITIONAL for p in parameters):
        raise TypeError(f"fuse: {name}{signature} has no positional parameter, but its first must take the product.")
    for parameter in parameters:
        if parameter.kind == parameter.KEYWORD_ONLY and parameter.default is parameter.empty:
            raise TypeError(
                f"fuse: {name}'s parameter '{parameter.name}' is keyword-only, but inputs are positional. "
                "Move it in front of the *, or give it a default."
            )
    return signature


def fuse(epilogue: Callable[..., Any] | str) -> Fused:
    """Fuses `epilogue` into a matrix product. The result is called with `(a, b)` in place of `acc`.

        @gs.fuse
        def up(acc, bias, residual):
            z = acc + bias
            return z, gs.gelu_tanh(z) + residual

        pre, y = up(x, w.T, bias, residual)

    The function is traced on its first call, and may use operators and gemmsmith's functions. An input broadcasts
    against the value that it meets, within each group if it is passed as `gs.per_group(t)`. A number passed as an
    argument is a run-time scalar, and one in the body is a constant. When a number that the function reads from a
    closure, a global or an attribute changes, it is traced again. None, bool and str arguments are static, with one
    trace per value.

    `epilogue` may also be text, such as "z = acc + bias; return z, gelu(z)". Its calls return a tuple if it has
    several outputs.
    """
    return Fused(epilogue)
