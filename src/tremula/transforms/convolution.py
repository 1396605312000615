"""Convolution in the form that runs fastest."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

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


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    """``aten.convolution``, with channels last, and without the taps that only meet padding."""
    axes = x.dim() - 2
    stride, padding, dilation = (
        v * axes if len(v) == 1 else v for v in (stride, padding, dilation)
    )
    if x.dim() == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    padding = list(padding)
    for axis in range(0 if transposed else axes):
        size, taps, pad = x.shape[2 + axis], weight.shape[2 + axis], padding[axis]
        # Deep in a network, a map can be so small that the kernel has just one position.
        if dilation[axis] == 1 and pad < taps and size + 2 * pad - taps < stride[axis]:
            live = min(taps - pad, size)
            weight, x = _narrow(weight, axis, pad, live), _narrow(x, axis, 0, live)
            padding[axis] = 0
    if groups == 1 and not transposed and set(dilation) == {1}:
        covers_input = x.shape[1:] == weight.shape[1:] and not any(padding)
        small = 2 * math.prod(x.shape[2:]) <= math.prod(weight.shape[2:])
        # Each position takes a copy of the kernel, so there must be few.
        few = all(2 * pad < taps for pad, taps in zip(padding, weight.shape[2:], strict=True))
        if covers_input or (small and few and math.prod(x.shape[2:]) <= _MOST_DENSE_PIXELS):
            return _densely(x, weight, bias, stride, padding)
    return torch.convolution(
        x, weight, bias, stride, padding, dilation, transposed, output_padding, groups
    )
