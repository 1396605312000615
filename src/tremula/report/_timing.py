"""Measures one real call, routine by routine."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from tremula.backends.module import Kernel
from tremula.report._operators import OperatorTime, clock, replay
from tremula.transforms.driver import Step
from tremula.transforms.routine import Routine

_MOST_SPANS = 20_000
"""Of one call. Later runs count in the totals only."""


class Role(NamedTuple):
    track: str
    """A stage, or what runs outside the stages."""
    work: str


def roles(step: Step) -> dict[Routine, Role]:
    """What each routine is for, by track."""
    found = {step.input_check: Role("Input check", "check")} if step.input_check else {}
    both = step.layout.plan.optimizer is not None
    last = step.stages[-1].forward[-1]
    for number, stage in enumerate(step.stages):
        for routine in stage.forward:
            work = "forward"
            if both and routine is last:  # Nothing comes between its two passes.
                work = "forward and backward" if step.updates else "whole step"
            found[routine] = Role(f"Stage {number}", work)
        found |= dict.fromkeys(stage.backward, Role(f"Stage {number}", "backward"))
    return found | dict.fromkeys(step.updates, Role("Optimiser", "update"))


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
        self._parts = {r: Part(r.name, role, str(r.device)) for r, role in roles(step).items()}
        self._devices = set(step.layout.devices)
        self._paused = 0.0
        self._call = Call(self._now())

    def __call__(
        self, routine: Routine, row: int, kernel: Kernel, arguments: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        call, part, start = self._call, self._parts[routine], self._now()
        results = kernel(arguments)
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
