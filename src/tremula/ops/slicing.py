"""Slices whose start is a tensor. One that reaches outside its axis is an error at run time."""

import torch
from torch import Tensor

from tremula.errors import CaptureError, user_source


def _positions(start: Tensor, size: int, step: int) -> Tensor:
    if start.numel() != 1 or start.is_floating_point():
        raise CaptureError(
            f"The start of a slice must be one integer, not {start.dtype}{list(start.shape)}.",
            user_source(),
        )
    return start.reshape(()) + torch.arange(0, size, step, device=start.device)


def dynamic_slice(x: Tensor, dim: int, start: Tensor, size: int, step: int = 1) -> Tensor:
    """``x[start : start + size : step]`` along ``dim``."""
    return x.index_select(dim, _positions(start, size, step))


def dynamic_update(x: Tensor, values: Tensor, dim: int, start: Tensor) -> Tensor:
    """A copy of ``x`` that holds ``values`` from ``start`` onwards along ``dim``."""
    return x.index_copy(dim, _positions(start, values.shape[dim], 1), values)
