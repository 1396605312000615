"""Comparisons for users' tests."""

from typing import Any

import torch

__all__ = ["allclose"]


def allclose(ref: Any, other: Any) -> bool:
    """``torch.allclose`` over tensors nested in the same tuples and lists."""
    if isinstance(ref, torch.Tensor):
        return isinstance(other, torch.Tensor) and torch.allclose(other, ref)
    if not isinstance(ref, tuple | list):
        raise TypeError(f"allclose compares tensors, tuples and lists, not {type(ref)}.")
    alike = isinstance(other, tuple if isinstance(ref, tuple) else list) and len(ref) == len(other)
    return alike and all(map(allclose, ref, other))
