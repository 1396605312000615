"""Execution strategies: which stage, phase and IPU each named block belongs to."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

from poptorch._errors import impossible, require
from poptorch._options.base import require_type
from poptorch.enums import AutoStage, Liveness
from tremula.plan import Strategy


class Stage:
    """Blocks that run together on one IPU."""

    def __init__(self, *block_ids: str) -> None:
        require(
            all(isinstance(block, str) for block in block_ids),
            f"Block IDs are supposed to be strings but got {block_ids}",
        )
        self._blocks = block_ids
        self._ipu: int | None = None

    @property
    def blocks(self) -> tuple[str, ...]:
        return self._blocks

    def ipu(self, ipu: int) -> Self:
        """Place the stage, whatever its blocks' ``ipu_id`` says."""
        require_type(ipu, int, "ipu")
        self._ipu = ipu
        return self


class Phase:
    """Stages that run side by side while their weights are on chip."""

    def __init__(self, *arg: Any) -> None:
        if all(isinstance(item, Stage) for item in arg):
            self.stages: Sequence[Stage] = arg
        else:
            require(
                all(isinstance(item, str) for item in arg),
                "All arguments must either be block IDs (strings) or Stages: "
                f"{[type(item) for item in arg]}",
            )
            self.stages = [Stage(*arg)]

    def stage(self, idx: int) -> Stage:
        return self.stages[idx]

    def ipus(self, *ipus: int) -> None:
        require(
            len(ipus) == len(self.stages),
            f"Phase contains {len(self.stages)} stages but you provided {len(ipus)} ipus",
        )
        for stage, ipu in zip(self.stages, ipus, strict=True):
            stage.ipu(ipu)


class _IExecutionStrategy:
    _kind: Strategy
    _auto_stage = AutoStage.SameAsIpu

    def __init__(self, numbered_stages: Iterable[tuple[int, Stage]]) -> None:
        self._listed: dict[str, tuple[int, Stage]] = {}
        """For each block, the number of its stage or phase, and its Stage."""
        for number, stage in numbered_stages:
            for block in stage.blocks:
                require(block not in self._listed, f"{block} associated with more than one stage")
                self._listed[block] = (number, stage)

    def stage(self, block_id: str) -> Stage:
        require(block_id in self._listed, f"Unknown block {block_id}")
        return self._listed[block_id][1]

    def backendOptions(self) -> dict[str, Any]:
        modes = (Strategy.PIPELINED, Strategy.SHARDED, Strategy.PHASED)
        return {"execution_mode": modes.index(self._kind)}

    onStartTracing = impossible("PipelinedExecution.onStartTracing")
    onEndTracing = impossible("PipelinedExecution.onEndTracing")


class PipelinedExecution(_IExecutionStrategy):
    """Stages work on different micro-batches at once.

    Takes an ``AutoStage``, or the stages in order: each a ``Stage``, a block's name, or a
    list of names.
    """

    _kind = Strategy.PIPELINED

    def __init__(self, *args: Any) -> None:
        if len(args) == 1 and isinstance(args[0], AutoStage):
            self._auto_stage, args = args[0], ()
        super().__init__(enumerate(map(_as_stage, args)))


class ShardedExecution(PipelinedExecution):
    """One micro-batch at a time passes through the stages."""

    _kind = Strategy.SHARDED


class _IPhasedExecution(_IExecutionStrategy):
    _kind = Strategy.PHASED
    _serial: bool

    def __init__(self, *phases: Any) -> None:
        require(
            phases,
            "There is currently no AutoStage for PhasedExecution, "
            "please explicitly specify the phases",
        )
        self._tensors_liveness = Liveness.AlwaysLive
        self._separate_backward_phase = False
        self._phases = [_as_phase(phase) for phase in phases]
        super().__init__(
            (number, stage) for number, phase in enumerate(self._phases) for stage in phase.stages
        )

    def phase(self, phase: int) -> Phase:
        require(isinstance(phase, int) and phase >= 0, "Phases are identified by positive integers")
        return self._phases[phase]

    def useSeparateBackwardPhase(self, use: bool = True) -> Self:
        """A hint."""
        require_type(use, bool, "use")
        self._separate_backward_phase = use
        return self

    def backendOptions(self) -> dict[str, Any]:
        return super().backendOptions() | {
            "separate_backward_phase": self._separate_backward_phase,
            "tensors_liveness": self._tensors_liveness.value,
            "serial_phases_execution": self._serial,
        }


class ParallelPhasedExecution(_IPhasedExecution):
    """Phases alternate between even and odd IPUs, and their weights wait off chip."""

    _serial = False

    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> Self:
        require_type(off_chip, bool, "off_chip")
        self._tensors_liveness = Liveness.OffChipAfterFwd if off_chip else Liveness.AlwaysLive
        return self


class SerialPhasedExecution(_IPhasedExecution):
    """Phases take turns on the same IPUs, and their weights wait off chip."""

    _serial = True

    def setTensorsLiveness(self, liveness: Liveness) -> Self:
        require_type(liveness, Liveness, "liveness")
        self._tensors_liveness = liveness
        return self


def _as_stage(value: Any) -> Stage:
    if isinstance(value, Stage):
        return value
    return Stage(*value) if isinstance(value, (list, tuple)) else Stage(value)


def _as_phase(value: Any) -> Phase:
    if isinstance(value, Phase):
        return value
    return Phase(*value) if isinstance(value, (list, tuple)) else Phase(value)
