"""Lets one process read sharded state alone."""

from collections.abc import Callable

import torch

from tremula.runtime.meeting import GatherOnRequest


class Gather:
    def __init__(self, collective: Callable[[], torch.Tensor]) -> None:
        self._gather = GatherOnRequest(lambda _: collective())

    def __call__(self) -> torch.Tensor:
        return self._gather(0)
