"""PopART's optimisers -> the engine's rules, groups and hyper-parameters."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from popart import _names as names
from popart._enums import (
    AdamMode,
    AdaptiveMode,
    DataType,
    SGDAccumulatorAndMomentum,
    WeightDecayMode,
)
from popart._errors import popart_exception
from popart._logging import log
from popart._optimizers import SGD, Adam, Optimizer, OptimizerValue
from popart._options import AutomaticLossScalingSettings
from tremula import optim, plan
from tremula.sdk.state_names import state_prefixes

_HYPER = {
    "learningRate": "lr",
    "weightDecay": "weight_decay",
    "velocityScaling": "velocity_scaling",
    "maxWeightNorm": "max_weight_norm",
}
_TYPES = {
    DataType.UNDEFINED: None,
    DataType.FLOAT: torch.float32,
    DataType.FLOAT16: torch.float16,
}
_ADAM: Mapping[AdamMode, Any] = {
    AdamMode.Adam: ("adam", True),
    AdamMode.AdamNoBias: ("adam", False),
    AdamMode.AdaMax: ("adamax", True),
    AdamMode.Lamb: ("lamb", True),
    AdamMode.LambNoBias: ("lamb", False),
}
_ADAPTIVE: Mapping[AdaptiveMode, Any] = {
    AdaptiveMode.AdaGrad: "adagrad",
    AdaptiveMode.RMSProp: "rmsprop",
    AdaptiveMode.CenteredRMSProp: "centered",
    AdaptiveMode.AdaDelta: "adadelta",
}


def _type(optimizer: Optimizer, name: str) -> torch.dtype | None:
    kind = optimizer._form[name]
    if kind not in _TYPES:
        raise popart_exception(f"The optimizer's {name} must be FLOAT or FLOAT16, not {kind.name}.")
    return _TYPES[kind]


def _rule(optimizer: Optimizer) -> plan.Rule:
    form, first = optimizer._form, _type(optimizer, "accl1_type")
    if isinstance(optimizer, SGD):
        combined = form["accumulatorAndMomentum"] is SGDAccumulatorAndMomentum.Combined
        return plan.SGD(combined, first)
    decoupled = form["weight_decay_mode"] is WeightDecayMode.Decay
    second = _type(optimizer, "accl2_type")
    if isinstance(optimizer, Adam):
        variant, corrected = _ADAM[form["mode"]]
        scaled = form["scaled_optimizer_state"]
        return plan.Adam(variant, corrected, decoupled, first, second, scaled)
    types = first, second, _type(optimizer, "accl3_type")
    return plan.Adaptive(_ADAPTIVE[form["mode"]], form["rmsprop_tf_variant"], decoupled, *types)


def _group(weights: Sequence[str], values: Mapping[str, OptimizerValue]) -> plan.Group:
    def always_zero(name: str) -> bool:
        return name not in values or (values[name].isConst() and not values[name].val())

    zeros = frozenset(_HYPER.get(n, n) for n in ("momentum", "weightDecay") if always_zero(n))
    return plan.Group(tuple(weights), zeros, "nesterov" in values and values["nesterov"].val() > 0)


def _headroom(settings: AutomaticLossScalingSettings) -> plan.Headroom:
    edge = settings.binEdgeLocation * torch.finfo(torch.float16).max
    return plan.Headroom(edge, settings.thresholdUpperCountProportion, settings.updatePeriod)


class Binding:
    """An optimiser applied to a model's weights. Each with specific values is its own group."""

    def __init__(
        self,
        optimizer: Optimizer,
        weights: Sequence[str],
        initializers: Collection[str],
        scaling: AutomaticLossScalingSettings,
    ) -> None:
        self.optimizer = optimizer = copy.deepcopy(optimizer)
        if scaling.enabled and optimizer._loss_scaling.isConst():
            raise popart_exception(
                "[AutomaticLossScale transform] The optimizer must have non-const loss scaling"
            )
        for name in optimizer._specifics.keys() - set(initializers):
            log.warn(f"The optimizer has specific values for {name!r}, which is not a weight.")
        for name in (name for clip in optimizer._clips for name in clip.weightIds):
            if name not in initializers:
                raise popart_exception(f"ClipNormSettings names '{name}', which is not a weight.")
        self._specific = [name for name in weights if name in optimizer._specifics]
        members = [[name for name in weights if name not in optimizer._specifics]]
        members += [[name] for name in self._specific]
        rule = _rule(optimizer)
        self.plan = plan.Optimizer(
            rule,
            tuple(map(_group, members, self._values())),
            tuple(
                plan.Clip(float(clip.maxNorm), None if clip._all else tuple(clip.weightIds))
                for clip in optimizer._clips
            ),
            _type(optimizer, "accum_type"),
            scaling.enabled,
            _headroom(scaling) if scaling.enabled else None,
        )
        self.state = {
            prefix + name: (name, slot)
            for slot, prefix in state_prefixes(rule).items()
            for group in self.plan.groups
            for name in group.weights
            if slot in optim.implementation(rule).slots(rule, group)
        }
        """The engine's key for each tensor of state, by its name in a model."""
        counts = isinstance(rule, plan.Adam) and rule.bias_correction
        self.steps = {names.STEP + name: name for name in weights if counts}
        """The SDK counts updates for each weight."""

    def _values(self) -> list[Mapping[str, OptimizerValue]]:
        return [self.optimizer._defaults, *(self.optimizer._specifics[n] for n in self._specific)]

    @property
    def hyper(self) -> list[dict[str, float]]:
        return [{_HYPER.get(n, n): x.val() for n, x in group.items()} for group in self._values()]

    @property
    def loss_scale(self) -> float:
        return self.optimizer.getLossScalingVal()

    def replace(self, optimizer: Optimizer) -> None:
        new = copy.deepcopy(optimizer)
        self.optimizer._check_replacement(new)
        self.optimizer = new
