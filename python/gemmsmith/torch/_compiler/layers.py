"""Finds what a recipe of a whole layer can replace in Dynamo's graph, where autograd has not been traced yet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.fx import Node

from gemmsmith import _dispatch
from gemmsmith._dispatch import Precision
from gemmsmith.torch._compiler.calls import arguments, is_plain, name_of, number, sides, uncast
from gemmsmith.torch._compiler.nodes import FLOATS, Unfit, fake, same
from gemmsmith.torch._layers.cross_entropy import linear_cross_entropy
from gemmsmith.torch._ops.modes import precision_for
from gemmsmith.torch._ops.operators import type_name

Options: TypeAlias = tuple[Precision | None, bool, int | None]


@dataclass(frozen=True)
class Layer:
    kind: str
    members: Sequence[Node]
    """In the graph's order."""
    results: Sequence[Node]
    function: Callable[..., Sequence[torch.Tensor]]
    arguments: tuple[Any, ...]
    """The first has all the constants."""
    autocast: torch.dtype | None
    """The type that its products' operands are converted to, if any is."""


class Linear(NamedTuple):
    node: Node
    x: Node
    weight: Node
    bias: Node | None


class Norm(NamedTuple):
    members: list[Node]
    x: Node
    weight: Node
    epsilon: float
    adds_one: bool


def linear_of(node: Any) -> Linear | None:
    given = arguments(node, "linear", "input", "weight", bias=None)
    if product := arguments(node, "matmul", "input", "other"):
        turned = product[1]
        is_turned = name_of(turned) == "t" or (name_of(turned) == "getattr" and turned.args[1] in ("T", "mT"))
        given = [product[0], turned.args[0], None] if is_turned else None
    if not given or not is_plain(given[1]) or fake(given[1]).dim() != 2 or fake(node).dtype not in FLOATS:
        return None
    return Linear(node, *given) if given[2] is None or fake(given[2]).dim() == 1 else None


def is_last_axis(axes: Any, node: Node) -> bool:
    return axes in [form for axis in (-1, fake(node).dim() - 1) for form in (axis, (axis,), [axis])]


def _scaled(node: Any, taken: list[Node]) -> tuple[Node, float] | None:
    """x and epsilon, if it is `x * rsqrt(mean(x ** 2) + epsilon)`."""
    for x, root in sides(node, "mul"):
        for mean, epsilon in sides(root.args[0], "add") if arguments(root, "rsqrt", "input") else ():
            given = arguments(mean, "mean", "input", dim=None, keepdim=False)
            if not given or not given[2] or not is_last_axis(given[1], mean) or (epsilon := number(epsilon)) is None:
                continue
            square, casts = given[0], list[Node]()
            is_power = (arguments(square, "pow", "input", "exponent") or [None])[-1] == 2
            is_product = any(left is right for left, right in sides(square, "mul"))
            is_square = is_power or is_product or arguments(square, "square", "input")
            if is_square and square.args and (source := uncast(x, casts)) is uncast(square.args[0], casts):
                taken += node, root, root.args[0], mean, square, *casts
                return source, epsilon
    return None


def norm_of(node: Node, dtype: torch.dtype) -> Norm | None:
    """The RMSNorm over the last axis whose result it is. That result, and the steps before it, may round to `dtype`."""
    taken: list[Node] = []
    node = uncast(node, taken, (dtype,))
    if given := arguments(node, "rms_norm", "input", "normalized_shape", weight=None, eps=None):
        x, shape, weight, epsilon = given
        if weight is None or not isinstance(shape, tuple | list) or len(shape) != 1:
            return None
        if (epsilon := torch.finfo(torch.float32).eps if epsilon is None else number(epsilon)) is None:
            return None
        taken.append(node)
        return Norm(taken, uncast(x, taken), uncast(weight, taken), epsilon, False)
    for scaled, factor in sides(node, "mul"):
        own = [*taken, node]
        if (found := _scaled(uncast(scaled, own, (dtype,)), own)) is None:
            continue
        weight = uncast(factor, own)
        addends = [x for x, one in sides(weight, "add") if type(one) in (int, float) and one == 1]
        if addends:
            own.append(weight)
            weight = uncast(addends[0], own)
        if is_plain(weight) and same(fake(weight).shape, fake(found[0]).shape[-1:]):
            return Norm(own, found[0], weight, found[1], bool(addends))
    return None


def _activation(node: Node) -> str | None:
    for name in ("silu", "relu"):
        if (given := arguments(node, name, "input", inplace=False)) and not given[1]:
            return name
    given = arguments(node, "gelu", "input", approximate="none")
    return {"none": "gelu", "tanh": "gelu_tanh"}.get(given[1]) if given and node.args else None


def _only_user(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _as(dtype: torch.dtype, tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else tensor.to(dtype)


def run_norm(constants: tuple[Any, ...], *leaves: Any) -> Sequence[torch.Tensor]:
    """The leaves at `operands` take the products' type, as under autocast."""
    text, count, dtype, operands = constants
    given = tuple(_as(dtype, x) if index in operands else x for index, x in enumerate(leaves))
    return _dispatch.call(str, (text,), given)[:count]


def _run_loss(constants: tuple[Any, ...], x: Any, weight: Any, target: Any, bias: Any) -> Sequence[torch.Tensor]:
    dtype, result_type, slices, keywords = constants
    for index in slices:
        x = x[tuple(slice(*part) for part in index)]
    x, weight, bias = (_as(dtype, tensor) for tensor in (x.flatten(0, -2), weight, bias))
    return (linear_cross_entropy(x, weight, target, bias, **dict(keywords)).to(result_type),)


def layer_of(
    kind: str, members: list[Node], results: list[Node], linears: list[Linear], function: Any, given: tuple[Any, ...]
) -> Layer:
    dtype = fake(linears[0].node).dtype
    if any(fake(x.node).dtype != dtype for x in linears):
        raise Unfit("its products have different types")
    if not all(fake(x.node).is_contiguous() for x in linears):
        raise Unfit("the call's result would have another layout")
    is_cast = any(fake(x).dtype != dtype for linear in linears for x in (linear.x, linear.weight))
    # The transposes of `x @ weight.T` are members, unless something else reads them too.
    inside = set(members)
    inside |= {y for x in linears if name_of(x.node) == "matmul" for y in x.node.all_input_nodes[1:] if _only_user(y)}
    ordered = [node for node in members[0].graph.nodes if node in inside]
    return Layer(kind, ordered, results, function, given, dtype if is_cast else None)


def text_of(kind: str, norm: Norm, linear: Linear, options: Options) -> str:
    result = fake(linear.node)
    fields = _dispatch.option_fields(kind, precision_for(options[0], result), *options[1:])
    return f"{kind} {fields} adds_one={norm.adds_one:d} product_dtype={type_name(result)}"


def _norm_mlp(norm: Norm, linears: list[Linear], options: Options) -> Layer | None:
    """`x + mlp(norm(x))`, and the linear layer whose result was added to give x."""
    for *gate, up in (linears, linears[::-1]) if len(linears) < 3 else ():
        activated = _only_user((gate[0] if gate else up).node)
        activation, inner = _activation(activated), _only_user(up.node)
        if activation is None or (gate and (activated, up.node) not in sides(inner, "mul")):
            continue
        down = linear_of(_only_user(inner))
        total: Any = _only_user(down.node) if down and down.x is inner else None
        if down is None or (norm.x, down.node) not in sides(total, "add") or fake(total).dtype != fake(norm.x).dtype:
            continue
        if not fake(total).is_contiguous():
            raise Unfit("the call's result would have another layout")
        members, x = [*norm.members, *(x.node for x in linears), activated, inner, down.node, total], norm.x
        before: list[Linear] = []
        for residual, added in sides(norm.x, "add") if set(norm.x.users) <= set(members) else ():
            branch = linear_of(added)
            are_alike = all(is_plain(y) and same(fake(y).shape, fake(x).shape) for y in (residual, added))
            is_private = branch and _only_user(added) and residual is not added
            if branch and is_private and not before and are_alike and fake(residual).dtype == fake(x).dtype:
                members, x, before = [*members, added, norm.x], residual, [branch]
        layers = [gate[0] if gate else None, up, down]
        leaves = x, *(own and own.weight for own in layers), *(own and own.bias for own in layers), norm.weight
        text = f"{text_of('norm_mlp', norm, up, options)} rounds_z=1 activation={activation}"
        constants = text, 1, fake(up.node).dtype, (1, 2, 3, 9, 10)
        given = constants, *leaves, norm.epsilon, *(before[0][1:] if before else ())
        return layer_of("norm_mlp", members, [total], [*linears, down, *before], run_norm, given)
    return None


def normed_linears(node: Node) -> tuple[Norm | None, list[Linear]]:
    """If it is a linear layer that reads a norm: that, and all the linear layers that do."""
    first = linear_of(node)
    if not first or not is_plain(first.x):
        return None, []
    return norm_of(first.x, fake(node).dtype), [x for x in map(linear_of, first.x.users) if x and x.x is first.x]


def norm_layer(node: Node, options: Options) -> Layer | None:
    """The layer that starts with a norm, of which this is a linear layer."""
    norm, linears = normed_linears(node)
    if norm is None:
        return None
    if len(linears) > 3:
        raise Unfit("more than three linear layers read the norm")
    if whole := _norm_mlp(norm, linears, options):
        return whole
    constants = text_of("norm_linear", norm, linears[0], options), len(linears), fake(node).dtype, (3, 5, 7)
    given = constants, norm.x, norm.weight, norm.epsilon, *(x for own in linears for x in own[2:])
    results = [own.node for own in linears]
    return layer_of("norm_linear", [*norm.members, *results], results, linears, run_norm, given)


def _slice_of_rows(node: Any) -> tuple[Any, ...] | None:
    """The start, stop and step along each leading axis, if it takes constant slices of only those."""
    source, index = node.args[0], list(node.args[1]) if isinstance(node.args[1], tuple) else [node.args[1]]
    if len(node.all_input_nodes) > 1 or not all(x is Ellipsis or isinstance(x, slice) for x in index):
        return None
    gap = index.index(Ellipsis) if Ellipsis in index else len(index)
    before, after = index[:gap], index[gap + 1 :]
    index = [*before, *[slice(None)] * (fake(source).dim() - len(before) - len(after)), *after]
    is_whole = same(fake(node).shape[-1:], fake(source).shape[-1:])
    return tuple((x.start, x.stop, x.step) for x in index[:-1]) if is_whole else None


def _keeps_rows(node: Any) -> bool:
    if name_of(node) not in ("view", "reshape", "flatten") or not node.args:
        return False
    before, after = fake(node.args[0]), fake(node)
    return before.dtype == after.dtype and same(before.shape[-1:], after.shape[-1:])


def _soft_cap(node: Any) -> tuple[float, list[Node]] | None:
    """c and the steps, if it is `c * tanh(x / c)`."""
    for bounded, cap in sides(node, "mul"):
        (ratio,) = arguments(bounded, "tanh", "input") or [None]
        given = arguments(ratio, "truediv", "input", "other") or arguments(ratio, "div", "input", "other")
        if given and (cap := number(cap)) and 0 < cap < 1e30 and number(given[1]) == cap and ratio.args:
            return cap, [node, bounded, ratio]
    return None


def loss_layer(node: Node, options: Options) -> Layer | None:
    """If it is the cross-entropy of a linear layer's result."""
    old = {"weight": None, "size_average": None, "ignore_index": -100, "reduce": None}
    given = arguments(node, "cross_entropy", "input", "target", **old, reduction="mean", label_smoothing=0.0)
    if given is None:
        return None
    logits, target, weight, size_average, ignore_index, reduce, reduction, smoothing = given
    members, slices, cap = [node], list[Any](), None
    # Going back from the loss, reshapes come before slices, which need the linear layer's own axes.
    while not (linear := linear_of(logits := uncast(logits, members))):
        if name_of(logits) == "getitem" and is_plain(logits.args[0]) and (index := _slice_of_rows(logits)):
            slices.insert(0, index)
        elif cap is None and (capped := _soft_cap(logits)):
            cap, (*steps, logits) = capped
            members += steps
        elif slices or not _keeps_rows(logits):
            return None
        members.append(logits)
        logits = logits.args[0]
    if fake(given[0]).dim() != 2 or fake(linear.x).dim() < 2 or fake(target).dtype != torch.int64:
        raise Unfit("it does not have a row of logits and a class for each token")
    if any(x is not None for x in (weight, size_average, reduce)):
        raise Unfit("it has weights for the classes, 'size_average' or 'reduce'")
    if isinstance(ignore_index, Node) or isinstance(smoothing, Node):
        raise Unfit("it takes a number that varies")
    keywords = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": smoothing, "softcap": cap}
    keywords |= dict(zip(("precision", "batch_invariant", "max_sms"), options, strict=True))
    constants = fake(linear.node).dtype, fake(node).dtype, tuple(slices), tuple(keywords.items())
    leaves = constants, linear.x, linear.weight, target, linear.bias
    return layer_of("linear_cross_entropy", [*members, linear.node], [node], [linear], _run_loss, leaves)
