"""Runs a recording on the engine, in the caller's own tensors."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from tremula import report
from tremula._compile.batch import joined
from tremula._compile.recording import Recording
from tremula._compile.settings import Settings
from tremula._compile.update import Update
from tremula.graph import Key, Spec
from tremula.plan import Gradients, Group, Keep, Location, Optimizer, Output, Plan, Reduction
from tremula.program import RANDOM, Program, note
from tremula.runtime.executable import Executable
from tremula.runtime.state import State
from tremula.transforms.schedule import refs_in


class Loan:
    """A State, and what it has borrowed. Recordings with alike weights share its accumulators."""

    def __init__(self) -> None:
        self.state = State({}, borrow=True)
        self._addresses: dict[Key, int] = {}
        self._latest: dict[str, Mapping[Key, Tensor]] = {}

    def lend(self, kind: str, tensors: Mapping[Key, Tensor]) -> None:
        if self._latest.get(kind) is not tensors:
            moved = {k: x for k, x in tensors.items() if self._addresses.get(k) != x.data_ptr()}
            if moved:
                self.state.borrow(moved)
            self._addresses |= {key: x.data_ptr() for key, x in moved.items()}
            self._latest[kind] = tensors


class Jobs:
    """Recordings that compute alike share a job, even if they do so on other tensors."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._loans: WeakValueDictionary[Any, Loan] = WeakValueDictionary()
        self._jobs: WeakValueDictionary[Any, Job] = WeakValueDictionary()

    def get(
        self,
        recording: Recording,
        inputs: Sequence[Tensor],
        count: int,
        steps: int,
        update: Update | None,
    ) -> "Job":
        """For calls of so many ``steps``, each of ``count`` micro-batches."""
        settings, weights = self._settings, recording.weights.memory.values()
        forms = tuple((Spec.of(x), x.device) for x in weights)
        plan = _plan(recording, settings, count, steps, update)
        devices = _devices(settings, [*weights, *inputs])
        key = (_fingerprint(recording.program), plan, forms, devices)
        if (job := self._jobs.get(key)) is None:
            loan = self._loans.setdefault(forms, Loan())
            job = self._jobs[key] = Job(recording, plan, loan, devices, update)
            name = getattr(settings.function, "__name__", type(settings.function).__name__)
            report.start_automatic(job.executable, report.Subject(name))
        return job


class Job:
    """One executable: for inference, for gradients or, with an ``update``, for whole steps."""

    def __init__(
        self,
        recording: Recording,
        plan: Plan,
        loan: Loan,
        devices: Sequence[torch.device],
        update: Update | None,
    ) -> None:
        program = recording.program
        self._loan, self._count = loan, plan.micro_batches * plan.replicas
        changing = {*program.written, *(program.trainable if update else ())}
        self._changing = [Key("state", name) for name in changing]
        self._repeats = self._count > 1 and not all(spec.shape for spec in program.inputs)
        self._hyper: Any = update.hyper if update else [{}] if plan.optimizer else ()
        self.first_call: int | None = None
        self.executable = Executable(program, plan, loan.state, self._hyper)
        self._lend(recording, update)
        with torch.autocast("cpu", enabled=False):
            self.executable.attach(devices)
        used = refs_in(self.executable.transformed.schedule.body)
        self._draws = any(ref.key == RANDOM for ref in used)

    def run(
        self, recording: Recording, inputs: list[Tensor], update: Update | None = None
    ) -> list[Tensor]:
        """The joined outputs, followed by the gradients or by their norm."""
        state = self._loan.state
        self._lend(recording, update)
        if update is not None:
            if update.hyper is not self._hyper:
                self.executable.set_hyper(update.hyper)
                self._hyper = update.hyper
            state.updates = first = update.steps
        if self._draws:  # So that torch.manual_seed() and torch.set_rng_state() rule them.
            state.seed, state.micro_batches = int(torch.randint(2**62, (), device="cpu")), 0
        if self._repeats:
            inputs = [x if x.dim() else x.repeat(self._count) for x in inputs]
        try:
            outputs = self.executable.run(inputs)
        finally:
            if update is not None:
                update.count(state.updates - first)
            if self._changing:  # Autograd must learn that what it has saved is out of date.
                increment_version(map(recording.weights.tensors.__getitem__, self._changing))
        for index in range(len(recording.program.outputs)):
            if self._count == 1 or index >= recording.returned:
                outputs[index] = outputs[index][-1]
            else:
                outputs[index] = joined(outputs[index], 3, index == recording.loss)
        return outputs

    def _lend(self, recording: Recording, update: Update | None) -> None:
        self._loan.lend("state", recording.weights.memory)
        if update is not None and not update.sharded:
            self._loan.lend("optimizer", update.state.memory)


def _fingerprint(program: Program) -> Hashable:
    parts: list[Any] = [program.inputs, program.trainable, *map(id, program.host_functions)]
    for graph in (program.graph, *program.gradient_rules):
        parts += [str(graph), *map(note, graph.nodes)]
        for x in graph.constants.values():
            data = x.reshape(-1).view(torch.uint8).numpy().data
            parts += [Spec.of(x), hashlib.sha256(data).digest()]
    return hashlib.sha256(repr(parts).encode()).digest()


def _plan(
    recording: Recording, settings: Settings, count: int, iterations: int, update: Update | None
) -> Plan:
    program, outputs = recording.program, len(recording.program.outputs)
    kept = recording.returned if count * iterations > 1 else 0
    modes = (Output(),) * kept + (Output(Keep.FINAL),) * (outputs - kept)
    if recording.loss is None:
        return Plan(iterations=count, outputs=modes, tuning=settings.tuning)
    # The engine's replicas have buffers of their own, and the plain loop has only one set.
    replicas = settings.local_replicas
    replicas = 1 if count % replicas or program.written else replicas
    index, processes = settings.place if update else (0, 1)
    gradients = Optimizer(Gradients(), (Group(program.trainable),), accumulator_dtype=None)
    return Plan(
        iterations=iterations,
        accumulation=count // replicas,
        replicas=replicas,
        processes=processes,
        process_index=index,
        outputs=modes,
        optimizer=update.plan if update else gradients,
        reduction=Reduction.SUM,  # The Program divides the loss, so hooks see what they would.
        recompute=settings.recompute,
        optimizer_location=Location(sharded=bool(update and update.sharded)),
        tuning=settings.tuning,
    )


def _devices(settings: Settings, tensors: Sequence[Tensor]) -> tuple[torch.device, ...]:
    """Each stage runs where its module is."""
    devices = [next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))]
    for module in settings.stages:
        devices.append(next((x.device for x in module.parameters()), devices[-1]))
    return tuple(devices)
