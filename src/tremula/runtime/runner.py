"""Runs a Step's routines for one call, in the order of a schedule."""

import ctypes
import functools
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import Tensor

from tremula.backends import direct
from tremula.backends.native import NativeKernel, NativeLoop, Row
from tremula.cache import Cache
from tremula.graph import Key, Spec
from tremula.kernels.arena import arena_for
from tremula.runtime import off_chip, schedule
from tremula.runtime.graph_loop import Gpu, GraphLoop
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
        used = {key for routine in self._routines for key in routine.arguments if key in slots}
        devices = {r.device for r in self._routines} | {slots[key].device for key in used}
        plain = not passed and not any(slots[key].off_chip for key in used)
        self._loops_natively = plain and all(device.type == "cpu" for device in devices)
        self._may_capture = plain and _suits_a_cuda_graph(self._routines, devices)
        self._loop: NativeLoop | GraphLoop | None = None
        self._edition, self._tuned = -1, False
        # Whoever shards tensors, or moves them off chip, wants the memory back.
        frugal = any(slots[key].off_chip or slots[key].whole for key in used)
        frugal |= self._plan.activation_location.off_chip
        on_cpu = (routine.graph for routine in self._routines if routine.device.type == "cpu")
        self._arena_users = [] if frugal else list(on_cpu)
        self._arena: AbstractContextManager[None] | None = None
        self.watch: Watch | None = None
        self.completed = ctypes.c_int64()
        """Counts the finished rounds. The caller zeroes it, so that no interrupt finds it stale."""

    def run(self, call: Mapping[Key, Tensor]) -> None:
        """``call`` has the tensors of the slots that are not stored, always in one order."""
        self._refresh()
        loop = self._loop_for(call) if self._kernels.compiled else None
        if self._arena is None:
            self._arena = arena_for(self._arena_users, Cache(self._folder))
        with self._arena:
            if loop is None or self.watch is not None:
                self._run_rounds(call, self._rounds, self.completed)
            else:
                loop.run([*call.values()], self._rounds, self.completed)

    def release(self) -> None:
        """Give back the memory that is kept between calls."""
        self._forget()
        self._arena = None

    @property
    def uploads(self) -> bool:
        """Whether inputs are best left on the host, for the loop to fetch as it goes."""
        return isinstance(self._loop, GraphLoop)

    def _loop_for(self, call: Mapping[Key, Tensor]) -> NativeLoop | GraphLoop | None:
        if self._loop is None and self._loops_natively:
            self._loop = self._native_loop(call)
        elif self._loop is None and self._may_capture and self._tuned and self.watch is None:
            self._loop = self._graph_loop(call)
        self._tuned = True  # In the first call, Triton's kernels tune themselves.
        return self._loop

    def _refresh(self) -> None:
        """After the host has written or moved weights, redo the work that is done only once."""
        if self._edition == self._store.edition:
            return
        self._forget()  # The old values go before the new ones are made.
        for routine, constants in self._constants.items():
            if prelude := routine.prelude:
                given = {**self._store.tensors, **prelude.graph.constants}
                values = direct.build(prelude)([given[k].to("cpu") for k in prelude.arguments])
                for key, x in zip(prelude.results, values, strict=True):
                    constants[key] = x if x.is_mkldnn else _with_strides(x, routine.arguments[key])
        self._edition = self._store.edition

    def _forget(self) -> None:
        self._loop, self._edition, self._tuned = None, -1, False
        for routine, constants in self._constants.items():
            for key in routine.prelude.results if routine.prelude else ():
                constants.pop(key, None)

    def _run_rounds(self, call: Mapping[Key, Tensor], rounds: int, done: ctypes.c_int64) -> None:
        tensors = {**self._store.tensors, **call}
        plan, stages = self._plan, self._step.stages
        order = schedule.pipelined if self._step.overlap else schedule.sequential
        with DeferredInterrupt() as interrupt:
            for round_ in range(rounds):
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
                done.value += 1
                interrupt.deliver()

    def run_one(
        self, routine: Routine, tensors: Mapping[Key, Tensor], row: int, passed: Values
    ) -> None:
        """Run a routine, which takes values from ``passed`` and adds its own."""
        self._refresh()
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

    def _graph_loop(self, call: Mapping[Key, Tensor]) -> GraphLoop | None:
        written = set(self._step.written)
        gpu = Gpu(self._routines[0].device)
        work = functools.partial(self._run_rounds, done=ctypes.c_int64())  # It is only recorded.
        try:
            return GraphLoop(gpu, work, call, self._rounds, self._streams, written)
        except RuntimeError as error:  # Nothing has run, so the state is as it was.
            self._may_capture = False
            reason = str(error).strip().partition("\n")[0]
            warnings.warn(f"The step runs without a CUDA graph ({reason}).", stacklevel=2)
            return None


def _suits_a_cuda_graph(routines: Sequence[Routine], devices: set[torch.device]) -> bool:
    """A graph has one GPU, and cannot call the host or another process."""
    targets = (node.target for routine in routines for node in routine.graph.nodes)
    return [device.type for device in devices] == ["cuda"] and all(
        getattr(target, "namespace", "aten") in ("aten", "prims") for target in targets
    )


def _with_strides(x: Tensor, spec: Spec) -> Tensor:
    """Compiled code has its arguments' strides built in."""
    if x.is_contiguous() if spec.strides is None else x.stride() == spec.strides:
        return x
    return spec.empty(x.device).copy_(x)
