"""`gs.moe`, a mixture-of-experts layer, and the parts from which to build another."""

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from gemmsmith import _dispatch, _native
from gemmsmith._activations import Activation
from gemmsmith._dtypes import FORMATS, MX_FORMATS, DType, dtype_name, format_name
from gemmsmith._frameworks import Tensor
from gemmsmith._layer import Layer, traced_activation
from gemmsmith._options import Precision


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


def _is_plain(first: Tensor) -> bool:
    """Whether a call may go straight to the engine, unless some argument turns out to need a gradient."""
    return not _dispatch.is_compiling(first) and not _dispatch._torch_has_a_say()


def _name(read: Callable[..., str], dtype: DType | None, first: Tensor, call: str, argument: str) -> str | None:
    """What `read` makes of a type or a format, in a call whose first tensor is `first`."""
    if dtype is None:
        return None
    if _dispatch.is_compiling(first):
        from gemmsmith._torch import dynamo

        return str(dynamo.evaluate(read, dtype, call, argument))
    return read(dtype, call, argument)


def _format_name(format: DType, call: str, argument: str) -> str:
    try:
        return format_name(format, call)
    except (TypeError, ValueError) as error:
        names = ", ".join(name for name in (*FORMATS, *MX_FORMATS) if name != "mxfp4")
        raise type(error)(f"{call}: '{argument}' is {format!r}, but must be None or one of {names}.") from None


def layer_options(
    x: Tensor,
    gate_layout: str,
    precision: str,
    max_sms: int | None,
    out_dtype: DType | None,
    format: DType | None,
    batch_invariant: bool,
) -> tuple[bool, str, int | None, str | None, str | None, bool]:
    """The last fields of a `Layer`."""
    if not isinstance(gate_layout, str) or gate_layout not in ("halves", "pairs"):
        raise ValueError(f"moe: 'gate_layout' is {gate_layout!r}, but must be 'halves' or 'pairs'.")
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"moe: 'batch_invariant' is {batch_invariant!r}, but must be True or False.")
    dtype = _name(dtype_name, out_dtype, x, "moe", "out_dtype")
    format = _name(_format_name, format, x, "moe", "quantize_activations")
    return gate_layout == "pairs", precision, max_sms, dtype, format, batch_invariant


def route(
    logits: Tensor, top_k: int, *, softmax: Literal["after", "before"] | None = "after", renormalize: bool = False
) -> Routing:
    """Chooses each token's `top_k` experts, and weighs them. With PyTorch, the weights are differentiable.

    Choices are by falling logit. NaN counts as the greatest, and of equal logits the lower id comes first.

    Args:
        logits: (..., E), in bfloat16, float16 or float32.
        top_k: From 1 to E.
        softmax: "after" takes the softmax of the chosen logits, and "before" that of all E. With None the weights are
            the chosen logits themselves, as for scores that have been through a sigmoid.
        renormalize: Divides each token's weights by their sum.
    """
    top_k = _count("route", "top_k", top_k)
    if softmax is not None and not (isinstance(softmax, str) and softmax in ("after", "before")):
        raise ValueError(f"route: 'softmax' is {softmax!r}, but must be 'after', 'before' or None.")
    if not isinstance(renormalize, bool):
        raise TypeError(f"route: 'renormalize' is {renormalize!r}, but must be True or False.")
    arguments = logits, top_k, softmax or "none", renormalize
    outputs = _native.route(*arguments) if _is_plain(logits) else None
    if outputs is None:
        from gemmsmith._torch import experts

        outputs = experts.route(*arguments)
    return Routing(*outputs)


def sort_by_expert(ids: Tensor, num_experts: int) -> SortedSlots:
    """Sorts the slots of `ids`, (..., k), by expert, and keeps their order within each.

    An id outside [0, num_experts) is skipped. The result has the `offsets` and `gather` of a ragged product:

        r = gs.sort_by_expert(ids, len(w))
        y = gs.combine(gs.matmul(x, w, offsets=r.offsets, gather=r.tokens), r.rows, weights)
    """
    num_experts = _count("sort_by_expert", "num_experts", num_experts)
    if _is_plain(ids):
        return SortedSlots(*_native.sort_by_expert(ids, num_experts))
    from gemmsmith._torch import experts

    return SortedSlots(*experts.sort_by_expert(ids, num_experts))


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
    arguments = y_rows, rows, weights, out, _name(dtype_name, out_dtype, y_rows, "combine", "out_dtype")
    outputs = _native.combine(*arguments, None) if _is_plain(y_rows) else None
    if outputs is not None:
        return outputs[0]
    from gemmsmith._torch import experts

    return experts.combine(*arguments)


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
    quantize_activations: DType | None = None,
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
        quantize_activations: For 8-bit or MX weights, an 8-bit format for x and the activation, such as
            "float8_e4m3fn" or "mxfp8". Gradients pass straight through the quantizers.
        precision: "fast" allows the GPU's coarser tanh, and fp8 sums that are not promoted.
        batch_invariant: A token's bits depend on nothing but its own features and routing.
        max_sms: A speed hint: the products use at most this many of the GPU's SMs.
        out: Where to write the result, (..., H). It is also returned.
        out_dtype: The result's type, by default x's.
    """
    options = layer_options(x, gate_layout, precision, max_sms, out_dtype, quantize_activations, batch_invariant)
    layer = Layer(x, ids, weights, w_in, w_out, bias_in, bias_out, *options)
    is_plain = _is_plain(x)
    result = layer.run(traced_activation(activation), out) if is_plain else None
    if result is not None:
        return result
    from gemmsmith._torch import moe as in_torch

    return in_torch.run_checked(layer, activation) if is_plain and out is None else in_torch.run(layer, activation, out)
