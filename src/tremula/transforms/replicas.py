"""Lowers the primitives by which replicas exchange values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from tremula._torch import collectives
from tremula.graph import value
from tremula.ops import primitives
from tremula.plan import Grouping
from tremula.transforms.lanes import Lanes, Value, unwrap


class _GatherProcesses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, processes: int) -> Tensor:
        context.processes = processes
        return collectives.all_gather(x, processes)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return collectives.reduce_scatter(gradient, context.processes), None


class _SumProcesses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        return collectives.all_reduce(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return collectives.all_reduce(gradient)


def _gather_replicas(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value:
    x, size, stride = a.values()
    grouping = Grouping(size, stride)
    by_replica = lanes.to_grid(x).transpose(0, 1)
    first = lanes.replica_ids.start
    if lanes.replicas % (size * stride):  # Groups reach into other processes.
        by_replica, first = _GatherProcesses.apply(by_replica, lanes.processes), 0
    members = [
        [r for r in range(len(by_replica)) if grouping.group_of(first + r) == group]
        for group in map(grouping.group_of, lanes.replica_ids)
    ]
    gathered = by_replica[torch.tensor(members).to(by_replica.device)]
    return lanes.from_grid(gathered.movedim(2, 0))


def _sum_replicas(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value:
    x, size, dtype = a["x"], a["size"], value(node).dtype
    if size < lanes.replicas * lanes.processes:
        gathered = _gather_replicas(lanes, node, a)
        return lanes.map(lambda members: members.sum(0, dtype=dtype), gathered)
    total = lanes.to_grid(x).sum(1, keepdim=True, dtype=dtype)
    return lanes.from_grid(_SumProcesses.apply(total) if lanes.processes > 1 else total)


def _replica_index(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value:
    ids = lanes.replica_ids
    index = torch.arange(ids.start, ids.stop, device=unwrap(a["like"]).device)
    return lanes.from_grid(index.unsqueeze(0))


RULES: dict[Any, Callable[[Lanes, fx.Node, dict[str, Any]], Value]] = {
    primitives.gather_replicas.default: _gather_replicas,
    primitives.sum_replicas.default: _sum_replicas,
    primitives.replica_index.default: _replica_index,
}
