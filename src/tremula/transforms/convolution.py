"""Convolution in the form that runs fastest."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    """Along a spatial axis, in such a way that the gradient has its channels last too."""
    if length == x.shape[2 + axis]:
        return x
    return x.movedim(1, -1).narrow(1 + axis, start, length).movedim(-1, 1)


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
        if dilation[axis] == 1 and 0 < pad < taps and size + 2 * pad - taps < stride[axis]:
            live = min(taps - pad, size)
            weight, x = _narrow(weight, axis, pad, live), _narrow(x, axis, 0, live)
            padding[axis] = 0
    covers_input = x.shape[1:] == weight.shape[1:] and not any(padding)
    if covers_input and groups == 1 and not transposed and set(dilation) == {1}:
        y = F.linear(x.movedim(1, -1).flatten(1), weight.movedim(1, -1).flatten(1), bias)
        return y.view(*y.shape, *[1] * axes)
    return torch.convolution(
        x, weight, bias, stride, padding, dilation, transposed, output_padding, groups
    )
