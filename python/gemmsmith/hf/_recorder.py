"""Runs a module's own code on terms, in a sandbox, to prove what it computes from its linear layers."""

import json
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch.nn.modules import linear
from transformers import pytorch_utils

import gemmsmith as gs
from gemmsmith._epilogue.sandbox import Sandbox, StandIn, known
from gemmsmith.hf import _lora
from gemmsmith.hf._compressed import CompressedLinear
from gemmsmith.hf._formulas import COMPARISONS, activation_of
from gemmsmith.hf._linears import Adapter, Layer, entry_of
from gemmsmith.hf._modules import MARK
from gemmsmith.hf._schemes import Inputs
from gemmsmith.hf._terms import INPUT, OUTPUT, REPLACEMENTS, Shape, Term


def is_genuine(function: Any) -> bool:
    """Not a patch that was put in its place before this module was imported."""
    source = getattr(getattr(function, "__code__", None), "co_filename", None)
    return isinstance(function, BuiltinFunctionType) or source in (F.__file__, linear.__file__, pytorch_utils.__file__)


def is_from(function: Any, module: Any, name: str) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code.co_name == name and code.co_filename == module.__file__


def _in_one_chunk(function: Callable[..., Any], chunk_size: int, _: int, *inputs: Any) -> Any:
    return function(*inputs) if chunk_size == 0 else inputs[0]._record.refuse("it works in chunks")


_PURE = {**REPLACEMENTS, pytorch_utils.apply_chunking_to_forward: _in_one_chunk}
_LAYERS = {F.linear: "_linear", F.dropout: "_dropout", pytorch_utils.Conv1D.forward: "_conv1d"}
_KNOWN: dict[int, Any] = {id(function): own for function, own in (_PURE | _LAYERS).items() if is_genuine(function)}
_KNOWN[id(CompressedLinear.forward)] = "_compressed"
"""By the id of a function: what stands for it, or the name of that method of `Recorder`."""


_PLAIN_FORWARDS = [x for x in (torch.nn.Linear.forward,) if is_genuine(x)] + [CompressedLinear.forward]
"""Each is one product and nothing else."""


class Product(NamedTuple):
    """A call of a linear layer, as stand-ins."""

    kind: str
    """Of the weight: "plain", "transposed", or "compressed" for a layer that has `quantized()`."""
    weight: StandIn
    bias: StandIn | None
    shape: tuple[int, ...]
    """(out_features, in_features)."""
    inputs: Inputs | None = None
    adapter: Adapter | None = None
    factors: tuple[StandIn, ...] = ()
    """The adapter's A and B."""

    def layer(self) -> Layer:
        weight: Any = known(self.weight).path
        bias = None if self.bias is None else known(self.bias).path
        return self.kind, weight, bias, *entry_of(self.inputs), self.adapter


class Recorder(Sandbox):
    def __init__(self, root_count: int) -> None:
        super().__init__(root_count)
        self.steps: list[tuple[str, list[Any]]] = []
        self.layout: str | None = None
        self.has_matrices = self.is_autocast = False
        self.product_type = torch.float32
        self.first: list[Product] = []
        self.last: Product | None = None
        self.activation: tuple[str | int, int | None] | None = None
        """The source and the width of the last layer's input."""
        self.dropouts: list[tuple[float, bool]] = []
        """After the last layer: the probability of each, and whether it is in place."""
        self.output: Term | None = None
        self._adapter: tuple[Adapter, tuple[StandIn, ...]] | None = None
        """Of the LoRA layer whose base layer is being called."""

    def start(self, source: str, dtype: torch.dtype, autocast: torch.dtype | None, width: int | None = None) -> Term:
        """The code's argument: a module's input, or a matrix that is the first product."""
        self.is_autocast, self.product_type, self.has_matrices = autocast is not None, autocast or dtype, bool(width)
        return Term(self, source, dtype if source == INPUT else self.product_type, width)

    def replacement(self, function: Any, is_root: bool) -> Any:
        if id(function) in _KNOWN:
            own = _KNOWN[id(function)]
            own = getattr(self, own) if isinstance(own, str) else own
            return lambda *given, input=None, **keywords: own(*([] if input is None else [input]), *given, **keywords)
        if str(getattr(function, "__module__", "")).startswith("gemmsmith"):
            return None
        return super().replacement(function, is_root)

    def effect(self, *_: Any, **__: Any) -> None:
        self.refuse("it has a side effect")

    def is_instance(self, value: Any, kinds: Any) -> bool:
        if type(value) is Shape:
            self.refuse("it reads a tensor's shape")
        return super().is_instance(_TENSOR if type(value) is Term else value, kinds)

    def fact(self, owner: StandIn, name: str) -> Any:
        """An attribute of a tensor, which need not be a scalar."""
        value, variable, _ = known(owner)
        self.reads.depend_on(f"{variable}.{name}", getattr(value, name))
        return getattr(value, name)

    def cell(self, function: FunctionType, variable: str, name: str) -> Any:
        """A closure variable of a wrapper whose own code is known, and is not run."""
        self.reads.require(f"{variable}.__code__ is {self.reads.constant(function.__code__)}")
        index, closure = function.__code__.co_freevars.index(name), function.__closure__ or ()
        return self.read(closure[index].cell_contents, f"{variable}.__closure__[{index}].cell_contents")

    def call(self, callee: StandIn, /, *arguments: Any, **keywords: Any) -> Any:
        value, variable, path = known(callee)
        if not _lora.is_swapped(value) or len(arguments) != 1 or keywords or path is None:
            return super().call(callee, *arguments, **keywords)
        self._require_no_hooks(value, variable)
        adapter, layer = _lora.plain_adapter(value), cast(Any, callee)
        self.reads.names.update(_lora.STATE_NAMES)
        self.reads.depend_on(f"{self.reads.constant(_lora.plain_adapter)}({variable})", adapter)
        base = layer.base_layer
        if adapter is None or type(known(base).value) not in (torch.nn.Linear, CompressedLinear):
            self.refuse("it is no plain linear layer with at most one plain adapter")
        forward = type(known(base).value).forward
        self.reads.require(f"type({known(base).variable}).forward is {self.reads.constant(forward)}")
        if self.has(base, "forward") or forward not in _PLAIN_FORWARDS:
            self.refuse("its base layer's forward has been replaced")
        if adapter:
            factors = tuple(getattr(table, adapter[0]).weight for table in (layer.lora_A, layer.lora_B))
            self._adapter = (path, adapter[0], adapter[1]), factors
        try:
            return Recorder.call(self, base, *arguments)
        finally:
            self._adapter = None

    def has(self, owner: StandIn, name: str) -> bool:
        """Whether the object itself has the attribute, and not just its class."""
        value, variable, _ = known(owner)
        self.reads.names.add(name)
        self.reads.depend_on(f"{self.reads.constant(name)} in {variable}.__dict__", name in vars(value))
        return name in vars(value)

    def _adapted(self, x: Term, product: Product) -> Term:
        """`_product`, with the adapter that is due."""
        if self._adapter is None:
            return self._product(x, product)
        (adapter, factors), self._adapter = self._adapter, None
        down, up = (tuple(self.fact(factor, "shape")) for factor in factors)
        if len(down) != 2 or (down[1:], up) != (product.shape[1:], (product.shape[0], down[0])):
            self.refuse("its adapter has another shape than its weight")
        return self._product(x, product._replace(adapter=adapter, factors=factors))

    def _linear(self, x: Term, weight: Any, bias: Any = None, *, kind: str = "plain") -> Term:
        if type(weight) is not StandIn or not isinstance(known(weight).value, torch.Tensor):
            self.refuse("it computes a weight")
        shape = tuple(self.fact(weight, "shape"))
        return self._adapted(x, Product(kind, weight, bias, shape if kind == "plain" else shape[::-1]))

    def _conv1d(self, layer: Any, x: Term) -> Term:
        y = self._linear(x, layer.weight, layer.bias, kind="transposed")
        if y._width != layer.nf:
            self.refuse("it reshapes a product")
        return y

    def _compressed(self, layer: Any, x: Term) -> Term:
        inputs = None if layer.inputs is None else self.fact(layer, "inputs")
        if layer.order is not None or (inputs is not None and not self.has(layer, MARK)):
            self.refuse("it reorders a layer's input" if inputs is None else "it quantizes a layer's input")
        return self._adapted(
            x, Product("compressed", layer, layer.bias, (layer.out_features, layer.in_features), inputs)
        )

    def _product(self, x: Term, product: Product) -> Term:
        tensors = [known(tensor) for tensor in product[1:3] if tensor is not None]
        if len(product.shape) != 2 or any(tensor.path is None for tensor in tensors):
            self.refuse("a weight is no matrix among its attributes")
        if self.last or (x._source == INPUT and len(self.first) == 2):
            self.refuse("it has more than two stages")
        if x._source == INPUT:
            self.first.append(product)
            return Term(self, ("first", "second")[len(self.first) - 1], self.product_type, product.shape[0])
        if x._dtype is torch.bool or not (self.is_autocast or x._dtype is self.product_type):
            self.refuse("its activation has another type than its layers")
        self.last, self.activation = product, (x._source, x._width)
        self.output = Term(self, OUTPUT, self.product_type, product.shape[0])
        return self.output

    def _dropout(self, x: Term, p: float = 0.5, training: bool = True, inplace: bool = False) -> Term:
        if type(x) is Term and 0 <= p <= 1 and (p == 0 or not training):
            return x
        if x is not self.output:
            self.refuse("it has a dropout before its last layer")
        self.dropouts.append((float(p), bool(inplace)))
        self.output = x if inplace else Term(self, OUTPUT, x._dtype, x._width)
        return self.output

    def formula(self, result: str | int) -> tuple[str, bool]:
        """That of the term with the source `result`, and whether it is a function of (gate, up)."""
        if self.layout and len(self.first) == 2:
            self.refuse("it splits one of two products")
        arguments = ["gate", "up"] if self.layout else ["first", "second"] if len(self.first) == 2 else ["first"]

        def renumbered(source: str | int) -> list[int]:
            if isinstance(source, str) and source not in arguments:
                self.refuse("it reads the product both whole and split")
            return [arguments.index(source) if isinstance(source, str) else source + len(arguments)]

        # PyTorch gives no gradient at all, and not one of zeros, to a weight that has no part in the result.
        if self._depends_on(result) != set(arguments):
            self.refuse("a product has no part in its result")
        steps = [[name, *(renumbered(*x) if isinstance(x, list) else x for x in rest)] for name, rest in self.steps]
        text, is_gated = json.dumps([steps, renumbered(result)]), len(arguments) == 2
        activation = activation_of(text, is_gated)
        try:  # What the engine refuses, such as a clamp with no bounds, shows here and not in a call.
            gs.fuse(lambda acc: gs.vjp(activation, *[acc] * len(arguments))[1](acc)).text()
        except (TypeError, ValueError) as error:
            self.refuse(str(error))
        return text, is_gated

    def _depends_on(self, result: str | int) -> set[str]:
        """The products to which a gradient of the term with that source would flow."""
        found: list[set[str]] = []

        def sources(source: str | int) -> set[str]:
            return {source} if isinstance(source, str) else found[source]

        for name, operands in self.steps:
            read = [] if name in COMPARISONS else [sources(x[0]) for x in operands if isinstance(x, list)]
            found.append(set().union(*read))
        return sources(result)


_TENSOR = torch.empty(0, device="cpu")
