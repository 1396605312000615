"""Gives a convolution with frozen weights its batch norm, its residual sum and its ReLU.

The weights are scaled and packed by operators that ``frozen.hoist`` then takes out.
"""

from typing import Any

import torch
from torch import Tensor, fx

from tremula._torch import onednn
from tremula._torch.functional import bind_arguments
from tremula.backends.module import add_node, replace_node
from tremula.graph import value

aten = torch.ops.aten
_RESHAPES = (aten.reshape, aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze)


def pack_convolutions(graph: fx.Graph, frozen: set[fx.Node]) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        a, result = _arguments(node), value(node)
        plain = result.dim() == 4 and result.dtype == torch.float32 and not a["transposed"]
        fixed = _are_frozen(frozen, a["weight"], a["bias"]) and node not in frozen
        if plain and fixed and result.numel() and onednn.is_available():
            _pack(graph, node, a, frozen)


def _arguments(node: fx.Node) -> dict[str, Any]:
    return bind_arguments(node.target, node.args, dict(node.kwargs))


def _are_frozen(frozen: set[fx.Node], *nodes: fx.Node | None) -> bool:
    return all(node is None or node in frozen for node in nodes)


def _next(node: fx.Node, target: Any) -> tuple[fx.Node, fx.Node] | None:
    """The only reader of ``node``, if it is a ``target``, and the view that it reads."""
    images = value(node).shape[-3:]
    while len(node.users) == 1:
        (user,) = node.users
        if user.target is target:
            return user, node
        reshapes = getattr(user.target, "overloadpacket", None) in _RESHAPES
        if not reshapes or value(user).shape[-3:] != images:
            break
        node = user
    return None


def _fold_norm(graph: fx.Graph, weight: fx.Node, bias: Any, norm: dict[str, Any]) -> tuple:
    def add(op: Any, *args: Any) -> fx.Node:
        return add_node(graph, op, *args)

    scale = add(aten.rsqrt.default, add(aten.add.Tensor, norm["running_var"], norm["eps"]))
    if norm["weight"] is not None:
        scale = add(aten.mul.Tensor, scale, norm["weight"])
    shift = add(aten.neg.default, norm["running_mean"])
    shift = add(aten.mul.Tensor, add(aten.add.Tensor, shift, bias or 0), scale)
    return (
        add(aten.mul.Tensor, weight, add(aten.reshape.default, scale, [-1, 1, 1, 1])),
        add(aten.add.Tensor, shift, norm["bias"] or 0),
    )


def _norm_after(node: fx.Node, frozen: set[fx.Node]) -> tuple[dict[str, Any], fx.Node] | None:
    if (found := _next(node, aten.native_batch_norm.default)) is None:
        return None
    norm, results = _arguments(found[0]), list(found[0].users)
    operands = (norm[name] for name in ("weight", "bias", "running_mean", "running_var"))
    foldable = not norm["training"] and _are_frozen(frozen, *operands)
    if foldable and value(found[1]).dim() == 4 and [r.args[1] for r in results] == [0]:
        return norm, results[0]
    return None


def _sum_after(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The sum, and its other operand."""
    if (found := _next(node, aten.add.Tensor)) is None or found[0].kwargs:
        return None
    total, own = found
    for other in total.all_input_nodes:
        x: Tensor = value(other)
        if other is not own and (x.shape, x.dtype) == (value(own).shape, torch.float32):
            return total, other
    return None


def _pack(graph: fx.Graph, node: fx.Node, a: dict[str, Any], frozen: set[fx.Node]) -> None:
    norm, last = _norm_after(node, frozen) or (None, node)
    last, other = _sum_after(last) or (last, None)
    relu = _next(last, aten.relu.default)
    last = relu[0] if relu else last
    x, weight, bias = a["input"], a["weight"], a["bias"]
    geometry = (a["padding"], a["stride"], a["dilation"], a["groups"])
    with graph.inserting_before(last):
        if norm:
            weight, bias = _fold_norm(graph, weight, bias, norm)
        shape = list(value(x).shape)
        weight = add_node(graph, onednn.PACK_CONVOLUTION, weight, *geometry, shape, like=weight)
        if other is None:
            operands: tuple = (x, weight, bias, *geometry, "relu" if relu else "none", [], "")
        else:
            other = add_node(graph, aten.reshape.default, other, list(value(node).shape))
            after: tuple = ("add", None, "relu" if relu else None, [], None)
            operands = (x, other, weight, bias, *geometry, *after)
        op = onednn.CONVOLUTION if other is None else onednn.CONVOLUTION_AND_SUM
        result = add_node(graph, op, *operands, like=node)
        replace_node(last, add_node(graph, aten.reshape.default, result, list(value(last).shape)))
