"""The groups of options that hang off ``Options``: ``Training``, ``Precision`` and the rest."""

import numbers
import os
from typing import Any, Self

import torch

from poptorch._errors import create_error, require, translate
from poptorch._logging import logger
from poptorch._options.base import Freezable, OptionsDict, describe, require_type
from poptorch.enums import HalfFloatCastingBehavior, MeanReductionStrategy, ReductionType
from tremula.errors import PlanError
from tremula.plan import Tuning
from tremula.sdk.tuning import TuningOptions


class _PopartOptions(Freezable):
    """PopART's session options by name. They are checked when the model compiles."""

    def __init__(self) -> None:
        self.options: dict[str, Any] = {
            "instrumentWithHardwareCycleCounter": False,
            "rearrangeAnchorsOnHost": False,
        }

    def set(self, key: str, value: Any) -> Self:
        self.checkIsFrozen()
        self.options[key] = value
        return self

    def setEngineOptions(self, engine_options: dict[str, str]) -> Self:
        return self.set("engineOptions", engine_options)

    def setPatterns(self, patterns: dict[str, bool], level: int = 2) -> Self:
        require_type(patterns, dict, "patterns")
        require_type(level, int, "level")
        return self.set("patterns_level", level).set("patterns", patterns)

    def __repr__(self) -> str:
        return describe(self, self.options)


class _JitOptions(OptionsDict):
    def traceModel(self, trace_model: bool) -> Self:
        if trace_model:
            raise ValueError(
                "options.Jit.traceModel(True) is no longer supported. Remove the call."
            )
        _deprecated("Jit.traceModel", "models are never traced with torch.jit")
        return self


class _PrecisionOptions(OptionsDict):
    def __init__(self, popart_options: _PopartOptions) -> None:
        self._popart_options = popart_options
        super().__init__()

    def halfFloatCasting(self, half_float_casting: HalfFloatCastingBehavior) -> Self:
        _deprecated("Precision.halfFloatCasting", "mixed operands always promote to float")
        return self

    def runningStatisticsAlwaysFloat(self, value: bool) -> Self:
        if not isinstance(value, bool):
            raise ValueError("runningStatisticsAlwaysFloat needs to be set to a bool")
        _deprecated("Precision.runningStatisticsAlwaysFloat", "statistics keep their own type")
        return self

    def enableFloatingPointExceptions(self, enabled: bool) -> Self:
        """Raise when an operator makes NaN or infinity out of finite operands."""
        require(
            isinstance(enabled, bool), "enableFloatingPointExceptions needs to be set to a bool"
        )
        self._popart_options.set("enableFloatingPointChecks", enabled)
        return self

    def enableStochasticRounding(self, enabled: bool) -> Self:
        """Round to half at random and without bias, so that small updates are not lost."""
        self._popart_options.set("enableStochasticRounding", enabled)
        return self

    def setPartialsType(self, dtype: torch.dtype) -> Self:
        """A hint: products are always summed in float32."""
        if dtype not in (torch.float32, torch.float16):
            raise ValueError(
                "parameter to setPartialsType should be either torch.float or torch.half"
            )
        name = "float" if dtype == torch.float32 else "half"
        self._popart_options.set("partialsTypeMatMuls", name)
        _add_convolution_option(self._popart_options, partialsType=name)
        return self


class _TrainingOptions(OptionsDict):
    def __init__(self, popart_options: _PopartOptions) -> None:
        self._popart_options = popart_options
        super().__init__(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            meanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy.Post,
        )

    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        """How many micro-batches each replica sees for one weight update."""
        self.set(gradient_accumulation=gradient_accumulation)
        return self

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        """Whether the gradients of micro-batches and replicas are averaged or summed."""
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise ValueError(
                "accumulationAndReplicationReductionType must be set to "
                "poptorch.ReductionType.Mean or poptorch.ReductionType.Sum"
            )
        self.set(accumulation_and_replication_reduction_type=reduction_type)
        return self

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> Self:
        self.set(meanAccumulationAndReplicationReductionStrategy=mean_reduction_strategy)
        return self

    def setAutomaticLossScaling(self, enabled: bool) -> Self:
        self._popart_options.set("automaticLossScalingSettings.enabled", enabled)
        return self

    def setConvolutionDithering(self, enabled: bool) -> Self:
        """A hint."""
        _add_convolution_option(self._popart_options, enableConvDithering=enabled)
        return self


class _DistributedOptions(OptionsDict):
    """Which share of the data this process loads. ``popdist`` makes processes train together."""

    def __init__(self) -> None:
        super().__init__(num_distributed_processes=1, distributed_process_id=0, ipuof_configs={})
        self.setEnvVarNames("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")

    def disable(self) -> Self:
        self.set(distributed_process_id=0, num_distributed_processes=1)
        return self

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> Self:
        return self.configureProcessId(
            int(os.environ.get(var_process_id, 0)), int(os.environ.get(var_num_processes, 1))
        )

    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        require(
            0 <= process_id < num_processes,
            f"Process {process_id} is not one of {num_processes}: they are numbered from 0.",
        )
        self.set(distributed_process_id=process_id, num_distributed_processes=num_processes)
        return self

    @property
    def processId(self) -> int:
        return self._values["distributed_process_id"]

    @property
    def numProcesses(self) -> int:
        return self._values["num_distributed_processes"]


class TensorLocationSettings(OptionsDict):
    """Where one kind of tensor lives, and whether replicas share it out between them."""

    def _store(self, name: str, value: int, kind: type) -> Self:
        require_type(value, kind, name)
        self.createOrSet(**{name: int(value)})
        return self

    def minElementsForOffChip(self, min_elements: int) -> Self:
        return self._store("minElementsForOffChip", min_elements, int)

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> Self:
        return self._store("minElementsForReplicatedTensorSharding", min_elements, int)

    def useOnChipStorage(self, use: bool | None = True) -> Self:
        """None leaves the choice to the execution strategy."""
        if use is None:
            self.deleteIfExists("onChip")
            return self
        return self._store("onChip", use, bool)

    def useReplicatedTensorSharding(self, use: bool = True) -> Self:
        return self._store("useReplicatedTensorSharding", use, bool)

    def useIOTilesToLoad(self, use: bool = True) -> Self:
        """A hint."""
        return self._store("useIOTilesToLoad", use, bool)

    def useIOTilesToStore(self, use: bool = True) -> Self:
        """A hint."""
        return self._store("useIOTilesToStore", use, bool)


class _TensorLocationOptions(OptionsDict):
    def _locate(self, name: str, location: TensorLocationSettings) -> Self:
        require_type(location, TensorLocationSettings, "location")
        self.createOrSet(**{name: location.toDict()})
        return self

    def numIOTiles(self, num_tiles: int) -> Self:
        """A hint."""
        require(
            isinstance(num_tiles, int) and num_tiles in range(32, 193, 2),
            "numIOTiles must be an even number between 32 and 192.",
        )
        self.createOrSet(numIOTiles=num_tiles)
        return self

    def setActivationLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("location_activation", location)

    def setWeightLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("location_weight", location)

    def setOptimizerLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("location_optimizer", location)

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("location_accumulator", location)


class _TremulaOptions(OptionsDict, TuningOptions):
    """Tremula's own settings. Those left unset come from the ``TREMULA_*`` variables."""

    def __init__(self) -> None:
        self._attach_timeout = 0.0
        super().__init__()

    def _tune(self, **values: Any) -> Self:
        self.checkIsFrozen()
        try:
            Tuning(**self._values | values)
        except PlanError as error:
            raise translate(error) from None
        self._values.update(values)
        return self

    def attachTimeout(self, seconds: float) -> Self:
        """How long to wait for IPUs that another model holds."""
        if not (isinstance(seconds, numbers.Real) and seconds >= 0):
            raise create_error(f"The time-out must be 0 or more seconds, not {seconds!r}.")
        self._attach_timeout = float(seconds)
        return self


def _add_convolution_option(popart: _PopartOptions, **values: Any) -> None:
    popart.set("convolutionOptions", popart.options.get("convolutionOptions", {}) | values)


def _deprecated(name: str, reason: str) -> None:
    logger.warning("[Deprecated] Do not call options.%s(): %s.", name, reason)
