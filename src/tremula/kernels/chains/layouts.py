"""Operators between chains that would otherwise put the channels first, in either pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import value
from tremula.kernels.chains.patterns import is_mean_over_pixels, shape
from tremula.kernels.rows import BYTE, CALL, Match, Site, arguments, at

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_CHANNELS = 2
"""Their axis, after those of the lanes and the images."""


def _match(site: Site, maps: list[Any], node: fx.Node, work: Callable[..., Tensor]) -> Match | None:
    """``work(axis, *maps)`` finds the channels on ``axis``, which is where they are in memory."""
    if len(shape(maps[0])) < 3 or not value(node).is_floating_point():
        return None

    def function(*tensors: Tensor) -> Tensor:
        if all(x.stride(_CHANNELS) == 1 for x in tensors):
            y = work(tensors[0].dim() - 1, *(x.movedim(_CHANNELS, -1) for x in tensors))
            return y.movedim(-1, _CHANNELS).reshape(len(y), *shape(node))
        return work(_CHANNELS, *tensors).reshape(len(tensors[0]), *shape(node))

    saving = 4 * site.lanes * sum(value(x).nbytes for x in maps) * BYTE - CALL
    return Match(maps, [node], function, saving)


def _mean(site: Site, node: fx.Node) -> Match | None:
    """Its gradient is laid out in the order of the operand's axes."""

    def work(axis: int, x: Tensor) -> Tensor:
        return x.mean([each for each in range(_CHANNELS, x.dim()) if each != axis], keepdim=True)

    usable = is_mean_over_pixels(node) and node in site.differentiated
    return _match(site, node.all_input_nodes, node, work) if usable else None


def _concatenation(site: Site, node: fx.Node) -> Match | None:
    """PyTorch keeps the channels last only without an axis of lanes."""
    maps, rank = arguments(node)["tensors"], len(shape(node))
    if site.lanes == 1 or rank != 4 or arguments(node)["dim"] % rank != 1:
        return None
    if any(len(shape(x)) != rank for x in maps):
        return None
    return _match(site, [*maps], node, lambda axis, *tensors: torch.cat(tensors, axis))


def _shuffle(site: Site, node: fx.Node) -> Match | None:
    """ShuffleNet's: the channels as a matrix, transposed."""
    steps: list[Any] = [node]
    for operators in ([aten.clone.default], [aten.transpose.int], _VIEWS):
        steps.append(steps[-1].args[0])
        if steps[-1].target not in operators:
            return None
    _, _, transposed, split = steps
    x = split.args[0]
    if shape(x) != shape(node) or sorted(transposed.args[1:]) != [1, 2]:
        return None
    images, groups, size, *pixels = shape(split)
    if shape(x) != (images, groups * size, *pixels):
        return None

    def work(axis: int, x: Tensor) -> Tensor:
        return x.unflatten(axis, (groups, size)).transpose(axis, axis + 1).flatten(axis, axis + 1)

    return _match(site, [x], node, work)


_FINDERS: dict[Any, Callable[[Site, fx.Node], Match | None]] = {
    aten.mean.dim: _mean,
    aten.cat.default: _concatenation,
    **dict.fromkeys(_VIEWS, _shuffle),
}


@at(*_FINDERS)
def find(site: Site, node: fx.Node) -> Match | None:
    return _FINDERS[node.target](site, node)
