"""Clusters of one large graph, in batches for a compiled model."""

from typing import Any

import poptorch
from poptorch_geometric import pyg_cluster_loader
from poptorch_geometric.dataloader import with_options


class FixedSizeClusterLoader(pyg_cluster_loader.FixedSizeClusterLoader, poptorch.DataLoader):
    """It takes ``options`` too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        args, kwargs = with_options(args, kwargs, 5)
        super().__init__(*args, **kwargs)
