"""Kernels for convolutions whose weights are packed once, with what follows them."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from tremula.kernels.convolutions import (
    Geometry,
    channels_last,
    empty_image,
    weight_steps,
    with_joined_taps,
)
from tremula.kernels.library import Library, kernel_operator

LIBRARY = Library("frozen_convolutions.cpp")
_WIDE = 64
"""Filters are padded to a multiple of this."""


@kernel_operator("(Tensor weight, str method) -> Tensor")
def pack_convolution(weight: Tensor, method: str) -> Tensor:
    """``method`` is ``windows``, ``winograd`` or ``depthwise``."""
    (filters, channels, *_), weight = weight.shape, channels_last(weight)
    if method == "depthwise":
        return weight.flatten(1).t().clone(memory_format=torch.contiguous_format)
    depth = 36 * channels if method == "winograd" else weight[0].numel()
    packed = weight.new_zeros(math.ceil(filters / _WIDE) * _WIDE, depth)
    if method == "winograd":
        g = Geometry((1, channels, 3, 3), weight.shape, (1, 1), (0, 0), (1, 1), 1)
        LIBRARY.pack_winograd(g.for_kernel(weight_steps(weight)), weight, packed)
    else:
        LIBRARY.pack_windows(filters, depth, weight, packed)
    return packed


@functools.lru_cache(maxsize=4096)
def _for_kernel(g: Geometry, joined: bool) -> tuple[Any, list[int]]:
    return g.for_kernel(join_taps=joined), g.output


@kernel_operator(
    "(Tensor x, Tensor packed, Tensor bias, Tensor? addend, str method, float? low, float? high, "
    "int groups, int[] shape, int[] stride, int[] padding, int[] dilation) -> Tensor"
)
def frozen_convolution(
    x: Tensor,
    packed: Tensor,
    bias: Tensor,
    addend: Tensor | None,
    method: str,
    low: float | None,
    high: float | None,
    groups: int,
    *lists: Any,
) -> Tensor:
    """``clamp(convolution(x) + bias + addend, low, high)``. ``shape`` is the weight's."""
    shape, stride, padding, dilation = map(tuple, lists)
    g, joined = Geometry(x.shape, shape, stride, padding, dilation, groups), False
    if method == "windows":
        x, g, joined = with_joined_taps(x, g)
    geometry, output = _for_kernel(g, joined)
    y, addend = empty_image(x, output), None if addend is None else channels_last(addend)
    bounds = -math.inf if low is None else low, math.inf if high is None else high
    operands = channels_last(x), packed.contiguous(), bias.contiguous(), addend
    getattr(LIBRARY, method)(geometry, *operands, *bounds, y)
    return y
