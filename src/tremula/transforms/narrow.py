"""Computes only the rows of a layer that are read.

A transformer that classifies by its first token, or predicts from its last, still computes its
last layer for all of them. Here a selection moves up through the operators that treat rows apart.
"""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tremula._torch.functional import bind_arguments
from tremula._torch.retracing import retrace_some
from tremula.graph import Graph, call, descendants, is_pointwise, tensors_in, value
from tremula.kernels.rows import arguments
from tremula.program import Program

aten = torch.ops.aten
_LEAST_PRODUCT = 2**22
"""Narrowing a product of fewer multiplications saves less than the slices cost."""


class Window(NamedTuple):
    """The elements whose row-major ``index // inner % size`` is in ``kept``. Views keep that."""

    inner: int
    size: int
    kept: range

    def axis(self, shape: Sequence[int]) -> int | None:
        """The one axis that the window cuts."""
        for axis in range(len(shape)):
            below = math.prod(shape[axis + 1 :])
            if self.inner % below == 0 and below * shape[axis] % (self.inner * self.size) == 0:
                return axis
        return None

    def moved(self, old: Sequence[int], new: Sequence[int], axis: int) -> "Window":
        """The same cut, along ``axis`` of another shape."""
        within = self.inner // math.prod(old[self._axis(old) + 1 :])
        return self._replace(inner=within * math.prod(new[axis + 1 :]))

    def narrowed(self, shape: Sequence[int]) -> list[int]:
        axis = self._axis(shape)
        return [*shape[:axis], shape[axis] // self.size * len(self.kept), *shape[axis + 1 :]]

    def cut(self, x: Tensor) -> Tensor:
        axis = self._axis(x.shape)
        parts = x.unflatten(axis, (-1, self.size, self.inner // math.prod(x.shape[axis + 1 :])))
        return parts.narrow(axis + 1, self.kept.start, len(self.kept)).flatten(axis, axis + 2)

    def _axis(self, shape: Sequence[int]) -> int:
        axis = self.axis(shape)
        assert axis is not None
        return axis


def _shape(node: fx.Node) -> Sequence[int]:
    """Of the first result."""
    return next(tensors_in(value(node))).shape


def _selection(node: fx.Node) -> Window | None:
    """What a node reads of its operand, if that is at most half."""
    if node.target not in (aten.select.int, aten.slice.Tensor):
        return None
    a = arguments(node)
    shape = _shape(a["self"])
    axis = a["dim"] % len(shape)
    whole = range(shape[axis])
    if node.target is aten.select.int:
        kept = whole[a["index"] :][:1]
    else:
        kept = whole[a["start"] : a["end"] : a["step"]]
    if kept.step != 1 or not value(node).numel() or 2 * len(kept) > len(whole):
        return None
    return Window(math.prod(shape[axis + 1 :]), len(whole), kept)


Axes = dict[str, int | None] | None
"""By argument, the axis that matches one of the result's. The others are needed whole."""


def _broadcast(node: fx.Node, axis: int, *names: str) -> dict[str, int | None]:
    a, axes = arguments(node), {}
    for name in names or a:
        if isinstance(a[name], fx.Node):
            own = axis + len(_shape(a[name])) - len(_shape(node))
            axes[name] = own if own >= 0 and _shape(a[name])[own] > 1 else None
    return axes


def _expand(node: fx.Node, a: dict[str, Any], axis: int) -> Axes:
    return _broadcast(node, axis, "self")


def _permute(node: fx.Node, a: dict[str, Any], axis: int) -> Axes:
    return {"self": a["dims"][axis] % len(a["dims"])}


def _transpose(node: fx.Node, a: dict[str, Any], axis: int) -> Axes:
    first, second = (a[name] % len(_shape(node)) for name in ("dim0", "dim1"))
    return {"self": {first: second, second: first}.get(axis, axis)}


def _along_other_axes(node: fx.Node, a: dict[str, Any], axis: int) -> Axes:
    rank, dims = len(_shape(node)), [a["dim"]] if isinstance(a["dim"], int) else a["dim"]
    if not dims or not a.get("keepdim", True) or axis in [dim % rank for dim in dims]:
        return None
    return {next(iter(a)): axis}


def _layer_norm(node: fx.Node, a: dict[str, Any], axis: int) -> Axes:
    return {"input": axis} if axis < len(_shape(node)) - len(a["normalized_shape"]) else None


def _product(node: fx.Node, a: dict[str, Any], axis: int) -> Axes:
    if axis != len(_shape(node)) - 2:
        return None
    return {"mat1": 0, **_broadcast(node, 0, "self")} if "mat1" in a else {"self": axis}


def _attention(node: fx.Node, a: dict[str, Any], axis: int) -> Axes:
    if axis != 2 or a["is_causal"]:
        return None
    return {"query": 2, **_broadcast(node, 2, "attn_mask")}


_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim)
_COPIES = (aten._to_copy.default, aten.clone.default, aten.alias.default, aten.detach.default)
_RULES: dict[Any, Callable[[fx.Node, dict[str, Any], int], Axes]] = {
    aten.expand.default: _expand,
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
    **dict.fromkeys(
        (aten.mean.dim, aten.sum.dim_IntList, aten._softmax.default, aten._safe_softmax.default),
        _along_other_axes,
    ),
    aten._log_softmax.default: _along_other_axes,
    aten.native_layer_norm.default: _layer_norm,
    **dict.fromkeys(_PRODUCTS, _product),
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
}


def _needs(node: fx.Node, window: Window) -> dict[str, Window] | None:
    """The windows of its arguments that give a window of a node, or None if none do."""
    shape = _shape(node)
    if not math.prod(shape) or (axis := window.axis(shape)) is None:
        return None
    if node.target is operator.getitem:
        return {"self": window} if node.args[1] == 0 else None
    if node.target in _VIEWS:
        fits = window.axis(_shape(node.all_input_nodes[0])) is not None
        return {"self": window} if fits else None
    axes: Axes = None
    if node.target in _RULES:
        axes = _RULES[node.target](node, arguments(node), axis)
    elif node.target in _COPIES or is_pointwise(node):
        axes = _broadcast(node, axis) if isinstance(value(node), Tensor) else None
    if axes is None:
        return None
    a = arguments(node)
    return {n: window.moved(shape, _shape(a[n]), own) for n, own in axes.items() if own is not None}


def _operands(node: fx.Node) -> list[tuple[str, fx.Node]]:
    if node.target is operator.getitem:
        return [("self", node.all_input_nodes[0])]
    return [(name, x) for name, x in arguments(node).items() if isinstance(x, fx.Node)]


def _windows(graph: Graph, selections: Collection[fx.Node]) -> dict[fx.Node, Window]:
    """The nodes of which every reader wants the same window, and which can give it."""
    wanted: dict[fx.Node, set[Window | None]] = {node: {None} for node in graph.outputs.values()}
    windows = {}
    for node in reversed(graph.nodes):
        window, *others = wanted.get(node, {None})
        needs: Any = {"self": _selection(node)} if node in selections else None
        if needs is None and window and not others and (needs := _needs(node, window)) is not None:
            windows[node] = window
        elif not isinstance(value(node), Tensor):  # Its results are whole too, then.
            for result in node.users:
                windows.pop(result, None)
        for name, x in _operands(node) if needs else [("", x) for x in node.all_input_nodes]:
            wanted.setdefault(x, set()).add((needs or {}).get(name))
    return windows


def _narrowed(graph: Graph) -> Graph:
    selections = {node for node in graph.nodes if _selection(node)}
    # A strided view depends on where its operand lies in memory.
    if not selections or graph.uses([aten.as_strided.default, aten.as_strided_scatter.default]):
        return graph
    windows = _windows(graph, selections)
    large = [
        node
        for node in windows
        if node.target in _PRODUCTS
        and value(node).numel() * _shape(node.all_input_nodes[-1])[-2] >= _LEAST_PRODUCT
    ]
    after = descendants(large, windows.__contains__)
    selections = {node for node in selections if node.args[0] in after}
    windows = _windows(graph, selections)
    if not windows:
        return graph

    def apply(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node in selections and node.args[0] in windows:
            return args[0].reshape(_shape(node))
        if (window := windows.get(node)) is None:
            return call(node, args, kwargs)
        a, operands = bind_arguments(node.target, args, kwargs), dict(_operands(node))
        for name, part in (_needs(node, window) or {}).items():
            a[name] = a[name] if operands[name] in windows else part.cut(a[name])
        if node.target in _VIEWS:
            return a["self"].reshape(window.narrowed(_shape(node)))
        if node.target is aten.expand.default:
            return a["self"].expand(window.narrowed(_shape(node)))
        return call(node, tuple(a.values())[: len(args)], {name: a[name] for name in kwargs})

    return retrace_some(graph, {*windows, *selections}.__contains__, apply)


def skip_unread_rows(program: Program) -> Program:
    return replace(program, graph=_narrowed(program.graph))
