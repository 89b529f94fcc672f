"""The operators that stand for a call in PyTorch's graphs: one for each kind of recipe, and `into` for one with `out`.

They carry the recipe as text, so a graph from a cache on disk means the same in any process. Their results' sizes come
from the engine's extents, and so may be symbolic. Dynamo can trace `pack` and `call`.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from gemmsmith import _native
from gemmsmith._dtypes import STORED_DTYPES
from gemmsmith._frameworks import as_number

DTYPES = {name: getattr(torch, name) for name in STORED_DTYPES}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
LIBRARY: Any = torch.library.Library("gemmsmith", "FRAGMENT")  # type: ignore[no-untyped-call]

# `kinds` says where each leaf is: nowhere ("-"), in `tensors` ("t"), `integers` ("i") or `reals` ("r"), or for a tensor
# that is not read, as in "bfloat16:2", in two of the `integers`. After a "|" come the tensors that gradients add to.
# `results` has a 1 for each result that the operator gives or `out` holds. If it is empty, that is all of them.
CALL = "str recipe, str forms, str kinds, Tensor[] tensors, SymInt[] integers, float[] reals, str results"
_UNKNOWN_SIZE = 256
"""Stands for a size that depends on data."""
listeners: list[Callable[[tuple[Any, ...]], None]] = []
"""They hear of each call that is described."""


def name_of(kind: str) -> str:
    return "fused" if kind in ("product", "matmul") else kind


def type_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


@functools.lru_cache(maxsize=4096)
def recipe_in(text: str) -> _native.Recipe:
    return _native.Recipe(text.encode())


def pack(text: str, leaves: Sequence[Any], sinks: Sequence[Any] = ()) -> tuple[str, list[Any], list[Any], list[Any]]:
    kinds = []
    tensors: list[Any] = []
    integers: list[Any] = []
    reals: list[Any] = []
    for leaf in (*leaves, "|", *sinks) if sinks else leaves:
        if leaf is None or isinstance(leaf, str):
            kinds.append(leaf or "-")
        elif isinstance(leaf, torch.Tensor):
            kinds.append("t")
            tensors.append(leaf)
        elif isinstance(leaf, tuple):
            kinds.append(f"{leaf[1]}:{len(leaf[0])}")
            integers.extend(leaf[0])
        else:
            number = leaf if isinstance(leaf, (int, float, torch.SymInt, torch.SymFloat)) else as_number(leaf)
            if type(number) is int and "seed=" in text and 2**63 <= number < 2**64:
                number -= 2**64  # A seed keeps its bits in a schema's signed integer.
            is_integer = isinstance(number, (int, torch.SymInt))
            kinds.append("i" if is_integer else "r")
            (integers if is_integer else reals).append(number)
    return ",".join(kinds), tensors, integers, reals


def unpack(kinds: str, tensors: Sequence[Any], integers: Sequence[Any], reals: Sequence[Any]) -> tuple[Any, Any]:
    """The leaves and the sinks."""
    lists = {"-": itertools.repeat(None), "t": iter(tensors), "i": iter(integers), "r": iter(reals)}

    def leaf(kind: str) -> Any:
        dtype, _, rank = kind.partition(":")
        return ([next(lists["i"]) for _ in range(int(rank))], dtype) if rank else next(lists[kind])

    leaves, _, sinks = kinds.partition(",|,")
    return [*map(leaf, leaves.split(","))], [*map(leaf, sinks.split(","))] if sinks else ()


def _example(size: Any) -> Any:
    """The value in the call that is being traced. It adds no guard."""
    if not isinstance(size, torch.SymInt | torch.SymFloat):
        return size
    if isinstance(size, torch.SymFloat) or size.node.has_hint():
        return 1.0 if isinstance(size, torch.SymFloat) else size.node.hint
    known = size.node.shape_env.backed_var_to_val
    return int(size.node.expr.xreplace({x: known.get(x, _UNKNOWN_SIZE) for x in size.node.expr.free_symbols}))


def _sketch(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        start = leaf.storage_offset() * leaf.itemsize % 16 if type(leaf) is torch.Tensor and leaf.is_meta else 0
        return (*map(_example, leaf.shape),), type_name(leaf), (*map(_example, leaf.stride()),), start
    return ((*map(_example, leaf[0]),), leaf[1]) if isinstance(leaf, tuple) else _example(leaf)


def describe(recipe: _native.Recipe, forms: str, leaves: Sequence[Any], out: Any = None) -> _native.Work:
    """For tensors of any kind. It refuses what the call would."""
    tensors = [x for x in (*leaves, *(out or ())) if isinstance(x, torch.Tensor)]
    devices = dict.fromkeys(str(x.device) for x in tensors if x.dim() or x.device.type != "cpu")
    if len(devices) > 1:
        raise ValueError(f"{recipe.name}: the tensors are on {' and '.join(devices)}, but must be on one device.")
    sketches = tuple(map(_sketch, leaves)), out and tuple(map(_sketch, out))
    for listener in listeners:
        listener((recipe.text, forms, *sketches))
    return _native.describe(recipe, forms, *sketches)


def chosen(values: Sequence[Any], results: str) -> list[Any]:
    return [x for x, mark in zip(values, results, strict=True) if mark == "1"] if results else list(values)


def _placed(out: Sequence[Any], results: str) -> list[Any]:
    given = iter(out)
    return [next(given) if mark == "1" else None for mark in results]


def call(kind: str, text: str, forms: str, packed: tuple[Any, ...], out: Any, results: str = "") -> list[Any]:
    """The results that `results` marks."""
    if out is None or all(x is None for x in out):
        return getattr(torch.ops.gemmsmith, name_of(kind)).default(text, forms, *packed, results)  # type: ignore[no-any-return]
    # An operator that writes to its arguments cannot also return a list, so it gets memory for every result.
    results = results or "1" * len(out)
    missing = "".join(["1" if mark == "1" and x is None else "0" for x, mark in zip(out, results, strict=True)])
    new = iter(torch.ops.gemmsmith.empty.default(text, forms, *packed, missing) if "1" in missing else ())
    targets = [next(new) if x is None else x for x in chosen(out, results)]
    torch.ops.gemmsmith.into.default(text, forms, *packed, results, targets)
    return targets


def launched(
    run: Callable[[str], Sequence[Any]], recipe: _native.Recipe, forms: str, leaves: Sequence[Any], out: Any = None
) -> tuple[_native.Work, tuple[Any, ...]]:
    """As `_native.launch`, by an operator that `run` calls for the results that need computing."""
    work = describe(recipe, forms, leaves, out)
    results = work.results
    found = iter(run("".join("0" if x is None or x.leaf is not None else "1" for x in results)))
    return work, tuple([x and (next(found) if x.leaf is None else leaves[x.leaf]) for x in results])


def compute(text: str, forms: str, kinds: str, tensors: Any, integers: Any, reals: Any, results: str) -> list[Any]:
    leaves, _ = unpack(kinds, tensors, integers, reals)
    found = chosen(_native.launch(recipe_in(text), forms, leaves, None)[1], results)
    # A gradient may be a cotangent as it stands for these sizes, though it was not for those of the trace.
    return [x.clone() if any(x is leaf for leaf in tensors) else x for x in found] if results else found


def _compute_into(text: str, forms: str, *others: Any) -> None:
    _native.launch(recipe_in(text), forms, unpack(*others[:4])[0], _placed(others[5], others[4]))


def fake(text: str, forms: str, kinds: str, tensors: Any, integers: Any, reals: Any, results: str) -> list[Any]:
    leaves, _ = unpack(kinds, tensors, integers, reals)
    shapes = [x.shape if isinstance(x, torch.Tensor) else x[0] if isinstance(x, tuple) else () for x in leaves]
    device = next((x for x in tensors if x.dim()), tensors[0]).device

    def empty(result: _native.Result) -> torch.Tensor:
        shape = result.shape_for(shapes)
        order = list(range(len(shape)))
        if result.is_column_major:
            order[-2:] = order[-1], order[-2]
        return torch.empty_permuted(shape, order, dtype=DTYPES[result.dtype], device=device)

    return [empty(result) for result in chosen(describe(recipe_in(text), forms, leaves).results, results)]


def _work_of(text: str, forms: str, *others: Any) -> _native.Work:
    out = _placed(others[5], others[4]) if len(others) > 5 else None
    return describe(recipe_in(text), forms, unpack(*others[:4])[0], out)


def _check_into(*arguments: Any) -> None:
    _work_of(*arguments)


def define(schema: str, function: Callable[..., Any], fake_function: Callable[..., Any], *tags: torch.Tag) -> Any:
    """Registers an operator."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmsmith::{name}", fake_function, lib=LIBRARY)
    return getattr(torch.ops.gemmsmith, name).default


def count_flops(operator: Any, work_of: Callable[..., _native.Work] = _work_of) -> None:
    formula = register_flop_formula(operator.overloadpacket, get_raw=True)
    formula(lambda *arguments, out_val=None: int(work_of(*arguments).flops))


# Unless it prunes, `sparse24` waits for its check of the values, so a CUDA graph cannot hold it.
FUNCTIONAL = [
    define(f"{name}({CALL}) -> Tensor[]", compute, fake, *[torch.Tag.cudagraph_unsafe] * (name == "sparse24"))
    for name in dict.fromkeys(map(name_of, _native.Recipe.kinds()))
]
INTO = define(f"into({CALL}, Tensor(a!)[] out) -> ()", _compute_into, _check_into)
LIBRARY.impl(LIBRARY.define(f"empty({CALL}) -> Tensor[]"), fake, "CompositeImplicitAutograd")
for _operator in *FUNCTIONAL, INTO:
    count_flops(_operator)
