"""Zeroes the tokens whose labels are ignored, in the layers after tokens last meet.

Nothing reads those rows again, and the CPU's products leave out rows of zeros. So masked-language
training multiplies only the masked tokens in its last feed-forward layer and in its head.
"""

import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from tremula._torch.retracing import retrace_some
from tremula.graph import Graph, ancestors, call, is_pointwise, tensors_in, value
from tremula.kernels.rows import arguments
from tremula.program import Program, note

aten = torch.ops.aten
_LEAST_WIDTH, _LEAST_ROWS = 512, 128
"""Beside a smaller product, the pass that zeroes would cost too much when nothing is ignored."""
_PRODUCTS = (aten.mm.default, aten.addmm.default)
_KEEP_ROWS = (
    *(aten.view.default, aten._unsafe_view.default, aten.alias.default),
    *(aten.clone.default, aten._to_copy.default),
)


def _rows(node: fx.Node) -> int:
    return math.prod(next(tensors_in(value(node))).shape[:-1])


def _row_operands(node: fx.Node) -> list[Any]:
    """The operands of which each row makes only the same row of the result."""
    if node.target is operator.getitem:
        return [node.args[0]] if node.args[1] == 0 else []
    a = arguments(node)
    if node.target in _PRODUCTS:
        return [x for x in node.args[-2:-1] if node.args.count(x) == 1]
    if node.target is aten.native_layer_norm.default:
        return [a["input"]] if len(a["normalized_shape"]) == 1 else []
    if node.target in (aten._log_softmax.default, aten.mean.dim):
        last = value(a["self"]).dim() - 1
        along_rows = a["dim"] in (-1, last, [-1], [last]) and a.get("keepdim", True)
        return [a["self"]] if along_rows else []
    return node.all_input_nodes if is_pointwise(node) or node.target in _KEEP_ROWS else []


def _tail(graph: Graph, loss: fx.Node) -> set[fx.Node]:
    """The nodes whose rows matter only if the loss's labels for them do."""
    scores = loss.all_input_nodes[0]
    readers, outputs, tail = {scores: {loss}}, set(graph.outputs.values()), set()
    for node in reversed(graph.nodes):
        if node in readers and readers[node] == set(node.users) and node not in outputs:
            tail.add(node)
            for x in _row_operands(node):
                if _rows(x) == _rows(node):
                    readers.setdefault(x, set()).add(node)
    return tail


def _blanked(graph: Graph, loss: fx.Node) -> Graph:
    scores, labels, _, _, ignored = arguments(loss).values()
    if value(scores).dim() != 2 or _rows(scores) < _LEAST_ROWS:
        return graph
    tail, early = _tail(graph, loss), ancestors([labels])
    # The last product is the output layer, which skips these rows by itself.
    products = [node for node in graph.nodes if node in tail and node.target in _PRODUCTS][:-1]
    weights = {node: value(node.args[-1]) for node in products}  # type: ignore[arg-type]
    wide = [
        node
        for node, weight in weights.items()
        if min(weight.shape) >= _LEAST_WIDTH and weight.dtype == torch.float32
    ]
    # A classifier of whole samples seldom ignores any.
    of_tokens = any(x.dim() > 2 for node in tail for x in tensors_in(value(node)))
    from_data = not any(x.is_floating_point() for node in early for x in tensors_in(value(node)))
    if not (wide and of_tokens and from_data):
        return graph
    live: list[Tensor] = []

    def apply(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node in wide:
            args = (*args[:-2], args[-2].where(live[0], 0), args[-1])
        result = call(node, args, kwargs)
        if node is labels:
            live.append((result != ignored).unsqueeze(1))
        return result

    labels_first = sorted(graph.nodes, key=lambda node: node not in early)
    graph = replace(graph, nodes=tuple(labels_first))
    return retrace_some(graph, {labels, *wide}.__contains__, apply)


def zero_ignored_rows(program: Program) -> Program:
    """It follows the checks, which make the labels a node of their own."""
    graph = program.graph
    losses = [node for node in graph.nodes if node.target is aten.nll_loss_forward.default]
    # The labels move to the front, which would disturb stages and checkpoints.
    parted = len(program.blocks) > 1 or any(note(node).section for node in graph.nodes)
    if len(losses) != 1 or parted:
        return program
    return replace(program, graph=_blanked(graph, losses[0]))
