"""Clusters of one large graph, in batches of a fixed size, for plain PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch_geometric.loader import ClusterLoader

from poptorch_geometric.fixed_size_options import FixedSizeOptions
from poptorch_geometric.pyg_dataloader import OverSizeStrategy, collating_for, fixed_size_collater


def _collate(join: Callable[[Any], Any], pad: Callable[[Any], Any], clusters: list[int]) -> Any:
    return pad([join(clusters)])


class FixedSizeClusterLoader(torch.utils.data.DataLoader):
    """``batch_size`` clusters make one graph, with the edges between them."""

    def __init__(
        self,
        cluster_data: Any,
        fixed_size_options: FixedSizeOptions,
        batch_size: int = 1,
        over_size_strategy: OverSizeStrategy = OverSizeStrategy.TrimNodesAndEdges,
        add_pad_masks: bool | None = True,
        **kwargs: Any,
    ) -> None:
        if fixed_size_options.num_graphs != 2:
            raise AssertionError(
                "The clusters make one graph, so with the padding `num_graphs` must be 2, not "
                f"{fixed_size_options.num_graphs}."
            )
        if refused := kwargs.keys() & {"collate_fn", "batch_sampler"}:
            raise AssertionError(f"`{type(self).__name__}` does not take {sorted(refused)}.")
        self.cluster_data = cluster_data
        names = (None, kwargs.pop("exclude_keys", None))
        pad = fixed_size_collater(fixed_size_options, over_size_strategy, add_pad_masks, *names)
        one = functools.partial(_collate, ClusterLoader(cluster_data).collate_fn, pad)
        kwargs["collate_fn"] = collating_for(self, one, batch_size)
        clusters: Any = range(len(cluster_data))
        super().__init__(dataset=clusters, batch_size=batch_size, **kwargs)
