"""Modules whose weights stay as narrow as their checkpoint has them. The weights are frozen, and pass gradients on."""

import types
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch

import gemmsmith as gs
from gemmsmith._operands.quantized import assembled
from gemmsmith._operands.storage import needs_gradient
from gemmsmith.hf._modules import options_of
from gemmsmith.hf._schemes import Inputs, Scheme
from gemmsmith.hf._weight import Compressed
from gemmsmith.torch._ops.calls import autocast

_NOT_A_TENSOR = (
    "gemmsmith keeps this layer's weight compressed, but the model reads it without calling the layer. "
    "Load the checkpoint with transformers' from_pretrained."
)
_SHIFTED = gs.fuse("cast(acc + x / scale + zero_point, int8)")


class CompressedStack(torch.nn.ModuleList):
    """One projection of all the experts. Gate and up stay two parts if they come so, as each has its own blocks."""

    def __init__(self, scheme: Scheme, parts: int, weight: torch.Tensor) -> None:
        super().__init__(Compressed(scheme, weight.numel() // parts) for _ in range(parts))
        self.activation_format = scheme.inputs and scheme.format
        self.like = torch.empty(0, dtype=weight.dtype, device="cpu")

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self.like = fn(self.like)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def parts(self) -> list[Compressed]:
        return cast(list[Compressed], list(self))

    @property
    def is_reordered(self) -> bool:
        return any(part.order is not None for part in self)

    def operand(self) -> Any:
        """As (E, K, N). If it `is_reordered`, each part's K is in that part's order."""
        parts = [part.quantized().mT for part in self.parts()]
        return parts[0] if len(parts) == 1 else gs.concat((parts[0], parts[1]), axis=-1)


def stacks_of(experts: torch.nn.Module) -> dict[str, CompressedStack]:
    return {name: x for name, x in experts.named_children() if isinstance(x, CompressedStack)}


def agree_on_inputs(experts: torch.nn.Module) -> None:
    """An expert layer multiplies in 8 bits throughout, or not at all."""
    stacks = list(stacks_of(experts).values())
    if len(stacks) < 2 or stacks[0].activation_format != stacks[1].activation_format:
        for stack in stacks:
            stack.activation_format = None


def expand_stack(experts: Any, name: str) -> None:
    """Puts a frozen parameter of the real values in the place of a compressed projection."""
    stack = experts._modules.pop(name)
    weight = torch.cat([part.real(stack.like.dtype) for part in stack], 1)
    weight = weight.mT if experts.is_transposed else weight
    experts._parameters[name] = torch.nn.Parameter(weight.contiguous(), requires_grad=False)
    agree_on_inputs(experts)


class _Described:
    """What a model's code may ask of a layer's `weight`. Computing with it is an error, as it would miss the scales."""

    _is_hf_initialized = True
    requires_grad = False

    def __init__(self, layer: "CompressedLinear") -> None:
        self.shape = torch.Size((layer.out_features, layer.in_features))
        self.dtype, self.device = layer.like.dtype, layer.storage.device
        self._layer = layer

    @property
    def data(self) -> torch.Tensor:
        """Whoever asks for it may write to it, as merging an adapter does, so the layer has to hold it from now on."""
        if isinstance(self._layer, CompressedLinear):
            self._layer.expand()
        return self._layer.weight.data  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if isinstance(self._layer, CompressedLinear):
            self._layer.expand()
        self._layer.weight.data = value

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"'.{name}': {_NOT_A_TENSOR}")


class CompressedLinear(Compressed, torch.nn.Linear):
    """A linear layer that, with `inputs`, quantizes its input too and multiplies in 8 bits."""

    input_scale: torch.Tensor
    input_zero_point: torch.Tensor

    def __init__(self, layer: torch.nn.Linear, scheme: Scheme) -> None:
        super().__init__(scheme, layer.weight.numel())
        self.in_features, self.out_features, self.inputs = layer.in_features, layer.out_features, scheme.inputs
        self.register_parameter("bias", layer.bias)
        self.like = torch.empty(0, dtype=layer.weight.dtype, device="cpu")

    @property
    def weight(self) -> Any:  # type: ignore[override]
        return _Described(self)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self.like = fn(self.like)
        return super()._apply(fn, recurse)

    def expand(self) -> None:
        """Becomes, in place, a plain linear layer with a frozen weight of the real values."""
        layer: Any = self
        weight = self.real(self.like.dtype).contiguous()
        for name in (*self._buffers, "format", "block", "inputs", "like"):
            delattr(self, name)
        layer.__class__ = torch.nn.Linear
        layer._parameters["weight"] = torch.nn.Parameter(weight, requires_grad=False)
        if hasattr(layer, "_old_forward"):  # What accelerate's hooks call, in a model on several devices.
            layer._old_forward = types.MethodType(torch.nn.Linear.forward, layer)

    def _quantized_input(self, x: torch.Tensor, inputs: Inputs) -> Any:
        if not inputs.is_static:
            options = {"power_of_two": inputs.power_of_two, "symmetric": inputs.is_symmetric}
            return gs.quantize(x, self.format, block=inputs.block, **options)
        if inputs.is_symmetric:
            return gs.quantize(x, self.format, scale=self.input_scale)
        values = _SHIFTED(x[:, :0], x.new_empty(0, x.shape[1]), x, self.input_scale, self.input_zero_point)
        return assembled(values, self.input_scale, None, self.input_zero_point, self.format)

    def product_in_8_bits(self, x: torch.Tensor, bias: torch.Tensor | None) -> Any:
        assert self.inputs is not None
        a = self._quantized_input(x, self.inputs)
        return gs.matmul(a, self.quantized().mT, bias=bias, out_dtype=x.dtype, **options_of(self, x))

    def forward(self, input: torch.Tensor) -> Any:
        if self.order is not None:
            input = input.index_select(-1, self.order)
        if self.inputs is None:
            return gs.matmul(input, self.quantized().mT, bias=self.bias, **options_of(self, input))
        x = autocast(input).reshape(-1, self.in_features)
        if needs_gradient(x) or needs_gradient(self.bias):
            y = _StraightThrough.apply(x, self.bias, self)  # type: ignore[no-untyped-call]
        else:
            y = self.product_in_8_bits(x, self.bias)
        return y.view(*input.shape[:-1], self.out_features)


class _StraightThrough(torch.autograd.Function):
    """The gradient of the product, as if its input had not been rounded."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: torch.Tensor | None, layer: CompressedLinear) -> Any:
        ctx.layer = layer
        return layer.product_in_8_bits(x, bias)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
        dx = gs.matmul(dy, ctx.layer.quantized(), **options_of(ctx.layer, dy)) if ctx.needs_input_grad[0] else None
        return dx, dy.sum(0) if ctx.needs_input_grad[1] else None, None
