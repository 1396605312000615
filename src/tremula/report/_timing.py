"""Measures one real call, routine by routine."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from tremula.backends.module import Kernel
from tremula.report._operators import OperatorTime, clock, replay
from tremula.transforms.schedule import Role, Run
from tremula.transforms.step import Step

_MOST_SPANS = 20_000
"""Of one call. Later runs count in the totals only."""


class Part(NamedTuple):
    """A routine, without its graph."""

    name: str
    role: Role
    device: str


class Span(NamedTuple):
    part: Part
    row: int
    """The call's chunk or, for an update, its round."""
    start: float
    seconds: float


@dataclass
class Call:
    start: float
    seconds: float = 0.0
    spans: list[Span] = field(default_factory=list)
    runs: dict[Part, int] = field(default_factory=lambda: defaultdict(int))
    totals: dict[Part, float] = field(default_factory=lambda: defaultdict(float))
    operators: dict[Part, list[OperatorTime]] = field(default_factory=dict)
    """Of one run of each routine."""
    failures: dict[Part, str] = field(default_factory=dict)
    """Why a routine's operators could not be timed."""


class Stopwatch:
    """Its clock stands still while operators are replayed."""

    def __init__(self, step: Step) -> None:
        self._devices = set(step.layout.devices)
        self._paused = 0.0
        self._call = Call(self._now())

    def __call__(
        self, run: Run, row: int, kernel: Kernel, arguments: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        routine = run.routine
        part = Part(routine.name, run.role, str(routine.device))
        call, start = self._call, self._now()
        results = kernel(list(arguments))
        end = self._now()
        call.runs[part] += 1
        call.totals[part] += end - start
        if len(call.spans) < _MOST_SPANS:
            call.spans.append(Span(part, row, start, end - start))
        if call.runs[part] == 1:
            try:
                call.operators[part] = replay(routine, arguments)
            except Exception as error:  # The update that is under way must finish.
                call.failures[part] = f"{type(error).__name__}: {error}".partition("\n")[0]
            self._paused += self._now() - end
        return results

    def stop(self, compile_seconds: float) -> Call:
        """A call compiles, if it does, before its first routine. That time is left out."""
        call = self._call
        call.start += compile_seconds
        call.seconds = self._now() - call.start
        return call

    def _now(self) -> float:
        return clock(self._devices) - self._paused
