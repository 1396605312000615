"""Parts the work that depends only on unchanging weights from the rest of a routine."""

import operator
from collections.abc import Collection

from torch import fx

from tremula.graph import Graph, Key, ancestors, descendants, is_view


def is_pure(node: fx.Node) -> bool:
    """Not so collectives, calls to the host, and users' own operators."""
    spaces = ("aten", "prims", "mkldnn", "tremula_kernels")
    return node.target is operator.getitem or getattr(node.target, "namespace", None) in spaces


def frozen_nodes(graph: Graph, unchanging: Collection[Key]) -> set[fx.Node]:
    """Constants and ``unchanging`` inputs, and what is computed from them and from nothing else."""
    inputs = [n for key, n in graph.inputs.items() if key in unchanging or key in graph.constants]
    fixed = set(inputs)
    for node in graph.nodes if inputs else ():
        if is_pure(node) and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
    return fixed & descendants(inputs)


def hoist(graph: Graph, unchanging: Collection[Key]) -> tuple[Graph | None, Graph]:
    """A graph to run when the weights have changed, and one that takes its results as inputs."""
    frozen = frozen_nodes(graph, unchanging)
    read = {x for node in graph.nodes if node not in frozen for x in node.all_input_nodes}
    owners = ancestors(read & frozen, is_view)
    hoisted = [n for n in graph.nodes if n in owners and not is_view(n)]
    if not hoisted:
        return None, graph
    keys = {node: Key("frozen", number) for number, node in enumerate(hoisted)}

    prelude = graph.extract({key: node for node, key in keys.items()})
    return prelude, graph.extract(graph.outputs, keys)
