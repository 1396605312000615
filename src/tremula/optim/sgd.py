"""SGD with momentum (Sutskever et al., 2013), as PopART defines it.

    v = momentum * v + (1 - dampening) * (g + weight_decay * w)
    w = w - lr * v                      Nesterov: w - lr * (g + weight_decay * w + momentum * v)

Unlike PyTorch's, dampening applies on the first step, and without momentum too. The stored
velocity is ``velocity_scaling * v``. The combined form stores it with the next step's
momentum and decay already applied, so that gradients can be added to it as they come.
Clipping limits the velocity or, without momentum, the loss-scaled gradient.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from tremula.optim.common import (
    Operands,
    Scalar,
    Scaling,
    StateSlot,
    Step,
    decayed,
    has_momentum,
    moving_average,
    scaled,
)
from tremula.plan import SGD, Group


def slots(rule: SGD, group: Group) -> dict[str, StateSlot]:
    if not has_momentum(group):
        return {}
    if rule.combined:
        return {"velocity": StateSlot(None, lambda w, c: w * float(np.ravel(c["decay"])[0]))}
    return {"velocity": StateSlot(rule.velocity_dtype)}


def accumulates_into_velocity(rule: object, group: Group) -> bool:
    """Whether a weight needs no accumulator: its gradients, times ``gain``, go to the velocity."""
    return isinstance(rule, SGD) and rule.combined and has_momentum(group) and not group.nesterov


def coefficients(
    rule: SGD, hyper: Mapping[str, float], scaling: Scaling, step: np.ndarray
) -> dict[str, Scalar]:
    scale, kept = hyper.get("velocity_scaling", 1.0), 1 - hyper.get("dampening", 0.0)
    weight_decay = hyper.get("weight_decay", 0.0)
    return {
        "rate": -hyper["lr"] / scale,
        "momentum": hyper.get("momentum", 0.0),
        "gain": kept * scale * scaling.undo,
        "decay": kept * scale * weight_decay,
        "nesterov_gain": scale * scaling.undo,
        "nesterov_decay": scale * weight_decay,
        "reduce": 1 / scaling.divisor,
    }


def _velocity(rule: SGD, operands: Operands) -> Tensor:
    gradient, velocity, c = operands.gradient, operands.state["velocity"], operands.coefficients
    if gradient is None:
        return velocity
    if rule.combined:
        return torch.addcmul(velocity, gradient, c["gain"])
    return decayed(moving_average(velocity, gradient, c["momentum"], c["gain"]), operands)


def _direction(operands: Operands, velocity: Tensor) -> Tensor:
    if not operands.group.nesterov:
        return velocity
    assert operands.gradient is not None
    c = operands.coefficients
    ahead = moving_average(velocity, operands.gradient, c["momentum"], c["nesterov_gain"])
    return torch.addcmul(ahead, operands.weight, c["nesterov_decay"])


def clipped(rule: SGD, operands: Operands) -> Tensor:
    if has_momentum(operands.group):
        return _direction(operands, _velocity(rule, operands))
    assert operands.gradient is not None
    return operands.gradient * operands.coefficients["reduce"]


def step(rule: SGD, operands: Operands, clip: Tensor | None) -> Step:
    c = operands.coefficients
    if not has_momentum(operands.group):
        assert operands.gradient is not None
        return Step(decayed(operands.gradient * scaled(c["gain"], clip), operands))
    velocity = _velocity(rule, operands)
    direction = scaled(_direction(operands, velocity), clip)
    if not rule.combined:
        return Step(direction, {"velocity": velocity})

    def advance(weight: Tensor) -> dict[str, Tensor]:
        return {"velocity": moving_average(velocity, weight, c["momentum"], c["decay"])}

    return Step(direction, afterwards=advance)
