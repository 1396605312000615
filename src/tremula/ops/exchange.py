"""Collectives within a group of ranks, as routines hold them. The runtime implements them."""

import itertools

from torch import Tensor, fx

from tremula.ops.primitives import library, primitives
from tremula.plan import Grouping

_RESULT_LENGTHS = {
    "all_reduce": lambda length, size: length,
    "all_gather": lambda length, size: length * size,
    "reduce_scatter": lambda length, size: length // size,
}


def _define(name: str) -> None:
    def result(x: Tensor, size: int, stride: int, after: Tensor | None) -> Tensor:
        return x.new_empty(_RESULT_LENGTHS[name](len(x), size), *x.shape[1:])

    library.define(f"{name}(Tensor x, int size, int stride, Tensor? after) -> Tensor")
    library.impl(name, result, "Meta")


for _name in _RESULT_LENGTHS:
    _define(_name)


def all_reduce(x: Tensor, ranks: Grouping) -> Tensor:
    """The sum over the group."""
    return x if ranks.size == 1 else primitives.all_reduce(x, ranks.size, ranks.stride, None)


def all_gather(x: Tensor, ranks: Grouping) -> Tensor:
    """Every member's ``x``, joined along the first axis."""
    return x if ranks.size == 1 else primitives.all_gather(x, ranks.size, ranks.stride, None)


def reduce_scatter(x: Tensor, ranks: Grouping) -> Tensor:
    """This member's share of the first axis of the sum."""
    return x if ranks.size == 1 else primitives.reduce_scatter(x, ranks.size, ranks.stride, None)


def keep_order(graph: fx.Graph) -> None:
    """Make each collective depend on the last, or a compiler might order them by rank."""
    ours = {getattr(primitives, name).default for name in _RESULT_LENGTHS}
    for last, node in itertools.pairwise(node for node in graph.nodes if node.target in ours):
        node.update_arg(3, last)
