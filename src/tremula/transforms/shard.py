"""Exchanges gradients and shards within groups of ranks, in buckets so that collectives are few."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from tremula.ops import exchange
from tremula.plan import Grouping
from tremula.transforms.parts import Part

_BUCKET_BYTES = 16 * 2**20
Tensors = Mapping[str, Tensor]


def _buckets(tensors: Tensors, ranks: Mapping[str, Grouping]) -> Iterator[list[str]]:
    kinds = {name: (tensor.dtype, ranks[name]) for name, tensor in tensors.items()}
    for kind in dict.fromkeys(kinds.values()):
        bucket, size = [], 0
        for name in (name for name in tensors if kinds[name] == kind):
            bucket.append(name)
            size += tensors[name].numel() * tensors[name].itemsize
            if size >= _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket


def _exchange(
    tensors: Tensors,
    ranks: Mapping[str, Grouping],
    collective: Callable[[Tensor, Grouping], Tensor],
) -> Iterator[tuple[str, Tensor]]:
    """Apply ``collective`` to tensors joined along their last axis, and part the result."""
    for bucket in _buckets(tensors, ranks):
        joined = collective(torch.cat([tensors[name] for name in bucket], -1), ranks[bucket[0]])
        results = joined.split([tensors[name].shape[-1] for name in bucket], -1)
        yield from zip(bucket, results, strict=True)


def reduce(gradients: Tensors, parts: Mapping[str, Part]) -> dict[str, Tensor]:
    """Each one's sum over the ranks that share it, or this rank's shard of that sum."""
    sharers = {name: parts[name].sharers for name in gradients}
    shared = {name: g for name, g in gradients.items() if sharers[name].size > 1}
    split = {n: parts[n].split(g) for n, g in shared.items() if parts[n].shards == sharers[n]}
    flat = {name: parts[name].flatten(g) for name, g in shared.items() if name not in split}
    sums = dict(gradients)
    for name, total in _exchange(flat, sharers, exchange.all_reduce):
        sums[name] = parts[name].shard_of(parts[name].unflatten(total))
    for name, total in _exchange(split, sharers, exchange.reduce_scatter):
        sums[name] = total.reshape(parts[name].stored.shape)
    return sums


def gather(shards: Tensors, parts: Mapping[str, Part]) -> dict[str, Tensor]:
    """What the shards are shards of."""
    rows = {name: x.reshape(1, -1) for name, x in shards.items()}
    ranks = {name: parts[name].shards for name in shards}
    return {name: parts[name].join(x) for name, x in _exchange(rows, ranks, exchange.all_gather)}


def add_up(terms: Tensors, parts: Mapping[str, Part]) -> dict[str, Tensor]:
    """Each one's sum over the ranks that have the other shards of its weight."""
    flat = {name: x.flatten() for name, x in terms.items()}
    sums = _exchange(flat, {name: parts[name].shards for name in flat}, exchange.all_reduce)
    return {name: total.view(terms[name].shape) for name, total in sums}
