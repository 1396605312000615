"""Step: what the transforms make of a Program, and all that the runtime needs to run a call."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from tremula.graph import Graph, Key
from tremula.transforms import pipelining
from tremula.transforms.checks import Check
from tremula.transforms.fuse import Fusion
from tremula.transforms.layout import Layout
from tremula.transforms.routine import Routine
from tremula.transforms.schedule import Actions, Copy, Run, Schedule, runs_in, walk


class Stage(NamedTuple):
    """What a stage does with one chunk."""

    forward: Actions
    backward: Actions


@dataclass(frozen=True, eq=False)
class Work:
    """A call's parts, before they are put in order."""

    layout: Layout
    fusion: Fusion
    stages: tuple[Stage, ...]
    overlap: bool
    """Whether the stages may work on different chunks at once."""
    updates: Actions
    """Follow each update's chunks. Empty if the one stage does that as well."""

    @cached_property
    def rounds_and_chunks(self) -> tuple[int, int]:
        """A call is so many rounds of so many chunks. In training, a round ends in an update."""
        plan, width = self.layout.plan, self.fusion.width
        if plan.optimizer is not None:
            return plan.iterations, plan.accumulation // width
        chunks = plan.micro_batches // width
        return (1, chunks) if self.overlap else (chunks, 1)

    @property
    def periods(self) -> list[pipelining.Period]:
        order = pipelining.pipelined if self.overlap else pipelining.sequential
        training = self.layout.plan.optimizer is not None
        return order(len(self.stages), self.rounds_and_chunks[1], training)

    def most_waiting(self, stage: int) -> int:
        chunks = self.rounds_and_chunks[1]
        return pipelining.most_waiting(stage, len(self.stages), chunks) if self.overlap else 1


@dataclass(frozen=True, eq=False)
class Step(Work):
    schedule: Schedule
    input_check: Schedule | None
    """Checks a whole call's data, before the call changes anything."""
    checks: Mapping[Key, Check]
    constants: Mapping[Key, Tensor]
    preludes: tuple[Run, ...]
    """They make what follows from unchanging weights, when the host has written those."""

    @cached_property
    def runs(self) -> dict[Routine, int]:
        """How often a call runs each routine."""
        counts: dict[Routine, int] = {}
        for action, times in walk(self.schedule.body, self.schedule.rounds):
            if isinstance(action, Run):
                counts[action.routine] = counts.get(action.routine, 0) + times
        return counts

    @property
    def routines(self) -> list[Routine]:
        return list(self.runs)

    @cached_property
    def written(self) -> list[Key]:
        """The slots that a call changes."""
        return written_by(self.schedule, self.layout)

    @cached_property
    def frozen_sources(self) -> frozenset[Key]:
        """The weights that preludes read."""
        refs = (ref for run in self.preludes for ref in run.refs(run.routine.arguments))
        return frozenset(ref.key for ref in refs if ref.key.kind == "state")

    def graphs_on_cpu(self) -> list[Graph]:
        """Once for each place where they run."""
        routines = (run.routine for run in runs_in(self.schedule.body))
        return [routine.graph for routine in routines if routine.device.type == "cpu"]


def written_by(schedule: Schedule, layout: Layout) -> list[Key]:
    refs = [ref for run in runs_in(schedule.body) for ref in run.refs(run.routine.writes)]
    refs += [action.target for action, _ in walk(schedule.body) if isinstance(action, Copy)]
    return [key for key in dict.fromkeys(ref.key for ref in refs) if key in layout.slots]
