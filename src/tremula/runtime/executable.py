"""Executable: a Program, a Plan and their state. This is what front ends talk to."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tremula import optim
from tremula.errors import DeviceError, InputError, PlanError
from tremula.graph import Key
from tremula.plan import Plan
from tremula.program import LOSS, Program
from tremula.runtime.interrupts import DeferredInterrupt
from tremula.runtime.machine import Counters, Machine
from tremula.runtime.observer import Observer
from tremula.runtime.summary import Summary
from tremula.transforms.coefficients import STEADY, Coefficients, Hyper
from tremula.transforms.driver import Step
from tremula.transforms.layout import DYNAMIC_SCALE, at_least_float

_CPU = torch.device("cpu")


@contextlib.contextmanager
def _plain_tensors() -> Iterator[None]:
    """State must not depend on the modes that the caller happens to be in."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Executable:
    """Owns a copy of the state, and never aliases the tensors that it is given.

    With several processes, running is a collective, and so is reading sharded state.
    """

    def __init__(
        self,
        program: Program,
        plan: Plan,
        state: Mapping[str, Tensor],
        hyper: Hyper = (),
        loss_scale: float = 1.0,
        seed: int | None = None,
    ) -> None:
        if (plan.optimizer is not None) != (LOSS in program.graph.outputs):
            raise PlanError("Training needs both an optimiser and a loss; inference, neither.")
        self.program, self.plan = program, plan
        self._coefficients = Coefficients(plan, hyper, loss_scale) if plan.optimizer else None
        self._counters = Counters(torch.initial_seed() if seed is None else seed)
        self._ipus_per_replica = max((block.ipu for block in program.blocks), default=0) + 1
        self.observer: Observer | None = None
        self._built: Machine | None = None
        self._attached = False
        with _plain_tensors():
            self._initial = {Key("state", n): state[n].detach().clone() for n in program.state}

    @property
    def ipus(self) -> int:
        """The virtual IPUs that this process needs."""
        return self._ipus_per_replica * self.plan.replicas

    def attach(self, devices: Sequence[torch.device]) -> None:
        """``devices`` has a real device for each virtual IPU.

        Replicas in one process run as one computation, on the first replica's devices.
        """
        if len(devices) < self._ipus_per_replica:
            raise DeviceError(f"The model needs {self.ipus} IPUs, but has {len(devices)}.")
        wanted = tuple(devices[: self._ipus_per_replica])
        if self._built is None or self._built.devices != wanted:
            self._build(wanted)
        with _plain_tensors():
            self._machine.store.move(to_host=False)
        self._attached = True

    def detach(self) -> None:
        """Free the devices' memory. The state is kept on the host."""
        if self._built is not None:
            with _plain_tensors():
                self._built.detach()
        self._attached = False

    def compile(self) -> None:
        """Compile now, unless the back end is ``direct``, or is ``auto`` and would gain little."""
        self._machine.kernels.compile()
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
        if self.observer is None:
            return self._machine.run(inputs, self._counters, self._coefficients)
        with self.observer.call(self) as watch:
            return self._machine.run(inputs, self._counters, self._coefficients, watch)

    def read_state(self, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        names = self.program.state if names is None else names
        return {name: self._read(Key("state", name)) for name in names}

    def write_state(self, state: Mapping[str, Tensor]) -> None:
        self._write({Key("state", name): tensor for name, tensor in state.items()})

    def read_optimizer_state(self) -> dict[tuple[str, str], Tensor]:
        """By weight and kind of state."""
        keys = [key for key in self._machine.store.slots if key.kind == "optimizer"]
        return {key.name: self._read(key) for key in keys}

    def write_optimizer_state(self, state: Mapping[tuple[str, str], Tensor]) -> None:
        self._write({Key("optimizer", name): tensor for name, tensor in state.items()})

    def set_hyper(self, hyper: Hyper, loss_scale: float = 1.0) -> None:
        """New values for the optimiser's groups. This never recompiles."""
        self._coefficients = Coefficients(self.plan, hyper, loss_scale)
        if self._built is not None:
            self._write({STEADY: self._coefficients.steady})

    @property
    def loss_scale(self) -> float:
        """The scale in use, with what automatic loss scaling has made of it."""
        scale = self._coefficients.loss_scale if self._coefficients else 1.0
        return scale * self.dynamic_scale[0]

    @property
    def dynamic_scale(self) -> tuple[float, int]:
        """Automatic loss scaling's factor, and the updates since it last changed."""
        if self._built is None or DYNAMIC_SCALE not in self._built.store.slots:
            return 1.0, 0
        factor, streak = self._read(DYNAMIC_SCALE).tolist()
        return factor, int(streak)

    @dynamic_scale.setter
    def dynamic_scale(self, state: tuple[float, int]) -> None:
        if DYNAMIC_SCALE in self._machine.store.slots:
            self._write({DYNAMIC_SCALE: torch.tensor(state, dtype=torch.float32)})

    @property
    def step(self) -> int:
        """The weight updates so far."""
        return self._counters.updates

    @step.setter
    def step(self, updates: int) -> None:
        self._counters.updates = updates

    @property
    def rng_state(self) -> tuple[int, int]:
        """The seed, and the micro-batches that have drawn from it."""
        return self._counters.seed, self._counters.micro_batches

    @rng_state.setter
    def rng_state(self, state: tuple[int, int]) -> None:
        self._counters.seed, self._counters.micro_batches = state

    def summary(self) -> Summary:
        return self._machine.summary()

    @property
    def transformed(self) -> Step:
        """What the transforms made of the Program."""
        return self._machine.step

    @property
    def _machine(self) -> Machine:
        if self._built is None:  # Never attached, as with an offline device.
            return self._build((_CPU,) * self._ipus_per_replica)
        return self._built

    def _read(self, key: Key) -> Tensor:
        with _plain_tensors():
            if self._built is None and key in self._initial:
                return self._initial[key].clone()
            return self._machine.store.read(key)

    def _write(self, tensors: Mapping[Key, Tensor]) -> None:
        with _plain_tensors():
            if self._built is None and all(
                key in self._initial and x.shape == self._initial[key].shape
                for key, x in tensors.items()
            ):
                self._initial |= {key: x.detach().clone() for key, x in tensors.items()}
                return
            store = self._machine.store
            for key, tensor in tensors.items():
                if key not in store.slots:
                    raise InputError(f"The compiled model has no {key.kind} named {key.name}.")
                store.validate(key, tensor)
            with DeferredInterrupt():
                for key, tensor in tensors.items():
                    store.write(key, tensor)

    def _build(self, devices: tuple[torch.device, ...]) -> Machine:
        """Build for ``devices``, and move the state there."""
        with _plain_tensors():
            machine = Machine(self.program, self.plan, devices, self._coefficients)
            if self._built is None:
                for key, tensor in self._initial.items():
                    machine.store.write(key, tensor)
                self._initialize_optimizer(machine)
            else:
                for key, tensor in self._built.store.tensors.items():
                    if key.kind in ("state", "optimizer") or key in (STEADY, DYNAMIC_SCALE):
                        machine.store.tensors[key].copy_(tensor)
        self._built, self._initial = machine, {}
        return machine

    def _initialize_optimizer(self, machine: Machine) -> None:
        if self.plan.optimizer is None or self._coefficients is None:
            return
        layout, rule = machine.step.layout, self.plan.optimizer.rule
        machine.store.write(STEADY, self._coefficients.steady)
        for name, group in layout.group_index.items():
            weight = self._initial[Key("state", name)]
            weight = weight.to(at_least_float(weight.dtype))
            coefficients = self._coefficients.of_group(group, np.ones(1))
            for slot, kind in optim.implementation(rule).slots(rule, layout.group(name)).items():
                key = Key("optimizer", (name, slot))
                machine.store.write(key, kind.initial(weight, coefficients))
