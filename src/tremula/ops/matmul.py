"""A matrix product computed in slices, one after another."""

from typing import Literal

import torch
from torch import Tensor

from tremula.errors import CaptureError, user_source


def serial_matmul(
    a: Tensor, b: Tensor, axis: Literal["rows", "inner", "columns"], parts: int
) -> Tensor:
    """``a @ b`` as ``parts`` smaller products, in the backward pass too."""
    if parts <= 1:
        return a @ b
    if axis == "rows":
        size = a.shape[-2] if a.dim() > 1 else 1
    elif axis == "columns":
        size = b.shape[-1] if b.dim() > 1 else 1
    else:
        size = a.shape[-1]
    if size % parts:
        raise CaptureError(
            f"Invalid serialisation factor {parts}: it does not divide the product's {axis} "
            f"dimension, {size}. Choose a factor that does.",
            user_source(),
        )
    if axis == "rows":
        return torch.cat([part @ b for part in a.chunk(parts, -2)], -2 if b.dim() > 1 else -1)
    if axis == "columns":
        return torch.cat([a @ part for part in b.chunk(parts, -1)], -1)
    pairs = zip(a.chunk(parts, -1), b.chunk(parts, -2 if b.dim() > 1 else -1), strict=True)
    products = (left @ right for left, right in pairs)
    return sum(products, next(products))
