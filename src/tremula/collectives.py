"""Differentiable collectives between replicas, for use inside ``forward``.

By default all replicas take part, in every process. ``group_size`` splits them into groups
whose members lie ``stride`` apart. Outside a compiled model there is one replica.
"""

import torch
from torch import Tensor

from tremula.capture.scope import replica_count
from tremula.errors import CaptureError, user_source
from tremula.ops import primitives
from tremula.plan import Grouping

__all__ = ["all_gather", "all_reduce", "all_to_all", "replica_index"]


def _group_size(group_size: int | None, stride: int) -> int:
    replicas = replica_count()
    if replicas is None:
        return 1
    grouping = Grouping(max(replicas // stride, 1) if group_size is None else group_size, stride)
    grouping.count(replicas)
    return grouping.size


def all_reduce(x: Tensor, group_size: int | None = None, stride: int = 1) -> Tensor:
    """The sum of ``x`` over the group."""
    size = _group_size(group_size, stride)
    return x if size == 1 else primitives.sum_replicas(x, size, stride)


def all_gather(x: Tensor, group_size: int | None = None, stride: int = 1) -> Tensor:
    """Every member's ``x``, stacked along a new first axis."""
    size = _group_size(group_size, stride)
    return x.unsqueeze(0) if size == 1 else primitives.gather_replicas(x, size, stride)


def all_to_all(x: Tensor, group_size: int | None = None, stride: int = 1) -> Tensor:
    """Send ``x[i]`` to member ``i``. Row ``i`` of the result came from member ``i``."""
    size = _group_size(group_size, stride)
    if replica_count() is None:
        return x
    if x.shape[:1] != (size,):
        raise CaptureError(
            f"all_to_all needs one row for each of the group's {size} replicas, but the tensor "
            f"has shape {list(x.shape)}. Reshape it so that its first axis is {size}.",
            user_source(),
        )
    position = replica_index(size, stride).view(1)
    return all_gather(x, size, stride).index_select(1, position).squeeze(1)


def replica_index(group_size: int | None = None, stride: int = 1) -> Tensor:
    """This replica's position in its group, as an integer scalar."""
    size = _group_size(group_size, stride)
    zero = torch.zeros((), dtype=torch.int64)
    return zero if size == 1 else primitives.replica_index(zero) // stride % size
