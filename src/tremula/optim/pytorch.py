"""The optimisers of ``torch.optim`` that run inside the step, with the formulas in its manual.

Hyper-parameters and state have PyTorch's names, with ``beta1`` and ``beta2`` for ``betas``. The
hyper-parameter ``lead`` says how many more steps a group has taken than the engine has counted.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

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
from tremula.plan import Group, PyTorch

Hyper = Mapping[str, float]
Scalars = dict[str, Scalar]
Tensors = dict[str, Tensor]
Switches = frozenset[str]

SWITCHES = ("amsgrad", "centered", "decoupled_weight_decay", "momentum", "nesterov")
"""The options that change a formula's form, according to whether they are zero."""


class Formula(NamedTuple):
    state: Mapping[str, str | None]
    """Each tensor, and the switch that it depends on."""
    coefficients: Callable[[Hyper, np.ndarray], Scalars]
    direction: Callable[[Tensor, Tensors, Mapping[str, Tensor], Switches], Tensor]
    """From the gradient, the state (which it renews), the coefficients and the switches."""


def _averaging(suffix: str, keep: float) -> Scalars:
    return {"keep" + suffix: keep, "take" + suffix: 1 - keep}


def _average(state: Tensors, name: str, x: Tensor, c: Mapping[str, Tensor], suffix: str) -> Tensor:
    state[name] = moving_average(state[name], x, c["keep" + suffix], c["take" + suffix])
    return state[name]


def _sgd_coefficients(h: Hyper, step: np.ndarray) -> Scalars:
    """PyTorch does not dampen the first step, so with dampening that one is the caller's."""
    return {"keep": h["momentum"], "take": 1 - h["dampening"]}


def _sgd(g: Tensor, state: Tensors, c: Mapping[str, Tensor], on: Switches) -> Tensor:
    if "momentum" not in on:
        return g
    velocity = _average(state, "momentum_buffer", g, c, "")
    return torch.addcmul(g, velocity, c["keep"]) if "nesterov" in on else velocity


def _moments(h: Hyper) -> Scalars:
    return _averaging("1", h["beta1"]) | _averaging("2", h["beta2"])


def _adam_coefficients(h: Hyper, step: np.ndarray) -> Scalars:
    """Both bias corrections go into the denominator."""
    first, second = 1 - h["beta1"] ** step, np.sqrt(1 - h["beta2"] ** step)
    return _moments(h) | {"correction": first / second, "eps": h["eps"] * first}


def _adam(g: Tensor, state: Tensors, c: Mapping[str, Tensor], on: Switches) -> Tensor:
    mean = _average(state, "exp_avg", g, c, "1")
    square = _average(state, "exp_avg_sq", g * g, c, "2")
    if "amsgrad" in on:
        square = state["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)
    return mean / (square.sqrt() * c["correction"] + c["eps"])


def _radam_coefficients(h: Hyper, step: np.ndarray) -> Scalars:
    """Adam's, with the rectification. Until that starts, the denominator is a mere number."""
    first, second = 1 - h["beta1"] ** step, 1 - h["beta2"] ** step
    limit = 2 / (1 - h["beta2"]) - 1
    length = limit - 2 * step * (1 - second) / second
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        correction = np.where(length > 5, first / np.sqrt(second * ratio), 0.0)
    eps = np.where(length > 5, correction * h["eps"], first)
    return _moments(h) | {"correction": correction, "eps": eps}


def _adamax_coefficients(h: Hyper, step: np.ndarray) -> Scalars:
    return _moments(h) | {"rate": -h["lr"] / (1 - h["beta1"] ** step), "eps": h["eps"]}


def _adamax(g: Tensor, state: Tensors, c: Mapping[str, Tensor], on: Switches) -> Tensor:
    state["exp_inf"] = torch.maximum(state["exp_inf"] * c["keep2"], g.abs() + c["eps"])
    return _average(state, "exp_avg", g, c, "1") / state["exp_inf"]


def _rmsprop_coefficients(h: Hyper, step: np.ndarray) -> Scalars:
    return _averaging("", h["alpha"]) | {"eps": h["eps"], "momentum": h["momentum"]}


def _rmsprop(g: Tensor, state: Tensors, c: Mapping[str, Tensor], on: Switches) -> Tensor:
    square = _average(state, "square_avg", g * g, c, "")
    if "centered" in on:
        square = square - _average(state, "grad_avg", g, c, "").square()
    direction = g / (square.sqrt() + c["eps"])
    if "momentum" in on:
        direction = torch.addcmul(direction, state["momentum_buffer"], c["momentum"])
        state["momentum_buffer"] = direction
    return direction


def _adagrad_coefficients(h: Hyper, step: np.ndarray) -> Scalars:
    return {"rate": -h["lr"] / (1 + (step - 1) * h["lr_decay"]), "eps": h["eps"]}


def _adagrad(g: Tensor, state: Tensors, c: Mapping[str, Tensor], on: Switches) -> Tensor:
    state["sum"] = torch.addcmul(state["sum"], g, g)
    return g / (state["sum"].sqrt() + c["eps"])


def _adadelta_coefficients(h: Hyper, step: np.ndarray) -> Scalars:
    return _averaging("", h["rho"]) | {"eps": h["eps"]}


def _adadelta(g: Tensor, state: Tensors, c: Mapping[str, Tensor], on: Switches) -> Tensor:
    square = _average(state, "square_avg", g * g, c, "")
    direction = (state["acc_delta"] + c["eps"]).sqrt() / (square + c["eps"]).sqrt() * g
    _average(state, "acc_delta", direction * direction, c, "")
    return direction


_MOMENTS: dict[str, str | None] = {"exp_avg": None, "exp_avg_sq": None}
_ADAM = Formula(_MOMENTS | {"max_exp_avg_sq": "amsgrad"}, _adam_coefficients, _adam)
FORMULAS = {
    "SGD": Formula({"momentum_buffer": "momentum"}, _sgd_coefficients, _sgd),
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "RAdam": Formula(_MOMENTS, _radam_coefficients, _adam),
    "Adamax": Formula({"exp_avg": None, "exp_inf": None}, _adamax_coefficients, _adamax),
    "RMSprop": Formula(
        {"square_avg": None, "momentum_buffer": "momentum", "grad_avg": "centered"},
        _rmsprop_coefficients,
        _rmsprop,
    ),
    "Adagrad": Formula({"sum": None}, _adagrad_coefficients, _adagrad),
    "Adadelta": Formula({"square_avg": None, "acc_delta": None}, _adadelta_coefficients, _adadelta),
}


def slots(rule: PyTorch, group: Group) -> dict[str, StateSlot]:
    state = FORMULAS[rule.name].state
    return {name: StateSlot(None) for name, on in state.items() if not on or on in group.switches}


def coefficients(rule: PyTorch, hyper: Hyper, scaling: Scaling, step: np.ndarray) -> Scalars:
    return {
        "rate": -hyper["lr"],
        "unscale": -scaling.undo if hyper["maximize"] else scaling.undo,
        "decay": hyper["weight_decay"],
        **FORMULAS[rule.name].coefficients(hyper, step + hyper["lead"]),
    }


def clipped(rule: PyTorch, operands: Operands) -> Tensor:
    return true_gradient(operands)


def step(rule: PyTorch, operands: Operands, clip: Tensor | None) -> Step:
    on, state = operands.group.switches, dict(operands.state)
    decoupled = "decoupled_weight_decay" in on
    gradient = decayed(scaled(true_gradient(operands), clip), operands, not decoupled)
    direction = FORMULAS[rule.name].direction(gradient, state, operands.coefficients, on)
    return Step(decayed(direction, operands, decoupled), state)
