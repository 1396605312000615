"""Collectives within a group of ranks, as routines hold them. The runtime implements them."""

import itertools

from torch import Tensor, fx

from tremula.graph import family_of
from tremula.ops.primitives import define, primitives
from tremula.plan import Grouping

_SCHEMA = "(Tensor x, int size, int stride, Tensor? after) -> Tensor"
define(f"all_reduce{_SCHEMA}", lambda x, *_: x.new_empty(x.shape))
define(f"all_gather{_SCHEMA}", lambda x, size, *_: x.new_empty(len(x) * size, *x.shape[1:]))
define(f"reduce_scatter{_SCHEMA}", lambda x, size, *_: x.new_empty(len(x) // size, *x.shape[1:]))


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
    ours = (primitives.all_reduce, primitives.all_gather, primitives.reduce_scatter)
    for last, node in itertools.pairwise(node for node in graph.nodes if family_of(node) in ours):
        node.update_arg(3, last)
