"""Lowers the primitives by which replicas exchange values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import value
from tremula.ops import exchange, primitives
from tremula.plan import Grouping
from tremula.transforms.lanes import Laned, Lanes, Value, unwrap


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, ranks: Grouping) -> Tensor:
        context.ranks = ranks
        return exchange.all_gather(x, ranks)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return exchange.reduce_scatter(gradient, context.ranks), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, ranks: Grouping) -> Tensor:
        context.ranks = ranks
        return exchange.all_reduce(x, ranks)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return exchange.all_reduce(gradient, context.ranks), None


def _gather_replicas(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value:
    grouping, each = Grouping(a["size"], a["stride"]), lanes.replicas
    ranks, by_replica = grouping.across(each), lanes.to_grid(a["x"]).transpose(0, 1)
    if ranks.size > 1:
        by_replica = _Gather.apply(by_replica, ranks)
    present = [rank * each + r for rank in ranks.members(lanes.process_index) for r in range(each)]
    members = [[*map(present.index, grouping.members(replica))] for replica in lanes.replica_ids]
    if members[0] == [*range(len(present))]:  # One group, so its replicas share the result.
        return lanes.from_grid(by_replica.transpose(0, 1).unsqueeze(1))
    gathered = by_replica[torch.tensor(members).to(by_replica.device)]
    return lanes.from_grid(gathered.movedim(2, 0))


def _sum_replicas(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value:
    (x, size, stride), each, dtype = a.values(), lanes.replicas, value(node).dtype
    if stride % each and (each % stride or size * stride % each):  # Ranks' groups do not line up.
        gathered = _gather_replicas(lanes, node, a)
        return lanes.map(lambda members: members.sum(0, dtype=dtype), gathered)
    ranks, groups = Grouping(size, stride).across(each), min(each, stride)
    total = lanes.to_grid(x).unflatten(1, (-1, groups)).sum(1, dtype=dtype)
    if ranks.size > 1:
        total = _Sum.apply(total, ranks)
    return lanes.from_groups(total, [replica % groups for replica in range(each)])


def _own_row(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value:
    x, grouping = a["x"], Grouping(a["size"], a["stride"])
    rows = [grouping.members(replica).index(replica) for replica in lanes.replica_ids]
    if not isinstance(x, Laned):
        return lanes.from_groups(x[None], rows)
    grid = lanes.to_grid(x)
    return lanes.from_grid(torch.stack([grid[:, r, row] for r, row in enumerate(rows)], 1))


def _replica_index(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value:
    ids = lanes.replica_ids
    index = torch.arange(ids.start, ids.stop, device=unwrap(a["like"]).device)
    return lanes.from_grid(index.unsqueeze(0))


RULES: dict[Any, Callable[[Lanes, fx.Node, dict[str, Any]], Value]] = {
    primitives.gather_replicas.default: _gather_replicas,
    primitives.sum_replicas.default: _sum_replicas,
    primitives.own_row.default: _own_row,
    primitives.replica_index.default: _replica_index,
}
