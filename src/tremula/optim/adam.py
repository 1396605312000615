"""Adam and AdaMax (Kingma and Ba, 2015), AdamW (Loshchilov and Hutter, 2019) and LAMB (You et
al., 2020).

    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2             AdaMax: max(beta2 * v, |g|)
    x = m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)      AdaMax divides by v + eps
    w = w - lr * x                                 LAMB: lr * min(|w|, max_weight_norm) / |x|

``weight_decay * w`` is added to x when decoupled, and to g otherwise. Clipping limits g.
With scaled state, g and eps are multiplied by the loss scale, which leaves x as it is.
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
    moving_average,
    scaled,
    true_gradient,
)
from tremula.plan import Adam, Group


def slots(rule: Adam, group: Group) -> dict[str, StateSlot]:
    return {"mean": StateSlot(rule.mean_dtype), "square": StateSlot(rule.square_dtype)}


def coefficients(
    rule: Adam, hyper: Mapping[str, float], scaling: Scaling, step: np.ndarray
) -> dict[str, Scalar]:
    beta1, beta2 = hyper["beta1"], hyper["beta2"]
    first = 1 - beta1**step if rule.bias_correction else 1.0
    second = np.sqrt(1 - beta2**step) if rule.bias_correction and rule.variant != "adamax" else 1.0
    return {
        "rate": -hyper["lr"],
        "unscale": scaling.undo,
        "decay": hyper.get("weight_decay", 0.0),
        "keep1": beta1,
        "take1": 1 - beta1,
        "keep2": beta2,
        "take2": 1 - beta2,
        # Both corrections go into the denominator: x = m / (correction * sqrt(v) + eps).
        "correction": first / second,
        "eps": hyper["eps"] * first * (scaling.loss if rule.scaled_state else 1.0),
        "rescale": scaling.loss,
        "max_weight_norm": hyper.get("max_weight_norm", 0.0),
    }


def clipped(rule: Adam, operands: Operands) -> Tensor:
    return true_gradient(operands)


def step(rule: Adam, operands: Operands, clip: Tensor | None) -> Step:
    state, c = operands.state, operands.coefficients
    gradient = decayed(scaled(true_gradient(operands), clip), operands, not rule.decoupled_decay)
    if rule.scaled_state:
        gradient = gradient * c["rescale"]
    mean = moving_average(state["mean"], gradient, c["keep1"], c["take1"])
    if rule.variant == "adamax":
        square = size = torch.maximum(state["square"] * c["keep2"], gradient.abs())
    else:
        square = moving_average(state["square"], gradient * gradient, c["keep2"], c["take2"])
        size = square.sqrt()
    direction = decayed(mean / (size * c["correction"] + c["eps"]), operands, rule.decoupled_decay)

    def trust(weight_norm: Tensor, direction_norm: Tensor) -> Tensor:
        capped = torch.minimum(weight_norm, c["max_weight_norm"])
        return torch.where((capped == 0) | (direction_norm == 0), 1.0, capped / direction_norm)

    lamb = rule.variant == "lamb"
    return Step(direction, {"mean": mean, "square": square}, trust if lamb else None)
