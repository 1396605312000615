"""Parts the work that depends only on unchanging weights from the rest of a routine."""

import hashlib
import operator
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, fx

from tremula.graph import Graph, Key, Spec, ancestors, descendants, is_view, value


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


def recipes(prelude: Graph, sources: Mapping[Key, Key | Tensor]) -> dict[Key, str]:
    """For each output, a name that is equal only if the operators and their ``sources`` are."""

    def name(*parts: object) -> str:
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def content(x: Key | Tensor) -> object:
        if not isinstance(x, Tensor):
            return x
        data = x.resolve_conj().reshape(-1).view(torch.uint8).numpy()
        return x.shape, x.dtype, hashlib.sha256(data.data).digest()

    names = {n: name(content(sources[k]), Spec.of(value(n))) for k, n in prelude.inputs.items()}
    for node in prelude.nodes:
        names[node] = name(node.target, fx.map_arg((node.args, node.kwargs), names.__getitem__))
    return {key: names[node] for key, node in prelude.outputs.items()}
