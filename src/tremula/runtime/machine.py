"""A Program built for particular devices, with its state. It runs calls, all or nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tremula._torch.functional import without_autograd
from tremula.cache import Cache, folder_for
from tremula.errors import InputError
from tremula.graph import Key
from tremula.plan import Plan
from tremula.program import Program
from tremula.runtime.agreement import Agreement
from tremula.runtime.interrupts import DeferredInterrupt
from tremula.runtime.kernels import Kernels
from tremula.runtime.observer import Watch
from tremula.runtime.runner import Runner, rounds_and_chunks
from tremula.runtime.store import Store
from tremula.runtime.streams import Streams
from tremula.runtime.summary import Placement, Summary
from tremula.transforms.checks import PASSED
from tremula.transforms.coefficients import Coefficients
from tremula.transforms.driver import build_step
from tremula.transforms.layout import DYNAMIC_SCALE
from tremula.transforms.routine import Routine


class Counters:
    """How far training has come, and the seed of its random numbers."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.micro_batches = 0
        self.updates = 0


class Machine:
    def __init__(
        self,
        program: Program,
        plan: Plan,
        devices: Sequence[torch.device],
        coefficients: Coefficients | None,
    ) -> None:
        self.devices, self._plan = tuple(devices), plan
        self._agreement = Agreement(plan)
        self.step = step = build_step(program, plan, devices, coefficients)
        folder = folder_for(plan.tuning)
        self.store = Store(step.layout, folder)
        self._rounds, chunks = rounds_and_chunks(step)
        runs = {r: self._rounds * (1 if r in step.updates else chunks) for r in step.routines}
        self.kernels = Kernels(runs, plan.tuning, Cache(folder), self._agreement)
        self._runner, self._streams = Runner(step, self.store, self.kernels, folder), Streams(step)
        self._early_checks = _checks_in([step.input_check] if step.input_check else [])
        self._late_checks = _checks_in(step.routines)
        self._changing = [key for key in step.written if key in self.store.slots]
        self._buffers = [key for key in self._changing if self.store.slots[key].per_replica]
        self._reset("check", PASSED)
        if DYNAMIC_SCALE in self.store.slots:
            self.store.tensors[DYNAMIC_SCALE][0] = 1

    def run(
        self,
        inputs: Sequence[Tensor],
        counters: Counters,
        coefficients: Coefficients | None,
        watch: Watch | None = None,
    ) -> list[Tensor]:
        self._runner.watch = watch
        self.kernels.before_call()
        with without_autograd():
            return self._run(inputs, counters, coefficients)

    def _run(
        self, inputs: Sequence[Tensor], counters: Counters, coefficients: Coefficients | None
    ) -> list[Tensor]:
        plan, error, call = self._plan, None, {}
        try:
            call = self._streams.inputs(inputs, leave=self._runner.uploads)
            error = self._check_inputs(call)
        except InputError as bad_input:
            error = bad_input
        shared_seed = self._raise_together(error, counters.seed)
        self._streams.add_outputs(call)
        call |= self._streams.scalars(
            counters.seed, shared_seed, counters.micro_batches, counters.updates, coefficients
        )
        before = self._snapshot() if self._late_checks else {}
        start, self._runner.completed.value = (counters.micro_batches, counters.updates), 0
        try:
            self._runner.run(call)
            if self._late_checks:
                self._undo_if_failed(before)
            self._advance(counters, *start)
        except BaseException:  # Ctrl-C can come at any point, so advancing twice must be harmless.
            if self._failure(self._late_checks):  # The updates so far came from bad data.
                self._restore(before)
            self._reset("accumulator", 0)
            self._reset("check", PASSED)
            self._advance(counters, *start)
            raise
        if plan.broadcast_buffers and plan.total_replicas > 1:
            self._agreement.broadcast([self.store.tensors[key] for key in self._buffers])
        return self._streams.results(call, inputs)

    def detach(self) -> None:
        self._runner.release()
        self.store.move(to_host=True)

    def summary(self) -> Summary:
        step, segments = self.step, self.step.layout.segments

        def placements(kind: str) -> dict:
            return {
                key.name: Placement(
                    str(slot.device), slot.spec.nbytes, slot.off_chip, slot.whole is not None
                )
                for key, slot in self.store.slots.items()
                if key.kind == kind
            }

        return Summary(
            backend="inductor" if self.kernels.compiled else "direct",
            fusion_width=step.fusion.width,
            fusion_reason=step.fusion.reason,
            stages=len(step.stages),
            overlapped=step.overlap,
            segments=len(segments),
            recomputed_segments=sum(segment.recompute for segment in segments),
            devices=tuple(map(str, step.layout.devices)),
            kernels=self.kernels.rows(),
            compiling_gains=self.kernels.gains,
            compile_seconds=self.kernels.compile_seconds,
            weights=placements("state"),
            optimizer_state=placements("optimizer"),
            accumulators=placements("accumulator"),
        )

    def _snapshot(self) -> dict[Key, Tensor]:
        return {key: self.store.tensors[key].clone() for key in self._changing}

    def _undo_if_failed(self, before: dict[Key, Tensor]) -> None:
        try:
            self._raise_together(self._failure(self._late_checks), 0)
        except InputError:
            self._restore(before)
            raise
        self.store.evict(before)

    def _restore(self, before: dict[Key, Tensor]) -> None:
        with DeferredInterrupt():
            for key, tensor in before.items():
                self.store.tensors[key].copy_(tensor)
            self._runner.completed.value = 0
            self.store.evict(before)

    def _advance(self, counters: Counters, micro_batches: int, updates: int) -> None:
        done = self._runner.completed.value
        counters.micro_batches = micro_batches + self._plan.micro_batches // self._rounds * done
        counters.updates = updates + (done if self._plan.optimizer is not None else 0)

    def _reset(self, kind: str, number: int) -> None:
        for key, tensor in self.store.tensors.items():
            if key.kind == kind:
                tensor.fill_(number)
                self.store.evict([key])

    def _check_inputs(self, call: dict[Key, Tensor]) -> InputError | None:
        routine = self.step.input_check
        if routine is None:
            return None
        tensors = {
            key: call[key].view(1, *spec.shape) if key in call else self.store.tensors[key]
            for key, spec in routine.arguments.items()
            if key.kind not in ("constant", "frozen")
        }
        self._runner.run_one(routine, tensors, 0, {})
        return self._failure(self._early_checks)

    def _failure(self, checks: Sequence[Key]) -> InputError | None:
        for key in checks:
            if (offender := self.store.tensors[key].item()) != PASSED:
                self._reset("check", PASSED)
                check = self.step.checks[key]
                return InputError(check.message.replace("{value}", str(offender)), check.source)
        return None

    def _raise_together(self, error: InputError | None, seed: int) -> int:
        """Raise in every process if any has an error. Returns the first process's seed."""
        if not self._agreement.alone:
            own = (self._plan.process_index + 1) * (error is not None)
            failed, seed = self._agreement.maximum([own, self._agreement.from_first(seed % 2**63)])
            if failed and error is None:
                error = InputError(f"Process {failed - 1} was given bad data: see its error.")
        if error is not None:
            raise error
        return seed % 2**63


def _checks_in(routines: Sequence[Routine]) -> list[Key]:
    return [key for routine in routines for key in routine.writes if key.kind == "check"]
