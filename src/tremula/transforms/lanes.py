"""Lanes: several micro-batches and replicas, computed at once along a leading axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from tremula._torch.functional import vectorize


@dataclass(frozen=True)
class Laned:
    """A value that differs between lanes. A plain tensor is the same in all of them."""

    tensor: Tensor


Value = Tensor | Laned


def unwrap(x: Value) -> Tensor:
    return x.tensor if isinstance(x, Laned) else x


def like(x: Value, tensor: Tensor) -> Value:
    """``tensor``, laned if ``x`` is."""
    return Laned(tensor) if isinstance(x, Laned) else tensor


def laned_in(values: Any) -> list[Laned]:
    found: list[Laned] = []
    fx.node.map_aggregate(values, lambda x: found.append(x) if isinstance(x, Laned) else None)
    return found


@dataclass(frozen=True)
class Lanes:
    """Lane ``i * replicas + r`` is micro-batch ``i`` of this rank's replica ``r``."""

    width: int
    replicas: int = 1
    processes: int = 1
    process_index: int = 0

    @property
    def count(self) -> int:
        return self.width * self.replicas

    @property
    def replica_ids(self) -> range:
        """This rank's replicas, numbered over all ranks."""
        return range(self.process_index * self.replicas, (self.process_index + 1) * self.replicas)

    def wrap(self, x: Tensor) -> Value:
        """The value whose lanes are ``x``'s first axis."""
        return x.squeeze(0) if self.count == 1 else Laned(x)

    def spread(self, x: Value) -> Tensor:
        """``x`` with a lane axis, whether it had one or not."""
        return x.tensor if isinstance(x, Laned) else x.expand(self.count, *x.shape)

    def from_grid(self, x: Tensor) -> Value:
        """From ``[width or 1, replicas or 1, ...]``."""
        if x.shape[:2] == (1, 1):
            return x.reshape(x.shape[2:])
        return Laned(x.expand(self.width, self.replicas, *x.shape[2:]).flatten(0, 1))

    def from_groups(self, x: Tensor, groups: Sequence[int]) -> Value:
        """From ``[width or 1, groups, ...]``, given the group of each replica."""
        first, count = groups[0], len(set(groups))
        if count > 1 and [*groups] != [*range(first, first + count)]:
            return self.from_grid(torch.stack([x[:, group] for group in groups], 1))
        return self.from_grid(x if count == x.shape[1] else x.narrow(1, first, count))

    def to_grid(self, x: Value) -> Tensor:
        """To ``[width, replicas, ...]``."""
        return self.spread(x).unflatten(0, (self.width, self.replicas))

    def map(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call ``function`` on every lane: at once if PyTorch can, or else one by one."""
        laned = laned_in(args)
        if not laned:
            return function(*args)

        def in_one_lane(*tensors: Tensor) -> Any:
            remaining = iter(tensors)
            return function(
                *fx.node.map_aggregate(
                    args, lambda x: next(remaining) if isinstance(x, Laned) else x
                )
            )

        tensors = [x.tensor for x in laned]
        try:
            result = vectorize(in_one_lane, *tensors)
        except (RuntimeError, ValueError):
            each = [in_one_lane(*lane) for lane in zip(*map(torch.unbind, tensors), strict=True)]
            if isinstance(each[0], Tensor):
                return Laned(torch.stack(each))
            result = [None if x[0] is None else torch.stack(x) for x in zip(*each, strict=True)]
        return Laned(result) if isinstance(result, Tensor) else tuple(map(Laned, result))
