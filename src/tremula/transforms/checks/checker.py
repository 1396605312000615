"""Collects the checks of a graph while it is retraced."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tremula.graph import Key

PASSED = torch.iinfo(torch.int64).min


@dataclass(frozen=True)
class Check:
    message: str
    """May hold ``{value}``."""
    source: str | None


class Checker:
    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.results: dict[Key, Tensor] = {}
        self.source: str | None = None

    def require(self, good: Tensor, values: Tensor | int, message: str) -> None:
        if good.numel():
            values = values.long().clamp(min=PASSED + 1) if isinstance(values, Tensor) else values
            self.results[Key("check", len(self.checks))] = torch.where(good, PASSED, values).amax()
            self.checks.append(Check(message, self.source))

    def within(
        self, index: Tensor, low: int, size: int, message: str, ignored: int | None = None
    ) -> Tensor:
        shape = index.shape
        for axis in range(index.dim()):  # Check a broadcast index once.
            if index.stride(axis) == 0 and shape[axis] > 1:
                index = index.narrow(axis, 0, 1)
        good = (index >= low) & (index < size)
        if ignored is not None:
            good = good | (index == ignored)
        self.require(good, index, message)
        return torch.where(good, index, max(low, 0)).expand(shape)

    def index(self, index: Tensor, size: int, negative: bool = False) -> Tensor:
        message = (
            f"Index {{value}} is out of range for a dimension of size {size}. "
            "Check the data that the index comes from."
        )
        return self.within(index, -size if negative else 0, size, message)
