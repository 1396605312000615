"""The optimiser's scalars: computed on the host, and read by routines from two vectors."""

from collections.abc import Iterator, Mapping, Sequence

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
_FIRST_STEP = np.ones(1)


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
        self.positions: dict[tuple[int, str], tuple[Key, int]] = {}
        self.sizes = {STEADY: 1, PER_STEP: 0}
        steady = [loss_scale]
        for group, name, number in self._all(_FIRST_STEP):
            key = PER_STEP if isinstance(number, np.ndarray) else STEADY
            self.positions[group, name] = (key, self.sizes[key])
            self.sizes[key] += 1
            if key is STEADY:
                steady.append(float(number))
        self.steady = torch.from_numpy(np.array(steady, dtype=np.float32))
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
            # Under a scheduler these values serve one call, so at first nothing is made ahead.
            ahead = _ROWS_AHEAD if len(self._rows) else 0
            steps = np.arange(first, first + count + ahead, dtype=np.float64)
            columns = [x for *_, x in self._all(steps) if isinstance(x, np.ndarray)]
            self._first, self._rows = first, np.array(columns, dtype=np.float32).T.copy()
        return self._rows[first - self._first :][:count]

    def _all(self, steps: np.ndarray) -> Iterator[tuple[int, str, Scalar]]:
        for group in range(len(self.hyper)):
            for name, number in self.of_group(group, steps).items():
                yield group, name, number
