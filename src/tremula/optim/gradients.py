"""The rule that updates nothing: its direction, the gradient, goes to the caller."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from tremula.optim.common import Operands, Scalar, Scaling, StateSlot, Step, scaled, true_gradient
from tremula.plan import Gradients, Group


def slots(rule: Gradients, group: Group) -> dict[str, StateSlot]:
    return {}


def coefficients(
    rule: Gradients, hyper: Mapping[str, float], scaling: Scaling, step: np.ndarray
) -> dict[str, Scalar]:
    return {} if scaling.undo == 1 else {"unscale": scaling.undo}


def clipped(rule: Gradients, operands: Operands) -> Tensor:
    assert operands.gradient is not None
    return true_gradient(operands) if "unscale" in set(operands.coefficients) else operands.gradient


def step(rule: Gradients, operands: Operands, clip: Tensor | None) -> Step:
    return Step(scaled(clipped(rule, operands), clip))
