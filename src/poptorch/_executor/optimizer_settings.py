"""Read a ``poptorch.optim`` or ``torch.optim`` optimiser into plain values."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from poptorch import optim
from poptorch._errors import create_error, require
from tremula import plan

_TORCH_TWINS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)
SUPPORTED = (*_TORCH_TWINS, optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.LAMB)

RECOMPILE = "Call destroy() first, so that the model compiles again."

_SGD = ("lr", "momentum", "dampening", "weight_decay", "nesterov")
_ADAM = ("lr", "betas", "eps", "weight_decay")
_GROUP_ATTRIBUTES = {
    "SGD1": (*_SGD, "velocity_scaling"),
    "SGD2": _SGD,
    "ADAM": _ADAM,
    "ADAMW": _ADAM,
    "LAMB": (*_ADAM, "max_weight_norm"),
    "RMSPROP": ("lr", "alpha", "momentum", "eps", "weight_decay"),
}
_CONSTANT_WHEN = {"momentum": 0, "dampening": 0, "eps": 1e-8, "loss_scaling": 1}
"""For ``torch.optim``, the values that are taken to stay as they are."""


class Value(NamedTuple):
    number: float
    constant: bool


@dataclass(frozen=True)
class Settings:
    name: str
    """The SDK's name for the rule. SGD1 is the combined form, and SGD2 the separate one."""
    rule: plan.Rule
    accum_type: torch.dtype
    max_grad_norm: float
    loss_scaling: Value
    defaults: dict[str, Value]
    groups: tuple[dict[str, Value], ...]

    @property
    def needs_running_mean(self) -> bool:
        return self.accum_type == torch.float16 and self.name != "SGD1"


def read(optimizer: Any, automatic_loss_scaling: bool) -> Settings:
    name, rule = _rule(optimizer)

    def value(attribute: str, number: Any) -> Value:
        number = finite(attribute, number)
        constant = _is_constant(optimizer, name, attribute, number)
        return Value(
            number, constant and not (automatic_loss_scaling and attribute == "loss_scaling")
        )

    loss_scaling = value("loss_scaling", getattr(optimizer, "loss_scaling", 1.0))

    def values(group: Mapping[str, Any]) -> dict[str, Value]:
        _check_supported(group)
        found = {"velocity_scaling": loss_scaling} if name == "SGD2" else {}
        for attribute in _GROUP_ATTRIBUTES[name]:
            given = group.get(attribute, optimizer.defaults.get(attribute))
            if attribute == "betas":
                require(
                    isinstance(given, (tuple, list)) and len(given) == 2,
                    f"Expected a pair for betas but got {given} instead",
                )
                found["beta1"], found["beta2"] = (value("betas", beta) for beta in given)
            else:
                found[attribute] = value(attribute, given)
        return found

    max_grad_norm = float(getattr(optimizer, "max_grad_norm", math.inf))
    if not max_grad_norm > 0:
        raise ValueError(f"max_grad_norm must be positive, not {max_grad_norm}.")
    if name in ("LAMB", "RMSPROP") and max_grad_norm != math.inf:
        raise ValueError("max_grad_norm is only available with SGD, Adam and AdamW.")
    return Settings(
        name,
        rule,
        _dtype(optimizer, "accum_type"),
        max_grad_norm,
        loss_scaling,
        values(optimizer.defaults),
        tuple(map(values, optimizer.param_groups)),
    )


def _rule(optimizer: Any) -> tuple[str, plan.Rule]:
    require(
        isinstance(optimizer, SUPPORTED),
        f"Unsupported optimizer type {type(optimizer).__name__}. Types supported: SGD, Adam, "
        "AdamW and RMSprop from torch.optim or poptorch.optim, and poptorch.optim.LAMB.",
    )
    if isinstance(optimizer, torch.optim.SGD):
        if getattr(optimizer, "use_combined_accum", False):
            return "SGD1", plan.SGD(combined=True, velocity_dtype=None)
        return "SGD2", plan.SGD(velocity_dtype=_dtype(optimizer, "velocity_accum_type"))
    first = _dtype(optimizer, "first_order_momentum_accum_type")
    second = _dtype(optimizer, "second_order_momentum_accum_type")
    if isinstance(optimizer, optim.LAMB):
        return "LAMB", plan.Adam("lamb", bool(optimizer.bias_correction), True, first, second)
    if isinstance(optimizer, torch.optim.RMSprop):
        return "RMSPROP", plan.Adaptive(
            "centered" if _shared(optimizer, "centered") else "rmsprop",
            tensorflow=bool(getattr(optimizer, "use_tf_variant", False)),
            square_dtype=first,
            average_dtype=second,
        )
    # AdamW is a subclass of Adam, and Adam itself can now be told to decouple its decay.
    decoupled = isinstance(optimizer, torch.optim.AdamW) or _shared(
        optimizer, "decoupled_weight_decay"
    )
    return "ADAMW" if decoupled else "ADAM", plan.Adam("adam", True, decoupled, first, second)


def _shared(optimizer: Any, attribute: str) -> bool:
    choices = [bool(group.get(attribute)) for group in optimizer.param_groups]
    require(
        len(set(choices)) == 1,
        f"All parameter groups must have the same value for the '{attribute}' attribute, "
        f"but they have {choices}.",
    )
    return choices[0]


def _dtype(optimizer: Any, attribute: str) -> torch.dtype:
    dtype = getattr(optimizer, attribute, torch.float32)
    if dtype not in (torch.float16, torch.float32):
        raise ValueError(
            f"{attribute} must be set to either torch.float16 or torch.float32 not {dtype}"
        )
    return dtype


def _check_supported(group: Mapping[str, Any]) -> None:
    if group.get("amsgrad"):
        raise ValueError("Only non-amsgrad Adam/AdamW optimizers are supported.")
    if group.get("maximize"):
        raise ValueError("maximize=True is not supported. Negate the loss instead.")
    if group.get("differentiable"):
        raise ValueError("differentiable=True is not supported: updates are not seen by autograd.")


def finite(attribute: str, given: Any) -> float:
    if not isinstance(given, (float, numbers.Real, torch.Tensor)):
        raise AssertionError(f"Expected a number for {attribute} but got {given} instead")
    number = float(given)
    if math.isnan(number) or (math.isinf(number) and attribute != "max_weight_norm"):
        raise ValueError(f"{attribute} must be finite, not {number}.")
    if attribute.endswith("_scaling") and number <= 0:
        raise ValueError(f"{attribute} must be positive, not {number}.")
    return number


def check_constant(name: str, old: Value, new: float) -> None:
    if old.constant and old.number != new:
        attribute = "betas" if name.startswith("beta") else name
        fix = (
            f"To let it vary, pass {attribute} to a poptorch.optim optimiser's constructor, or "
            f"call optimizer.variable_attrs.markAsVariable({attribute!r}), before compiling."
        )
        if name == "nesterov":
            fix = RECOMPILE
        raise create_error(
            f"Values are constant but do not match: the optimiser's {name} was compiled as "
            f"{old.number:g}, and cannot change to {new:g}. {fix}"
        )


def _is_constant(optimizer: Any, rule: str, attribute: str, number: float) -> bool:
    if attribute == "nesterov":
        return True
    if isinstance(optimizer, optim.Optimizer):
        return optimizer.variable_attrs.isConstant(attribute)
    if attribute == "weight_decay":
        return number == (0.01 if rule == "ADAMW" else 0)
    return attribute in ("betas", "alpha") or number == _CONSTANT_WHEN.get(attribute)


def describe(settings: Settings, group: dict[str, Value] | None = None) -> str:
    """The SDK's log line for a group, or for the optimiser's defaults."""
    values = {}
    for attribute, value in (group or settings.defaults).items():
        words = ("learning_rate" if attribute == "lr" else attribute).split("_")
        first, *rest = words if group else ["default", *words]
        values[first + "".join(word.capitalize() for word in rest)] = value
    if group is None:
        values["lossScaling"] = settings.loss_scaling
    parts = [
        f"{name}={number:g}{' (const)' * constant}"
        for name, (number, constant) in sorted(values.items())
    ]
    labels = ("accumType", "firstOrderMomentumAccumType", "secondOrderMomentumAccumType")
    moments = (dtype for name, dtype in vars(settings.rule).items() if name.endswith("_dtype"))
    for label, dtype in zip(labels, (settings.accum_type, *moments), strict=False):
        if dtype is not None:
            parts.append(f"{label}={str(dtype).removeprefix('torch.')}")
    return ", ".join([settings.name, *parts, f"maxGradNorm={settings.max_grad_norm:g}"])
