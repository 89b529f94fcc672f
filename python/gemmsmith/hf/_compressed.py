"""Modules whose weights stay as narrow as their checkpoint has them. The weights are frozen, and pass gradients on."""

import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch

import gemmsmith as gs
from gemmsmith._operands.packed import unpacked
from gemmsmith._operands.quantized import assembled
from gemmsmith._operands.storage import needs_gradient
from gemmsmith.hf._modules import settings_of
from gemmsmith.hf._schemes import Inputs, Scheme
from gemmsmith.torch._ops.calls import autocast
from gemmsmith.torch._ops.modes import precision_for

_SAME_SIZE = {1: torch.uint8, 4: torch.int32}
_NOT_A_TENSOR = (
    "gemmsmith keeps this layer's weight compressed, but the model reads it without calling the layer. "
    "Load the checkpoint with transformers' from_pretrained."
)
_SHIFTED = gs.fuse("cast(acc + x / scale + zero_point, int8)")


def real_scales(scales: torch.Tensor) -> torch.Tensor:
    """In float32. Bytes are exponents."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


class Compressed(torch.nn.Module):
    """A weight of (..., N, K). Its buffers follow `.to` to a device, but never to another type."""

    values: torch.Tensor
    scales: torch.Tensor

    def __init__(self, scheme: Scheme, elements: int) -> None:
        """Until `fill`, `values` only has the weight's size, by which transformers chooses its device."""
        torch.nn.Module.__init__(self)
        self.format, self.block = scheme.format, scheme.block
        size = elements * 17 // 32 if scheme.format == "mxfp4" else elements
        self.register_buffer("values", torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)
        self._is_hf_initialized = True

    def fill(self, weight: gs.Quantized) -> None:
        packed = unpacked(gs.pack(weight.mT)).mT
        self.fragment_order = packed._fragment_order
        self.register_buffer("values", packed.values)
        self.register_buffer("scales", packed.scales)

    def quantized(self) -> gs.Quantized:
        return assembled(self.values, self.scales, self.block, None, self.format, None, self.fragment_order)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        own, device = {id(buffer) for buffer in self.buffers(recurse=False)}, self.values.device

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            return fn(tensor.view(_SAME_SIZE[tensor.itemsize])).view(tensor.dtype) if id(tensor) in own else fn(tensor)

        super()._apply(moved, recurse)  # type: ignore[no-untyped-call]
        # A move closes the gaps between packed lines.
        if self.values.device != device and hasattr(self, "scales") and not self.values.is_meta:
            self.fill(self.quantized())
        return self

    def extra_repr(self) -> str:
        shape = self.quantized().shape if hasattr(self, "scales") else None
        return f"shape={shape}, format={self.format!r}, block={self.block}"


class CompressedStack(torch.nn.ModuleList):
    """One projection of all the experts. Gate and up stay two parts if they come so, as each has its own blocks."""

    def __init__(self, scheme: Scheme, parts: int, weight: torch.Tensor) -> None:
        super().__init__(Compressed(scheme, weight.numel() // parts) for _ in range(parts))
        self.activation_format = scheme.inputs and scheme.format
        self.like = torch.empty(0, dtype=weight.dtype, device="cpu")

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self.like = fn(self.like)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def operand(self) -> Any:
        """As (E, K, N)."""
        parts = [part.quantized().mT for part in self]  # type: ignore[operator]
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
    weight = torch.cat([part.quantized().dequantize(stack.like.dtype) for part in stack], 1)
    weight = weight.mT if experts.is_transposed else weight
    experts._parameters[name] = torch.nn.Parameter(weight.contiguous(), requires_grad=False)
    agree_on_inputs(experts)


class _Described:
    """What a model's code may ask of a layer's `weight`. Computing with it is an error, as it would miss the scales."""

    _is_hf_initialized = True
    requires_grad = False

    def __init__(self, layer: "CompressedLinear") -> None:
        self.shape = torch.Size((layer.out_features, layer.in_features))
        self.dtype, self.device = layer.like.dtype, layer.values.device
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
        weight = self.quantized().dequantize(self.like.dtype).contiguous()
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
        return gs.matmul(a, self.quantized().mT, bias=bias, out_dtype=x.dtype, **self.options(x))

    def options(self, x: torch.Tensor) -> dict[str, Any]:
        precision, batch_invariant, max_sms = settings_of(self)
        return {"precision": precision_for(precision, x), "batch_invariant": batch_invariant, "max_sms": max_sms}

    def forward(self, input: torch.Tensor) -> Any:
        if self.inputs is None:
            return gs.matmul(input, self.quantized().mT, bias=self.bias, **self.options(input))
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
        dx = gs.matmul(dy, ctx.layer.quantized(), **ctx.layer.options(dy)) if ctx.needs_input_grad[0] else None
        return dx, dy.sum(0) if ctx.needs_input_grad[1] else None, None
