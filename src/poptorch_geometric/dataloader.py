"""Loaders of graphs whose batches hold all the micro-batches of one call."""

from typing import Any

import poptorch
from poptorch_geometric import pyg_dataloader
from poptorch_geometric.pyg_dataloader import FixedSizeStrategy, OverSizeStrategy

__all__ = ["DataLoader", "FixedSizeDataLoader", "FixedSizeStrategy", "OverSizeStrategy"]


def with_options(
    args: tuple[Any, ...], kwargs: dict[str, Any], position: int
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A loader's arguments, with ``options`` as a keyword, though it may come at ``position``."""
    options = args[position] if len(args) > position else kwargs.get("options")
    rest = (*args[:position], *args[position + 1 :])
    return rest, kwargs | {"options": poptorch.Options() if options is None else options}


class DataLoader(pyg_dataloader.DataLoader, poptorch.DataLoader):
    """For graphs that all have one size. It takes ``options`` too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        args, kwargs = with_options(args, kwargs, 5)
        super().__init__(*args, **kwargs)


class FixedSizeDataLoader(pyg_dataloader.FixedSizeDataLoader, poptorch.DataLoader):
    """Pads each micro-batch to one size. It takes ``options`` too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        args, kwargs = with_options(args, kwargs, 9)
        super().__init__(*args, **kwargs)
