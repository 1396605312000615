"""Gradients and shards across processes, in buckets so that collectives are few.

A shard is a slice of a tensor's memory, flat and padded with zeros to an equal length.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula._torch import collectives
from tremula.graph import Spec

Name = TypeVar("Name")
_BUCKET_BYTES = 16 * 2**20


def _memory_order(spec: Spec) -> list[int]:
    strides = spec.strides
    axes = range(len(spec.shape))
    return list(axes) if strides is None else sorted(axes, key=lambda axis: -strides[axis])


def flatten(x: Tensor, spec: Spec) -> Tensor:
    return x.permute(_memory_order(spec)).reshape(-1)


def unflatten(flat: Tensor, spec: Spec) -> Tensor:
    """The inverse of ``flatten``. Drops any padding."""
    order = _memory_order(spec)
    x = flat[: spec.numel].view([spec.shape[axis] for axis in order])
    return x.permute([order.index(axis) for axis in range(len(order))])


def shard_length(spec: Spec, processes: int) -> int:
    return -(-spec.numel // processes)


def split(x: Tensor, spec: Spec, processes: int) -> Tensor:
    """Every process's shard, one in each row."""
    padding = shard_length(spec, processes) * processes - spec.numel
    flat = flatten(x, spec)
    return (F.pad(flat, (0, padding)) if padding else flat).view(processes, -1)


def _buckets(tensors: Mapping[Name, Tensor]) -> Iterator[dict[Name, Tensor]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors.values()):
        bucket: dict[Name, Tensor] = {}
        size = 0
        for name, tensor in tensors.items():
            if tensor.dtype == dtype:
                bucket[name] = tensor
                size += tensor.numel() * tensor.itemsize
            if size >= _BUCKET_BYTES:
                yield bucket
                bucket, size = {}, 0
        if bucket:
            yield bucket


def _exchange(
    tensors: Mapping[Name, Tensor], collective: Callable[[Tensor], Tensor]
) -> Iterator[tuple[Name, Tensor]]:
    """Apply ``collective`` to tensors joined along their last axis, and part the result."""
    for bucket in _buckets(tensors):
        joined = collective(torch.cat(list(bucket.values()), -1))
        parts = joined.split([tensor.shape[-1] for tensor in bucket.values()], -1)
        yield from zip(bucket, parts, strict=True)


def reduce_whole(tensors: Mapping[Name, Tensor], specs: Mapping[Name, Spec]) -> dict[Name, Tensor]:
    """Each tensor's sum over the processes."""
    flat = {name: flatten(tensor, specs[name]) for name, tensor in tensors.items()}
    sums = _exchange(flat, collectives.all_reduce)
    return {name: unflatten(total, specs[name]) for name, total in sums}


def reduce_to_shards(
    tensors: Mapping[Name, Tensor], specs: Mapping[Name, Spec], processes: int
) -> dict[Name, Tensor]:
    """This process's shard of each tensor's sum."""
    rows = {name: split(tensor, specs[name], processes) for name, tensor in tensors.items()}
    return dict(_exchange(rows, lambda x: collectives.reduce_scatter(x.flatten(), processes)))


def gather_shards(
    shards: Mapping[Name, Tensor], specs: Mapping[Name, Spec], processes: int
) -> dict[Name, Tensor]:
    """The whole tensors."""
    rows = _exchange(shards, lambda x: collectives.all_gather(x, processes).view(processes, -1))
    return {name: unflatten(x.reshape(-1), specs[name]) for name, x in rows}
