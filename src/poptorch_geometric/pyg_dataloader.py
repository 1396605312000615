"""Loaders of graphs for plain PyTorch. ``dataloader`` has those for a compiled model."""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import RandomSampler, SequentialSampler
from torch_geometric.data import HeteroData

import poptorch
from poptorch_geometric.collate import CombinedBatchingCollater, FixedSizeCollater
from poptorch_geometric.fixed_size_options import FixedSizeOptions
from poptorch_geometric.pyg_collate import Collater, Names
from poptorch_geometric.stream_packing_sampler import StreamPackingSampler

Collate = Callable[[Any], Any]


class FixedSizeStrategy(enum.Enum):
    PadToMax = 0
    """Every batch has the same number of real graphs."""
    StreamPack = 1
    """A batch takes graphs for as long as they fit."""


class OverSizeStrategy(enum.Enum):
    """What happens to a batch that is too large. Only packing can skip."""

    Error = 0
    Skip = 1
    TrimNodes = 2
    TrimEdges = 3
    TrimNodesAndEdges = 4


def fixed_size_collater(
    options: FixedSizeOptions, strategy: OverSizeStrategy, masks: bool | None, *names: Names
) -> FixedSizeCollater:
    return FixedSizeCollater(
        options, masks, "Nodes" in strategy.name, "Edges" in strategy.name, *names
    )


def collating_for(loader: object, collater: Collate, size: int | None) -> Collate:
    """A ``poptorch.DataLoader`` draws several micro-batches at once, each of ``size`` items."""
    several = isinstance(loader, poptorch.DataLoader)
    return CombinedBatchingCollater(collater, size) if several else collater


class DataLoader(torch.utils.data.DataLoader):
    """PyG's loader. The batches' sizes vary."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        follow_batch: Names = None,
        exclude_keys: Names = None,
        **kwargs: Any,
    ) -> None:
        self.follow_batch, self.exclude_keys = follow_batch, exclude_keys
        kwargs["collate_fn"] = collating_for(self, Collater(follow_batch, exclude_keys), batch_size)
        super().__init__(dataset=dataset, batch_size=batch_size, shuffle=shuffle, **kwargs)


class FixedSizeDataLoader(torch.utils.data.DataLoader):
    """Batches of one size. ``batch_size`` includes a padding graph."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 2,
        shuffle: bool = False,
        fixed_size_options: FixedSizeOptions | None = None,
        fixed_size_strategy: FixedSizeStrategy = FixedSizeStrategy.PadToMax,
        over_size_strategy: OverSizeStrategy = OverSizeStrategy.Error,
        add_pad_masks: bool | None = True,
        follow_batch: Names = None,
        exclude_keys: Names = None,
        **kwargs: Any,
    ) -> None:
        sizes = fixed_size_options or FixedSizeOptions.from_dataset(dataset, batch_size)
        if isinstance(first := dataset[0], HeteroData):
            sizes.to_hetero(first.node_types, first.edge_types)
        if batch_size != sizes.num_graphs:
            raise AssertionError(
                "`num_graphs` in fixed size options must match provided batch size in dataloader. "
                f"`num_graphs` is {sizes.num_graphs} but batch size is {batch_size}."
            )
        if "collate_fn" in kwargs:
            raise AssertionError(
                f"Cannot set `collate_fn` with `{type(self).__name__}`, which collates and pads. "
                "Use a DataLoader, and pad with torch_geometric.transforms.Pad."
            )
        self.fixed_size_options, self.padded_batch_size = sizes, batch_size
        sampler = kwargs.pop("batch_sampler", None)
        if FixedSizeStrategy(fixed_size_strategy) is FixedSizeStrategy.StreamPack:
            if sampler is not None:
                raise ValueError("Packing makes its own batches, so it takes no `batch_sampler`.")
            order = (RandomSampler if shuffle else SequentialSampler)(dataset)
            limits = (batch_size - 1, sizes.total_num_nodes - 1, sizes.total_num_edges - 1)
            skips = over_size_strategy is OverSizeStrategy.Skip
            sampler = StreamPackingSampler(dataset, *limits, order, skips)
        names = (follow_batch, exclude_keys)
        collater = fixed_size_collater(sizes, over_size_strategy, add_pad_masks, *names)
        if sampler is None:
            kwargs.update(batch_size=batch_size - 1, shuffle=shuffle)
        collate = collating_for(self, collater, kwargs.get("batch_size"))
        super().__init__(dataset=dataset, batch_sampler=sampler, collate_fn=collate, **kwargs)
