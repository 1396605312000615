"""RMSprop (Hinton, 2012; centred: Graves, 2013), AdaGrad (Duchi et al., 2011) and AdaDelta
(Zeiler, 2012).

    s = alpha * s + (1 - alpha) * g**2                   AdaGrad: s + g**2
    x = g / (sqrt(s) + eps)                              centred: s - mean(g)**2 under the root
    x = g * sqrt(mean(x**2) + eps) / sqrt(s + eps)       AdaDelta
    v = momentum * v + x;  w = w - lr * v

TensorFlow's RMSprop starts s at one, adds eps under the root, and applies lr before the
momentum. ``weight_decay * w`` is added to v when decoupled, and to g otherwise. So, as in
the SDK, the decoupled decay of TensorFlow's form with momentum is not multiplied by lr.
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
    true_gradient,
)
from tremula.plan import Adaptive, Group


def slots(rule: Adaptive, group: Group) -> dict[str, StateSlot]:
    start = 1.0 if rule.tensorflow else 0.0
    state = {"square": StateSlot(rule.square_dtype, lambda w, c: torch.full_like(w, start))}
    if rule.variant in ("centered", "adadelta"):
        state["average"] = StateSlot(rule.average_dtype)
    if has_momentum(group):
        state["velocity"] = StateSlot(rule.velocity_dtype)
    return state


def coefficients(
    rule: Adaptive, hyper: Mapping[str, float], scaling: Scaling, step: np.ndarray
) -> dict[str, Scalar]:
    adagrad = rule.variant == "adagrad"
    early, late = (hyper["lr"], 1.0) if rule.tensorflow else (1.0, hyper["lr"])
    return {
        "rate": -late,
        "early_rate": early,
        "unscale": scaling.undo,
        "decay": hyper.get("weight_decay", 0.0),
        "keep": 1.0 if adagrad else hyper["alpha"],
        "take": 1.0 if adagrad else 1 - hyper["alpha"],
        "eps": hyper["eps"],
        "momentum": hyper.get("momentum", 0.0),
    }


def clipped(rule: Adaptive, operands: Operands) -> Tensor:
    return true_gradient(operands)


def step(rule: Adaptive, operands: Operands, clip: Tensor | None) -> Step:
    state, c = dict(operands.state), operands.coefficients
    gradient = decayed(scaled(true_gradient(operands), clip), operands, not rule.decoupled_decay)

    def average(name: str, x: Tensor) -> Tensor:
        state[name] = moving_average(state[name], x, c["keep"], c["take"])
        return state[name]

    square = average("square", gradient * gradient)
    if rule.variant == "centered":
        square = square - average("average", gradient).square()
    if rule.variant == "adadelta":
        direction = gradient * ((state["average"] + c["eps"]) / (square + c["eps"])).sqrt()
        average("average", direction * direction)
    elif rule.tensorflow:
        direction = gradient / (square + c["eps"]).sqrt()
    else:
        direction = gradient / (square.sqrt() + c["eps"])
    early_rate = c["early_rate"] if rule.tensorflow else None
    if not has_momentum(operands.group):
        return Step(scaled(decayed(direction, operands, rule.decoupled_decay), early_rate), state)
    state["velocity"] = state["velocity"] * c["momentum"] + scaled(direction, early_rate)
    return Step(decayed(state["velocity"], operands, rule.decoupled_decay), state)
