"""Interprets a schedule in Python: for uncompiled routines, a report, or a CUDA graph's record."""

import ctypes
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from tremula.backends.module import Kernel
from tremula.graph import Key, Spec
from tremula.runtime import off_chip
from tremula.runtime.interrupts import DeferredInterrupt
from tremula.runtime.observer import Watch
from tremula.transforms.routine import Routine
from tremula.transforms.schedule import (
    ROUND,
    Actions,
    Copy,
    Drop,
    Evict,
    If,
    Make,
    Ref,
    Repeat,
    Run,
    Schedule,
    Send,
    runs_in,
)


class _Operands(NamedTuple):
    """A Run's arguments, found beforehand where they can be: small models feel each lookup."""

    fixed: list
    varying: list[tuple[int, Ref, Spec]]
    consumed: list[Ref]
    results: list[Ref]


class Interpreter:
    def __init__(
        self, schedule: Schedule, fixed: Mapping[Key, Tensor], kernel: Callable[[Routine], Kernel]
    ) -> None:
        """``fixed`` has the tensors that are the same in every call."""
        self._body, self._fixed, self._kernel = schedule.body, fixed, kernel
        self._operands = {run: self._operands_of(run) for run in runs_in(schedule.body)}
        self._values: dict[object, Tensor] = {}
        self._counters: dict[str, int] = {}
        self.watch: Watch | None = None

    def run(self, call: Mapping[Key, Tensor], rounds: int, done: ctypes.c_int64) -> None:
        """``done`` counts the finished rounds, which matters if the run is interrupted."""
        self._values.update(call)
        try:
            with DeferredInterrupt() as interrupt:
                for self._counters[ROUND] in range(rounds):
                    self._do(self._body)
                    done.value += 1
                    interrupt.deliver()
        finally:
            self._values.clear()

    def _operands_of(self, run: Run) -> _Operands:
        arguments = [(run.ref(key), spec) for key, spec in run.routine.arguments.items()]
        fixed = [None if ref.rows else self._fixed.get(ref.key) for ref, _ in arguments]
        varying = [(i, *arguments[i]) for i, x in enumerate(fixed) if x is None]
        return _Operands(fixed, varying, run.refs(run.consumes), run.refs(run.routine.results))

    def _do(self, actions: Actions) -> None:
        for action in actions:
            match action:
                case Run():
                    self._run(action)
                case Repeat(counter, times, body):
                    for self._counters[counter] in range(times):
                        self._do(body)
                case If(flag, then, otherwise):
                    self._do(then if self._get(flag) else otherwise)
                case Send(source, target, device):
                    self._values[self._name(target)] = self._get(source).to(
                        device, non_blocking=device.type != "cpu"
                    )
                case Copy(source, target, wait):
                    self._get(target).copy_(self._get(source), non_blocking=not wait)
                case Make(target, spec, device):
                    self._values[self._name(target)] = spec.empty(device)
                case Drop(values):
                    for ref in values:
                        self._values.pop(self._name(ref), None)
                case Evict(slots):
                    for ref in slots:
                        off_chip.evict(self._get(ref))

    def _run(self, run: Run) -> None:
        fixed, varying, consumed, results = self._operands[run]
        arguments, kernel = fixed.copy(), self._kernel(run.routine)
        for place, ref, spec in varying:
            arguments[place] = with_strides(self._get(ref), spec)
        for ref in consumed:
            del self._values[self._name(ref)]
        if self.watch is None:
            values = kernel(arguments)
        else:
            values = self.watch(run, run.number.at(self._counters), kernel, arguments)
        for ref, x in zip(results, values, strict=True):
            self._values[self._name(ref)] = x

    def _name(self, ref: Ref) -> object:
        return ref.key if ref.chunk is None else (ref.key, ref.chunk.at(self._counters))

    def _get(self, ref: Ref) -> Tensor:
        x = self._values.get(self._name(ref))
        x = self._fixed[ref.key] if x is None else x
        for row in ref.rows:
            x = x[row.at(self._counters)]
        return x


def with_strides(x: Tensor, spec: Spec) -> Tensor:
    """Routines have their arguments' strides built in."""
    if x.is_contiguous() if spec.strides is None else x.stride() == spec.strides:
        return x
    wanted = spec.stride()
    if all(a == b for a, b, size in zip(x.stride(), wanted, x.shape, strict=True) if size > 1):
        return x
    return spec.empty(x.device).copy_(x)
