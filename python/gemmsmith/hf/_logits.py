"""Logits that are computed only when something reads them. The model's own cross-entropy is not such a reader."""

import contextvars
import weakref
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import gemmsmith as gs
from gemmsmith.torch import linear, linear_cross_entropy
from gemmsmith.torch._autograd import keeps_graph

_aten = torch.ops.aten
_DIVIDE, _TANH, _MULTIPLY = _CAP = _aten.div.Tensor, _aten.tanh.default, _aten.mul.Tensor
_LEAST_FACTOR = 2**-8
"""Of the logits. Up to 1 it is moved to the head's input, which then stays within float16's range."""
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
_NEED_MEMORY = (
    "tolist",
    "numpy",
    "data_ptr",
    "untyped_storage",
    "__array__",
    "__dlpack__",
    "__deepcopy__",
    "__reduce_ex__",
    "__repr__",
)
IS_IN_MODEL = contextvars.ContextVar("is_in_model", default=False)
"""Only the model's own loss is fused. One that its caller finds is PyTorch's."""


class Head(NamedTuple):
    """The operands of the logits, which nothing else may write to."""

    x: torch.Tensor
    weight: Any
    bias: torch.Tensor | None
    options: dict[str, Any]
    steps: tuple[tuple[Any, ...], ...] = ()
    """What has been applied to them since: each is one of `_CAP`, and its number."""

    def after(self, func: Any, others: tuple[Any, ...]) -> "Head | None":
        """With one more step, if that may be part of a factor or a soft cap."""
        has_numbers = all(type(number) in (int, float) and 0 < number < 1e30 for number in others)
        if func not in _CAP or not has_numbers or len(self.steps) == len(_CAP):
            return None
        return self._replace(steps=(*self.steps, (func, *others)))

    def factor_and_cap(self) -> tuple[float, float | None] | None:
        """None if the steps are anything but one of these."""
        match self.steps:
            case ():
                return 1, None
            case ((func, number),):
                factor = number if func is _MULTIPLY else 1 / number
                return (factor, None) if _LEAST_FACTOR <= factor <= 1 else None
            case ((_, cap), _, _) if self.steps == ((_DIVIDE, cap), (_TANH,), (_MULTIPLY, cap)):
                return 1, cap
        return None

    def detached(self) -> "Head":
        weight, bias = (part.detach() if isinstance(part, torch.Tensor) else part for part in (self.weight, self.bias))
        return self._replace(x=self.x.detach(), weight=weight, bias=bias)

    def compute(self) -> torch.Tensor:
        y = linear(self.x, self.weight, self.bias, **self.options)
        for func, *numbers in self.steps:
            y = func(y, *numbers)
        return y


class Watch:
    """Whether anything awaits the gradient of a head's logits, in any of their forms."""

    def __init__(self) -> None:
        self.is_asked = False
        self.forms: list[weakref.ref[torch.Tensor]] = []

    def __bool__(self) -> bool:
        return self.is_asked or any((form := ref()) is not None and form.retains_grad for ref in self.forms)


def _awaited(func: Any, args: Any) -> list[Any]:
    """The tensors whose gradients a call asks for. FSDP hooks a model's results only to learn of the backward pass."""
    if func is torch.Tensor.register_hook:
        module = getattr(getattr(args[1], "func", args[1]), "__module__", None)
        return [] if str(module).startswith("torch.distributed.fsdp.") else [args[0]]
    return tree_leaves(args[1]) if func is torch.autograd.grad else []


class Logits(torch.Tensor):
    """A head's result, perhaps scaled, under a soft cap or in float32, or a view of that with the same rows."""

    _head: Head
    """Until it is read."""
    _computed: list[torch.Tensor]
    """Its values, once they are read. Views share the list: one that held its base could be in a cycle."""
    _watch: Watch

    @staticmethod
    def of(head: Head, shape: Any, dtype: torch.dtype, watch: Watch, viewed: "Logits | None" = None) -> "Logits":
        with torch.inference_mode(False):
            logits: Logits = torch.Tensor._make_wrapper_subclass(Logits, shape, dtype=dtype, device=head.x.device)
        torch._C._set_throw_on_mutable_data_ptr(logits)  # An extension would get a null pointer.
        logits._head, logits._computed, logits._watch = head, [] if viewed is None else viewed._computed, watch
        watch.forms.append(weakref.ref(logits))
        return logits

    def _is_unread(self) -> bool:
        """Whoever has read the values may also have changed them."""
        return not self._computed

    def _read(self) -> torch.Tensor:
        if not self._computed:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                self._computed.append(self._head.compute().to(self.dtype))
        vars(self).pop("_head", None)
        return self._computed[0].view(self.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.cross_entropy and (loss := _cross_entropy(*args, **(kwargs or {}))) is not None:
                return loss
            for x in _awaited(func, args):
                if type(x) is Logits:
                    x._watch.is_asked = True
            if func == _SET_DATA:
                raise RuntimeError("Logits beside a fused loss cannot be assigned as or to 'data'. Clone them first.")
            if getattr(func, "__name__", None) in _NEED_MEMORY and type(args[0]) is Logits:
                args = _aten.alias(args[0]), *args[1:]
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        own, kwargs = args[0] if args else None, kwargs or {}
        if type(own) is Logits and own._is_unread():
            if func is _aten._to_copy.default and kwargs == {"dtype": torch.float32}:
                return Logits.of(own._head, own.shape, torch.float32, own._watch)
            if func is _aten.view.default and list(args[1]) == [-1, own.shape[-1]]:
                return Logits.of(own._head, (own.shape[:-1].numel(), own.shape[-1]), own.dtype, own._watch, own)
            if func is _aten.detach.default:  # Autograd saves a result in this way.
                return Logits.of(own._head.detached(), own.shape, own.dtype, own._watch, own)
            if not kwargs and own.dtype is own._head.x.dtype and (head := own._head.after(func, args[1:])):
                return Logits.of(head, own.shape, own.dtype, own._watch)
        if type(own) is Logits and torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f"{func} cannot change the shape of logits beside a fused loss. Clone them first.")
        args, kwargs = tree_map_only(Logits, Logits._read, (args, kwargs))
        return func(*args, **kwargs)


def _cross_entropy(input: Any, target: Any, weight: Any = None, *others: Any, **keywords: Any) -> torch.Tensor | None:
    """None unless it is the model's plain loss of unread logits in float32."""
    if not IS_IN_MODEL.get():
        return None
    if type(input) is not Logits or not input._is_unread() or input.dim() != 2 or input.dtype is not torch.float32:
        return None
    if type(target) is not torch.Tensor or target.dtype is not torch.int64 or target.device != input.device:
        return None
    keywords = {name: value for name, value in keywords.items() if value is not None}
    if (
        target.shape != input.shape[:1]
        or weight is not None
        or others
        or "size_average" in keywords
        or "reduce" in keywords
    ):
        return None
    if (changes := input._head.factor_and_cap()) is None:
        return None
    (x, head_weight, bias, options, _), (factor, cap) = input._head, changes
    needs_gradient = any(isinstance(part, torch.Tensor) and part.requires_grad for part in (x, head_weight, bias))
    if torch.is_grad_enabled() and needs_gradient != input.requires_grad:  # They were cut from the graph.
        return None
    ignored = target == keywords.get("ignore_index", -100)
    torch._assert_async((ignored | (target >= 0) & (target < input.shape[1])).all(), "A label is out of bounds.")
    if factor != 1:
        x, bias = x * factor, None if bias is None else bias * factor
    with torch.autocast(x.device.type, enabled=False):
        loss = linear_cross_entropy(x.flatten(0, -2), head_weight, target, bias, softcap=cap, **keywords, **options)
    return _Route.apply(loss, input, target, keywords)  # type: ignore[no-any-return,no-untyped-call]


class _Route(torch.autograd.Function):
    """Passes a loss's gradient to the fused call or, if something awaits it there, to the logits."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, logits: Logits, target: torch.Tensor, keywords: dict[str, Any]) -> Any:
        # The head is not saved again, since a hook that offloads saved tensors would copy its weight once more.
        ctx.head, ctx.watch, ctx.keywords = logits._head, logits._watch, keywords
        ctx.save_for_backward(target)
        ctx.set_materialize_grads(False)
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, dloss: torch.Tensor | None) -> tuple[Any, ...]:
        (target,), head, makes_graph = ctx.saved_tensors, ctx.head, torch.is_grad_enabled()
        if not keeps_graph():
            del ctx.head
        if dloss is None or not ctx.watch:
            return dloss, None, None, None
        with torch.enable_grad(), torch.autocast(target.device.type, enabled=False):
            logits = head.compute().flatten(0, -2).float().requires_grad_()
            loss = F.cross_entropy(logits, target, **ctx.keywords)
            return None, *torch.autograd.grad(loss, logits, dloss, create_graph=makes_graph), None, None


class _Defer(torch.autograd.Function):
    """It gets a gradient only if something has used the logits, or awaits their gradient."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: Any, bias: Any, options: dict[str, Any]) -> Any:
        ctx.compressed, ctx.options = None if isinstance(weight, torch.Tensor) else weight, options
        ctx.save_for_backward(x, weight if ctx.compressed is None else None)
        ctx.set_materialize_grads(False)
        return Logits.of(Head(x, weight, bias, options), (*x.shape[:-1], weight.shape[0]), x.dtype, Watch())

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor | None) -> tuple[Any, ...]:
        if dy is None:
            return None, None, None, None
        (x, weight), wanted, rows = ctx.saved_tensors, ctx.needs_input_grad, dy.flatten(0, -2)
        dx = gs.matmul(dy, ctx.compressed if weight is None else weight, **ctx.options) if wanted[0] else None
        dw = gs.matmul(rows.mT, x.flatten(0, -2), **ctx.options) if wanted[1] else None
        return dx, dw, rows.sum(0) if wanted[2] else None, None


def deferred(x: torch.Tensor, weight: Any, bias: Any, dtype: torch.dtype, options: dict[str, Any]) -> torch.Tensor:
    """`linear(x, weight, bias)` in `dtype`. It holds copies, so it reads the same after an optimizer's step."""
    copies = [part.to(dtype, copy=True) if isinstance(part, torch.Tensor) else part for part in (x, weight, bias)]
    return _Defer.apply(*copies, options)  # type: ignore[no-any-return,no-untyped-call]
