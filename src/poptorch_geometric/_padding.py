"""Makes the graphs that fill a batch, and trims graphs that overfill one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from poptorch_geometric.fixed_size_options import FixedSizeOptions

Counts = Mapping[Any, int]
"""By type of node or edge. A homogeneous graph's one type is None."""
_MASKS = ("train_mask", "val_mask", "test_mask")


def stores(graph: Any, noun: str) -> dict[Any, Any]:
    """The graph's stores of ``nodes`` or of ``edges``, by type."""
    if isinstance(graph, HeteroData):
        return dict(graph.node_items() if noun == "nodes" else graph.edge_items())
    if isinstance(graph, Data):
        return {None: graph.stores[0]}
    raise ValueError(f"Unsupported data type: {type(graph)}")


def counts(graphs: Sequence[Any], noun: str) -> dict[Any, list[int]]:
    found: dict[Any, list[int]] = {}
    for graph in graphs:
        for kind, store in stores(graph, noun).items():
            found.setdefault(kind, []).append(getattr(store, f"num_{noun}"))
    return found


def trimmed(graphs: Sequence[Any], noun: str, limits: Counts) -> list[Any]:
    """With nodes or edges dropped at random. As far as it can, each graph keeps one.

    A sampled neighbourhood keeps its seeds, which are its first ``batch_size`` nodes.
    """
    masks: dict[Any, Sequence[Tensor]] = {}
    for kind, sizes in counts(graphs, noun).items():
        if sum(sizes) <= limits[kind]:
            continue
        if noun == "nodes" and limits[kind] < len(graphs):
            raise RuntimeError(
                f"The number of nodes to trim to ({limits[kind]}) is less than the number of "
                f"graphs in the batch ({len(graphs)}), so some would be empty. Allow more nodes."
            )
        priority = torch.rand(sum(sizes))
        for graph, own in zip(graphs, priority.split(sizes), strict=True):
            seeds = stores(graph, noun)[kind].get("batch_size") if noun == "nodes" else None
            if isinstance(seeds, int):
                own[:seeds] += 1
            if len(own):
                own[own.argmax()] += 1
        kept = torch.zeros(len(priority), dtype=torch.bool)
        masks[kind] = kept.index_fill_(0, priority.topk(limits[kind]).indices, True).split(sizes)
    if not masks:
        return list(graphs)
    method = "subgraph" if noun == "nodes" else "edge_subgraph"
    chosen = ({kind: parts[i] for kind, parts in masks.items()} for i in range(len(graphs)))
    return [getattr(g, method)(own.get(None, own)) for g, own in zip(graphs, chosen, strict=True)]


def padding(
    graphs: Sequence[Any], count: int, nodes: Counts, edges: Counts, options: FixedSizeOptions
) -> list[Any]:
    """``count`` graphs like ``graphs``, which share the spare ``nodes`` and ``edges`` evenly."""
    model, levels = graphs[0], _levels(graphs)
    made: list[Any] = []
    fills = {"nodes": options.node_pad_value, "edges": options.edge_pad_value}
    for number in range(count):
        if made and all(number != n % count for n in (*nodes.values(), *edges.values())):
            made.append(made[-1])  # Their sizes are the same.
            continue
        sizes = {
            noun: {kind: n // count + (number < n % count) for kind, n in spare.items()}
            for noun, spare in (("nodes", nodes), ("edges", edges))
        }
        graph = HeteroData() if isinstance(model, HeteroData) else Data()
        for (kind, name), noun in levels.items():
            x, store = (
                (model if kind is None else model[kind])[name],
                graph[kind] if kind else graph,
            )
            if name == "num_nodes":
                store[name] = sizes["nodes"].get(kind, 0)
            elif not isinstance(x, Tensor):
                store[name] = options.pad_graph_defaults.get(name, x)
            elif noun is None:
                store[name] = torch.full_like(x, options.graph_pad_value)
            elif name == "edge_index":
                # A graph without nodes lends its edges to the last padding node before it.
                ends = (kind[0], kind[-1]) if kind else (None, None)
                local = [[-(not sizes["nodes"][end] and nodes[end] > 0)] for end in ends]
                store[name] = x.new_tensor(local).repeat(1, sizes["edges"][kind])
            else:
                shape = list(x.shape)
                shape[model.__cat_dim__(name, x)] = sizes[noun][kind]
                store[name] = x.new_full(shape, False if name in _MASKS else fills[noun])
        made.append(graph)
    return made


def _levels(graphs: Sequence[Any]) -> dict[tuple[Any, str], str | None]:
    """By type and name, whether an attribute has a row for each of ``nodes`` or ``edges``."""
    model = graphs[0]
    if isinstance(model, HeteroData):
        levels: dict[tuple[Any, str], str | None] = {(None, n): None for n in model._global_store}
        for noun in ("nodes", "edges"):
            levels |= {(k, name): noun for k, own in stores(model, noun).items() for name in own}
        return levels

    def level(name: str) -> str | None:
        """One graph alone may have as many nodes as it has edges, or a label's elements."""
        x = model[name]
        if not isinstance(x, Tensor) or not x.dim():
            return None
        rows = [graph[name].shape[model.__cat_dim__(name, x)] for graph in graphs]
        nouns = ("edges", "nodes") if "edge" in name else ("nodes", "edges")
        if name == "y" and set(rows) == {1}:
            return None
        return next((noun for noun in nouns if rows == counts(graphs, noun)[None]), None)

    return {(None, name): level(name) for name in model.stores[0]}
