"""Implements the collectives of ``ops/exchange.py``: among a process's ranks, then processes."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from tremula._torch import collectives
from tremula.ops import exchange  # noqa: F401 (it declares the operators)
from tremula.ops.primitives import library
from tremula.plan import Grouping
from tremula.runtime import meeting, process_group, team


def _own_ranks(count: int) -> range:
    process = ranks.process if (ranks := team.current()) else dist.get_rank()
    return range(process * count, (process + 1) * count)


def _sums(tensors: list[Tensor], ranks: Grouping) -> dict[int, Tensor]:
    """Each group's sum, by the group's number."""
    count, own = len(tensors), _own_ranks(len(tensors))
    processes, sums = ranks.across(count), {}
    for number in ranks.groups_at(own.start // count, count):
        terms = [x for rank, x in zip(own, tensors, strict=True) if ranks.group_of(rank) == number]
        total = terms[0].clone() if terms else torch.zeros_like(tensors[0])
        for x in terms[1:]:
            total += x.to(total.device)
        if processes.size > 1:
            total, group = process_group.route(total, processes, tensors[0].device)
            with meeting.reporting_failure():
                dist.all_reduce(total, group=group)
        sums[number] = total
    return sums


def _all_reduce(tensors: list[Tensor], ranks: Grouping) -> list[Tensor]:
    sums, shared = _sums(tensors, ranks), len(tensors) > 1
    return [  # A routine may overwrite its result, so each rank gets its own.
        sums[ranks.group_of(rank)].to(x.device, copy=shared)
        for rank, x in zip(_own_ranks(len(tensors)), tensors, strict=True)
    ]


def _reduce_scatter(tensors: list[Tensor], ranks: Grouping) -> list[Tensor]:
    if len(tensors) == 1:
        x, group = process_group.route(tensors[0], ranks)
        share = x.new_empty(len(x) // ranks.size, *x.shape[1:])
        with meeting.reporting_failure():
            collectives.reduce_scatter(share, x, group=group)
        return [share.to(tensors[0].device)]
    sums, shares = _sums(tensors, ranks), []
    for rank, x in zip(_own_ranks(len(tensors)), tensors, strict=True):
        rows = sums[ranks.group_of(rank)].unflatten(0, (ranks.size, -1))
        shares.append(rows[ranks.members(rank).index(rank)].to(x.device, copy=True))
    return shares


def _all_gather(tensors: list[Tensor], ranks: Grouping) -> list[Tensor]:
    count, own = len(tensors), _own_ranks(len(tensors))
    processes, known = ranks.across(count), dict(zip(own, tensors, strict=True))
    if processes.size > 1:
        device = tensors[0].device
        local = torch.cat([x.to(device) for x in tensors]) if count > 1 else tensors[0]
        local, group = process_group.route(local, processes)
        joined = local.new_empty(processes.size * len(local), *local.shape[1:])
        with meeting.reporting_failure():
            collectives.all_gather(joined, local, group=group)
        if count == 1:
            return [joined.to(device)]
        senders = [p * count + i for p in processes.members(own[0] // count) for i in range(count)]
        known = dict(zip(senders, joined.unflatten(0, (len(senders), -1)), strict=True))
    return [
        torch.cat([known[member].to(x.device) for member in ranks.members(rank)])
        for rank, x in zip(own, tensors, strict=True)
    ]


def _implement(name: str, settle: Callable[[list[Tensor], Grouping], list[Tensor]]) -> None:
    def run(x: Tensor, size: int, stride: int, after: Tensor | None) -> Tensor:
        return team.meet(x.contiguous(), lambda tensors: settle(tensors, Grouping(size, stride)))

    library.impl(name, run, "CompositeExplicitAutograd")


_implement("all_reduce", _all_reduce)
_implement("all_gather", _all_gather)
_implement("reduce_scatter", _reduce_scatter)
