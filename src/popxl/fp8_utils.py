"""Converts arrays on the host to and from 8-bit floats, and chooses their scales."""

from typing import Any

import numpy as np
import torch

from popart._internal.types import FLOAT8, decoded, encoded
from popxl import dtypes

max_scaling_bias, min_scaling_bias = 31, -31
_FORMATS = {dtypes.float8_143: (-10, 7, 3), dtypes.float8_152: (-17, 15, 2)}
"""The lowest exponent, the highest, and the bits of the mantissa."""
_LOWEST, _EXPONENTS = -126, 253  # Of float32.


def _floats(src: Any, dtype: dtypes.dtype | None) -> torch.Tensor:
    x = src.detach().cpu() if isinstance(src, torch.Tensor) else torch.from_numpy(np.array(src))
    if dtype not in _FORMATS:
        raise RuntimeError(f"dtype {dtype} not currently supported. Name a float8 type.")
    if not x.is_floating_point():
        raise RuntimeError(f"src.dtype {x.dtype} not currently supported. Convert it to floats.")
    return x


def host_pow2scale_cast_to_fp8(
    src: Any, dtype: dtypes.dtype | None = None, log2_scale: int = 0, nan_on_overflow: bool = True
) -> np.ndarray:
    """``src * 2**log2_scale``, rounded. What overflows becomes NaN, or else the largest number."""
    x = _floats(src, dtype).double() * 2.0 ** int(log2_scale)
    assert dtype is not None
    if not nan_on_overflow:
        largest = torch.finfo(FLOAT8[dtype._pb_dtype]).max
        x = torch.where(x.isinf(), x, x.clamp(-largest, largest))
    return encoded(x.contiguous(), dtype._pb_dtype).numpy().view(dtype.as_numpy())


def host_pow2scale_cast_from_fp8(
    src: np.ndarray, dtype: dtypes.dtype | None = None, log2_scale: int = 0
) -> np.ndarray:
    """``src * 2**log2_scale``. To undo a scale, negate it."""
    if src.dtype not in (dtypes.np_dtype_float8_143, dtypes.np_dtype_float8_152):
        raise RuntimeError(f"src.dtype {src.dtype} not currently supported. It must be float8.")
    if dtype is None or dtype not in (dtypes.float16, dtypes.float32, dtypes.float64):
        raise RuntimeError(f"dtype {dtype} not currently supported. Name a wider float type.")
    x = decoded(torch.tensor(src.view(np.uint8)), dtypes.dtype.as_dtype(src.dtype)._pb_dtype)
    return (x.double() * 2.0 ** int(log2_scale)).to(dtype.as_torch()).numpy()


def best_scale(
    x: torch.Tensor, first: int, span: int, rounding: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The least mean squared error, judged from the exponents of ``x``, and its log2 scale.

    The format covers ``span`` exponents. At the largest scale they start at float32's ``first``.
    An element costs its square if it lies outside, and ``rounding`` times that inside.
    """
    limits = 2.0 ** torch.arange(_LOWEST, _LOWEST + _EXPONENTS, dtype=torch.float64)
    bins = torch.bucketize(x.flatten().abs().double(), limits, right=True)
    counts = torch.zeros(_EXPONENTS + 1, dtype=torch.float64)
    shares = counts.scatter_add(0, bins, torch.ones_like(bins, dtype=torch.float64))[1:] / x.numel()
    candidates = max_scaling_bias - min_scaling_bias + 1
    above = torch.arange(_EXPONENTS) - torch.arange(first, first + candidates)[:, None]
    squares = shares * limits**2
    errors = torch.where((above >= 0) & (above < span), squares * rounding, squares).sum(1)
    best = errors == errors.amin()
    middle = (best.cumsum(0) <= best.sum() // 2).sum()
    return errors.amin(), max_scaling_bias - middle


def host_fp8_mse_scale(src: Any, dtype: dtypes.dtype | None = None) -> tuple[float, int]:
    """The estimated mean squared error of converting ``src``, and the log2 scale that gives it."""
    dtype = dtype or dtypes.float8_143
    x = _floats(src, dtype)
    lowest, highest, mantissa = _FORMATS[dtype]
    lost = (10 if x.dtype == torch.float16 else 23) - mantissa
    first = lowest + min_scaling_bias - _LOWEST
    error, scale = best_scale(x, first, highest - lowest + 1, 4.0**-lost)
    return float(error), int(scale)


def host_fp8_mse_scale_pb(src: Any, dtype: dtypes.dtype | None = None) -> int:
    """The scale alone."""
    return host_fp8_mse_scale(src, dtype)[1]
