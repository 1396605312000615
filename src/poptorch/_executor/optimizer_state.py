"""An executable's optimiser state, under the names that PopART gives its tensors."""

from collections.abc import Mapping

import torch

from poptorch._errors import create_error
from poptorch._executor.optimizer_settings import Settings, Value
from poptorch._logging import logger
from tremula import plan
from tremula.runtime.executable import Executable

Tensors = dict[str, torch.Tensor]

_SLOTS = {
    "SGD1": {"velocity": "Accl"},
    "SGD2": {"velocity": "Accl1"},
    "RMSPROP": {"square": "Accl1", "average": "Accl2", "velocity": "Accl3"},
}
_ADAM_SLOTS = {"mean": "Accl1", "square": "Accl2"}
_PARAMETERS = {
    "lr": "learningRate",
    "weight_decay": "weightDecay",
    "beta1": "adamBeta1",
    "beta2": "adamBeta2",
    "max_weight_norm": "maxWeightNorm",
    "alpha": "adaptiveAlpha",
    "momentum": "adaptiveMomentum",
}
_STEP = "Step___"
_SCALE_FACTOR, _SCALE_AGE = "lossScaleUpdateFactor", "lossScaleUpdateCount"


class DeviceState:
    """Optimisers refer to this, so their state can be read after the executor has gone."""

    def __init__(
        self,
        executable: Executable,
        optimizer: plan.Optimizer,
        settings: Settings,
        leading: Mapping[str, int],
    ) -> None:
        """``leading`` gives the number of groups of each weight that has a group axis."""
        self._executable = executable
        self._optimizer = optimizer
        self._leading = leading
        self._settings = settings

    def groups(self, settings: Settings) -> list[dict[str, Value]]:
        """The values for each of the Plan's groups. Weights outside every group come last."""
        return [*settings.groups, settings.defaults][: len(self._optimizer.groups)]

    def apply(self, settings: Settings) -> None:
        values = [hyper(group) for group in self.groups(settings)]
        self._executable.set_hyper(values, settings.loss_scaling.number)
        self._settings = settings

    def _name(self, weight: str, slot: str) -> str:
        return f"{_SLOTS.get(self._settings.name, _ADAM_SLOTS).get(slot, slot)}___{weight}"

    def read(self) -> tuple[Tensors, Tensors]:
        """``ipu_state`` and ``ipu_param``."""
        logger.debug("Writing optimiser state tensors from IPU to host.")
        slots = self._executable.read_optimizer_state()
        state = {self._name(*key): tensor for key, tensor in slots.items()}
        if isinstance(self._optimizer.rule, plan.Adam):
            step = self._executable.step
            for weight in dict.fromkeys(weight for weight, _ in slots):
                shape = (self._leading[weight],) if weight in self._leading else ()
                state[_STEP + weight] = torch.full(shape, step, dtype=torch.float64)
        if self._optimizer.automatic_loss_scaling:
            factor, age = self._executable.dynamic_scale
            state |= {_SCALE_FACTOR: torch.tensor(factor), _SCALE_AGE: torch.tensor(float(age))}
        return state, {name: torch.tensor(number) for name, number in self._parameters().items()}

    def write(self, state: Tensors) -> None:
        """Write the tensors that ``state`` has, or nothing if one does not fit."""
        logger.debug("Writing optimiser state tensors from host to IPU memory.")
        unused, slots = dict(state), {}
        for key, current in self._executable.read_optimizer_state().items():
            name = self._name(*key)
            if name in unused:
                slots[key] = unused.pop(name)
                if slots[key].shape != current.shape:
                    raise create_error(
                        f"The optimiser state's {name} has shape {tuple(slots[key].shape)}, but "
                        f"this model needs {tuple(current.shape)}. Load this model's own state."
                    )
        steps = [unused.pop(name) for name in state if name.startswith(_STEP)]
        factor, age = unused.pop(_SCALE_FACTOR, None), unused.pop(_SCALE_AGE, 0)
        self._executable.write_optimizer_state(slots)
        if steps:
            self._executable.step = max(0, *(int(step.max()) for step in steps))
        if factor is not None and self._optimizer.automatic_loss_scaling:
            self._executable.dynamic_scale = (float(factor), int(age))
        if unknown := [name for name in unused if not name.startswith("Accum___")]:
            logger.warning(
                "%d tensors of the loaded optimiser state, such as %s, match nothing in this "
                "model and optimiser, and were left out.",
                len(unknown),
                unknown[0],
            )

    def _parameters(self) -> dict[str, float]:
        scale = self._settings.loss_scaling.number
        found = {"lossScaling_FLOAT": scale}
        for group, values in zip(self._optimizer.groups, self.groups(self._settings), strict=True):
            for name, number in self._scalars(group, hyper(values), scale).items():
                found |= {f"{name}___specific___{weight}": number for weight in group.weights}
        return found

    def _scalars(self, group: plan.Group, h: dict[str, float], scale: float) -> dict[str, float]:
        """A group's hyper-parameters. For SGD, PopART keeps only these products of them."""
        rule = self._optimizer.rule
        if not isinstance(rule, plan.SGD):
            eps = "adamEps" if isinstance(rule, plan.Adam) else "adaptiveEps"
            return {_PARAMETERS.get(name, eps): number for name, number in h.items()}
        kept, velocity = 1 - h["dampening"], h["velocity_scaling"]
        if "momentum" in group.always_zero:
            return {
                "scaledLearningRate0": h["lr"] * kept / scale,
                "weightDecayScaleFactor0": 1 - h["lr"] * kept * h["weight_decay"],
            }
        form = 1 if rule.combined else 2
        return {
            f"scaledLearningRate{form}": h["lr"] / velocity,
            f"scaledMomentum{form}": h["momentum"],
            f"dampeningScaleFactor{form}": kept * velocity / scale,
            "scaledWeightDecay1": kept * h["weight_decay"] * velocity,
        }


def hyper(values: dict[str, Value]) -> dict[str, float]:
    return {name: value.number for name, value in values.items() if name != "nesterov"}
