"""The small decisions that all ranks must take alike."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tremula.plan import Plan
from tremula.runtime import meeting, process_group, team


class Agreement:
    def __init__(self, plan: Plan) -> None:
        self.alone, self._leads = plan.processes == 1, plan.process_index == 0
        each = ranks.size if (ranks := team.current()) and not self.alone else 1
        self.process, self._processes = plan.process_index // each, plan.processes // each
        process_group.ensure(self.process, self._processes)

    def maximum(self, numbers: Sequence[int]) -> list[int]:
        return list(numbers) if self.alone else team.meet(numbers, self._maximum)

    def all(self, condition: bool) -> bool:
        return not self.maximum([not condition])[0]

    def from_first(self, number: int) -> int:
        """Offer this to ``maximum`` to get the first rank's non-negative number."""
        return number if self._leads else 0

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Give tensors with a replica axis the values of the first replica of all."""
        for kind in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors):
            alike = [tensor for tensor in tensors if (tensor.dtype, tensor.device) == kind]
            first = team.meet(torch.cat([tensor[0].flatten() for tensor in alike]), self._first)
            for tensor, part in zip(alike, first.split([t[0].numel() for t in alike]), strict=True):
                tensor.copy_(part.view(tensor.shape[1:]))

    def _maximum(self, offers: list[Sequence[int]]) -> list[list[int]]:
        highest = [int(max(column)) for column in zip(*offers, strict=True)]
        return [meeting.maximum(highest) if self._processes > 1 else highest] * len(offers)

    def _first(self, offers: list[Tensor]) -> list[Tensor]:
        first = offers[0]
        if self._processes > 1:
            first, group = process_group.route(first)
            with meeting.reporting_failure():
                dist.broadcast(first, 0, group)
        return [first] * len(offers)
