"""Random operators. Each is a function of its seed, ``uint32[2]``: equal seeds draw alike."""

import math
from collections.abc import Sequence

import torch

from popxl import dtypes
from popxl.ops.utils import emit
from popxl.tensor import Tensor, constant
from tremula.ops.random_bits import GRID, MASK, derive, mix, uniform


def _key(seed: torch.Tensor) -> torch.Tensor:
    if seed.numel() != 2 or seed.is_floating_point():
        raise ValueError("a seed is two uint32. Make one with popxl.create_seeds")
    high, low = (seed.flatten().long() & MASK).unbind()
    return mix(derive(high, 0) ^ low)


def create_random_seed(seed: Tensor, modifier: Tensor) -> Tensor:
    """An independent seed for each value of ``modifier``."""
    if (seed.shape, seed.dtype) != ((2,), dtypes.uint32):
        raise ValueError(f"seed Tensor must be shape=(2,) dtype=uint32. Provided {seed}")

    def function(old: torch.Tensor, number: torch.Tensor) -> torch.Tensor:
        # Each half is a bijection of one old half, so a chain of seeds keeps all 64 bits.
        high = mix(old[0] ^ derive(old[1] ^ derive(number.reshape(()).long() & MASK, 1), 2))
        return torch.stack([high, mix(old[1] ^ derive(high, 3))])

    return emit("ModifyRandomSeed", function, {"seed": seed, "modifier": modifier}, moves=True)


def split_random_seed(seed: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    return tuple(create_random_seed(seed, constant(index, dtypes.uint32)) for index in range(n))


def _dropout(kind: str, t: Tensor, seed: Tensor, shape: Sequence[int] | None, p: float) -> Tensor:
    if not 0 <= p < 1:
        raise ValueError(f"The probability of dropping must be at least 0 and below 1, not {p}.")

    def function(x: torch.Tensor, bits: torch.Tensor) -> torch.Tensor:
        keep = uniform(_key(bits), x.shape if shape is None else shape) >= p
        return x * keep * (1 / (1 - p)) if p else x

    return emit(kind, function, {"t": t, "seed_tensor": seed})


def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    """Zero each element with probability ``p``, and scale the others by ``1 / (1 - p)``."""
    return _dropout("Dropout", t, seed_tensor, None, p)


def shaped_dropout(t: Tensor, seed_tensor: Tensor, shape: Sequence[int], ratio: float) -> Tensor:
    """With a mask of ``shape``, which is broadcast."""
    return _dropout("ShapedDropout", t, seed_tensor, shape, ratio)


def random_uniform(
    seed_tensor: Tensor,
    shape: Sequence[int],
    low: float = 0.0,
    high: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    def function(bits: torch.Tensor) -> torch.Tensor:
        return low + (high - low) * uniform(_key(bits), shape)

    return emit("RandomUniform", function, {"seed_tensor": seed_tensor}, dtype)


def random_normal(
    seed_tensor: Tensor,
    shape: Sequence[int],
    mean: float = 0.0,
    std: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    def function(bits: torch.Tensor) -> torch.Tensor:
        radius, angle = (uniform(derive(_key(bits), stream), shape) for stream in range(2))
        return (-2 * (radius + GRID).log()).sqrt() * (2 * math.pi * angle).cos() * std + mean

    return emit("RandomNormal", function, {"seed_tensor": seed_tensor}, dtype)
