"""The operators that stand for a call in PyTorch's graphs.

They carry the epilogue as text, so a graph from a cache on disk means the same in any process.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith import _native
from gemmsmith._dispatch import parse as parse
from gemmsmith._frameworks import as_number
from gemmsmith._options import Options, per_output
from gemmsmith._per_group import PerGroup
from gemmsmith._quantized import Quantized
from gemmsmith._torch.arguments import DTypeNames, axis_of, joined, parts_of, values_of, with_scales, without_scales
from gemmsmith._torch.shapes import Shapes

# `kinds` has a letter for each input of the epilogue, which names the list that it comes from. A tensor that is
# per group has a "g". If an operand is quantized, "|" and the text of `without_scales` follow, and `tensors` ends in
# the scales and zero points.
_CALL = (
    "str name, str epilogue, Tensor a, Tensor[] b, int axis, str kinds, Tensor[] tensors, SymInt[] integers, "
    "float[] reals, str precision, int? max_sms, str? config"
)
# These come last, with defaults, so that a graph that was saved without them still loads.
_LATER_OPTIONS = (
    "Tensor? offsets=None, Tensor? k_offsets=None, Tensor? gather=None, bool guards_offsets=True, "
    "bool batch_invariant=False"
)
_FIRST_OPTION_COUNT = 3
LIBRARY: Any = torch.library.Library("gemmsmith", "FRAGMENT")  # type: ignore[no-untyped-call]
LIBRARY.define(f"fused({_CALL}, str dtypes, {_LATER_OPTIONS}) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
LIBRARY.define(f"fused_out({_CALL}, Tensor(a!)[] out, {_LATER_OPTIONS}) -> ()", tags=torch.Tag.pt2_compliant_tag)


def define(schema: str, compute: Callable[..., Any], fake: Callable[..., Any]) -> str:
    """Registers an operator, and returns its full name."""

    def without_gradients(*arguments: Any) -> Any:
        with torch.no_grad():  # A caller may exclude autograd from dispatch, and yet leave grad mode on.
            return compute(*arguments)

    name = LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
    LIBRARY.impl(name, without_gradients, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmsmith::{name}", fake, lib=LIBRARY)
    return f"gemmsmith::{name}"


def pack(name: str, text: str, a: Any, b: Any, inputs: Sequence[Any], options: Options) -> tuple[Any, ...]:
    """A call as the leading arguments of either operator."""
    kinds = ""
    lists: dict[str, list[Any]] = {"t": [], "i": [], "r": []}
    lists["g"] = lists["t"]
    for value in inputs:
        if isinstance(value, PerGroup):
            kind, value = "g", value.tensor
        elif isinstance(value, torch.Tensor):
            kind = "t"
        else:
            value = value if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) else as_number(value)
            kind = "i" if isinstance(value, (int, torch.SymInt)) else "r"
        if kind == "i" and "seed=" in text and type(value) is int and 2**63 <= value < 2**64:
            value -= 2**64  # A seed keeps its bits in a schema's signed integer.
        kinds += kind
        lists[kind].append(value)
    first_options = tuple(options)[:_FIRST_OPTION_COUNT]
    (a, *parts), scales, scaling = without_scales([a, *parts_of(b)])
    kinds += f"|{scaling}" if scaling else ""
    text = text.replace("\n", ";")  # Inductor may print an argument in a comment, which a line break would end.
    return name, text, a, parts, axis_of(b), kinds, lists["t"] + scales, lists["i"], lists["r"], *first_options


def unpack(arguments: Sequence[Any]) -> tuple[_native.Epilogue, Any, Any, tuple[Any, ...], Any, Options]:
    """The epilogue, a, b, the inputs, `dtypes` or `out`, and the options, from all the arguments of either operator."""
    name, text, a, b, axis, kinds, tensors, integers, reals, *options = arguments
    results = options.pop(_FIRST_OPTION_COUNT)
    lists: dict[str, Any] = {"t": iter(tensors), "i": iter(integers), "r": iter(reals)}
    lists["g"] = map(PerGroup, lists["t"])
    kinds, _, scaling = kinds.partition("|")
    inputs = tuple([next(lists[kind]) for kind in kinds])
    a, *b = with_scales([a, *b], lists["t"], scaling)
    return parse(text, name), a, joined(b, axis), inputs, results, Options(*options)


def unpack_dtypes(dtypes: str) -> tuple[str | None, ...]:
    return tuple([dtype or None for dtype in dtypes.split(",")])


def call(
    packed: tuple[Any, ...], count: int, out: Any, dtypes: DTypeNames, options: Options
) -> tuple[torch.Tensor, ...]:
    """Makes a call with `count` outputs through the operators. Dynamo can trace this."""
    name, later_options = packed[0], tuple(options)[_FIRST_OPTION_COUNT:]
    targets = per_output(name, "out", out, count)
    if any(isinstance(target, Quantized) for target in targets):
        raise TypeError(
            f"{name}: 'out' is a Quantized, but that output has no scales. "
            "Pass a tensor, or return gs.quantize(...) from a function under gs.fuse."
        )
    names = []
    for target, dtype in zip(targets, per_output(name, "out_dtype", dtypes, count), strict=True):
        own = dtype if target is None else str(target.dtype).removeprefix("torch.")
        if dtype not in (None, own):
            raise TypeError(f"{name}: 'out' is {own}, but 'out_dtype' asks for {dtype}. Leave 'out_dtype' out.")
        names.append(own or "")
    if all(target is not None for target in targets):
        torch.ops.gemmsmith.fused_out.default(*packed, list(targets), *later_options)
        return targets

    # An operator that writes to its arguments cannot also return a list.
    results = torch.ops.gemmsmith.fused.default(*packed, ",".join(names), *later_options)
    for target, result in zip(targets, results, strict=True):
        if target is not None and target.shape != result.shape:
            raise ValueError(f"{name}: 'out' is {target.shape}, but the result is {result.shape}. Pass that shape.")
    if options.offsets is not None and any(target is not None for target in targets):
        # A copy would overwrite the rows past the last offset, so `results` give only their shapes.
        targets = tuple(
            [torch.zeros_like(new) if old is None else old for old, new in zip(targets, results, strict=True)]
        )
        return call(packed, count, targets, None, options)
    return tuple([new if old is None else old.copy_(new) for old, new in zip(targets, results, strict=True)])


# After a graph break Dynamo compiles any function that names `torch`, and it fails on a dispatch key.
_is_key_included = torch._C._dispatch_tls_is_dispatch_key_included  # type: ignore[attr-defined,unused-ignore]
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch  # type: ignore[attr-defined,unused-ignore]
_mode_count = torch._C._len_torch_dispatch_stack


def is_traced() -> bool:
    """Whether a dispatch mode, such as a tracer's, has to see each call as an operator."""
    return bool(_is_key_included(_PRE_DISPATCH) or _mode_count())


def refuse_jit(name: str) -> None:
    if torch._C._get_tracing_state():
        raise RuntimeError(f"{name}: torch.jit.trace cannot record this call. Use torch.export.")


def launch(
    epilogue: _native.Epilogue,
    a: Any,
    b: Any,
    inputs: tuple[Any, ...],
    out: Any,
    dtypes: DTypeNames,
    options: Options,
) -> tuple[torch.Tensor, ...]:
    """Makes a call, past the dispatcher unless it is traced. Only a traced one may need a gradient."""
    refuse_jit(epilogue.name)
    if is_traced():
        packed = pack(epilogue.name, epilogue.text, a, b, inputs, options)
        return call(packed, epilogue.output_count, out, dtypes, options)
    return _compute(epilogue, a, b, inputs, out, dtypes, options)


def _compute(*call: Any) -> tuple[torch.Tensor, ...]:
    outputs = _native.run(*call)
    if outputs is None:  # Autograd has been seen to, or a caller has excluded it from dispatch.
        with torch.no_grad():
            outputs = _native.run(*call)
    assert outputs is not None
    return outputs


def _fused(*arguments: Any) -> list[torch.Tensor]:
    epilogue, a, b, inputs, dtypes, options = unpack(arguments)
    return list(_compute(epilogue, a, b, inputs, None, unpack_dtypes(dtypes), options))


def _fused_out(*arguments: Any) -> None:
    epilogue, a, b, inputs, out, options = unpack(arguments)
    _compute(epilogue, a, b, inputs, out, None, options)


def _fake_fused(*arguments: Any) -> list[torch.Tensor]:
    epilogue, a, b, inputs, given, options = unpack(arguments)
    shapes = Shapes(epilogue, a, b, inputs, options)
    dtypes = shapes.output_types(epilogue.name, unpack_dtypes(given))
    return [
        values_of(a).new_empty(shape, dtype=getattr(torch, dtype))
        if strides is None
        else values_of(a).new_empty_strided(shape, strides, dtype=getattr(torch, dtype))
        for (shape, strides), dtype in zip(shapes.output_layouts(), dtypes, strict=True)
    ]


LIBRARY.impl("fused", _fused, "CompositeExplicitAutograd")
LIBRARY.impl("fused_out", _fused_out, "CompositeExplicitAutograd")
torch.library.register_fake("gemmsmith::fused", _fake_fused, lib=LIBRARY)
torch.library.register_fake("gemmsmith::fused_out", lambda *arguments: None, lib=LIBRARY)
