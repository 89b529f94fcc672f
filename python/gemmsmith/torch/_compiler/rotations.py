"""Finds a norm, Q, K, V and RoPE in Dynamo's graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from gemmsmith.torch._compiler import layers
from gemmsmith.torch._compiler.calls import arguments, is_plain, is_pure, name_of, sides
from gemmsmith.torch._compiler.layers import Layer, Linear, Norm, Options
from gemmsmith.torch._compiler.nodes import Unfit, fake, same


class _Heads(NamedTuple):
    """Some columns of a linear layer's result, which are rotated."""

    result: Node
    members: list[Node]
    linear: Node
    columns: range
    tables: tuple[Node, Node]
    """With their axis for the heads."""
    norm: Norm | None


def _columns(node: Any) -> tuple[Any, range | None]:
    """x and the range, if it is `x[..., start:stop]`."""
    index = node.args[1] if name_of(node) == "getitem" and is_plain(node.args[0]) else None
    if type(index) is not tuple or len(index) != 2 or index[0] is not Ellipsis or type(index[1]) is not slice:
        return None, None
    is_constant = len(node.all_input_nodes) == 1 and type(width := fake(node.args[0]).shape[-1]) is int
    return (node.args[0], range(width)[index[1]]) if is_constant else (None, None)


def _joined(node: Any) -> Sequence[Any]:
    """The two tensors that it joins along their last axis."""
    parts, axis = arguments(node, "cat", "tensors", dim=0) or ((), None)
    return (
        parts
        if isinstance(parts, tuple | list) and len(parts) == 2 and layers.is_last_axis(axis, node)
        else (None, None)
    )


def _is_table(node: Any) -> bool:
    given = arguments(node, "unsqueeze", "input", "dim")
    return bool(given and given[1] == 1 and fake(node).dim() == 4 and not fake(node).requires_grad)


def _rotation(node: Any, taken: list[Node]) -> tuple[Node, tuple[Node, Node]] | None:
    """x and the tables, if it is `x * cos + cat((-right, left), -1) * sin` for the halves of x."""
    for straight, crossed in sides(node, "add"):
        for (x, cos), (turned, sin) in ((a, b) for a in sides(straight, "mul") for b in sides(crossed, "mul")):
            negated, left = _joined(turned)
            (right,) = arguments(negated, "neg", "input") or [None]
            source, first = _columns(left)
            if source is not x or not first or not _is_table(cos) or not _is_table(sin):
                continue
            half, widths = len(first), [fake(y).shape[-1] for y in (x, cos, sin)]
            if first == range(half) and _columns(right) == (x, range(half, 2 * half)) and same(widths, [2 * half] * 3):
                taken += node, straight, crossed, turned, negated, left, right
                return x, (cos, sin)
    return None


def _rotation_in_part(node: Node, taken: list[Node]) -> tuple[Node, tuple[Node, Node]] | None:
    rotated, rest = _joined(node)
    (x, kept), found = _columns(rest), _rotation(rotated, taken)
    if kept is None or not found or _columns(found[0]) != (x, range(kept.start)):
        return None
    taken += node, rest, found[0]
    return (x, found[1]) if kept == range(kept.start, fake(x).shape[-1]) else None


def _heads(node: Node, dtype: torch.dtype) -> _Heads | None:
    """If it is a rotation of `z.view(batch, length, -1, width).transpose(1, 2)`, perhaps with a norm of each head."""
    taken: list[Node] = []
    found = _rotation(node, taken) or _rotation_in_part(node, taken)
    if not found:
        return None
    late = layers.norm_of(found[0], dtype)
    turned = late.x if late else found[0]
    heads, *axes = arguments(turned, "transpose", "input", "dim0", "dim1") or [None]
    if axes not in ([1, 2], [2, 1]) or fake(heads).dim() != 4:
        return None
    norm = late or layers.norm_of(heads, dtype)
    view = norm.x if norm and not late else heads
    z: Any = view.args[0] if name_of(view) in ("view", "reshape", "unflatten") and view.args else None
    if not is_plain(z) or not same(fake(z).shape[:-1], fake(view).shape[:2]) or fake(z).dtype != fake(view).dtype:
        return None
    whole, columns = _columns(z)
    taken += turned, view, z, *(norm.members if norm else ())
    return _Heads(node, taken, whole or z, columns or range(fake(z).shape[-1]), found[1], norm)


def _readers(linears: list[Linear]) -> list[Node]:
    """The steps from their results to the next products, in the graph's order."""
    found, todo = set[Node](), [x.node for x in linears]
    while todo:
        users = [x for x in todo.pop().users if is_pure(x) and name_of(x) not in ("linear", "matmul")]
        todo += [x for x in users if x not in found]
        found.update(users)
    return sorted(found)


def _run(constants: tuple[Any, ...], *leaves: Any) -> Sequence[torch.Tensor]:
    *own, are_dense = constants
    tables = [x if x.dim() == 3 else x.squeeze(1) for x in leaves[9:11]]
    results = layers.run_norm(tuple(own), *leaves[:9], *tables, *leaves[11:])
    rotated = [x.transpose(1, 2) for x in results[:2]]
    rotated = [x.contiguous() if is_dense else x for x, is_dense in zip(rotated, are_dense, strict=True)]
    return *rotated, *(x.flatten(-2) for x in results[2:])


def _in_one_layer(linear: Linear, q: _Heads, k: _Heads) -> Node | None:
    """V, if the layer's columns are those of Q, K and V in turn."""
    end = k.columns.stop + len(k.columns)
    is_whole = [*q.columns, *k.columns] == [*range(k.columns.stop)] and same(fake(linear.node).shape[-1:], [end])
    values = [x for x in linear.node.users if _columns(x)[1] == range(k.columns.stop, end)]
    return values[0] if is_whole and len(values) == 1 and not (q.norm or k.norm) else None


def rotated_layer(node: Node, options: Options) -> Layer | None:
    """The layer that starts with a norm and ends in RoPE, of which this is a linear layer."""
    norm, linears = layers.normed_linears(node)
    if norm is None or len(linears) > 3 or any(type(fake(x.node).shape[-1]) is not int for x in linears):
        return None
    dtype, by_node = fake(node).dtype, {x.node: x for x in linears}
    rotated = [x for x in (_heads(y, dtype) for y in _readers(linears)) if x and x.linear in by_node]
    if len(rotated) != 2:
        return None
    q, k = sorted(rotated, key=lambda x: x.columns.start)
    width, norms = fake(q.result).shape[-1], [x.norm for x in (q, k) if x.norm]
    are_shared = all(x.all_input_nodes == y.all_input_nodes for x, y in zip(q.tables, k.tables, strict=True))
    if not are_shared or type(width) is not int or not same(fake(k.result).shape[-1:], [width]):
        raise Unfit("Q and K have different tables or heads")
    if len({x.epsilon for x in norms}) > 1 or any(x.adds_one != norm.adds_one for x in norms):
        raise Unfit("its norms are of different kinds")
    are_dense = tuple(not fake(x.result).transpose(1, 2).is_contiguous() for x in (q, k))
    if any(is_dense and not fake(x.result).is_contiguous() for x, is_dense in zip((q, k), are_dense, strict=True)):
        raise Unfit("the call's result would have another layout")
    ordered = [by_node[x] for x in dict.fromkeys([q.linear, k.linear, *by_node])]
    fields, others = f"writable_results=1 head_dim={width}", [x.node for x in ordered[2:]]
    if len(linears) == 1 and (v := _in_one_layer(linears[0], q, k)):
        fields, others = f"{fields} kv_heads={len(k.columns) // width}", [v]
    elif q.linear is k.linear or any(len(x.columns) != fake(x.linear).shape[-1] for x in (q, k)):
        raise Unfit("Q, K and V are not three layers, or the parts of one")
    text = f"{layers.text_of('norm_linear', norm, ordered[0], options)} {fields}"
    weights = [*(x for own in ordered for x in own[2:]), *[None] * (6 - 2 * len(ordered))]
    head_norms = *(x.norm and x.norm.weight for x in (q, k)), norms[0].epsilon if norms else None
    constants = text, 2 + len(others), dtype, (3, 5, 7), are_dense
    members = [*norm.members, *by_node, *q.members, *k.members, *others]
    members += [x for x in (*q.tables, *k.tables) if set(x.users) <= set(members)]
    tables = [x.all_input_nodes[0] if x in members else x for x in q.tables]
    given = constants, norm.x, norm.weight, norm.epsilon, *weights, *tables, *head_norms
    return layers.layer_of("norm_linear with RoPE", members, [q.result, k.result, *others], linears, _run, given)
