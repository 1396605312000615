"""Joins frozen convolutions, and the pooling between them, into calls of many layers.

That saves the calls, and lets the maps between the layers stay in the cache.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import family_of, value
from tremula.kernels.chains.operators import max_pool
from tremula.kernels.chains.patterns import is_mean_over_pixels
from tremula.kernels.frozen_layers import (
    LIBRARY,
    Layer,
    Method,
    Network,
    frozen_layers,
    window_layer,
)
from tremula.kernels.rows import BYTE, CALL, Match, Row, Site, Stage, are_float32, results

aten = torch.ops.aten
_VIEWS = (aten.view, aten._unsafe_view, aten.reshape)
_MOVES = (aten.permute, aten.transpose, aten.unsqueeze, aten.squeeze, aten.select)
_COPIES = (aten.clone, aten.alias, aten.detach)


@dataclass(eq=False)
class _Call:
    """A call in the graph, as layers."""

    result: fx.Node
    layers: Sequence[Layer]
    maps: Sequence[fx.Node]
    weights: Sequence[fx.Node] = ()
    sources: dict[int, "_Call"] = field(default_factory=dict)
    """For each of its maps that is another call's result, that call."""
    last_reader: float = math.inf
    """Its position among the calls, if nothing else reads the result."""

    @property
    def pools(self) -> bool:
        """The operator's maps then have the channels as their last axis."""
        return self.layers[0].method == Method.MAX_POOL

    def as_image(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2) if self.pools else x


def _mean_at(node: fx.Node) -> _Call | None:
    (x,) = node.all_input_nodes
    image = value(x)
    if not are_float32(x) or not image.is_contiguous(memory_format=torch.channels_last):
        return None
    axes = ((1, size, 1, 0, 1) for size in image.shape[2:])
    return (
        _Call(node, [window_layer(Method.MEAN, image.shape, *axes)], [x]) if image.numel() else None
    )


def _call_at(node: fx.Node) -> _Call | None:
    if is_mean_over_pixels(node):
        return _mean_at(node)
    if node.target not in (frozen_layers, max_pool) or [*results(node)] != [0]:
        return None
    operands: Any = node.args
    if node.target is frozen_layers:
        return _Call(results(node)[0], Network.of(operands[2]).layers, *operands[:2])
    x, table, kind, _, _, *axes = operands
    if table is not None or kind or value(x).dim() != 4:
        return None
    batch, *sizes, channels = value(x).shape
    layer = window_layer(Method.MAX_POOL, (batch, channels, *sizes), *axes)
    return _Call(results(node)[0], [layer], [x])


def _aliases(node: fx.Node) -> dict[fx.Node, Tensor]:
    """The views and copies of all of a result, each as a view of its memory."""
    found = {node: torch.empty_strided(value(node).shape, value(node).stride(), device="meta")}
    work = [node]
    for source in work:
        for user in source.users:
            packet, x = family_of(user), found[source]
            if packet not in (*_VIEWS, *_MOVES, *_COPIES) or value(user).numel() != x.numel():
                continue
            if packet in _MOVES:
                x = user.target(x, *user.args[1:], **user.kwargs)  # type: ignore[operator]
            elif packet in _VIEWS:
                try:
                    x = x.view(value(user).shape)
                except RuntimeError:
                    continue
            if value(user).dtype == x.dtype:
                found[user] = x
                work.append(user)
    return found


def _calls(site: Site) -> list[_Call]:
    """In the graph's order, and linked to those that they read."""
    calls = {node: call for node in site.graph.nodes if (call := _call_at(node))}
    positions = {node: position for position, node in enumerate(calls)}
    for node, call in calls.items():
        aliases, last = _aliases(call.result), float(positions[node])
        for alias, x in aliases.items():
            for user in alias.users.keys() - aliases.keys():
                reader = calls.get(user)
                fits = (
                    reader is not None
                    and reader.layers[0].method != Method.PAD_PLANES
                    and alias not in reader.weights
                    and [*reader.as_image(x).shape] == [*call.layers[-1].output]
                    and reader.as_image(x).is_contiguous(memory_format=torch.channels_last)
                )
                if reader and fits:
                    reader.sources |= {i: call for i, m in enumerate(reader.maps) if m is alias}
                last = max(last, positions[user] if fits else math.inf)
        call.last_reader = last if site.outputs.isdisjoint(aliases) else math.inf
    return [*calls.values()]


def _runs(calls: Sequence[_Call]) -> Iterator[list[list[_Call]]]:
    """The longest runs of calls of which only the last result is read afterwards.

    Each comes in blocks, which are the shortest such runs that it divides into.
    """
    start = 0
    while start < len(calls):
        ends, reach = [start], -math.inf
        for at in range(start, len(calls)):
            if reach <= at:
                ends.append(at + 1)
            reach = max(reach, calls[at].last_reader)
            if reach == math.inf:
                break
        yield [[*calls[first:end]] for first, end in itertools.pairwise(ends)]
        start = ends[-1]


def _together(calls: Sequence[_Call]) -> int:
    """The fewest images whose maps outweigh the weights, which each group of them reads again."""
    layers = [layer for call in calls for layer in call.layers]
    maps = sum(math.prod(layer.input[1:]) + layer.size for layer in layers)
    ratio = max(sum(layer.weights for layer in layers) / maps, 1)
    return min(1 << math.ceil(math.log2(ratio)), layers[0].input[0])


def _match(calls: Sequence[_Call], together: int) -> Match:
    layers: list[Layer] = []
    inputs: list[tuple[_Call, fx.Node]] = []
    made: dict[_Call | None, int] = {}
    for call in calls:
        names: dict[Any, Any] = {at: len(layers) + at for at in range(len(call.layers))}
        for at, x in enumerate(call.maps):
            names[~at] = made.get(call.sources.get(at), ~len(inputs))
            inputs += [(call, x)] * (names[~at] < 0)
        layers += [x._replace(x=names[x.x], addend=names.get(x.addend)) for x in call.layers]
        made[call] = len(layers) - 1
    groups, threads = math.ceil(layers[0].input[0] / together), torch.get_num_threads()
    network = Network(layers, together, threads if groups >= threads else 1)

    def run(*operands: Tensor) -> Tensor:
        maps = [call.as_image(x) for (call, _), x in zip(inputs, operands, strict=False)]
        y = frozen_layers(maps, [*operands[len(maps) :]], network.text)[0]
        return y.permute(0, 2, 3, 1) if calls[-1].pools else y.view(value(calls[-1].result).shape)

    operands = [*(x for _, x in inputs), *(x for call in calls for x in call.weights)]
    saving = sum(CALL + value(call.result).nbytes * BYTE for call in calls[:-1])
    return Match(operands, [calls[-1].result], run, saving)


def _networks(site: Site) -> Iterator[Match]:
    for blocks in _runs(_calls(site)):
        for together, alike in itertools.groupby(blocks, _together):
            calls = [call for block in alike for call in block]
            if len(calls) > 1:
                yield _match(calls, together)


ROWS = [Row("frozen network", Stage.FUSION, _networks, 1e-5, [LIBRARY])]
