"""Collaters: graphs into one micro-batch of a fixed size, and micro-batches into a call's batch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch_geometric.data import HeteroData

from poptorch_geometric import _padding
from poptorch_geometric.fixed_size_options import FixedSizeOptions
from poptorch_geometric.pyg_collate import Collater, Names
from poptorch_geometric.types import PyGArgsParser

__all__ = ["CombinedBatchingCollater", "FixedSizeCollater", "make_exclude_keys"]


def make_exclude_keys(include_keys: Iterable[str], data: Any) -> tuple[str, ...]:
    """The names of all of a graph's attributes but ``include_keys``."""
    return tuple({name for store in data.stores for name in store}.difference(include_keys))


class FixedSizeCollater(Collater):
    """Adds padding graphs until the batch has the sizes of ``fixed_size_options``.

    Args:
        add_masks_to_batch: Mark what is real in ``graphs_mask``, ``nodes_mask`` and ``edges_mask``.
        trim_nodes: Drop nodes at random from a batch that has too many, instead of raising.
        trim_edges: The same for edges.
    """

    def __init__(
        self,
        fixed_size_options: FixedSizeOptions,
        add_masks_to_batch: bool | None = False,
        trim_nodes: bool | None = False,
        trim_edges: bool | None = False,
        follow_batch: Names = None,
        exclude_keys: Names = None,
    ) -> None:
        super().__init__(follow_batch, exclude_keys)
        self.opts, self.add_masks_to_batch = fixed_size_options, add_masks_to_batch
        self.trim_nodes, self.trim_edges = trim_nodes, trim_edges

    def __call__(self, data_list: list[Any]) -> Any:
        if not isinstance(data_list, list):
            raise TypeError(f"Expected list, got {type(data_list).__name__}.")
        if isinstance(first := data_list[0], HeteroData):
            self.opts.to_hetero(first.node_types, first.edge_types)
        real, total = len(data_list), self.opts.num_graphs
        if real > total:
            raise RuntimeError(
                f"The batch has {real} graphs, and needs one more for padding, but the fixed size "
                f"options have room for only {total}. Raise num_graphs."
            )
        graphs = self._prune_nodes(data_list) if self.trim_nodes else data_list
        graphs = self._prune_edges(graphs) if self.trim_edges else graphs
        if self.trim_nodes and any(self._spare(graphs, "edges").values()):
            # Padding edges must have a padding node to end at.
            limits = {kind: max(n - 1, real) for kind, n in self._limits(graphs, "nodes").items()}
            graphs = _padding.trimmed(graphs, "nodes", limits)
        spare = {noun: self._spare(graphs, noun) for noun in ("nodes", "edges")}
        if real == total and any(n for sizes in spare.values() for n in sizes.values()):
            raise RuntimeError(
                f"Requested to pad a batch to {total} graphs but collater got a list of {real} "
                "graphs, which leaves none to hold the spare nodes and edges. Raise num_graphs."
            )
        filling = _padding.padding(graphs, total - real, spare["nodes"], spare["edges"], self.opts)
        batch = super().__call__([*graphs, *filling])
        if self.add_masks_to_batch:
            batch.graphs_mask = torch.arange(total) < real
            for noun, sizes in spare.items():
                limits = self._limits(graphs, noun)
                for kind, store in _padding.stores(batch, noun).items():
                    store[f"{noun}_mask"] = torch.arange(limits[kind]) < limits[kind] - sizes[kind]
        return batch

    def _prune_nodes(self, graphs: Sequence[Any]) -> list[Any]:
        return _padding.trimmed(graphs, "nodes", self._limits(graphs, "nodes"))

    def _prune_edges(self, graphs: Sequence[Any]) -> list[Any]:
        return _padding.trimmed(graphs, "edges", self._limits(graphs, "edges"))

    def _limits(self, graphs: Sequence[Any], noun: str) -> dict[Any, int]:
        sizes, kinds = getattr(self.opts, f"num_{noun}"), _padding.stores(graphs[0], noun)
        if not isinstance(sizes, dict):
            return dict.fromkeys(kinds, sizes)
        for kind in kinds.keys() - sizes.keys():
            raise AssertionError(
                f"{noun[:-1].title()} type {kind} exists in the data but not in the fixed size "
                f"options. Add it to their num_{noun}."
            )
        return {kind: sizes[kind] for kind in kinds}

    def _spare(self, graphs: Sequence[Any], noun: str) -> dict[Any, int]:
        limits = self._limits(graphs, noun)
        spare = {kind: limits[kind] - sum(n) for kind, n in _padding.counts(graphs, noun).items()}
        for kind in (kind for kind, n in spare.items() if n < 0):
            what = noun if kind is None else f"{kind} {noun}"
            raise RuntimeError(
                f"The fixed sizes given don't allocate enough space for the number of {what} "
                f"required to fit {len(graphs)} sample(s) into a batch ({self.opts.num_graphs} "
                f"including extra padded graph(s)). Increase the maximum number of {what}, "
                f"currently set to {limits[kind]}, or set `trim_{noun}` to remove any excess "
                f"{what} to achieve the given maximum number of {what}."
            )
        return spare


class CombinedBatchingCollater:
    """Collates each ``mini_batch_size`` graphs apart, and joins the results along their first axis.

    So ``edge_index`` gets the shape ``[2 * micro-batches, edges]``, which the model splits again.
    """

    def __init__(self, collater: Callable[[Any], Any], mini_batch_size: int | None = None) -> None:
        self.collater, self.mini_batch_size = collater, mini_batch_size
        self.parser = PyGArgsParser()

    def __call__(self, batch: Sequence[Any]) -> Any:
        size = self.mini_batch_size or len(batch)
        if len(batch) % size:
            raise AssertionError(
                f"Invalid batch size. Got {len(batch)} graphs and `mini_batch_size={size}`."
            )
        parts = [self.collater(batch[at : at + size]) for at in range(0, len(batch), size)]
        columns = zip(*map(self.parser.yieldTensors, parts), strict=True)
        return self.parser.reconstruct(parts[0], map(torch.cat, columns))
