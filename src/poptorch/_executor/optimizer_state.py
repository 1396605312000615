"""An executable's optimiser state, under the names that PopART gives its tensors."""

from collections.abc import Mapping

import torch

from poptorch._errors import create_error
from poptorch._executor.optimizer_settings import Settings, Value
from poptorch._logging import logger
from tremula import plan
from tremula.runtime.executable import Executable
from tremula.sdk.state_names import ACCUMULATOR, STEP, state_prefixes

Tensors = dict[str, torch.Tensor]

_PARAMETERS = {
    "lr": "learningRate",
    "weight_decay": "weightDecay",
    "beta1": "adamBeta1",
    "beta2": "adamBeta2",
    "max_weight_norm": "maxWeightNorm",
    "alpha": "adaptiveAlpha",
    "momentum": "adaptiveMomentum",
}
_SUBJECTS = {
    "scaledLearningRate": "lr",
    "scaledMomentum": "momentum",
    "dampeningScaleFactor": "dampening",
    **dict.fromkeys(("scaledWeightDecay", "weightDecayScaleFactor"), "weight_decay"),
}
_LOSS_SCALE = "lossScaling_FLOAT"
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
        self.rule = optimizer.rule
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
        return state_prefixes(self.rule)[slot] + weight

    @property
    def step(self) -> int:
        return self._executable.step

    @property
    def state_scale(self) -> float:
        """What the state is a multiple of."""
        return self._settings.loss_scaling.number if isinstance(self.rule, plan.SGD) else 1.0

    @property
    def spans_processes(self) -> bool:
        return self._executable.plan.processes > 1

    def read(self) -> tuple[Tensors, Tensors]:
        """``ipu_state`` and ``ipu_param``."""
        logger.debug("Writing optimiser state tensors from IPU to host.")
        slots = self._executable.read_optimizer_state()
        state = {self._name(*key): tensor for key, tensor in slots.items()}
        if isinstance(self._optimizer.rule, plan.Adam):
            step = self._executable.step
            for weight in dict.fromkeys(weight for weight, _ in slots):
                shape = (self._leading[weight],) if weight in self._leading else ()
                state[STEP + weight] = torch.full(shape, step, dtype=torch.float64)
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
        steps = [unused.pop(name) for name in state if name.startswith(STEP)]
        factor, age = unused.pop(_SCALE_FACTOR, None), unused.pop(_SCALE_AGE, 0)
        self._executable.write_optimizer_state(slots)
        if steps:
            self._executable.step = max(0, *(int(step.max()) for step in steps))
        if factor is not None and self._optimizer.automatic_loss_scaling:
            self._executable.dynamic_scale = (float(factor), int(age))
        if unknown := [name for name in unused if not name.startswith(ACCUMULATOR)]:
            logger.warning(
                "%d tensors of the loaded optimiser state, such as %s, match nothing in this "
                "model and optimiser, and were left out.",
                len(unknown),
                unknown[0],
            )

    def edited_groups(self, edits: Mapping[str, float]) -> list[dict[str, float]]:
        """The hyper-parameters that must change, by group, for ``ipu_param`` to have ``edits``."""
        scale, changes = self._settings.loss_scaling.number, []
        unused = edits.keys() - {_LOSS_SCALE}
        for group, values in zip(self._optimizer.groups, self.groups(self._settings), strict=True):
            h = hyper(values)
            for name, number in self._scalars(group, h, scale).items():
                keys = {f"{name}___specific___{weight}" for weight in group.weights}
                numbers = {edits.get(key, number) for key in keys}
                if len(numbers) > 1:
                    raise create_error(
                        f"The loaded ipu_param gives {name} different values for the weights of "
                        "one parameter group. Edit all of them, or use more groups."
                    )
                if keys & unused:
                    unused -= keys
                    h |= self._solved(group, h, scale, name, numbers.pop())
            changes.append({name: x for name, x in h.items() if x != values[name].number})
        if unused:
            raise create_error(f"The loaded ipu_param has {min(unused)}, which this model lacks.")
        return changes

    def _solved(
        self, group: plan.Group, h: dict[str, float], scale: float, name: str, number: float
    ) -> dict[str, float]:
        """Each scalar is linear in the hyper-parameter that it is named after."""
        subject = _SUBJECTS[name.rstrip("012")] if isinstance(self.rule, plan.SGD) else None
        if subject is None:
            return {next(key for key in h if self._scalar_name(key) == name): number}
        low, high = (self._scalars(group, h | {subject: x}, scale)[name] for x in (0.0, 1.0))
        if low == high:
            raise create_error(f"No {subject} gives {name} the loaded value. Edit param_groups.")
        return {subject: (number - low) / (high - low)}

    def _scalar_name(self, name: str) -> str:
        eps = "adamEps" if isinstance(self.rule, plan.Adam) else "adaptiveEps"
        return _PARAMETERS.get(name, eps)

    def _parameters(self) -> dict[str, float]:
        scale = self._settings.loss_scaling.number
        found = {_LOSS_SCALE: scale}
        for group, values in zip(self._optimizer.groups, self.groups(self._settings), strict=True):
            for name, number in self._scalars(group, hyper(values), scale).items():
                found |= {f"{name}___specific___{weight}": number for weight in group.weights}
        return found

    def _scalars(self, group: plan.Group, h: dict[str, float], scale: float) -> dict[str, float]:
        """A group's hyper-parameters. For SGD, PopART keeps only these products of them."""
        rule = self._optimizer.rule
        if not isinstance(rule, plan.SGD):
            return {self._scalar_name(name): number for name, number in h.items()}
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
