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
MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
GRID = 2.0**-24
_SMALLEST_HALF = 2.0**-24


def is_random(op: object) -> bool:
    # The attention kernel has the tag, but PyTorch chooses it only when there is no dropout.
    return (
        torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        and op is not torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    )


def mix(x: Bits) -> Bits:
    """A bijection of 32-bit numbers in which each input bit affects every output bit."""
    x = (x ^ (x >> 16)) * MULTIPLIERS[0] & MASK
    x = (x ^ (x >> 15)) * MULTIPLIERS[1] & MASK
    return x ^ (x >> 15)


def derive(key: Bits, number: int) -> Bits:
    """The key of an independent stream."""
    return mix(key ^ mix((number + 0x9E3779B9) & MASK))


def uniform(key: Tensor, shape: Sequence[int]) -> Tensor:
    """float32 values in [0, 1), on a grid of 2**-24. kernels/random_numbers.py knows this form."""
    index = torch.arange(math.prod(shape), device=key.device).view(tuple(shape))
    # A step that depends on the key keeps two keys from giving shifted copies of one sequence.
    step = (mix(key) >> 2) | 1
    return (mix((index * step + key) & MASK) >> 8).to(torch.float32) * GRID


def rounding_keys(keys: np.ndarray) -> np.ndarray:
    """For each key, the pair of 32-bit numbers that ``round_stochastically`` takes."""
    return np.stack([keys, mix(keys)], axis=-1).astype(np.uint32).view(np.int32)


def round_stochastically(x: Tensor, key: Tensor | Sequence[Tensor], stream: int = 0) -> Tensor:
    """float32 to float16, up or down with probabilities that make the result unbiased.

    The noise is ``a + b * (stream + index)`` modulo 2**32, where ``key`` holds ``a`` and ``b``.
    That is uniform for each element and independent between steps, which is all that rounding
    needs, and costs far less than a hash of each element. Each operator here has a quick
    vector form on a CPU, which 64-bit products and reading a float's bits do not.
    """
    order = sorted(range(x.dim()), key=lambda axis: -x.stride()[axis])
    first, kind = stream % 2**30, torch.int32 if x.numel() < 2**30 else torch.int64
    index = torch.arange(first, first + x.numel(), device=x.device, dtype=kind)
    index = index.view([x.shape[axis] for axis in order])
    index = index.permute([order.index(axis) for axis in range(x.dim())])
    noise = (index * key[1] + key[0] & 0x7FFFFF00).to(torch.float32) * 2.0**-31
    nearest = x.half().float()
    error = x - nearest
    # From 0.625 to 1.25 times the spacing on either side, so it rounds to the next number.
    stride = (nearest.abs() * (1.25 * 2.0**-11)).clamp(min=_SMALLEST_HALF)
    other = (nearest + torch.where(error < 0, -stride, stride)).half().float()
    return torch.where(noise * (other - nearest).abs() < error.abs(), other, nearest).half()
