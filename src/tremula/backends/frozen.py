"""Moves the work that depends only on unchanging weights out of a routine."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from tremula.backends.module import Kernel, to_kernel
from tremula.graph import Spec, ancestors, descendants, is_view, value


def frozen_nodes(graph: fx.Graph, arguments: Collection[fx.Node]) -> set[fx.Node]:
    """``arguments``, and what is computed from them and from nothing else."""
    fixed = set(arguments)
    for node in graph.nodes:
        pure = node.target is operator.getitem or (
            getattr(node.target, "namespace", None) in ("aten", "mkldnn")
        )
        if pure and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
    return fixed & descendants(arguments)


@dataclass(frozen=True)
class Prelude:
    """Runs when the weights have changed. Its results follow the routine's own arguments."""

    positions: tuple[int, ...]
    """Of the routine's arguments that it reads."""
    specs: tuple[Spec, ...]
    _function: Kernel

    def __call__(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(self._function(arguments), self.specs, strict=True)
        return [x if x.is_mkldnn or Spec.of(x) == s else s.empty().copy_(x) for x, s in pairs]


def hoist(graph: fx.Graph, arguments: Collection[fx.Node]) -> Prelude:
    """Turn the frozen values that ``graph`` uses into further arguments."""
    frozen = frozen_nodes(graph, arguments)
    read = {x for node in graph.nodes if node not in frozen for x in node.all_input_nodes}
    owners = ancestors(read & frozen, is_view)
    hoisted = [n for n in graph.nodes if n in owners and n.op != "placeholder" and not is_view(n)]
    needed, prelude = ancestors(hoisted), fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if node in needed:
            copies[node] = prelude.node_copy(node, copies.__getitem__)
    prelude.output([copies[node] for node in hoisted])
    placeholders = graph.find_nodes(op="placeholder")
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for number, node in enumerate(hoisted):
            argument = graph.placeholder(f"frozen{number}")
            argument.meta["val"] = value(node)
            node.replace_all_uses_with(argument)
    for node in reversed(graph.nodes):
        if node in frozen and node.op != "placeholder" and not node.users:
            graph.erase_node(node)
    return Prelude(
        tuple(position for position, node in enumerate(placeholders) if node in needed),
        tuple(Spec.of(torch.empty_like(value(node))) for node in hoisted),
        to_kernel(prelude),
    )
