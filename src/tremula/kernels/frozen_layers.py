"""Runs convolutions whose weights are packed once, and what lies between them, in one call."""

import ctypes
import enum
import functools
import json
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tremula.kernels.chains.operators import Activation
from tremula.kernels.convolutions import Geometry, channels_last
from tremula.kernels.library import Library, kernel_operator

LIBRARY = Library("frozen_convolutions.cpp")
WIDE = 64
"""Filters are padded to a multiple of this."""
_SMALLEST_BANDED_MAP, _MOST_BANDED_WEIGHTS, _MOST_BANDED_LAYERS = 1 << 17, 1 << 16, 8
_SMALLEST_SUM_IN_PLACE = 1 << 18


class Method(enum.IntEnum):
    WINDOWS = 0
    DEPTHWISE = 1
    MAX_POOL = 2
    PAD_PIXELS = 3
    PAD_PLANES = 4
    """Pads an image whose channels are not last."""
    MEAN = 5
    LARGE_PATCHES = 6
    SMALL_PATCHES = 7
    STRIDED_PATCHES = 8


STORED_POINTS = {Method.LARGE_PATCHES: 36, Method.SMALL_PATCHES: 16, Method.STRIDED_PATCHES: 16}
"""The numbers that each of Winograd's methods keeps for nine weights."""


class Layer(NamedTuple):
    """``activation(method(x) + bias + addend)``.

    A map is named by its layer's position, or by ``~position`` among the network's inputs.
    """

    method: int
    geometry: Sequence[int]
    """As ``struct Convolution``."""
    input: Sequence[int]
    output: Sequence[int]
    x: int
    addend: int | None = None
    activation: Sequence[float] = Activation()
    weights: int = 0
    """How many there are, when packed. A layer that has any takes them and a bias."""

    @property
    def maps(self) -> list[int]:
        return [self.x] if self.addend is None else [self.x, self.addend]

    @property
    def size(self) -> int:
        """Of its result, for one image."""
        return math.prod(self.output[1:])


class Network(NamedTuple):
    """Its result is the last layer's."""

    layers: Sequence[Layer]
    together: int
    """How many images pass through all the layers before the next ones start."""
    workers: int = 1
    """How many such groups may be on their way at once."""

    @property
    def text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def of(cls, text: str) -> "Network":
        layers, *rest = json.loads(text)
        return cls([Layer(*layer) for layer in layers], *rest)


def _banded(layers: Sequence[Layer]) -> list[bool]:
    """For each layer, whether its result is made a few rows at a time, as the next one reads it."""
    read = [name for layer in layers for name in layer.maps]
    found: list[bool] = []
    first = 0
    for at, layer in enumerate(layers[:-1]):
        group = layers[first : at + 2]
        found.append(
            layer.size >= _SMALLEST_BANDED_MAP
            and (read.count(at), group[-1].x) == (1, at)
            and len(group) <= _MOST_BANDED_LAYERS
            and all(each.method not in (Method.MEAN, *STORED_POINTS) for each in group)
            and sum(each.weights for each in group) <= _MOST_BANDED_WEIGHTS
        )
        first = first if found[-1] else at + 1
    return [*found, False]


def _sums_in_place(layers: Sequence[Layer], banded: Sequence[bool], at: int) -> bool:
    """Whether a result can replace its addend, which halves the memory that the layer moves.

    Each tile of a product reads its part before it writes. Threads share a small map by filters,
    and would take its lines from each other's caches.
    """
    layer = layers[at]
    if layer.method != Method.WINDOWS or layer.size < _SMALLEST_SUM_IN_PLACE:
        return False
    unfinished = (x for i, x in enumerate(layers) if banded.index(False, i) >= at)
    return sum(name == layer.addend for x in unfinished for name in x.maps) == 1


def _places(layers: Sequence[Layer], banded: Sequence[bool]) -> dict[int, range]:
    """Where the stored maps lie in one image's workspace."""
    # A banded layer goes on reading until the last of its group has finished.
    ends = {name: banded.index(False, at) for at, x in enumerate(layers) for name in x.maps}
    places: dict[int, range] = {}
    for at, layer in enumerate(layers[:-1]):
        if banded[at]:
            continue
        if layer.addend in places and _sums_in_place(layers, banded, at):
            places[at] = places[layer.addend]
        else:
            start, size = 0, math.ceil(layer.size / 16) * 16 + 16
            live = (place for name, place in places.items() if ends[name] >= at)
            for place in sorted(live, key=lambda place: place.start):
                start = start if start + size <= place.start else max(start, place.stop)
            places[at] = range(start, start + size)
    return places


class _Plan(NamedTuple):
    arguments: tuple[Any, ...]
    """Of ``run_layers``, but for the tensors: the workspace, the result, the maps, the weights."""
    formats: list[torch.memory_format]
    shape: Sequence[int]
    strides: Sequence[int]
    workspace: int


@functools.lru_cache(maxsize=4096)
def _plan(text: str) -> _Plan:
    layers, together, workers = Network.of(text)
    banded = _banded(layers)
    places = _places(layers, banded)
    inputs = -min(name for layer in layers for name in layer.maps)
    where: dict[int | None, tuple[int, int]] = {~at: (2 + at, 0) for at in range(inputs)}
    where |= {name: (0, place.start) for name, place in places.items()}
    where[len(layers) - 1] = 1, 0
    table, weights = b"", 2 + inputs
    for at, layer in enumerate(layers):
        kind, *settings = layer.activation
        numbers = [*layer.geometry, layer.method, banded[at], kind]
        for name in (layer.x, layer.addend, at):
            numbers += where.get(name, (-1, 0))
        numbers += (weights, weights + 1) if layer.weights else (-1, -1)
        weights += 2 * bool(layer.weights)
        table += struct.pack(f"{len(numbers)}q2d", *numbers, *settings)
    planar = {~layer.x for layer in layers if layer.method == Method.PAD_PLANES}
    formats = [
        torch.contiguous_format if at in planar else torch.channels_last for at in range(inputs)
    ]
    size = together * max((place.stop for place in places.values()), default=0)
    batch, channels, height, width = shape = layers[-1].output
    memory = (ctypes.c_int64 * (len(table) // 8)).from_buffer_copy(table)
    strides = height * width * channels, 1, width * channels, channels
    arguments = memory, len(layers), batch, together, workers, size
    return _Plan(arguments, formats, shape, strides, workers * size)


@kernel_operator("(Tensor[] maps, Tensor[] weights, str network) -> (Tensor, Tensor)")
def frozen_layers(maps: list[Tensor], weights: list[Tensor], network: str) -> tuple[Tensor, Tensor]:
    """The result, and the workspace, which is returned so that its memory is counted."""
    plan = _plan(network)
    y = maps[0].new_empty_strided(plan.shape, plan.strides)
    workspace = y.new_empty(plan.workspace)
    if not y.is_meta:
        tensors = [workspace, y]
        tensors += [x.contiguous(memory_format=f) for x, f in zip(maps, plan.formats, strict=True)]
        tensors += map(Tensor.contiguous, weights)
        addresses = struct.pack(f"{len(tensors)}P", *map(Tensor.data_ptr, tensors))
        LIBRARY.run_layers(*plan.arguments, addresses)
    return y, workspace


@kernel_operator("(Tensor weight, int method) -> Tensor")
def pack_convolution(weight: Tensor, method: int) -> Tensor:
    (filters, channels, height, width), weight = weight.shape, channels_last(weight)
    if method == Method.DEPTHWISE:
        return weight.flatten(1).t().clone(memory_format=torch.contiguous_format)
    depth = channels * STORED_POINTS.get(Method(method), height * width)
    packed = weight.new_zeros(math.ceil(filters / WIDE) * WIDE, depth)
    LIBRARY.pack_weights(method, filters, height * width, channels, weight, packed)
    return packed


def window_layer(method: Method, shape: Sequence[int], *axes: Sequence[int]) -> Layer:
    """A layer without weights. Each axis is its result's size, taps, stride, padding, dilation."""
    batch, channels, *sizes = shape
    geometry = [batch, channels, 1, 1, channels, 0, 0]
    for size, axis in zip(sizes, axes, strict=True):
        geometry += (size, *axis, 0)
    return Layer(method, geometry, shape, [batch, channels, *(axis[0] for axis in axes)], ~0)


def frozen_convolution(
    g: Geometry,
    method: Method,
    activation: Activation,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    addend: Tensor | None,
) -> Tensor:
    """``activation(convolution(x) + bias + addend)``, of tensors that are not empty."""
    layers = []
    if joined := method == Method.WINDOWS and g.has_few_channels:
        (height, width), pad = g.input[2:], g.padding[1]
        padder = Method.PAD_PLANES if x.is_contiguous() else Method.PAD_PIXELS
        axes = (height, 1, 1, 0, 1), (width + 2 * pad, 1, 1, pad, 1)
        layers.append(window_layer(padder, g.input, *axes))
        g = Geometry(layers[0].output, g.weight, g.stride, (g.padding[0], 0), g.dilation, g.groups)
    maps, packed = [x] if addend is None else [x, addend], pack_convolution(weight, int(method))
    names = 0 if joined else ~0, None if addend is None else ~1
    geometry = [*g.for_kernel(join_taps=joined)]
    layers.append(Layer(method, geometry, g.input, g.output, *names, activation, packed.numel()))
    return frozen_layers(maps, [packed, bias], Network(layers, len(x)).text)[0]
