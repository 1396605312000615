"""Packs graphs, in the order in which they come, into batches that are as full as they can be."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch.utils.data import RandomSampler, Sampler, SequentialSampler

__all__ = ["StreamPackingSampler"]


class StreamPackingSampler(Sampler[list[int]]):
    """Each batch leaves a node and an edge for every graph that it is short of.

    Args:
        max_num_nodes: By default, room for ``max_num_graphs`` of the largest graph. Edges likewise.
        allow_skip_data: Leave out a graph that fits in no batch, instead of raising.
    """

    def __init__(
        self,
        data_source: Any,
        max_num_graphs: int,
        max_num_nodes: int | None = None,
        max_num_edges: int | None = None,
        base_sampler: Any = None,
        allow_skip_data: bool | None = False,
    ) -> None:
        if base_sampler is not None and not len(base_sampler):
            raise ValueError(f"The sampler {base_sampler} is empty. It must yield an index.")
        if max_num_graphs is None or max_num_graphs < 1:
            raise ValueError(f"`max_num_graphs` must be at least 1, not {max_num_graphs}.")

        def limit(given: int | None, name: str) -> int:
            if given is None:
                return max(getattr(graph, name) for graph in data_source) * max_num_graphs
            if given < max_num_graphs:
                raise ValueError(f"`max_{name}` must be at least {max_num_graphs}, not {given}.")
            return given

        self.data_source, self.max_num_graphs = data_source, max_num_graphs
        self.max_num_nodes = limit(max_num_nodes, "num_nodes")
        self.max_num_edges = limit(max_num_edges, "num_edges")
        self.base_sampler = SequentialSampler(data_source) if base_sampler is None else base_sampler
        self.allow_skip_data = allow_skip_data

    def __iter__(self) -> Iterator[list[int]]:
        batch: list[int] = []
        nodes = edges = 0
        for index in self.base_sampler:
            graph = self.data_source[index]
            if not self._fits(len(batch) + 1, nodes + graph.num_nodes, edges + graph.num_edges):
                yield from [batch] if batch else []
                batch, nodes, edges = [], 0, 0
            if self._fits(len(batch) + 1, nodes + graph.num_nodes, edges + graph.num_edges):
                batch.append(index)
                nodes, edges = nodes + graph.num_nodes, edges + graph.num_edges
            elif not self.allow_skip_data:
                raise RuntimeError(
                    "The maximum number of graphs, nodes or edges specified is too small to fit "
                    f"in the single sample {index} with {graph.num_nodes} nodes and "
                    f"{graph.num_edges} edges. Allow more than {self.max_num_nodes} nodes and "
                    f"{self.max_num_edges} edges, or skip such samples with `allow_skip_data`."
                )
        yield from [batch] if batch else []

    def _fits(self, graphs: int, nodes: int, edges: int) -> bool:
        missing = self.max_num_graphs - graphs
        return 0 <= missing <= min(self.max_num_nodes - nodes, self.max_num_edges - edges)

    def __len__(self) -> int:
        if isinstance(self.base_sampler, RandomSampler):
            raise NotImplementedError(
                "Shuffled graphs pack into another number of batches each time, so a "
                f"{type(self).__name__} over a RandomSampler has no length. Iterate without len()."
            )
        return self._length

    @cached_property
    def _length(self) -> int:
        return sum(1 for _ in self)
