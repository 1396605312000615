"""An executable's optimiser state, under the names that PopART gives its tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from poptorch._errors import create_error
from poptorch._executor.optimizer_settings import Settings, Value, check_constant, finite
from poptorch._logging import logger
from tremula import plan
from tremula.runtime.executable import Executable
from tremula.sdk.state_names import ACCUMULATOR, STEP, state_prefixes

Tensors = dict[str, torch.Tensor]
Numbers = dict[str, float]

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
        self.exceptions: Mapping[str, Numbers] = {}
        """By weight, the hyper-parameters in which it differs from its group."""
        self._alone: set[str] = set()
        """The weights that have had exceptions. Each has a group of its own in the engine."""

    def groups(self, settings: Settings) -> list[dict[str, Value]]:
        """The values for each of the Plan's groups. Weights outside every group come last."""
        return [*settings.groups, settings.defaults][: len(self._optimizer.groups)]

    def apply(self, settings: Settings, exceptions: Mapping[str, Numbers] = {}) -> None:
        alone, groups, values = self._alone | exceptions.keys(), [], []
        for group, shared in self._shared(settings):
            rest = tuple(weight for weight in group.weights if weight not in alone)
            groups.append(replace(group, weights=rest))
            values.append(shared)
            for weight in filter(alone.__contains__, group.weights):
                groups.append(replace(group, weights=(weight,)))
                values.append(shared | exceptions.get(weight, {}))
        if alone == self._alone:
            self._executable.set_hyper(values, settings.loss_scaling.number)
        else:
            self._executable.regroup(groups, values, settings.loss_scaling.number)
        self._settings, self.exceptions, self._alone = settings, exceptions, alone

    def _shared(self, settings: Settings) -> Iterator[tuple[plan.Group, Numbers]]:
        return zip(self._optimizer.groups, map(hyper, self.groups(settings)), strict=True)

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
        return state, self.parameters(self.exceptions)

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

    def edited(self, edits: Mapping[str, float]) -> tuple[list[Numbers], dict[str, Numbers]]:
        """What gives ``ipu_param`` these ``edits``: changes to each group, and exceptions."""
        if unknown := edits.keys() - self.parameters({}).keys():
            raise create_error(f"The loaded ipu_param has {min(unknown)}, which this model lacks.")
        changes, exceptions = [], {}
        constants = self.groups(self._settings)
        for (group, shared), values in zip(self._shared(self._settings), constants, strict=True):
            wanted = {
                weight: self._wanted(group, shared, weight, edits) for weight in group.weights
            }
            change: Numbers = {}
            for name, number in shared.items():
                numbers = {h[name] for h in wanted.values()}
                for new in numbers - {number}:
                    check_constant(name, values[name], finite(name, new))
                    if len(numbers) == 1:
                        change[name] = new
            changes.append(change)
            for weight, h in wanted.items():
                if own := dict(h.items() - (shared | change).items()):
                    exceptions[weight] = own
        return changes, exceptions

    def _wanted(
        self, group: plan.Group, h: Numbers, weight: str, edits: Mapping[str, float]
    ) -> Numbers:
        scale = self._settings.loss_scaling.number
        for name in self._scalars(group, h, scale):
            if (number := edits.get(f"{name}___specific___{weight}")) is not None:
                h = h | self._solved(group, h, scale, name, number)
        return h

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

    def parameters(self, exceptions: Mapping[str, Numbers]) -> Tensors:
        """``ipu_param``, as it would be with these exceptions."""
        scale = self._settings.loss_scaling.number
        found = {_LOSS_SCALE: scale}
        for group, shared in self._shared(self._settings):
            for weight in group.weights:
                scalars = self._scalars(group, shared | exceptions.get(weight, {}), scale)
                found |= {f"{name}___specific___{weight}": x for name, x in scalars.items()}
        return {name: torch.tensor(number) for name, number in found.items()}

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
