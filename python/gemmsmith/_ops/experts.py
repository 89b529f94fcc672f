"""`gs.moe`, a mixture-of-experts layer, and the parts from which to build another."""

import numbers
import operator
from typing import Any, Literal, NamedTuple

from gemmsmith import _dispatch
from gemmsmith._dispatch import Fp8, Precision, fp8_field, option_fields, type_field
from gemmsmith._dtypes import FORMATS, DType, format_name
from gemmsmith._epilogue.activations import Activation, activation_field
from gemmsmith._frameworks import Tensor
from gemmsmith._ops.matmul import layout_field


class Routing(NamedTuple):
    """Each token's experts, as `gs.route` gives them."""

    ids: Tensor
    """(..., top_k) in int32, by falling logit."""
    weights: Tensor
    """(..., top_k) in float32."""


class SortedSlots(NamedTuple):
    """What `gs.sort_by_expert` gives, all in int32. Choice j of token t is slot `t * k + j`."""

    offsets: Tensor
    """(E + 1): each expert's first row, and then the number of live rows."""
    tokens: Tensor
    """(T * k): each row's token, or -1 after the last live row."""
    slots: Tensor
    """(T * k): each row's slot, or -1 after the last live row."""
    rows: Tensor
    """In the shape of the ids: each slot's row, or -1 if it is skipped."""


def _count(call: str, name: str, value: Any) -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{call}: '{name}' is {value!r}, but must be an integer.")
    count = operator.index(value)
    if not 1 <= count < 2**31:
        raise ValueError(f"{call}: '{name}' is {count}, but must be from 1 to the number of experts that there are.")
    return count


def route_text(
    top_k: Any,
    softmax: Any,
    renormalize: Any,
    sigmoid: Any = False,
    groups: Any = None,
    top_groups: Any = None,
    scale: Any = 1,
) -> str:
    top_k = _count("route", "top_k", top_k)
    if softmax is not None and not (isinstance(softmax, str) and softmax in ("after", "before")):
        raise ValueError(f"route: 'softmax' is {softmax!r}, but must be 'after', 'before' or None.")
    _dispatch.check_flag("route", "renormalize", renormalize)
    _dispatch.check_flag("route", "sigmoid", sigmoid)
    if isinstance(scale, bool) or not isinstance(scale, numbers.Real):
        raise TypeError(f"route: 'scale' is {scale!r}, but must be a number.")
    counts = {"groups": groups, "top_groups": top_groups}
    fields = [f"{name}={_count('route', name, value)}" for name, value in counts.items() if value is not None]
    fields += f"softmax={softmax or 'none'} renormalize={renormalize:d} sigmoid={sigmoid:d}", f"scale={float(scale)!r}"
    return f"route version=1 top_k={top_k} {' '.join(fields)}"


def _sort_text(num_experts: Any) -> str:
    return f"sort_by_expert version=1 num_experts={_count('sort_by_expert', 'num_experts', num_experts)}"


def _combine_text(out_dtype: Any) -> str:
    return f"combine version=1 {type_field('combine', out_dtype)}"


def moe_text(activation: str, gate_layout: Any, format: Any, fp8: Any, out_dtype: Any, *options: Any) -> str:
    fields = f"{option_fields('moe', *options)} {layout_field('moe', gate_layout)} {type_field('moe', out_dtype)}"
    if not activation:
        raise TypeError("moe: 'activation' is None, but must be a name or a function.")
    try:
        quantizing = "" if format is None else f"quantize_activations={format_name(format, 'moe')}"
    except (TypeError, ValueError) as error:
        names = ", ".join(name for name, own in FORMATS.items() if own.packing == 1)
        raise type(error)(f"moe: 'quantize_activations' is {format!r}, but must be None or one of {names}.") from None
    return f"moe {fields} {quantizing} {fp8_field('moe', fp8)} {activation}"


def route(
    logits: Tensor,
    top_k: int,
    *,
    softmax: Literal["after", "before"] | None = "after",
    renormalize: bool = False,
    sigmoid: bool = False,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1,  # Dynamo would take a default of 1.0 for dynamic, and compile twice.
) -> Routing:
    """Chooses each token's `top_k` experts, and weighs them. With PyTorch, the weights are differentiable.

    Choices are by falling logit. NaN counts as the greatest, and of equal logits the lower id comes first.

    Args:
        logits: (..., E), in bfloat16, float16 or float32.
        top_k: From 1 to E.
        softmax: "after" takes the softmax of the chosen logits, and "before" that of all E. With None the weights are
            the chosen logits themselves, as for scores that have been through a sigmoid.
        renormalize: Divides each token's weights by their sum.
        sigmoid: The weights are the chosen logits' sigmoids, and no softmax is taken.
        bias: (E). It steers the choice, which is then by falling score, and not the weights. A score is the bias plus
            the sigmoid, the softmax if that is "before", or else the logit. It gets no gradient.
        groups: The experts are that many equal runs, and the choice is by score, as in DeepSeek-V3.
        top_groups: How many of them are chosen from: those with the greatest sums of their two best scores.
        scale: It multiplies the finished weights.
    """
    constants = top_k, softmax, renormalize, sigmoid, groups, top_groups, scale
    return Routing(*_dispatch.call(route_text, constants, (logits, bias)))


def sort_by_expert(ids: Tensor, num_experts: int) -> SortedSlots:
    """Sorts the slots of `ids`, (..., k), by expert, and keeps their order within each.

    An id outside [0, num_experts) is skipped. The result has the `offsets` and `gather` of a ragged product:

        r = gs.sort_by_expert(ids, len(w))
        y = gs.combine(gs.matmul(x, w, offsets=r.offsets, gather=r.tokens), r.rows, weights)
    """
    return SortedSlots(*_dispatch.call(_sort_text, (num_experts,), (ids,)))


def combine(
    y_rows: Tensor,
    rows: Tensor,
    weights: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
) -> Tensor:
    """Computes `sum(weights[t, j] * y_rows[rows[t, j]] for j in range(k))` for each token t, in float32 and in order.

    With PyTorch, it is differentiable.

    Args:
        y_rows: (R, N).
        rows: (..., k). An entry outside [0, R), such as -1, adds nothing.
        weights: (..., k), or None for ones.
        out: Where to write the result, (..., N). It is also returned.
        out_dtype: The result's type, by default that of `y_rows`.
    """
    return _dispatch.call(_combine_text, (out_dtype,), (y_rows, rows, weights), None if out is None else (out,))[0]


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    *,
    activation: Activation = "swiglu",
    gate_layout: Literal["halves", "pairs"] = "halves",
    bias_in: Tensor | None = None,
    bias_out: Tensor | None = None,
    residual: Tensor | None = None,
    quantize_activations: DType | None = None,
    fp8: Fp8 | None = None,
    precision: Precision = "default",
    batch_invariant: bool = False,
    max_sms: int | None = None,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
) -> Tensor:
    """A mixture-of-experts layer: the weighted sum of each token's experts, where expert e computes

        activation(x @ w_in[e] + bias_in[e]) @ w_out[e] + bias_out[e]

    On a GPU it never waits for the routing, so one CUDA graph serves any. With PyTorch, it is differentiable, follows
    autocast and can be compiled.

    Args:
        x: (..., H).
        ids: (..., k), from `gs.route` or any other router. A slot whose id is outside [0, E) adds nothing.
        weights: (..., k).
        w_in: (E, H, 2I), or (E, H, I) with an activation that is not gated. Pass linear layers' weights as `w.mT`, and
            separate gate and up weights as a `gs.concat`.
        w_out: (E, I, H). Either weight has x's type, or is an 8-bit tensor or a `gs.Quantized`, and then frozen,
            as is one from `gs.sparse24`.
        activation: A name, or a function of (x) or of (gate, up), as for `gs.matmul`.
        gate_layout: Whether gate and up are the left and right halves of `w_in`, or its even and odd columns.
        bias_in: A value per column of `w_in`, for each expert or for all: (E, 2I) or (2I).
        bias_out: Likewise, (E, H) or (H).
        residual: (..., H), such as a shared expert's result. It is added before the result is rounded.
        quantize_activations: For 8-bit or MX weights, an 8-bit format for x and the activation, such as
            "float8_e4m3fn" or "mxfp8". Gradients pass straight through the quantizers.
        fp8: For weights of floats, a recipe that runs all products in fp8, as for `gemmsmith.torch.linear`.
        precision: "fast" allows the GPU's coarser tanh, and fp8 sums that are not promoted.
        batch_invariant: A token's bits depend on nothing but its own features and routing.
        max_sms: A speed hint: the products use at most this many of the GPU's SMs.
        out: Where to write the result, (..., H). It is also returned.
        out_dtype: The result's type, by default x's.
    """
    field = activation_field("moe", activation)
    constants = field, gate_layout, quantize_activations, fp8, out_dtype, precision, batch_invariant, max_sms
    arguments = x, ids, weights, w_in, w_out, bias_in, bias_out, residual
    call = _dispatch.call if fp8 is None else _dispatch.call_in_fp8
    return call(moe_text, constants, arguments, None if out is None else (out,))[0]
