"""Shortens the chains of views that lanes and derivatives leave. Each view is a call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tremula.graph import value

aten = torch.ops.aten
_RESHAPE = aten.reshape.default
_MAY_ONLY_RESHAPE = (aten.unsqueeze.default, aten.squeeze.dim, aten.select.int, aten.expand.default)
_METHODS: dict[Any, str] = {
    _RESHAPE: "reshape",
    aten.permute.default: "permute",
    aten.transpose.int: "transpose",
    aten.t.default: "t",
}


def _long_axes(node: fx.Node) -> list[int]:
    return [size for size in value(node).shape if size != 1]


def _order(node: fx.Node, before: Sequence[int]) -> list[int]:
    """The numbers of a transposition's long axes, given those of its operand's."""
    shape = value(node.all_input_nodes[0]).shape
    numbers = iter(before)
    axes = [None if size == 1 else next(numbers) for size in shape]
    settings: Any = node.args[1:]
    if node.target is aten.permute.default:
        axes = [axes[axis] for axis in settings[0]]
    elif axes:
        first, second = settings or (0, -1)
        axes[first], axes[second] = axes[second], axes[first]
    return [number for number in axes if number is not None]


def shorten_views(graph: fx.Graph) -> None:
    # Each view that only moves axes, or adds and drops axes of one: whose, and in which order.
    moved: dict[fx.Node, tuple[fx.Node, list[int]]] = {}
    views = []
    for node in graph.nodes:
        if node.target not in _METHODS and node.target not in _MAY_ONLY_RESHAPE:
            continue
        (source,), shape = node.all_input_nodes, value(node).shape
        if shape.numel() != value(source).numel() or not shape.numel():
            continue
        origin, order = moved.get(source) or (source, list(range(len(_long_axes(source)))))
        if node.target in _METHODS and node.target is not _RESHAPE:
            moved[node] = origin, _order(node, order)
        else:
            node.target = _RESHAPE
            if _long_axes(node) == _long_axes(source):
                moved[node] = origin, order
        if node in moved and moved[node][1] == sorted(order):  # The moves undo each other.
            node.target, source = _RESHAPE, origin
        if node.target is _RESHAPE:
            source = source.all_input_nodes[0] if source.target is _RESHAPE else source
            node.args, node.kwargs = (source, list(shape)), {}
            if shape == value(source).shape:
                node.replace_all_uses_with(source)
        views.append(node)
    for node in reversed(views):
        if node.users:  # A method is called in a third of an operator's time.
            node.op, node.target = "call_method", _METHODS[node.target]
        else:
            graph.erase_node(node)
