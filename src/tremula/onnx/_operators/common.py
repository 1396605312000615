"""Small conversions that several families share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_WITHOUT_KERNELS = (torch.uint16, torch.uint32, torch.uint64)
_SIGN_BIT = -(2**63)


def scalar(value: Any) -> Any:
    """A static operand's one number. Exporters write scalars with rank 0 and rank 1 alike."""
    while isinstance(value, list):
        if len(value) != 1:
            raise ValueError(f"expected one number, not {value}")
        value = value[0]
    return value


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    result = [axis_of(axis, rank) for axis in axes]
    if len(set(result)) < len(result):
        raise ValueError(f"the axes {list(axes)} repeat")
    return result


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis."""
    return vector.reshape([vector.numel()] + [1] * (rank - 1 - axis))


def as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def signed(tensor: Tensor) -> Tensor:
    """Unsigned types that PyTorch cannot compute with, as int64. Arithmetic wraps alike."""
    return tensor.long() if tensor.dtype in _WITHOUT_KERNELS else tensor


def orderable(tensor: Tensor) -> Tensor:
    """Like ``signed``, but keeps the order of uint64 values too."""
    return tensor.long() ^ _SIGN_BIT if tensor.dtype == torch.uint64 else signed(tensor)


def from_orderable(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return as_type(tensor ^ _SIGN_BIT if dtype == torch.uint64 else tensor, dtype)


def restored(result: Tensor, original: Tensor) -> Tensor:
    """Undoes ``signed``."""
    return result.to(original.dtype) if original.dtype in _WITHOUT_KERNELS else result


def in_float(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Applies a floating-point function to any tensor, keeping its type."""
    if tensor.is_floating_point():
        return function(tensor)
    return function(tensor.double()).to(tensor.dtype)


def widened(tensor: Tensor) -> Tensor:
    """Half types as float32, for kernels that lack them and sums that would overflow."""
    return as_type(tensor, torch.promote_types(tensor.dtype, torch.float32))
