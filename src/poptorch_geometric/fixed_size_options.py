"""The size that every batch is padded to."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from torch_geometric.data import HeteroData
from tqdm import tqdm

Sizes = Any
"""A number or, for heterogeneous graphs, one for each type of node or edge."""


def validate_num_graphs(num_graphs: int) -> None:
    if num_graphs < 2:
        raise ValueError(
            "The number of graphs in the batch must be at least 2: a real one, and one to pad with."
        )


def _total(sizes: Sizes) -> int:
    return sum(sizes.values()) if isinstance(sizes, dict) else sizes


def _room_for(graphs: Iterable[Any], count: int) -> tuple[Sizes, Sizes, int]:
    """Nodes and edges for ``count`` of the largest, and one of each to spare; the most graphs."""
    nodes: dict[Any, int] = {}
    edges: dict[Any, int] = {}
    most = 0
    for graph in graphs:
        typed = isinstance(graph, HeteroData)
        for kind, store in graph.node_items() if typed else [(None, graph)]:
            nodes[kind] = max(nodes.get(kind, 1), store.num_nodes * count + 1)
        for kind, store in graph.edge_items() if typed else [(None, graph)]:
            edges[kind] = max(edges.get(kind, 1), store.num_edges * count + 1)
        most = max(most, getattr(graph, "num_graphs", 1))
    if not most:
        raise ValueError("There are no graphs to take the sizes from. Check the data set.")
    return nodes.get(None, nodes), edges.get(None, edges), most


class FixedSizeOptions:
    """Each count includes the padding, which needs a graph and a node of its own.

    Args:
        num_edges: By default, as many as a complete graph has.
        pad_graph_defaults: For padding graphs, the attributes that are not tensors.
    """

    def __init__(
        self,
        num_nodes: Sizes,
        num_edges: Sizes = None,
        num_graphs: int = 2,
        node_pad_value: float | None = None,
        edge_pad_value: float | None = None,
        graph_pad_value: float | None = None,
        pad_graph_defaults: dict[str, Any] | None = None,
    ) -> None:
        validate_num_graphs(num_graphs)
        self.num_nodes, self.num_graphs = num_nodes, num_graphs
        self.num_edges = num_edges or _total(num_nodes) * (_total(num_nodes) - 1)
        self.node_pad_value = node_pad_value or 0.0
        self.edge_pad_value = edge_pad_value or 0.0
        self.graph_pad_value = graph_pad_value or 0.0
        self.pad_graph_defaults = pad_graph_defaults or {}

    def is_hetero(self) -> bool:
        return isinstance(self.num_nodes, dict) and isinstance(self.num_edges, dict)

    def to_hetero(self, node_types: Sequence[Any], edge_types: Sequence[Any]) -> "FixedSizeOptions":
        """Give each type the size that is now one number."""
        if not isinstance(self.num_nodes, dict):
            self.num_nodes = dict.fromkeys(node_types, self.num_nodes)
        if not isinstance(self.num_edges, dict):
            self.num_edges = dict.fromkeys(edge_types, self.num_edges)
        return self

    @property
    def total_num_nodes(self) -> int:
        return _total(self.num_nodes)

    @property
    def total_num_edges(self) -> int:
        return _total(self.num_edges)

    @classmethod
    def from_dataset(
        cls,
        dataset: Any,
        batch_size: int,
        sample_limit: int | None = None,
        progress_bar: bool | None = None,
    ) -> "FixedSizeOptions":
        """Room for ``batch_size - 1`` of the largest of the first ``sample_limit`` graphs."""
        validate_num_graphs(batch_size)
        numbers = range(len(dataset))[:sample_limit]
        graphs = (dataset[i] for i in tqdm(numbers, "Measuring graphs", disable=not progress_bar))
        nodes, edges, _ = _room_for(graphs, batch_size - 1)
        return cls(nodes, edges, batch_size)

    @classmethod
    def from_loader(cls, loader: Iterable[Any], sample_limit: int = 1000) -> "FixedSizeOptions":
        """Room for the largest of ``sample_limit`` batches, over as many epochs as that takes."""
        batches = itertools.chain.from_iterable(itertools.repeat(loader, sample_limit))
        nodes, edges, graphs = _room_for(itertools.islice(batches, sample_limit), 1)
        return cls(nodes, edges, graphs + 1)

    def __repr__(self) -> str:
        counts = (
            f"num_{noun}s={getattr(self, f'num_{noun}s')} "
            f"(At least one {noun} reserved for padding)"
            for noun in ("node", "edge", "graph")
        )
        names = ("node_pad_value", "edge_pad_value", "graph_pad_value", "pad_graph_defaults")
        values = (f"{name}={getattr(self, name)}" for name in names)
        return f"{type(self).__name__}({', '.join((*counts, *values))})"
