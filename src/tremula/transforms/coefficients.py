"""The optimiser's scalars: computed on the host, and read by routines from two vectors."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tremula import optim
from tremula.errors import PlanError
from tremula.graph import Key
from tremula.optim.common import Scalar, Scaling
from tremula.plan import Plan, Reduction

Hyper = Sequence[Mapping[str, float]]
"""The hyper-parameters of each of the optimiser's groups."""

STEADY = Key("coefficients", "steady")
"""Those that change only with the hyper-parameters. The first is the loss scale."""
PER_STEP = Key("coefficients", "per step")
"""Those that change with each update, such as bias corrections."""
_ROWS_AHEAD = 256
_NO_ROWS: np.ndarray = np.empty(0)
_ONE = np.float64(1)
_ARRANGEMENTS: dict[Any, tuple[Any, ...]] = {}


class Coefficients:
    def __init__(self, plan: Plan, hyper: Hyper, loss_scale: float) -> None:
        assert plan.optimizer is not None
        self._rule = plan.optimizer.rule
        summing = plan.reduction is Reduction.SUM
        self._divisor = 1 if summing else plan.accumulation * plan.total_replicas
        if len(hyper) != len(plan.optimizer.groups):
            raise PlanError(
                f"The optimiser had {len(plan.optimizer.groups)} parameter groups when the model "
                f"was compiled, but now has {len(hyper)}. Compile again to change the groups."
            )
        if not 0 < abs(loss_scale) < float("inf"):
            raise PlanError(f"The loss scale must be finite and not zero, but is {loss_scale}.")
        self.hyper, self.loss_scale = [dict(group) for group in hyper], loss_scale
        self.positions: dict[tuple[int, str], tuple[Key, int]]
        self.sizes: dict[Key, int]
        # Under a scheduler this runs for every call, and tiny models feel it.
        numbers = self._at(_ONE)
        form = (self._rule, len(hyper), len(numbers))
        if form not in _ARRANGEMENTS:
            _ARRANGEMENTS[form] = self._arrange()
        self.positions, self.sizes, self._varying = _ARRANGEMENTS[form]
        steady = (x for x, varies in zip(numbers, self._varying, strict=True) if not varies)
        self.steady = torch.from_numpy(np.array([loss_scale, *steady], dtype=np.float32))
        self._first, self._rows = 0, _NO_ROWS

    def of_group(self, group: int, steps: np.ndarray) -> dict[str, Scalar]:
        scaling = Scaling(self.loss_scale, self._divisor)
        try:
            rule = optim.implementation(self._rule)
            return rule.coefficients(self._rule, self.hyper[group], scaling, steps)
        except ZeroDivisionError:
            raise PlanError("The velocity scaling must not be zero.") from None

    def per_step(self, first: int, count: int) -> np.ndarray:
        """One row for each of ``count`` updates, from the one numbered ``first``."""
        if not self._first <= first <= self._first + len(self._rows) - count:
            if count == 1 and not len(self._rows):  # These values may serve no other call.
                rows: Any = [[*itertools.compress(self._at(_ONE * first), self._varying)]]
            else:
                steps = np.arange(first, first + count + _ROWS_AHEAD, dtype=np.float64)
                rows = np.transpose([*itertools.compress(self._at(steps), self._varying)])
            self._first, self._rows = first, np.array(rows, dtype=np.float32, order="C")
        return self._rows[first - self._first :][:count]

    def _at(self, steps: Any) -> list[Scalar]:
        groups = range(len(self.hyper))
        return [number for group in groups for number in self.of_group(group, steps).values()]

    def _arrange(self) -> tuple[Any, ...]:
        """Where each scalar is, the vectors' sizes, and which scalars change with each update."""
        positions, sizes = {}, {STEADY: 1, PER_STEP: 0}
        for group in range(len(self.hyper)):
            for name, number in self.of_group(group, np.ones(1)).items():
                key = PER_STEP if isinstance(number, np.ndarray) else STEADY
                positions[group, name] = (key, sizes[key])
                sizes[key] += 1
        return positions, sizes, [key is PER_STEP for key, _ in positions.values()]
