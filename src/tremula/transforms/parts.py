"""Part: what one rank has of a weight, its gradient or its optimiser state."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.errors import PlanError
from tremula.graph import Spec
from tremula.plan import Grouping


@dataclass(frozen=True)
class Part:
    """A rank *holds* the rows of its own groups, and may store only a *shard* of each.

    A shard is a slice of a row's memory, padded with zeros to an equal length. A weight that all
    replicas share is one row.
    """

    whole: Spec
    """As the host sees it. With a ``grouping``, the first axis is the groups."""
    grouping: Grouping | None
    """Which replicas share a value. None: all."""
    replicas: int
    """In each rank."""
    ranks: int
    rank: int
    shards: Grouping = Grouping()  # noqa: RUF009
    """The ranks that divide what they hold among them."""

    @property
    def sharers(self) -> Grouping:
        """The ranks that hold the same rows, and so sum their gradients."""
        return self.grouping.across(self.replicas) if self.grouping else Grouping(self.ranks)

    @property
    def rows(self) -> range:
        return self.grouping.groups_at(self.rank, self.replicas) if self.grouping else range(1)

    @property
    def sharded(self) -> bool:
        return self.shards.size > 1

    @property
    def pieces(self) -> int:
        """How many different parts the ranks have. 1 if each has everything."""
        return self.ranks // self.sharers.size * self.shards.size

    @property
    def piece(self) -> int:
        """Which of them this is."""
        return self.sharers.group_of(self.rank) * self.shards.size + self._position

    @property
    def held(self) -> Spec:
        if self.grouping is None:
            return self.whole
        return Spec((len(self.rows), *self.whole.shape[1:]), self.whole.dtype)

    @property
    def stored(self) -> Spec:
        if not self.sharded:
            return self.held
        length = -(-self._row_length // self.shards.size)
        return Spec((len(self.rows), length) if self.grouping else (length,), self.whole.dtype)

    def sharded_over(self, domain: Grouping | None) -> "Part":
        """Divided among the ranks of a ``domain`` of replicas that hold the same rows."""
        sharers = self.sharers
        if domain is None:
            return replace(self, shards=sharers)
        domain.count(self.ranks * self.replicas)
        ranks = domain.across(self.replicas)
        for inner, outer in ((ranks, sharers), (sharers, ranks)):
            fits = outer.size * outer.stride % (inner.size * inner.stride) == 0
            if inner.size == 1 or (fits and inner.stride % outer.stride == 0):
                return replace(self, shards=inner)
        raise PlanError(
            f"The sharding domain, {domain}, cuts across the replicas that share a weight, "
            f"{self.grouping}. Choose a domain that lies within them."
        )

    def flatten(self, held: Tensor) -> Tensor:
        return held.permute(self._memory_order).reshape(-1)

    def unflatten(self, flat: Tensor) -> Tensor:
        order = self._memory_order
        x = flat.reshape([self.held.shape[axis] for axis in order])
        return x.permute([order.index(axis) for axis in range(len(order))])

    def split(self, held: Tensor) -> Tensor:
        """Every shard, flat, along a first axis."""
        rows, count = self.flatten(held).view(len(self.rows), -1), self.shards.size
        if padding := -self._row_length % count:
            rows = F.pad(rows, (0, padding))
        return rows.view(len(rows), count, -1).transpose(0, 1).reshape(count, -1)

    def join(self, shards: Tensor) -> Tensor:
        """The inverse of ``split``."""
        rows = shards.reshape(len(shards), len(self.rows), -1).transpose(0, 1).flatten(1)
        return self.unflatten(rows[:, : self._row_length])

    def shard_of(self, held: Tensor) -> Tensor:
        return self.split(held)[self._position].view(self.stored.shape) if self.sharded else held

    def take(self, whole: Tensor) -> Tensor:
        """What this rank stores."""
        return self.shard_of(whole[self.rows.start : self.rows.stop] if self.grouping else whole)

    def assemble(self, ranks: Iterable[int], fetch: Callable[[int], Tensor]) -> Tensor | None:
        """The whole, from what ``fetch`` gets of some of ``ranks``. None if they lack a piece."""
        sources: dict[int, Part] = {}
        for part in (replace(self, rank=rank) for rank in ranks):
            sources.setdefault(part.piece, part)
        if len(sources) < self.pieces:
            return None
        held = []
        for first in range(0, self.pieces, self.shards.size):
            own = [fetch(sources[first + i].rank) for i in range(self.shards.size)]
            held.append(self.join(torch.stack(own)) if self.sharded else own[0])
        return torch.cat(held) if len(held) > 1 else held[0]

    @property
    def _position(self) -> int:
        return self.shards.members(self.rank).index(self.rank)

    @property
    def _row_length(self) -> int:
        return self.held.numel // len(self.rows)

    @property
    def _memory_order(self) -> list[int]:
        strides, axes = self.held.strides, range(len(self.whole.shape))
        return list(axes) if strides is None else sorted(axes, key=lambda axis: -strides[axis])
