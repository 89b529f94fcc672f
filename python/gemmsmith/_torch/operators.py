"""The operators that stand for a call in PyTorch's graphs.

They carry the epilogue as text, so a graph from a cache on disk means the same in any process.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from gemmsmith import _native
from gemmsmith._frameworks import as_number
from gemmsmith._torch.arguments import DTypeNames, Settings, axis_of, joined, parts_of
from gemmsmith._torch.shapes import Shapes, per_output

# `kinds` has a letter for each input of the epilogue, which names the list that it comes from.
_CALL = (
    "str name, str epilogue, Tensor a, Tensor[] b, int axis, str kinds, Tensor[] tensors, SymInt[] integers, "
    "float[] reals, str precision, int? max_sms, str? config"
)
LIBRARY: Any = torch.library.Library("gemmsmith", "FRAGMENT")  # type: ignore[no-untyped-call]
LIBRARY.define(f"fused({_CALL}, str dtypes) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
LIBRARY.define(f"fused_out({_CALL}, Tensor(a!)[] out) -> ()", tags=torch.Tag.pt2_compliant_tag)


@functools.lru_cache(maxsize=1024)
def parse(text: str, name: str) -> _native.Epilogue:
    return _native.Epilogue.parse(text.encode(), name)


def pack(name: str, text: str, a: Any, b: Any, inputs: Sequence[Any], settings: Settings) -> tuple[Any, ...]:
    """A call as the leading arguments of either operator."""
    kinds = ""
    lists: dict[str, list[Any]] = {"t": [], "i": [], "r": []}
    for value in inputs:
        if isinstance(value, torch.Tensor):
            kind = "t"
        else:
            value = value if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) else as_number(value)
            kind = "i" if isinstance(value, (int, torch.SymInt)) else "r"
        if kind == "i" and "seed=" in text and type(value) is int and 2**63 <= value < 2**64:
            value -= 2**64  # A seed keeps its bits in a schema's signed integer.
        kinds += kind
        lists[kind].append(value)
    return name, text, a, list(parts_of(b)), axis_of(b), kinds, lists["t"], lists["i"], lists["r"], *settings


def unpack(arguments: Sequence[Any]) -> tuple[_native.Epilogue, Any, Any, tuple[Any, ...], Settings]:
    name, text, a, b, axis, kinds, tensors, integers, reals, *settings = arguments
    lists = {"t": iter(tensors), "i": iter(integers), "r": iter(reals)}
    return parse(text, name), a, joined(b, axis), tuple([next(lists[kind]) for kind in kinds]), Settings(*settings)


def unpack_dtypes(dtypes: str) -> tuple[str | None, ...]:
    return tuple([dtype or None for dtype in dtypes.split(",")])


def call(packed: tuple[Any, ...], count: int, out: Any, dtypes: DTypeNames) -> tuple[torch.Tensor, ...]:
    """Makes a call with `count` outputs through the operators. Dynamo can trace this."""
    name = packed[0]
    targets = per_output(name, "out", out, count)
    names = []
    for target, dtype in zip(targets, per_output(name, "out_dtype", dtypes, count), strict=True):
        own = dtype if target is None else str(target.dtype).removeprefix("torch.")
        if dtype not in (None, own):
            raise TypeError(f"{name}: 'out' is {own}, but 'out_dtype' asks for {dtype}. Leave 'out_dtype' out.")
        names.append(own or "")
    if all(target is not None for target in targets):
        torch.ops.gemmsmith.fused_out.default(*packed, list(targets))
        return targets

    # An operator that writes to its arguments cannot also return a list.
    results = torch.ops.gemmsmith.fused.default(*packed, ",".join(names))
    for target, result in zip(targets, results, strict=True):
        if target is not None and target.shape != result.shape:
            raise ValueError(f"{name}: 'out' is {target.shape}, but the result is {result.shape}. Pass that shape.")
    return tuple([new if old is None else old.copy_(new) for old, new in zip(targets, results, strict=True)])


def is_traced() -> bool:
    """Whether a dispatch mode, such as a tracer's, has to see each call as an operator."""
    before_dispatch = torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)  # type: ignore[attr-defined,unused-ignore]
    return before_dispatch or torch._C._len_torch_dispatch_stack() > 0


def launch(
    epilogue: _native.Epilogue,
    a: Any,
    b: Any,
    inputs: tuple[Any, ...],
    out: Any,
    dtypes: DTypeNames,
    settings: Settings,
) -> tuple[torch.Tensor, ...]:
    """Makes a call, past the dispatcher unless it is traced. Only a traced one may need a gradient."""
    if is_traced():
        return call(pack(epilogue.name, epilogue.text, a, b, inputs, settings), epilogue.output_count, out, dtypes)
    outputs = _native.run(epilogue, a, b, inputs, out, dtypes, *settings)
    assert outputs is not None
    return outputs


def _compute(arguments: Sequence[Any], out: Any, dtypes: DTypeNames) -> Any:
    epilogue, a, b, inputs, settings = unpack(arguments)
    outputs = _native.run(epilogue, a, b, inputs, out, dtypes, *settings)
    if outputs is None:  # A caller may exclude autograd from dispatch, and yet leave grad mode on.
        with torch.no_grad():
            return _compute(arguments, out, dtypes)
    return outputs


def _fused(*arguments: Any) -> list[torch.Tensor]:
    return list(_compute(arguments[:-1], None, unpack_dtypes(arguments[-1])))


def _fused_out(*arguments: Any) -> None:
    _compute(arguments[:-1], arguments[-1], None)


def _fake_fused(*arguments: Any) -> list[torch.Tensor]:
    epilogue, a, b, inputs, _ = unpack(arguments[:-1])
    shapes = Shapes(epilogue, a, b, inputs)
    dtypes = shapes.output_types(epilogue.name, unpack_dtypes(arguments[-1]))
    return [
        a.new_empty(shape, dtype=getattr(torch, dtype))
        for shape, dtype in zip(shapes.output_shapes(), dtypes, strict=True)
    ]


LIBRARY.impl("fused", _fused, "CompositeExplicitAutograd")
LIBRARY.impl("fused_out", _fused_out, "CompositeExplicitAutograd")
torch.library.register_fake("gemmsmith::fused", _fake_fused, lib=LIBRARY)
torch.library.register_fake("gemmsmith::fused_out", lambda *arguments: None, lib=LIBRARY)
