"""Counter-based random numbers: integer hashes, so every back end gives the same ones.

Values are 32-bit, held in int64 so that no product overflows.
"""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Bits = TypeVar("Bits", Tensor, np.ndarray, int)
MASK = 0xFFFFFFFF
_HALF_MANTISSA = 2.0**-10
_HALF_SMALLEST_NORMAL = 2.0**-14
_HALF_LARGEST_POWER = 2.0**15


def mix(x: Bits) -> Bits:
    """A bijection of 32-bit numbers in which each input bit affects every output bit."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & MASK
    x = (x ^ (x >> 15)) * 0x735A2D97 & MASK
    return x ^ (x >> 15)


def derive(key: Bits, number: int) -> Bits:
    """The key of an independent stream."""
    return mix(key ^ mix((number + 0x9E3779B9) & MASK))


def uniform(key: Tensor, shape: Sequence[int]) -> Tensor:
    """float32 values in [0, 1), on a grid of 2**-24."""
    index = torch.arange(math.prod(shape), device=key.device).view(tuple(shape))
    # A step that depends on the key keeps two keys from giving shifted copies of one sequence.
    step = (mix(key) >> 2) | 1
    return (mix((index * step + key) & MASK) >> 8).to(torch.float32) * 2.0**-24


def _index_type(x: Tensor) -> torch.dtype:
    return torch.int32 if x.numel() < 2**31 else torch.int64


def round_stochastically(x: Tensor, key: Tensor) -> Tensor:
    """float32 to float16, up or down with probabilities that make the result unbiased.

    The noise is ``a + b * index`` modulo 2**32, for ``a`` and ``b`` drawn from the key. That
    is uniform for each element and independent between steps, which is all that rounding
    needs, and costs far less than a hash of each element.
    """
    order = sorted(range(x.dim()), key=lambda axis: -x.stride(axis))
    index = torch.arange(x.numel(), device=x.device, dtype=_index_type(x))
    index = index.view([x.shape[axis] for axis in order]).to(torch.int32)
    index = index.permute([order.index(axis) for axis in range(x.dim())])
    # In 32 bits, which wrap round: a CPU has no quick vector multiplication of 64.
    start, step = (torch.stack([key, mix(key)]) - 2**31).to(torch.int32).unbind()
    noise = ((index * step + start) >> 8 & 0xFFFFFF).to(torch.float32) * 2.0**-24
    power = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = power.clamp(_HALF_SMALLEST_NORMAL, _HALF_LARGEST_POWER) * _HALF_MANTISSA
    steps = x / spacing
    below = steps.floor()
    return ((below + (noise < steps - below)) * spacing).to(torch.float16)
