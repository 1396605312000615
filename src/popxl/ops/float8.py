"""Casts to and from 8-bit floats, and what products of them share."""

from typing import Any

import torch

from popart._internal.ir.base import Function
from popart._internal.types import decoded, encoded
from popxl import dtypes
from popxl.ops.utils import emit
from popxl.tensor import Tensor

_TYPES = (dtypes.float8_143, dtypes.float8_152)
_IN_RANGE = (
    lambda scale: (scale >= -32) & (scale < 32),
    "A log2_scale is not in the range [-32, 32). Clip it, or turn off the session option "
    "throwIfLog2ScaleTensorNotInRange.",
)


def _scaled(function: Function, log2_scale: Tensor, **inputs: Tensor) -> dict[str, Any]:
    """``emit``'s arguments. ``function`` gets the factor, and then the inputs."""
    if log2_scale.rank:
        raise ValueError("Log2 scale argument must be a scalar tensor")
    if log2_scale.dtype is not dtypes.int32:
        raise TypeError("Log2 scale tensor must be of type popxl.int32")
    return {
        "function": lambda *values: function(values[-1].float().exp2(), *values[:-1]),
        "inputs": {**inputs, "log2_scale": log2_scale},
        "requirement": _IN_RANGE,
        "apart": True,
    }


def pow2scale_cast_to_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """``t * 2**log2_scale``, rounded. What overflows becomes NaN."""
    if data_type not in _TYPES:
        raise TypeError(f"Data type {data_type} not supported for pow2scale_cast_to_fp8.")
    parts = _scaled(
        lambda factor, x: encoded(x.float() * factor, data_type._pb_dtype), log2_scale, t=t
    )
    return emit("Pow2ScaleThenCast", dtype=data_type, name=f"{t.name}_{data_type.name}", **parts)


def pow2scale_cast_from_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """``t * 2**log2_scale``. To undo a scale, negate it."""
    if data_type not in (dtypes.float16, dtypes.float32) or t.dtype not in _TYPES:
        raise TypeError(f"pow2scale_cast_from_fp8 cannot cast from {t.dtype} to {data_type}.")
    parts = _scaled(lambda factor, x: decoded(x, t.dtype._pb_dtype) * factor, log2_scale, t=t)
    return emit("CastThenPow2Scale", dtype=data_type, name=f"{t.name}_{data_type.name}", **parts)


def scaled_product(
    kind: str, product: Function, a: Tensor, b: Tensor, log2_scale: Tensor
) -> Tensor:
    """``product(a, b) * 2**log2_scale``, in float16."""
    if a.dtype not in _TYPES or b.dtype not in _TYPES:
        raise TypeError(f"Scaled {kind} operands must be popxl.float8_143 or popxl.float8_152")

    def function(factor: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return product(decoded(x, a.dtype._pb_dtype), decoded(y, b.dtype._pb_dtype)) * factor

    return emit(kind, dtype=dtypes.float16, **_scaled(function, log2_scale, lhs=a, rhs=b))
