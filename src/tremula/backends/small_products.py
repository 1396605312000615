"""Writes small matrix products as sums of products, which Inductor compiles in line.

A call to BLAS costs microseconds before it multiplies anything, and keeps the operators on
either side of it from fusing.
"""

from typing import Any

import torch
from torch import fx

from tremula.graph import value

aten = torch.ops.aten
_MOST_MULTIPLICATIONS = 2**16


def inline_small_products(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
            *bias, left, right = node.args
            size = value(left).numel() * value(right).shape[1]
            if 0 < size <= _MOST_MULTIPLICATIONS and value(node).dtype == torch.float32:
                with graph.inserting_before(node):
                    result = _sum_of_products(graph, left, right, *bias)
                result.meta["val"] = value(node)
                node.replace_all_uses_with(result)
                graph.erase_node(node)


def _sum_of_products(graph: fx.Graph, left: Any, right: Any, bias: Any = None) -> fx.Node:
    add = graph.call_function
    products = add(aten.mul.Tensor, (add(aten.unsqueeze.default, (left, 2)), right))
    total = add(aten.sum.dim_IntList, (products, [1]))
    total = add(aten.contiguous.default, (total,))
    return total if bias is None else add(aten.add.Tensor, (total, bias))
