"""Message passing on a graph, without a row of features for each edge."""

from typing import Any

import torch
from torch import Tensor

from tremula.kernels.library import Library, kernel_operator

LIBRARY = Library("messages.cpp")


@kernel_operator("(Tensor ends, int nodes) -> (Tensor, Tensor)")
def sort_edges(ends: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """Where each node's edges start among the sorted ones, and those. ``ends`` are in range."""
    starts, order = ends.new_empty(nodes + 1), ends.new_empty(len(ends))
    LIBRARY.sort_edges(nodes, len(ends), ends.contiguous(), starts, order)
    return starts, order


@kernel_operator(
    "(Tensor starts, Tensor order, Tensor others, Tensor? weights, Tensor rows, Tensor? own) "
    "-> (Tensor, Tensor)"
)
def gather_sum(
    starts: Tensor,
    order: Tensor,
    others: Tensor,
    weights: Tensor | None,
    rows: Tensor,
    own: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """``rows`` and ``own`` are ``[nodes, groups, size]``, and ``weights`` ``[edges, groups]``."""
    nodes, (_, groups, size) = len(starts) - 1, rows.shape
    sums = rows.new_empty(nodes, groups, size)
    products = rows.new_empty(0 if own is None else len(order), groups)
    given = (
        x if x is None else x.contiguous() for x in (starts, order, others, weights, rows, own)
    )
    *operands, own = given
    LIBRARY.gather_sum(nodes, groups, size, *operands, sums, own, products)
    return sums, products


@kernel_operator("(Tensor starts, Tensor order, Tensor scores, float epsilon) -> Tensor")
def edge_softmax(starts: Tensor, order: Tensor, scores: Tensor, epsilon: float) -> Tensor:
    shares, operands = scores.new_empty(scores.shape), (starts, order, scores)
    sizes = (len(starts) - 1, scores.shape[1])
    LIBRARY.edge_softmax(*sizes, epsilon, *(x.contiguous() for x in operands), shares)
    return shares


@kernel_operator("(Tensor starts, Tensor order, Tensor shares, Tensor gradients) -> Tensor")
def edge_softmax_backward(
    starts: Tensor, order: Tensor, shares: Tensor, gradients: Tensor
) -> Tensor:
    results, operands = shares.new_empty(shares.shape), (starts, order, shares, gradients)
    sizes = (len(starts) - 1, shares.shape[1])
    LIBRARY.edge_softmax_backward(*sizes, *(x.contiguous() for x in operands), results)
    return results


class Messages(torch.autograd.Function):
    """Each of ``nodes`` targets gets the weighted sum of its edges' sources."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weights: Any, sources: Tensor, targets: Tensor, nodes: int
    ) -> Tensor:
        context.save_for_backward(x, weights, sources, targets)
        return gather_sum(*sort_edges(targets, nodes), sources, weights, x, None)[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, sources, targets = context.saved_tensors
        own = x if context.needs_input_grad[1] else None
        d_x, d_weights = gather_sum(*sort_edges(sources, len(x)), targets, weights, gradient, own)
        return d_x, None if own is None else d_weights, None, None, None


class EdgeSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: Tensor, ends: Tensor, nodes: int, epsilon: float) -> Tensor:
        starts, order = sort_edges(ends, nodes)
        shares = edge_softmax(starts, order, scores, epsilon)
        context.save_for_backward(starts, order, shares)
        return shares

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return edge_softmax_backward(*context.saved_tensors, gradient), None, None, None
