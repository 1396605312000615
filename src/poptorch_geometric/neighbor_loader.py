"""Sampled neighbourhoods of one large graph, in batches of a fixed size."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch_geometric.loader import NeighborLoader

import poptorch
from poptorch_geometric.dataloader import with_options
from poptorch_geometric.fixed_size_options import FixedSizeOptions
from poptorch_geometric.pyg_collate import Names
from poptorch_geometric.pyg_dataloader import OverSizeStrategy, collating_for, fixed_size_collater

_SAMPLING = {*inspect.signature(NeighborLoader.__init__).parameters} - {"self", "kwargs"}


def _collate(sample: Any, pad: Callable[[Any], Any], seeds: list[int]) -> Any:
    return _padded(sample(seeds), sample.input_data.input_type, pad)


def _padded(graph: Any, kind: str | None, pad: Callable[[Any], Any]) -> Any:
    """The seeds come first among their type's nodes. What describes them is not padded."""
    store = graph[kind] if kind else graph
    about = {"batch_size": store["batch_size"], "input_id": store.pop("input_id")}
    batch = pad([graph])
    for name, x in about.items():
        (batch[kind] if kind else batch)[name] = x
    return batch


class PyGFixedSizeNeighborLoader(torch.utils.data.DataLoader):
    """For plain PyTorch. It takes the keywords of PyG's ``NeighborLoader`` too.

    Without ``fixed_size_options``, the sizes are those of the largest of 1,000 samples.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Any = None,
        *,
        batch_size: int = 1,
        over_size_strategy: OverSizeStrategy = OverSizeStrategy.TrimNodesAndEdges,
        fixed_size_options: FixedSizeOptions | None = None,
        add_pad_masks: bool | None = False,
        follow_batch: Names = None,
        exclude_keys: Names = None,
        **kwargs: Any,
    ) -> None:
        sampling = {name: kwargs.pop(name) for name in _SAMPLING.intersection(kwargs)}
        self.neighbour_loader = loader = NeighborLoader(
            data, num_neighbors, input_nodes, input_time, batch_size=batch_size, **sampling
        )
        self.input_type = loader.input_data.input_type
        sizes = fixed_size_options or FixedSizeOptions.from_loader(loader)
        unpadded = [*(exclude_keys or ()), "batch_size"]
        self.fixed_size_collater = pad = fixed_size_collater(
            sizes, over_size_strategy, add_pad_masks, follow_batch, unpadded
        )
        kwargs["collate_fn"] = collating_for(
            self, functools.partial(_collate, loader, pad), batch_size
        )
        super().__init__(dataset=loader.dataset, batch_size=batch_size, **kwargs)

    def nativeCollate(self, index: list[int]) -> Any:
        """The neighbourhood of these seeds, as PyG samples it."""
        return self.neighbour_loader(index)

    def fixedSizeCollate(self, data_list: Any) -> Any:
        """A result of ``nativeCollate``, padded."""
        return _padded(data_list, self.input_type, self.fixed_size_collater)


class FixedSizeNeighborLoader(PyGFixedSizeNeighborLoader, poptorch.DataLoader):
    """For a compiled model. It takes ``options`` too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _, kwargs = with_options((), {"add_pad_masks": True, **kwargs}, 0)
        super().__init__(*args, **kwargs)
