"""Runs a Step's routines for one call, in the order of a schedule."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from tremula.backends.native import NativeKernel, NativeLoop, Row
from tremula.graph import Key, Spec
from tremula.runtime import off_chip, schedule
from tremula.runtime.interrupts import DeferredInterrupt
from tremula.runtime.kernels import Kernels
from tremula.runtime.observer import Watch
from tremula.runtime.store import Store
from tremula.transforms.driver import Step
from tremula.transforms.layout import Life
from tremula.transforms.routine import Routine

Values = dict[Key, Tensor]


def rounds_and_chunks(step: Step) -> tuple[int, int]:
    """A call is so many rounds of so many chunks. In training, each round ends in an update."""
    plan, width = step.layout.plan, step.fusion.width
    if plan.optimizer is not None:
        return plan.iterations, plan.accumulation // width
    chunks = plan.micro_batches // width
    return (1, chunks) if step.overlap else (chunks, 1)


class Runner:
    def __init__(self, step: Step, store: Store, kernels: Kernels, folder: Path) -> None:
        self._step, self._store, self._kernels, self._folder = step, store, kernels, folder
        self._plan, self._routines = step.layout.plan, step.routines
        self._rounds, self._chunks = rounds_and_chunks(step)
        slots = step.layout.slots
        self._streams = {k for k, slot in slots.items() if slot.life in (Life.CHUNK, Life.UPDATE)}
        self._constants = {
            routine: {key: x.to(routine.device) for key, x in routine.graph.constants.items()}
            for routine in [*self._routines, *filter(None, [step.input_check])]
        }
        passed = {key for routine in self._routines for key in routine.results}
        self._last_use = {k: r for r in self._routines for k in r.arguments if k in passed}
        self._is_plain = not passed and all(
            routine.device.type == "cpu" and not slots[key].off_chip
            for routine in self._routines
            for key in routine.arguments
            if key in slots
        )
        self._loop: NativeLoop | None = None
        self._edition = -1
        self.watch: Watch | None = None
        self.completed = 0
        """The rounds that the last call finished."""

    def run(self, call: Mapping[Key, Tensor]) -> None:
        """``call`` has the tensors of the slots that are not stored, always in one order."""
        self.completed = 0
        if self._kernels.compiled and self._edition != self._store.edition:
            self._loop = None
            self._kernels.freeze(self._store.tensors)
            self._edition = self._store.edition
        if not (self._is_plain and self._kernels.compiled and self.watch is None):
            self._run_rounds({**self._store.tensors, **call})
            return
        loop = self._loop = self._loop or self._native_loop(call)
        try:
            loop.run([*call.values()], self._rounds)
        finally:
            self.completed = loop.completed

    def release(self) -> None:
        """Give back the memory that the loop keeps between calls."""
        self._loop = None

    def _run_rounds(self, tensors: Mapping[Key, Tensor]) -> None:
        plan, stages = self._plan, self._step.stages
        order = schedule.pipelined if self._step.overlap else schedule.sequential
        with DeferredInterrupt() as interrupt:
            for round_ in range(self._rounds):
                in_flight: dict[int, Values] = defaultdict(dict)
                for tick in order(len(stages), self._chunks, plan.optimizer is not None):
                    work = [
                        (routine, action.chunk)
                        for action in tick
                        for routine in stages[action.stage].routines(action.backward)
                    ]
                    # A copy makes both devices wait, so copies come before any computation.
                    for routine, chunk in work:
                        self._transfer(routine, in_flight[chunk])
                    for routine, chunk in work:
                        row = round_ * self._chunks + chunk
                        self.run_one(routine, tensors, row, in_flight[chunk])
                for routine in self._step.updates:
                    self.run_one(routine, tensors, round_, {})
                self.completed += 1
                interrupt.deliver()

    def run_one(
        self, routine: Routine, tensors: Mapping[Key, Tensor], row: int, passed: Values
    ) -> None:
        """Run a routine, which takes values from ``passed`` and adds its own."""
        constants, homes, arguments = self._constants[routine], {}, []
        for key, spec in routine.arguments.items():
            if key in tensors:
                x = tensors[key][row] if key in self._streams else tensors[key]
            elif key in constants:
                x = constants[key]
            else:
                x = passed.pop(key) if self._last_use[key] is routine else passed[key]
                x = _with_strides(x, spec)
            if x.device != routine.device:  # Off chip, or shared with another stage.
                homes[key], x = x, x.to(routine.device, non_blocking=routine.device.type != "cpu")
            arguments.append(x)
        kernel, watch = self._kernels[routine], self.watch
        values = kernel(arguments) if watch is None else watch(routine, row, kernel, arguments)
        results = dict(zip(routine.results, values, strict=True))
        if homes:
            staged = dict(zip(routine.arguments, arguments, strict=True))
            for key in routine.writes:
                if key in homes:
                    homes[key].copy_(staged[key])
        self._store.evict(routine.arguments)
        passed.update((k, x) for k, x in self._spilled(results).items() if k in self._last_use)

    def _transfer(self, routine: Routine, passed: Values) -> None:
        for key in routine.arguments if passed else ():
            if key.kind in ("cut", "cotangent") and key in passed:
                passed[key] = passed[key].to(
                    routine.device, non_blocking=routine.device.type != "cpu"
                )

    def _spilled(self, results: Values) -> Values:
        location = self._plan.activation_location
        if not location.off_chip:
            return results
        large = [k for k, x in results.items() if x.numel() >= location.min_elements_off_chip]
        if stash := [key for key in large if key.kind == "stash"]:
            copies = off_chip.spill([results[key] for key in stash], self._folder)
            results.update(zip(stash, copies, strict=True))
        return results

    def _native_loop(self, call: Mapping[Key, Tensor]) -> NativeLoop:
        rows = {
            key: Row(index, self._step.layout.slots[key].spec if key in self._streams else None)
            for index, key in enumerate(call)
        }
        phases = []
        for routine in self._routines:
            kernel = self._kernels[routine]
            assert isinstance(kernel, NativeKernel)
            given: dict[Key, Tensor | Row] = {
                **self._store.tensors,
                **self._constants[routine],
                **rows,
            }
            repeats = 1 if routine in self._step.updates else self._chunks
            phases.append((kernel, repeats, [given[key] for key in routine.arguments]))
        return NativeLoop(phases)


def _with_strides(x: Tensor, spec: Spec) -> Tensor:
    """Compiled code has its arguments' strides built in."""
    if x.is_contiguous() if spec.strides is None else x.stride() == spec.strides:
        return x
    return spec.empty(x.device).copy_(x)
