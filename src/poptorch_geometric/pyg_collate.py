"""PyG's collater, with one signature for all its versions."""

import inspect
from collections.abc import Sequence

from torch_geometric.loader import dataloader

Names = Sequence[str] | None


class Collater(dataloader.Collater):
    def __init__(self, follow_batch: Names = None, exclude_keys: Names = None) -> None:
        wants_dataset = "dataset" in inspect.signature(super().__init__).parameters
        super().__init__(*[None] * wants_dataset, follow_batch or [], exclude_keys or [])
