"""A model's rotary embedding runs as `rope_tables` in each call in which that is provably what it computes."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NoReturn

import torch
from torch.utils import _contextlib
from transformers.utils import generic

from gemmsmith import _dispatch
from gemmsmith._epilogue.sandbox import Sandbox, StandIn, known, sandbox_of
from gemmsmith._epilogue.watched import Watched
from gemmsmith.hf import _linears, _modules
from gemmsmith.hf._recorder import Recorder, is_from, is_genuine
from gemmsmith.torch._ops import modes
from gemmsmith.torch._ops.operators import NAMES

_BATCH = object()
"""The size of the positions' first axis."""
_PRODUCTS = {("bl1", "f"): "blf", ("bl1", "11f"): "blf"}
_MATRIX_PRODUCTS = {("bf1", "b1l"): "bfl"}
"""By the axes of two terms: those of their product, where each of its elements is one angle."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Term:
    """A tensor with no values. The code can do nothing with it that is not listed here."""

    _run: "_Run"
    _kind: str
    """One of: states, positions, frequencies, angles, cos, sin."""
    _axes: str
    """A letter for each: b and l are those of the positions, f that of the frequencies, and F is f twice."""
    dtype: torch.dtype
    device: torch.device
    _path: tuple[str, ...] = ()
    """Of the frequencies."""
    _scale: float | None = None

    def _refuse(self, *_: Any) -> NoReturn:
        self._run.refuse("it computes something else than RoPE's tables")

    __getattr__ = __bool__ = __eq__ = __ne__ = __iter__ = __repr__ = __format__ = __imul__ = _refuse

    def _only_if(self, is_right: bool, **changes: Any) -> "_Term":
        return dataclasses.replace(self, **changes) if is_right else self._refuse()

    @property
    def shape(self) -> Any:
        return self._only_if(self._axes == "bl")._run.shape

    def to(self, *given: Any, **keywords: Any) -> "_Term":
        values, is_table = [*given, *keywords.values()], self._kind in ("cos", "sin")
        (dtype,) = [x for x in values if type(x) is torch.dtype] or [self.dtype]
        is_exact = dtype in (self.dtype, torch.float32) and (not is_table or dtype is self.dtype)
        is_first_rounding = is_table and self.dtype is torch.float32 and dtype in modes.FLOATS
        stays = all(type(x) is torch.dtype or (type(x) is torch.device and x == self.device) for x in values)
        return self._only_if(stays and (is_exact or is_first_rounding), dtype=dtype)

    def float(self) -> "_Term":
        return self.to(torch.float32)

    def __getitem__(self, index: Any) -> "_Term":
        if index == (..., None):
            return dataclasses.replace(self, _axes=self._axes + "1")
        rest = iter(self._axes)
        axes = "".join("1" if x is None else next(rest) for x in index)
        return self._only_if(all(x in (None, slice(None)) for x in index), _axes=axes + "".join(rest))

    def expand(self, *sizes: Any) -> "_Term":
        return self._only_if(self._axes == "1f1" and sizes == (_BATCH, -1, 1), _axes="bf1")

    def transpose(self, *axes: int) -> "_Term":
        return self._only_if(self._axes == "bfl" and sorted(axis % 3 for axis in axes) == [1, 2], _axes="blf")

    def _angles(self, other: Any, axes: str | None) -> "_Term":
        are_floats = self.dtype is other.dtype is torch.float32
        are_factors = {self._kind, other._kind} == {"positions", "frequencies"}
        path = self._path or other._path
        return self._only_if(are_floats and are_factors and bool(axes), _kind="angles", _axes=axes, _path=path)

    def __matmul__(self, other: Any) -> "_Term":
        return self._angles(other, None if self._run.is_autocast else _MATRIX_PRODUCTS.get((self._axes, other._axes)))

    def __mul__(self, other: Any) -> "_Term":
        if type(other) is _Term:
            return self._angles(other, _PRODUCTS.get((self._axes, other._axes)))
        is_unscaled = self._kind in ("cos", "sin") and self._scale is None and self.dtype is torch.float32
        return self._only_if(is_unscaled and type(other) in (int, float), _scale=float(other))

    def cos(self) -> "_Term":
        return self._only_if(self._kind == "angles", _kind="cos")

    def sin(self) -> "_Term":
        return self._only_if(self._kind == "angles", _kind="sin")


def _joined(terms: Any, dim: int = 0) -> _Term:
    first, second = terms
    return first._only_if(first is second and first._axes == "blf" and dim in (-1, 2), _axes="blF")  # type: ignore[no-any-return]


class _Shape:
    def __getitem__(self, axis: int) -> object:
        return {0: _BATCH}[axis]


class _Run(Recorder):
    shape = _Shape()

    def replacement(self, function: Any, is_root: bool) -> Any:
        if function is torch.cat and is_genuine(function):
            return _joined
        if is_from(function, generic, "maybe_autocast"):
            return self._without_autocast
        return Sandbox.replacement(self, function, is_root)

    @contextlib.contextmanager
    def _without_autocast(self, device_type: str, *, enabled: bool) -> Iterator[None]:
        if enabled or device_type != self.device.type:
            self.refuse("it turns autocast on")
        before, self.is_autocast = self.is_autocast, False
        yield
        self.is_autocast = before

    def is_instance(self, value: Any, kinds: Any) -> bool:
        return super().is_instance(value._refuse() if type(value) is _Term else value, kinds)

    def attribute(self, owner: StandIn, name: str) -> Any:
        found = super().attribute(owner, name)
        if type(found) is not StandIn or not isinstance(known(found).value, torch.Tensor):
            return found
        tensor, _, path = known(found)
        dtype, device, axes, _ = (self.fact(found, name) for name in ("dtype", "device", "ndim", "layout"))
        if (
            self.fact(found, "requires_grad")
            or not (path and modes.is_plain(tensor))
            or (device, axes) != (self.device, 1)
        ):
            self.refuse("it reads a tensor that is no constant vector beside its input")
        return _Term(self, "frequencies", "f", dtype, device, path)

    def call(self, callee: StandIn, /, *arguments: Any, **keywords: Any) -> Any:
        value, variable, _ = known(callee)
        if type(value) is FunctionType and is_from(value, _contextlib, "decorate_context"):
            context = self.cell(value, variable, "ctx_factory")
            owner = self.read(known(context).value.__self__, f"{known(context).variable}.__self__")
            if type(known(owner).value) is torch.no_grad:  # No term has a gradient.
                return self.cell(value, variable, "func")(*arguments, **keywords)
        return super().call(callee, *arguments, **keywords)

    def begin(self, device: torch.device, is_autocast: bool) -> None:
        self.device, self.is_autocast = device, is_autocast


def _prove(
    module: Any, forward: Any, names: tuple[str, ...], dtype: Any, device: Any, is_autocast: bool, *others: Any
) -> tuple[str, tuple[str, ...], float | None] | None:
    """Takes stand-ins, and the `names` of the last arguments. Gives the recipe, the frequencies' path and the scale."""
    run = sandbox_of(module)
    assert isinstance(run, _Run)
    run.begin(device, is_autocast)
    given = _Term(run, "states", "", dtype, device), _Term(run, "positions", "bl", torch.int64, device), *others
    count = len(given) - len(names)
    tables = forward(module, *given[:count], **dict(zip(names, given[count:], strict=True)))
    if type(tables) is not tuple or [type(x) is _Term and x._kind for x in tables] != ["cos", "sin"]:
        return None
    (axes, dtype, path, scale), *different = {(x._axes, x.dtype, x._path, x._scale) for x in tables}
    text = f"rope_tables version=1 half_tables={axes == 'blf':d} out_dtype={NAMES[dtype]}"
    return (text, path, scale) if axes in ("blf", "blF") and not different else None


@functools.cache
def _proofs(kind: type, count: int) -> Watched[Any]:
    return Watched(_Run)


def _frequencies(module: Any) -> list[str]:
    """The names of those buffers. Each starts with the type of layer that it is for, if the model has several."""
    names = [name for name, buffer in module._buffers.items() if buffer is not None]
    return [name for name in names if name.endswith("inv_freq") and "original" not in name]


def is_candidate(module: torch.nn.Module) -> bool:
    return bool(_frequencies(module))


def _proof(module: Any, x: Any, positions: Any, others: tuple[Any, ...] = (), names: tuple[str, ...] = ()) -> Any:
    if torch.compiler.is_compiling() or not _modules.is_served(x) or type(positions) is not torch.Tensor:
        return None
    if (positions.dtype, positions.ndim, positions.device) != (torch.int64, 2, x.device):
        return None
    kind, is_autocast = _modules.own_class(module), modes.autocast_type(x.device) is not None
    return _proofs(kind, len(others)).get(_prove, module, kind.forward, names, x.dtype, x.device, is_autocast, *others)


def obstacle(module: Any) -> str | None:
    """Why a call as a model makes it is not fused, if it is not."""
    names = _frequencies(module)
    x = torch.empty(1, 1, device=module._buffers[names[0]].device)
    layer_types = [(kind,) if (kind := name.removesuffix("inv_freq").rstrip("_")) else () for name in names]
    is_fused = all(_proof(module, x, x.long(), others) for others in layer_types)
    return None if is_fused else "its tables are not those of RoPE by halves, with constant frequencies"


def forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
    given = *arguments, *keywords.values()
    found = len(given) > 1 and _proof(module, given[0], given[1], given[2:], tuple(keywords))
    if not found:
        return _modules.own_class(module).forward(module, *arguments, **keywords)
    text, path, scale = found
    return _dispatch.call(str, (text,), (given[1], _linears.at(module, path), scale))
