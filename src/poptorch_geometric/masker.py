"""Interfaces for keeping padding out of a layer's inputs."""

import abc
from collections.abc import Callable
from typing import Any

from torch import Tensor

Entries = Tensor | tuple[Tensor, ...]
Mask = Tensor | None
Layer = Callable[..., Tensor]
DecoratedLayer = Callable[..., Tensor]


class Masker(abc.ABC):
    """Each method returns its entries, with those that ``mask`` marks as padding made harmless."""

    @abc.abstractmethod
    def node_masker(self, node_entries: Entries, mask: Mask = None) -> Entries: ...

    @abc.abstractmethod
    def edge_masker(self, edge_entries: Entries, mask: Mask = None) -> Entries: ...

    @abc.abstractmethod
    def graph_masker(self, graph_entries: Entries, mask: Mask = None) -> Entries: ...


class NoMasker(Masker):
    """For data without padding."""

    def node_masker(self, node_entries: Entries, mask: Mask = None) -> Entries:
        return node_entries

    def edge_masker(self, edge_entries: Entries, mask: Mask = None) -> Entries:
        return edge_entries

    def graph_masker(self, graph_entries: Entries, mask: Mask = None) -> Entries:
        return graph_entries


def _masking_first(masker: Callable[..., Any], layer: Layer) -> DecoratedLayer:
    return lambda *args, mask=None: layer(*masker(args, mask=mask))


class LayerMasker(abc.ABC):
    """Each method wraps a layer in a function that also takes ``mask``."""

    def __init__(self, masker: Masker) -> None:
        self.masker = masker

    @abc.abstractmethod
    def node_masker(self, layer: Layer) -> DecoratedLayer:
        return _masking_first(self.masker.node_masker, layer)

    @abc.abstractmethod
    def edge_masker(self, layer: Layer) -> DecoratedLayer:
        return _masking_first(self.masker.edge_masker, layer)

    @abc.abstractmethod
    def graph_masker(self, layer: Layer) -> DecoratedLayer:
        return _masking_first(self.masker.graph_masker, layer)


class PreLayerMasker(LayerMasker):
    """Masks the inputs before the layer sees them."""

    def node_masker(self, layer: Layer) -> DecoratedLayer:
        return super().node_masker(layer)

    def edge_masker(self, layer: Layer) -> DecoratedLayer:
        return super().edge_masker(layer)

    def graph_masker(self, layer: Layer) -> DecoratedLayer:
        return super().graph_masker(layer)
