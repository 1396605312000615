"""Tie the user's optimiser to an executable: what may change, and when it takes effect."""

import logging
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch

from poptorch import optim
from poptorch._errors import create_error
from poptorch._executor import optimizer_settings
from poptorch._executor.optimizer_settings import RECOMPILE, Settings, Value, check_constant
from poptorch._executor.optimizer_state import DeviceState, hyper
from poptorch._executor.torch_state import TorchState
from poptorch._logging import logger
from poptorch.enums import MeanReductionStrategy
from poptorch.options import Options
from tremula import plan
from tremula._torch.eager import note_step
from tremula.runtime.executable import Executable


class OptimizerBinding:
    def __init__(self, optimizer: Any, options: Options) -> None:
        self._options = options
        self._automatic = options._Popart.options.get("automaticLossScalingSettings.enabled", False)
        self._seen: dict[str, set[str]] = {}
        self._state: DeviceState | None = None
        self._settings: Settings
        self._compiled: Settings
        self._group_of: dict[int, int] = {}
        self._weights: dict[str, torch.Tensor] = {}
        self.optimizer: Any = None
        self._stateful: optim.Optimizer | None = None
        self.set(optimizer)

    def set(self, optimizer: Any) -> None:
        """Take the optimiser's present values. One that is refused changes nothing."""
        settings = optimizer_settings.read(optimizer, self._automatic)
        self._require_running_mean(settings)
        if self._state is not None:
            self._check_replacement(optimizer, settings)
        self._warn_of_unused(optimizer)
        if optimizer is not self.optimizer:
            self._let_go()
            self.optimizer = optimizer
            self._stateful = optimizer if isinstance(optimizer, optim.Optimizer) else None
        if self._state is not None and settings != self._settings:
            self._apply(self._state, settings)
        self._settings = settings

    def has_unapplied_changes(self) -> bool:
        try:
            return optimizer_settings.read(self.optimizer, self._automatic) != self._settings
        except (AssertionError, ValueError):  # For ``set`` to refuse.
            return True

    def make_plan(
        self, weights: Mapping[str, torch.Tensor], trainable: Collection[str]
    ) -> plan.Optimizer:
        settings = self._settings
        names = {id(tensor): name for name, tensor in weights.items()}
        members: list[list[str]] = []
        for index, group in enumerate(self.optimizer.param_groups):
            if any(id(p) not in names and p.requires_grad for p in group["params"]):
                raise create_error(
                    f"Parameter group {index} of the optimiser holds a tensor that is not one of "
                    "this model's parameters. Make the optimiser from the model that you wrap, "
                    "after any layers have been replaced."
                )
            members.append([names[id(p)] for p in group["params"] if id(p) in names])
        if len(members) != len(settings.groups):
            raise create_error("The optimiser's groups have changed. Call setOptimizer() again.")
        grouped = {name for group in members for name in group}
        self._weights = {name: weights[name] for name in grouped}
        if others := [name for name in weights if name in trainable and name not in grouped]:
            members.append(others)
        self._group_of = {id(weights[n]): i for i, group in enumerate(members) for n in group}
        trained = set(trainable)
        groups = tuple(
            plan.Group(
                tuple(name for name in group if name in trained),
                frozenset(n for n in ("momentum", "weight_decay") if values.get(n) == (0, True)),
                bool(values.get("nesterov", Value(0, True)).number),
            )
            for group, values in zip(members, [*settings.groups, settings.defaults], strict=False)
        )
        clips = () if settings.max_grad_norm == math.inf else (plan.Clip(settings.max_grad_norm),)
        return plan.Optimizer(settings.rule, groups, clips, settings.accum_type, self._automatic)

    def initial_values(self, optimizer: plan.Optimizer) -> tuple[list[dict[str, float]], float]:
        """The hyper-parameters and the loss scale to build an executable with."""
        settings = self._settings
        groups = [*settings.groups, settings.defaults][: len(optimizer.groups)]
        return [hyper(group) for group in groups], settings.loss_scaling.number

    def take_loaded_values(self) -> None:
        """A loaded state brings its parameter groups with it, as if by ``setOptimizer``."""
        if self._stateful is not None and self._stateful.ipu_state_is_dirty:
            self.set(self.optimizer)

    def connect(
        self, executable: Executable, optimizer: plan.Optimizer, leading: Mapping[str, int]
    ) -> None:
        self._state = DeviceState(executable, optimizer, self._settings, leading)
        self._compiled = self._settings
        _log(self._settings)

    @property
    def state(self) -> DeviceState | None:
        return self._state

    def disconnect(self) -> None:
        self._let_go()
        # The other processes may have ended, so their shards are fetched only if they are read.
        if self._state and not self._state.spans_processes and self._torch_state is not None:
            self.optimizer.state = self._torch_state.fetch()
        self._state = None

    @property
    def _torch_state(self) -> TorchState | None:
        """A ``torch.optim`` optimiser's state, if it is this executable's. Loading replaces it."""
        state = self.optimizer.state
        return state if type(state) is TorchState and state.device is self._state else None

    @property
    def out_of_step(self) -> bool:
        """Whether the optimiser has a state that the executable lacks, or has yet to meet it."""
        if (optimizer := self._stateful) is None:
            return self._torch_state is None
        return optimizer.ipu_state_is_dirty or optimizer._device_state is not self._state

    @property
    def has_state(self) -> bool:
        return self._stateful is not None and self._stateful.has_state()

    def bring_in_step(self) -> None:
        optimizer, state = self._stateful, self._state
        if state is None:
            return
        if optimizer is None:
            self.optimizer.state = TorchState(self.optimizer.state, state, self._weights)
            self.optimizer.state.send()
            return
        if optimizer._device_state is not state and optimizer.host_state_is_dirty:
            optimizer._read_device_state()  # It was last used with another executable.
        try:
            self.take_loaded_values()
            if (edits := optimizer._edits()) or state.exceptions:
                changes, exceptions = state.edited(edits)
                self._edit_groups(changes)
                state.apply(self._settings, exceptions)
            if optimizer._ipu_state is not None:
                state.write(optimizer._ipu_state)
        finally:  # A state that does not fit is dropped, and the model carries on with its own.
            optimizer._device_state = state
            optimizer.ipu_state_is_dirty, optimizer.host_state_is_dirty = False, True

    def _edit_groups(self, changes: list[dict[str, float]]) -> None:
        optimizer = self.optimizer
        groups = [*optimizer.param_groups, optimizer.defaults]
        before = [dict(group) for group in groups]
        for group, new in zip(groups, changes, strict=False):
            if betas := group.get("betas"):
                group["betas"] = (new.pop("beta1", betas[0]), new.pop("beta2", betas[1]))
            group.update(new)
        try:
            self.set(optimizer)
        except BaseException:
            for group, old in zip(groups, before, strict=True):
                group.update(old)
            raise

    def note_update(self) -> None:
        note_step(self.optimizer)
        if self._stateful is not None:
            self._stateful.host_state_is_dirty = True
        elif (state := self._torch_state) is not None:
            state.behind = True

    def fetch_state(self) -> None:
        """Give the optimiser its own copy of the state."""
        if self._stateful is not None and self._stateful._device_state is self._state:
            self._stateful._read_device_state()

    def _let_go(self) -> None:
        if self._stateful is not None and self._state is not None:
            self.fetch_state()
            if self._stateful._device_state is self._state:
                self._stateful._device_state = None

    def _apply(self, state: DeviceState, settings: Settings) -> None:
        state.apply(settings)
        optimizer = self._stateful
        if optimizer and optimizer._device_state is state and not optimizer.ipu_state_is_dirty:
            optimizer.host_state_is_dirty = True
        _log(settings)

    def _require_running_mean(self, settings: Settings) -> None:
        training, running = self._options.Training, MeanReductionStrategy.Running
        if (
            not settings.needs_running_mean
            or training.meanAccumulationAndReplicationReductionStrategy == running
        ):
            return
        if self._state is not None:
            raise ValueError(
                "Invalid optimizer: the new optimizer would require changing "
                "options.Training.meanAccumulationAndReplicationReductionStrategy to "
                "poptorch.MeanReductionStrategy.Running but the executable is already compiled."
            )
        training._unfreeze()
        training.setMeanAccumulationAndReplicationReductionStrategy(running)
        training._freeze()

    def _check_replacement(self, optimizer: Any, new: Settings) -> None:
        assert self._state is not None
        old = self._compiled
        fixed = {
            "type": (old.name, new.name),
            "variant or state types": (old.rule, new.rule),
            "accum_type": (old.accum_type, new.accum_type),
            "max_grad_norm": (old.max_grad_norm, new.max_grad_norm),
            "number of parameter groups": (len(old.groups), len(new.groups)),
        }
        for what, (before, after) in fixed.items():
            if before != after:
                raise create_error(
                    f"The optimiser's {what} cannot change from {before} to {after} once the "
                    f"model is compiled. {RECOMPILE}"
                )
        if optimizer is not self.optimizer:
            for index, group in enumerate(optimizer.param_groups):
                if any(self._group_of.get(id(p), index) != index for p in group["params"]):
                    raise create_error(
                        f"Parameters cannot move to another group once the model is compiled. "
                        f"{RECOMPILE}"
                    )
        check_constant("loss_scaling", old.loss_scaling, new.loss_scaling.number)
        for was, now in zip(self._state.groups(old), self._state.groups(new), strict=True):
            for name, value in was.items():
                check_constant(name, value, now[name].number)

    def _warn_of_unused(self, optimizer: Any) -> None:
        """Point out what the user may expect to matter: new attributes, code and CPU state."""
        if optimizer is not self.optimizer:
            if type(optimizer) not in optimizer_settings.SUPPORTED:
                logger.warning(
                    "Optimizer `%s` is a subclass, and may not behave as intended. Poptorch does "
                    "not run Python optimizer code directly, but compiles its base class's rule.",
                    type(optimizer).__name__,
                )
            if isinstance(optimizer, optim.Optimizer) and optimizer.state:
                logger.warning("The state that the optimiser built up on the CPU is not used.")
        first = not self._seen
        own = ("loss_scaling", "variable_attrs", "ipu_state_is_dirty", "host_state_is_dirty")
        places = [("optimizer", vars(optimizer), (*own, *getattr(optimizer, "_attributes", ())))]
        for index, group in enumerate(optimizer.param_groups):
            places.append((f"group {index}", group, tuple(optimizer.defaults)))
        for place, names, expected in places:
            seen = self._seen.setdefault(place, {"params"})
            extra = [n for n in names if n not in seen and n not in expected and n[:1] != "_"]
            seen.update(extra)
            if extra and not first:
                logger.log(
                    logging.DEBUG if self._options._relax_optimizer_checks else logging.WARNING,
                    "Ignoring unexpected %s attribute in %s optimizer: %s",
                    place,
                    type(optimizer).__name__,
                    extra,
                )


def _log(settings: Settings) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("Updating graph optimizer with %s", optimizer_settings.describe(settings))
        for index, group in enumerate(settings.groups):
            described = optimizer_settings.describe(settings, group)
            logger.debug("Updating group %d optimizer with %s", index, described)
