"""Seeds for the random operators: 64 bits, as a ``uint32`` tensor of two."""

import numpy as np

MAX_UINT64 = 2**64 - 1


def create_seeds(
    seed: int,
    offset: int = 0,
    batches_per_step: int = 1,
    gradient_accumulation_factor: int = 1,
    replicas: int = 1,
) -> np.ndarray:
    """Independent seeds, ``[batches, accumulation, replicas, 2]`` without the axes of one."""
    shape = batches_per_step, gradient_accumulation_factor, replicas
    random = np.random.default_rng(seed + offset)
    wide = random.integers(0, MAX_UINT64, shape, np.uint64, endpoint=True)
    return np.stack(np.divmod(wide, np.uint64(2**32)), -1).astype(np.uint32).squeeze()


def uint64_to_two_uint32(num: int) -> tuple[int, int]:
    """The high half, and then the low."""
    if not 0 <= num < 2**64:
        raise ValueError(f"{num} is not a uint64.")
    return divmod(int(num), 2**32)


def two_uint32_to_uint64(a: int, b: int) -> int:
    if not (0 <= a < 2**32 and 0 <= b < 2**32):
        raise ValueError(f"{a} and {b} are not both a uint32.")
    return int(a) << 32 | int(b)
