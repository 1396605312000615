"""Executable: a Program and a Plan, bound to a State. This is what front ends talk to."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tremula import optim
from tremula.errors import DeviceError, PlanError
from tremula.graph import Key, at_least_float
from tremula.plan import Group, Plan
from tremula.program import LOSS, Program
from tremula.runtime import mesh
from tremula.runtime.backend_switch import Log
from tremula.runtime.observer import Observer
from tremula.runtime.runner import Runner
from tremula.runtime.state import State, plain_tensors
from tremula.runtime.summary import Summary, summarise
from tremula.transforms.coefficients import Coefficients, Hyper
from tremula.transforms.driver import build_step
from tremula.transforms.layout import DYNAMIC_SCALE
from tremula.transforms.step import Step

_CPU = torch.device("cpu")


class Executable:
    """With several processes, running is a collective."""

    def __init__(
        self, program: Program, plan: Plan, state: State, hyper: Hyper = (), loss_scale: float = 1.0
    ) -> None:
        if (plan.optimizer is not None) != (LOSS in program.graph.outputs):
            raise PlanError("Training needs both an optimiser and a loss; inference, neither.")
        self.program, self.plan, self.state = program, plan, state
        self._coefficients = Coefficients(plan, hyper, loss_scale) if plan.optimizer else None
        self._ipus_per_replica = mesh.ipus_per_replica(program)
        on_cpu = [(_CPU,) * self._ipus_per_replica]
        self._mesh = mesh.Mesh(program, plan, on_cpu)  # Until it is attached, if ever.
        self.observer: Observer | None = None
        self._built: list[Runner] = []
        """One for each rank."""
        self._attached = False
        self._edition = -1

    @property
    def ipus(self) -> int:
        """The virtual IPUs that this process needs."""
        return self._ipus_per_replica * self.plan.replicas

    def attach(self, devices: Sequence[torch.device]) -> None:
        """``devices`` has a real device for each virtual IPU, replica by replica."""
        rows = mesh.place(self.plan, devices, self._ipus_per_replica)
        if rows != self._mesh.rows:
            self._mesh, self._built = mesh.Mesh(self.program, self.plan, rows), []
        runners = self._runners
        self._mesh.each(lambda rank: runners[rank].bind())
        self._attached = True

    def detach(self) -> None:
        """Free the devices' memory. The state is kept on the host."""
        for runner in self._built:
            runner.release()
        if self._built:
            self.state.leave_devices()
            if any(device.type == "cuda" for device in self._mesh.rows[0]):
                torch.cuda.empty_cache()  # PyTorch would keep the freed blocks.
        self._attached = False

    def compile(self, log: Log = lambda _: None) -> None:
        """Compile now, unless the back end is ``direct``, or is ``auto`` and would gain little."""
        runners = self._runners
        self._mesh.each(lambda rank: runners[rank].kernels.compile(log))
        if self.observer is not None:
            self.observer.compiled(self)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run all device iterations.

        Each input holds iterations x accumulation x input groups micro-batches, in that order.
        An output that keeps everything has the shape ``[iterations, accumulation, replicas,
        ...]``; any other, ``[replicas, ...]``. After an InputError, nothing has changed.
        """
        if not self._attached:
            raise DeviceError("The model is not attached to a device.")
        runners = self._runners
        with self.observer.call(self) if self.observer else contextlib.nullcontext() as watch:
            return self._mesh.call(lambda r, own: runners[r].run(own, None if r else watch), inputs)

    def set_hyper(self, hyper: Hyper, loss_scale: float = 1.0) -> None:
        """New values for the optimiser's groups. This never recompiles."""
        self._coefficients = Coefficients(self.plan, hyper, loss_scale)
        for runner in self._built:
            runner.set_coefficients(self._coefficients)

    def regroup(self, groups: Sequence[Group], hyper: Hyper, loss_scale: float = 1.0) -> None:
        """Share the same weights out among other groups. The step is built again."""
        assert self.plan.optimizer is not None
        plan = replace(self.plan, optimizer=replace(self.plan.optimizer, groups=tuple(groups)))
        self._coefficients = Coefficients(plan, hyper, loss_scale)
        self.plan, self._built = plan, []
        self._mesh = mesh.Mesh(self.program, plan, self._mesh.rows)

    def read_state(self, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        names = self.program.state if names is None else names
        return {name: self.state.read(Key("state", name)) for name in names}

    def write_state(self, state: Mapping[str, Tensor]) -> None:
        self.state.write({Key("state", name): tensor for name, tensor in state.items()})

    def read_optimizer_state(self) -> dict[tuple[str, str], Tensor]:
        """By weight and kind of state."""
        state = self._runner.state  # Building gives it the optimiser's tensors.
        return {key.name: state.read(key) for key in state.slots if key.kind == "optimizer"}

    def write_optimizer_state(self, state: Mapping[tuple[str, str], Tensor]) -> None:
        self._runner.state.write({Key("optimizer", name): x for name, x in state.items()})

    @property
    def loss_scale(self) -> float:
        """The scale in use, with what automatic loss scaling has made of it."""
        scale = self._coefficients.loss_scale if self._coefficients else 1.0
        return scale * self.dynamic_scale[0]

    @property
    def dynamic_scale(self) -> tuple[float, int]:
        """Automatic loss scaling's factor, and the updates since it last changed."""
        if DYNAMIC_SCALE not in self.state.slots:
            return 1.0, 0
        factor, streak = self.state.read(DYNAMIC_SCALE).tolist()
        return factor, int(streak)

    @dynamic_scale.setter
    def dynamic_scale(self, state: tuple[float, int]) -> None:
        if DYNAMIC_SCALE in self.transformed.layout.slots:
            self.state.write({DYNAMIC_SCALE: torch.tensor(state, dtype=torch.float32)})

    @property
    def step(self) -> int:
        """The weight updates so far."""
        return self.state.updates

    @step.setter
    def step(self, updates: int) -> None:
        self.state.updates = updates

    @property
    def rng_state(self) -> tuple[int, int]:
        """The seed, and the micro-batches that have drawn from it."""
        return self.state.seed, self.state.micro_batches

    @rng_state.setter
    def rng_state(self, state: tuple[int, int]) -> None:
        self.state.seed, self.state.micro_batches = state

    def summary(self) -> Summary:
        return summarise([runner.step for runner in self._runners], self._runner.kernels)

    @property
    def transformed(self) -> Step:
        """What the transforms made of the Program, for the first rank."""
        return self._runner.step

    @property
    def _runner(self) -> Runner:
        return self._runners[0]

    @property
    def _runners(self) -> list[Runner]:
        """They are built again if weights that they took to be unchanging have begun to change."""
        built, state = self._built, self.state
        if not built or (
            self._edition != state.edition and state.changing & built[0].step.frozen_sources
        ):
            self._built = []
            built = self._built = self._mesh.each(self._build)
        self._edition = state.edition
        return built

    def _build(self, rank: int) -> Runner:
        state, coefficients = self.state, self._coefficients
        plan, devices = self._mesh.plans[rank], self._mesh.rows[rank]
        with plain_tensors():
            step = build_step(self.program, plan, devices, coefficients, state.given())
            runner = Runner(step, state, coefficients)
            new = step.layout.slots.keys() - state.slots.keys()
            self._start_optimizer(step, new, first=rank == 0)
        return runner

    def _start_optimizer(self, step: Step, new: set[Key], first: bool) -> None:
        """Give the State the optimiser's tensors that it lacks, with their first values."""
        if self.plan.optimizer is None or self._coefficients is None:
            return
        layout, rule, state = step.layout, self.plan.optimizer.rule, self.state
        kinds = ("optimizer", DYNAMIC_SCALE.kind)
        state.bind(
            {k: s for k, s in layout.slots.items() if k in new and k.kind in kinds}, self.plan
        )
        if not first:  # A write reaches every rank.
            return
        if DYNAMIC_SCALE in new:
            state.write({DYNAMIC_SCALE: torch.tensor([1.0, 0.0])})
        for name, group in layout.group_index.items():
            slots = optim.implementation(rule).slots(rule, layout.group(name))
            keys = {Key("optimizer", (name, slot)): kind for slot, kind in slots.items()}
            if not new.isdisjoint(keys):
                weight = state.read(Key("state", name))
                weight = weight.to(at_least_float(layout.whole[name].dtype))
                numbers = self._coefficients.of_group(group, np.ones(1))
                state.write(
                    {k: kind.initial(weight, numbers) for k, kind in keys.items() if k in new}
                )
