"""The optimisers, as descriptions. Their formulas are in ``tremula.optim``."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from popart._enums import (
    AdamMode,
    AdaptiveMode,
    DataType,
    SGDAccumulatorAndMomentum,
    WeightDecayMode,
)
from popart._errors import popart_exception
from popart._logging import log

__all__ = [
    "SGD",
    "Adam",
    "Adaptive",
    "ClipNormSettings",
    "ConstSGD",
    "Optimizer",
    "OptimizerValue",
    "OptimizerValueMap",
]

Values = Mapping[str, Any]
"""Each value is a pair: a number, and whether it is constant."""


class OptimizerValue:
    """A hyper-parameter. Only one that is not constant can change after compilation."""

    def __init__(self, val: float | tuple[float, bool] = 0.0, isConst: bool = True) -> None:
        number, constant = val if isinstance(val, tuple) else (val, isConst)
        self._value, self._constant = float(number), bool(constant)

    def val(self) -> float:
        return self._value

    def isConst(self) -> bool:
        return self._constant

    def __repr__(self) -> str:
        return f"OptimizerValue({self._value}, {self._constant})"


class OptimizerValueMap:
    """One hyper-parameter: its default, and the values of particular weights."""

    def __init__(self, default: OptimizerValue, specific: Mapping[str, OptimizerValue]) -> None:
        self._default, self._specific = default, specific

    def getDefault(self) -> OptimizerValue:
        return self._default

    def get(self, weight: str) -> OptimizerValue:
        return self._specific.get(weight, self._default)


@dataclass
class ClipNormSettings:
    """Limits the norm of some weights' gradients, taken together."""

    weightIds: list[str]
    maxNorm: float
    _all: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        self.weightIds = list(self.weightIds)
        if not self.maxNorm > 0:
            raise popart_exception(f"maxNorm must be above zero, but is {self.maxNorm}.")

    @staticmethod
    def clipWeights(weightIds: Iterable[str], maxNorm: float) -> "ClipNormSettings":
        return ClipNormSettings(list(weightIds), maxNorm)

    @staticmethod
    def clipAllWeights(maxNorm: float) -> "ClipNormSettings":
        return ClipNormSettings([], maxNorm, _all=True)


def _parse(key: str, value: Any) -> OptimizerValue:
    if not isinstance(value, OptimizerValue):
        if not isinstance(value, tuple) or len(value) != 2:
            raise popart_exception(
                f"A value in the optimizer map must be a tuple (number, isConst), but {key} is "
                f"{value!r}."
            )
        value = OptimizerValue(value)
    if math.isnan(value.val()) or (math.isinf(value.val()) and not key.endswith("WeightNorm")):
        raise popart_exception(f"The optimizer's {key} must be finite, not {value.val()}.")
    return value


def _default_key(name: str) -> str:
    return name if name in ("nesterov", "lossScaling") else f"default{name[0].upper()}{name[1:]}"


def _words(name: str) -> str:
    return "".join(f" {letter.lower()}" if letter.isupper() else letter for letter in name)


class Optimizer:
    """The base of the optimisers. Values that are left out are constant."""

    _FAMILY: ClassVar[str]
    _UNSET: ClassVar[Mapping[str, float]]

    def __init__(self, values: Values, clips: Iterable[ClipNormSettings], **form: Any) -> None:
        unset = {**self._UNSET, "lossScaling": 1.0}
        names = {_default_key(name): name for name in unset}
        self._defaults = {name: OptimizerValue(number) for name, number in unset.items()}
        for key, value in values.items():
            if key not in names:
                raise popart_exception(
                    f"Invalid {self._FAMILY} key, {key}, the allowed keys are ( {' '.join(names)} )"
                )
            self._defaults[names[key]] = _parse(key, value)
        self._loss_scaling = self._defaults.pop("lossScaling")
        if not self._loss_scaling.val():
            raise popart_exception("Loss scaling cannot be 0")
        self._check(self._defaults)
        self._specifics: dict[str, dict[str, OptimizerValue]] = {}
        self._clips, self._form = list(clips), form

    def getLossScalingVal(self) -> float:
        return self._loss_scaling.val()

    def insertSpecific(self, weight: str, values: Values) -> None:
        """Give one weight its own values. The keys lack the ``default`` prefix."""
        if weight in self._specifics:
            raise popart_exception(f"There is already a specific value for {weight}.")
        for key in values:
            if key not in self._UNSET:
                raise popart_exception(
                    f"Invalid key {key} in {self._FAMILY}::insertSpecific. "
                    f"Permitted keys are ( {' '.join(self._UNSET)} )"
                )
        complete = self._defaults | {key: _parse(key, value) for key, value in values.items()}
        self._check(complete)
        self._specifics[weight] = complete

    def learningRates(self) -> OptimizerValueMap:
        return self._map("learningRate")

    def weightDecays(self) -> OptimizerValueMap:
        return self._map("weightDecay")

    def _map(self, name: str) -> OptimizerValueMap:
        specific = {weight: values[name] for weight, values in self._specifics.items()}
        return OptimizerValueMap(self._defaults[name], specific)

    def _check(self, values: Mapping[str, OptimizerValue]) -> None:
        for name, value in values.items():
            subject = f"{_words(name)} ({value.val():g}) in {self._FAMILY} is not supported"
            if name in ("eps", "velocityScaling") and value.val() <= 0:
                raise popart_exception(f"Non-positive {subject}")
            if value.val() < 0:
                raise popart_exception(f"Negative {subject}")
        if values["learningRate"].isConst() and not values["learningRate"].val():
            raise popart_exception(
                f"Constant, zero learning rate in {self._FAMILY} would never change a weight. "
                "Make it variable: (0.0, False)."
            )
        if "nesterov" in values and values["nesterov"].val() and values["dampening"].val():
            raise popart_exception("Nesterov momentum in SGD needs a dampening of zero.")

    def _check_replacement(self, new: "Optimizer") -> None:
        """Only the numbers that are not constant may differ."""

        def refuse(reason: str) -> popart_exception:
            return popart_exception(f"New optimizer is not a valid replacement. {reason}")

        if new._FAMILY != self._FAMILY:
            raise refuse(
                f"Can not replace optimizer of type {self._FAMILY} with new optimizer of type "
                f"{new._FAMILY}"
            )
        if new._clips != self._clips:
            raise refuse("Clip norm settings do not match.")
        for name, setting in self._form.items():
            if new._form[name] != setting:
                raise refuse(f"{name} was {setting}, and cannot become {new._form[name]}.")
        if different := sorted(self._specifics.keys() ^ new._specifics.keys()):
            raise refuse(f"Only one of them has specific values for {', '.join(different)}.")
        pairs = [("lossScaling", self._loss_scaling, new._loss_scaling)]
        for weight, values in {"": self._defaults, **self._specifics}.items():
            others = new._specifics.get(weight, new._defaults)
            pairs += [(f"{weight} {name}".strip(), x, others[name]) for name, x in values.items()]
        for name, old, value in pairs:
            if old.isConst() != value.isConst():
                raise refuse(f"{name}: Can not replace a constant value with a non constant value.")
            if (old.isConst() or name.endswith("nesterov")) and old.val() != value.val():
                raise refuse(
                    f"{name}: Values are constant but do not match ({old.val()}, {value.val()})."
                )


class SGD(Optimizer):
    """``v = momentum * v + (1 - dampening) * (g + weightDecay * w)``, then ``w -= lr * v``."""

    _FAMILY = "SGD"
    _UNSET: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "momentum": 0.0,
        "dampening": 0.0,
        "velocityScaling": 1.0,
        "nesterov": 0.0,
    }

    def __init__(
        self,
        pyd: Values,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: DataType = DataType.UNDEFINED,
        accl1Type: DataType = DataType.UNDEFINED,
        debugContext: Any = "sgd",
    ) -> None:
        super().__init__(
            pyd,
            clip_norm_settings,
            accumulatorAndMomentum=SGDAccumulatorAndMomentum(accumulatorAndMomentum),
            accum_type=DataType(accumType),
            accl1_type=DataType(accl1Type),
        )

    def momentums(self) -> OptimizerValueMap:
        return self._map("momentum")

    def dampenings(self) -> OptimizerValueMap:
        return self._map("dampening")

    def velocityScalings(self) -> OptimizerValueMap:
        return self._map("velocityScaling")

    def nesterov(self) -> OptimizerValueMap:
        return self._map("nesterov")


class ConstSGD(SGD):
    """SGD without momentum, all of whose values are constant."""

    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
    ) -> None:
        values = {
            "defaultLearningRate": (learning_rate, True),
            "defaultWeightDecay": (weight_decay, True),
            "lossScaling": (loss_scaling, True),
        }
        super().__init__(values, clip_norm_settings)


class Adam(Optimizer):
    """Adam, LAMB or AdaMax. Weight decay is decoupled by default, as in AdamW."""

    _FAMILY = "Adam"
    _UNSET: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "maxWeightNorm": 10.0,
    }

    def __init__(
        self,
        values: Values,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
        debugContext: Any = "adam",
    ) -> None:
        values = dict(values)
        if "maxWeightNorm" in values:
            log.warn("The key maxWeightNorm is deprecated. Use defaultMaxWeightNorm instead.")
            values["defaultMaxWeightNorm"] = values.pop("maxWeightNorm")
        super().__init__(
            values,
            clip_norm_settings,
            mode=AdamMode(mode),
            weight_decay_mode=WeightDecayMode(weight_decay_mode),
            accum_type=DataType(accum_type),
            accl1_type=DataType(accl1_type),
            accl2_type=DataType(accl2_type),
            scaled_optimizer_state=bool(scaled_optimizer_state),
        )

    def beta1s(self) -> OptimizerValueMap:
        return self._map("beta1")

    def beta2s(self) -> OptimizerValueMap:
        return self._map("beta2")

    def epss(self) -> OptimizerValueMap:
        return self._map("eps")

    def maxWeightNorms(self) -> OptimizerValueMap:
        return self._map("maxWeightNorm")


class Adaptive(Optimizer):
    """RMSProp, centred RMSProp, AdaGrad or AdaDelta. Weight decay is decoupled by default."""

    _FAMILY = "Adaptive"
    _UNSET: ClassVar = {
        "learningRate": 0.01,
        "weightDecay": 0.0,
        "alpha": 0.99,
        "momentum": 0.0,
        "eps": 1e-6,
    }

    def __init__(
        self,
        values: Values,
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        accl3_type: DataType = DataType.UNDEFINED,
        rmsprop_tf_variant: bool = False,
        debugContext: Any = "adaptive",
    ) -> None:
        if rmsprop_tf_variant and mode not in (AdaptiveMode.RMSProp, AdaptiveMode.CenteredRMSProp):
            raise popart_exception(
                "The rmspropTFVariant parameter is only valid with the RMSProp and "
                "CenteredRMSProp optimizers."
            )
        super().__init__(
            values,
            (),
            mode=AdaptiveMode(mode),
            weight_decay_mode=WeightDecayMode(weight_decay_mode),
            accum_type=DataType(accum_type),
            accl1_type=DataType(accl1_type),
            accl2_type=DataType(accl2_type),
            accl3_type=DataType(accl3_type),
            rmsprop_tf_variant=bool(rmsprop_tf_variant),
        )

    def alphas(self) -> OptimizerValueMap:
        return self._map("alpha")

    def momentums(self) -> OptimizerValueMap:
        return self._map("momentum")

    def epss(self) -> OptimizerValueMap:
        return self._map("eps")
