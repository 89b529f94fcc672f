"""Stand-ins for the tensors of routers and blocks of experts. Each holds the tree of the steps that made it.

A tree is a tuple of a step's name and its operands. Steps that have several spellings get one tree, with axes counted
from 0. A cast between float types only rounds, so it is in no tree.
"""

import functools
from typing import Any, NoReturn, TypeAlias

import torch
import torch.nn.functional as F

from gemmsmith._epilogue.sandbox import Sandbox, StandIn, known
from gemmsmith.hf._recorder import Recorder, is_genuine
from gemmsmith.torch._ops import modes

Tree: TypeAlias = tuple[Any, ...]
INPUT: Tree = ("input",)


def tree_of(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(tree_of, value))
    if not isinstance(value, Node) and type(value) not in (int, float, bool, type(None)):
        raise TypeError("It is no operand of a tree.")
    return value._tree if isinstance(value, Node) else value


class Node:
    """The code can do nothing with it that is not listed here."""

    def __init__(self, run: "TreeRun", tree: Tree, dtype: torch.dtype, ndim: int, is_shared: bool = False) -> None:
        """If it `is_shared`, a write to it would change another tensor."""
        vars(self).update(_run=run, _tree=tree, dtype=dtype, ndim=ndim, _is_shared=is_shared)

    def _refuse(self, *_: Any) -> NoReturn:
        raise vars(self)["_run"].refuse("it takes a step that no known routing has")

    __bool__ = __eq__ = __ne__ = __iter__ = __repr__ = __format__ = __setattr__ = _refuse

    def __getattr__(self, name: str) -> Any:
        self._refuse()

    def _step(self, name: str, *operands: Any, dtype: Any = None, ndim: int | None = None) -> "Node":
        tree = name, self._tree, *tree_of(operands)
        return Node(self._run, tree, dtype or self.dtype, self.ndim if ndim is None else ndim)

    def _viewed(self, name: str, operand: Any, ndim: int) -> "Node":
        view = self._step(name, operand, ndim=ndim)
        vars(view)["_is_shared"] = vars(self)["_is_shared"] = True
        return view

    def _become(self, other: "Node") -> "Node":
        vars(self)["_tree"] = self._refuse() if self._is_shared else other._tree
        return self

    def _axis(self, dim: int) -> int:
        return range(self.ndim)[dim]

    def _summed_type(self, dtype: Any) -> Any:
        """Whether autocast widens a sum depends on the device."""
        return dtype or (self._refuse() if self._run.is_autocast and self.dtype is not torch.float32 else self.dtype)

    @property
    def shape(self) -> tuple["Node", ...]:
        return tuple(self._step("size", axis, dtype=torch.int64, ndim=0) for axis in range(self.ndim))

    def to(self, dtype: torch.dtype) -> "Node":
        if dtype is self.dtype:
            return self
        is_rounding = dtype in modes.FLOATS and self.dtype in modes.FLOATS
        return Node(self._run, self._tree, dtype, self.ndim) if is_rounding else self._refuse()

    def view(self, *sizes: Any) -> "Node":
        return self._viewed("view", sizes, len(sizes))

    def expand(self, *sizes: Any) -> "Node":
        return self._viewed("expand", sizes, len(sizes))

    def unsqueeze(self, dim: int) -> "Node":
        return self._viewed("unsqueeze", range(self.ndim + 1)[dim], self.ndim + 1)

    def transpose(self, first: int, second: int) -> "Node":
        return self._viewed("transpose", tuple(sorted(map(self._axis, (first, second)))), self.ndim)

    def repeat(self, *counts: Any) -> "Node":
        return self._step("repeat", counts)

    def softmax(self, dim: int, dtype: torch.dtype | None = None) -> "Node":
        return self.to(self._summed_type(dtype))._step("softmax", self._axis(dim))

    def sigmoid(self) -> "Node":
        return self._step("sigmoid")

    def sum(self, dim: int, keepdim: bool = False) -> "Node":
        return self._step("sum", self._axis(dim), keepdim, ndim=self.ndim - (not keepdim))

    def topk(self, k: int, dim: int = -1, *, sorted: bool = True) -> tuple["Node", "Node"]:
        return self._step("top", k, self._axis(dim)), self._step("which", k, self._axis(dim), dtype=torch.int64)

    def gather(self, dim: int, index: "Node") -> "Node":
        return self._step("gather", self._axis(dim), index)

    def scatter_(self, dim: int, index: "Node", source: Any) -> "Node":
        return self._become(self._step("scatter", self._axis(dim), index, source))

    def masked_fill(self, mask: "Node", value: Any) -> "Node":
        return self._step("masked_fill", mask, value)

    def __invert__(self) -> "Node":
        return self._step("not")

    def _arithmetic(self, name: str, other: Any, in_place: bool = False) -> "Node":
        if in_place or not isinstance(other, Node):
            result = self._step(name, other)
            return self._become(result) if in_place else result
        if other._tree[0] == "sum":
            other._summed_type(None)
        return self._step(name, other, dtype=torch.promote_types(self.dtype, other.dtype))

    __add__, __mul__, __truediv__ = (
        functools.partialmethod(_arithmetic, "add"),
        functools.partialmethod(_arithmetic, "mul"),
        functools.partialmethod(_arithmetic, "div"),
    )
    __iadd__ = add_ = functools.partialmethod(_arithmetic, "add", in_place=True)
    __imul__ = functools.partialmethod(_arithmetic, "mul", in_place=True)
    __itruediv__ = functools.partialmethod(_arithmetic, "div", in_place=True)
    reshape, type = view, to
    float = functools.partialmethod(to, torch.float32)
    bool = functools.partialmethod(_step, "bool", dtype=torch.bool)


def _filled(like: Node, value: Any = 0) -> Node:
    return like._step("full", value)


def _linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    run: TreeRun = x._run
    if not run.is_autocast and any(y is not None and y.dtype is not x.dtype for y in (weight, bias)):
        x._refuse()
    run.product_type = run.autocast or x.dtype
    return x._step("linear", weight, bias, dtype=run.product_type)


_FUNCTIONS: dict[Any, Any] = {F.softmax: Node.softmax, torch.softmax: Node.softmax, torch.topk: Node.topk}
_FUNCTIONS |= {F.sigmoid: Node.sigmoid, torch.sigmoid: Node.sigmoid, torch.zeros_like: _filled}
_FUNCTIONS |= {torch.full_like: _filled, F.linear: _linear}
_KNOWN = {id(function): own for function, own in _FUNCTIONS.items() if is_genuine(function)}


class TreeRun(Recorder):
    """The module's tensors are trees too: ("tensor", path, shape)."""

    def begin(self, dtype: torch.dtype, autocast: torch.dtype | None, device: torch.device, ndim: int) -> Node:
        """Gives the input."""
        self.autocast, self.is_autocast, self.device = autocast, autocast is not None, device
        self._input_type = dtype
        return Node(self, INPUT, dtype, ndim, is_shared=True)

    def require_uncast(self, x: Node) -> None:
        """A module that is called as it is gets the input's type."""
        if x.dtype is not self._input_type:
            self.refuse("it casts a module's input")

    def replacement(self, function: Any, is_root: bool) -> Any:
        own, of_terms = _KNOWN.get(id(function)), super().replacement(function, is_root)
        if own is None:
            return of_terms
        return lambda x, *others, **keywords: (own if isinstance(x, Node) else of_terms)(x, *others, **keywords)

    def is_instance(self, value: Any, kinds: Any) -> bool:
        return super().is_instance(value._refuse() if isinstance(value, Node) else value, kinds)

    def attribute(self, owner: StandIn, name: str) -> Any:
        found = Sandbox.attribute(self, owner, name)
        if type(found) is not StandIn or not isinstance(known(found).value, torch.Tensor):
            return found
        tensor, _, path = known(found)
        dtype, device, shape, _ = (self.fact(found, name) for name in ("dtype", "device", "shape", "layout"))
        if not (path and modes.is_plain(tensor)) or device != self.device or dtype not in modes.FLOATS:
            self.refuse("it reads a tensor that is not plain floats beside its input")
        return Node(self, ("tensor", path, tuple(shape)), dtype, len(shape), is_shared=True)


def first_step(name: str, tree: Any) -> Tree:
    """The first step of that name from the outside in, or ()."""
    if type(tree) is not tuple:
        return ()
    return tree if tree[:1] == (name,) else next(filter(None, (first_step(name, x) for x in tree)), ())


def is_rows(tree: Tree, width: int, ndim: int) -> bool:
    """Whether it is an input of `ndim` axes as a matrix."""
    views = [("view", INPUT, (-1, columns)) for columns in (width, ("size", INPUT, ndim - 1))]
    return tree in views or (tree == INPUT and ndim == 2)
