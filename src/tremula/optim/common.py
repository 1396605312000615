"""The shape that all update rules share, and the steps that they are composed from.

A rule has a host half and a device half. ``coefficients`` does all scalar arithmetic in
double precision, on the host. ``step`` only combines tensors with those coefficients, which
reach it as data, so no new value ever recompiles anything.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from tremula.plan import Group

Scalar = float | np.ndarray
"""One value, or one for each weight update of a call."""


@dataclass(frozen=True)
class Scaling:
    loss: float
    divisor: float
    """What turns the sum of gradients into the reduction that was asked for."""

    @property
    def undo(self) -> float:
        return 1 / (self.loss * self.divisor)


@dataclass(frozen=True)
class StateSlot:
    dtype: torch.dtype | None
    """None for the weight's own type."""
    initial: Callable[[Tensor, Mapping[str, Scalar]], Tensor] = lambda w, c: torch.zeros_like(w)


@dataclass(frozen=True)
class Operands:
    """One weight's tensors, or one shard of them, in at least float32."""

    group: Group
    weight: Tensor
    gradient: Tensor | None
    """The scaled sum. None when it has been accumulated into the state already."""
    state: Mapping[str, Tensor]
    coefficients: Mapping[str, Tensor]


@dataclass(frozen=True)
class Step:
    """The new weight is ``weight + rate * direction``, where ``rate`` is a coefficient."""

    direction: Tensor
    state: Mapping[str, Tensor] = field(default_factory=dict)
    trust: Callable[[Tensor, Tensor], Tensor] | None = None
    """A factor for the rate, from the norms of the whole weight and the whole direction."""
    afterwards: Callable[[Tensor], Mapping[str, Tensor]] | None = None
    """State that depends on the new weight."""


class UpdateRule(Protocol):
    def slots(self, rule: Any, group: Group) -> dict[str, StateSlot]:
        """The state that each weight of the group needs."""

    def coefficients(
        self, rule: Any, hyper: Mapping[str, float], scaling: Scaling, step: np.ndarray
    ) -> dict[str, Scalar]:
        """The scalars for the updates numbered ``step``, which count from 1."""

    def clipped(self, rule: Any, operands: Operands) -> Tensor:
        """The tensor whose norm clipping limits."""

    def step(self, rule: Any, operands: Operands, clip: Tensor | None) -> Step:
        """The update, with ``clipped`` scaled by ``clip``."""


def scaled(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x * factor


def true_gradient(operands: Operands) -> Tensor:
    """The gradient without loss scaling, reduced as asked."""
    assert operands.gradient is not None
    return operands.gradient * operands.coefficients["unscale"]


def decayed(x: Tensor, operands: Operands, when: bool = True) -> Tensor:
    """``x + decay * weight``"""
    if not when or "weight_decay" in operands.group.always_zero:
        return x
    return torch.addcmul(x, operands.weight, operands.coefficients["decay"])


def moving_average(average: Tensor, x: Tensor, keep: Tensor, take: Tensor) -> Tensor:
    """``keep * average + take * x``"""
    return torch.addcmul(average * keep, x, take)


def has_momentum(group: Group) -> bool:
    return "momentum" not in group.always_zero
