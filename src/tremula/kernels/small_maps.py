"""Convolutions of maps so small that many taps only meet padding, as deep in a network."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from tremula.graph import value
from tremula.kernels.rows import MULTIPLICATION, Match, Row, Site, Stage, arguments, at

_MOST_DENSE_PIXELS = 9


def _narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    """Along a spatial axis, in such a way that the gradient has its channels last too."""
    if length == x.shape[2 + axis]:
        return x
    return x.movedim(1, -1).narrow(1 + axis, start, length).movedim(-1, 1)


def _densely(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int]
) -> Tensor:
    """As one matrix product of the whole map, for a map with fewer pixels than there are taps."""
    kernel, margins = weight.movedim(1, -1), []
    for size, taps, step, pad in zip(x.shape[2:], weight.shape[2:], stride, padding, strict=True):
        starts = range(-pad, size + pad - taps + 1, step)
        margins.append([(start, size - start - taps) for start in starts])
    # The kernel at each of its positions, cropped or padded to the map.
    placed = [
        F.pad(kernel, [0, 0, *itertools.chain(*sides[::-1])]) if any(map(any, sides)) else kernel
        for sides in itertools.product(*margins)
    ]
    matrix = torch.cat(placed) if len(placed) > 1 else placed[0]
    y = F.linear(x.movedim(1, -1).flatten(1), matrix.flatten(1))
    y = y.view(len(x), *map(len, margins), len(weight))
    return (y if bias is None else y + bias).movedim(-1, 1)


@at(torch.ops.aten.convolution.default)
def _small_map(site: Site, node: fx.Node) -> Match | None:
    a = arguments(node)
    sizes, kernel = list(value(a["input"]).shape[2:]), list(value(a["weight"]).shape[2:])
    stride, padding, dilation = (
        list(a[name]) * (len(sizes) // len(a[name])) for name in ("stride", "padding", "dilation")
    )
    if a["transposed"] or not value(node).numel():
        return None
    all_taps = math.prod(kernel)
    for axis, (size, taps, pad) in enumerate(zip(sizes, kernel, padding, strict=True)):
        if dilation[axis] == 1 and pad < taps and size + 2 * pad - taps < stride[axis]:
            sizes[axis] = kernel[axis] = min(taps - pad, size)  # The kernel has just one position.
            padding[axis] = 0
    starts = [pad for pad in a["padding"] for _ in range(len(sizes) // len(a["padding"]))]
    small = 2 * math.prod(sizes) <= math.prod(kernel) and math.prod(sizes) <= _MOST_DENSE_PIXELS
    # Each position takes a copy of the kernel, so there must be few.
    few = all(2 * pad < taps for pad, taps in zip(padding, kernel, strict=True))
    covers_input = sizes == kernel and not any(padding)
    dense = a["groups"] == 1 and set(dilation) == {1} and (covers_input or (small and few))
    live_taps = math.prod(sizes if dense else kernel)
    if not dense and live_taps == all_taps:
        return None

    def convolve(lanes: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = lanes.flatten(0, 1)
        x = x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
        for axis, (start, pad) in enumerate(zip(starts, padding, strict=True)):
            weight = _narrow(weight, axis, start - pad, kernel[axis])
            x = _narrow(x, axis, 0, sizes[axis])
        if dense:
            y = _densely(x, weight, bias, stride, padding)
        else:
            settings = (stride, padding, dilation, False, a["output_padding"], a["groups"])
            y = torch.convolution(x, weight, bias, *settings)
        return y.unflatten(0, lanes.shape[:2])

    each_tap = site.lanes * value(node).numel() * value(a["weight"]).shape[1]
    saving = 3 * each_tap * (all_taps - 0.8 * live_taps) * MULTIPLICATION
    return Match([a["input"]], [node], convolve, saving, [a["weight"], a["bias"]])


ROWS = [Row("small-map convolution", Stage.FORWARD, _small_map, 3e-6, device=None)]
