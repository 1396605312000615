"""Collectives between instances, on the host. Every instance must make the same calls.

Each takes a tensor, a NumPy array or a number, leaves it unchanged, and returns the same kind.
"""

from typing import Any

import numpy as np
import torch

from popdist import _transport

__all__ = ["allGather", "allReduceSum", "broadcast"]


def allReduceSum(value: Any) -> Any:
    """The element-wise sum over all instances."""
    return _like(value, _transport.reduce([_to_tensor(value)], "SUM")[0])


def allGather(value: Any) -> Any:
    """All instances' values, stacked on a new first axis. Numbers give a list."""
    return _like(value, torch.stack(_transport.gather(_to_tensor(value))))


def broadcast(value: Any, root: int = 0) -> Any:
    """Instance ``root``'s value."""
    tensor = _to_tensor(value)
    _transport.broadcast_([tensor], root)
    return _like(value, tensor)


def _to_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return torch.from_numpy(np.array(value, order="C"))


def _like(value: Any, result: torch.Tensor) -> Any:
    if isinstance(value, torch.Tensor):
        return result
    return result.numpy() if isinstance(value, np.ndarray) else result.tolist()
