"""``Options``: how a model is batched, replicated, placed and run."""

import copy
import json
import os
from typing import Any, Self

import torch

from poptorch._errors import ConfigFileError, require
from poptorch._logging import logger
from poptorch._options import config
from poptorch._options.base import OptionsDict, describe, require_type
from poptorch._options.groups import (
    TensorLocationSettings,
    _DistributedOptions,
    _JitOptions,
    _PopartOptions,
    _PrecisionOptions,
    _TensorLocationOptions,
    _TrainingOptions,
    _TremulaOptions,
)
from poptorch._options.strategies import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
    _IExecutionStrategy,
)
from poptorch.enums import CommGroupType, ConnectionType, OutputMode, SyncPattern

__all__ = [
    "Attribute",
    "ConfigFileError",
    "Options",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "SerialPhasedExecution",
    "ShardedExecution",
    "Stage",
    "TensorLocationSettings",
]


class Attribute:
    """A context that labels operators for PopART's outliner. A hint."""

    def __init__(self, **attributes: dict[str, str]) -> None:
        for name, labels in attributes.items():
            require_type(labels, dict, name)
            for text in (*labels, *labels.values()):
                require_type(text, str, f"Each key and value of {name}")

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


class Options(OptionsDict):
    """Chainable settings. A model or a loader freezes them; ``clone()`` gives a free copy."""

    def __init__(self) -> None:
        self._popart = _PopartOptions()
        self._jit = _JitOptions()
        self._precision = _PrecisionOptions(self._popart)
        self._training = _TrainingOptions(self._popart)
        self._distributed = _DistributedOptions()
        self._tensor_locations = _TensorLocationOptions()
        self._tremula = _TremulaOptions()
        self._execution_strategy: _IExecutionStrategy = PipelinedExecution()
        self._source_location_excludes: list[str] = []
        self._relax_optimizer_checks = False
        self._show_compilation_progress_bar = True
        self._module_namescope_enabled = True
        super().__init__(
            replication_factor=1,
            input_group_size=1,
            input_cgt=CommGroupType.Consecutive,
            broadcast_buffers=True,
            device_iterations=1,
            log_dir=".",
            max_repeat_logs=4,
            auto_round_num_ipus=False,
            anchored_tensors={},
            output_mode=OutputMode.Default.value,
            output_return_period=1,
            connection_type=ConnectionType.Always.value,
            sync_pattern=SyncPattern.Full.value,
            available_memory_proportion={},
        )
        if path := os.environ.get("POPTORCH_CACHE_DIR"):
            logger.info("POPTORCH_CACHE_DIR is set: setting cache path to %s", path)
            self.enableExecutableCaching(path)
        if defaults := os.environ.get("POPTORCH_DEFAULT_OPTIONS"):
            try:
                self.from_json(defaults)
            except (json.JSONDecodeError, AssertionError, AttributeError, TypeError) as error:
                error.add_note("This comes from POPTORCH_DEFAULT_OPTIONS. Correct or unset it.")
                raise

    @property
    def Training(self) -> _TrainingOptions:
        return self._training

    @property
    def Precision(self) -> _PrecisionOptions:
        return self._precision

    @property
    def TensorLocations(self) -> _TensorLocationOptions:
        return self._tensor_locations

    @property
    def Distributed(self) -> _DistributedOptions:
        return self._distributed

    @property
    def Jit(self) -> _JitOptions:
        return self._jit

    @property
    def Popart(self) -> _PopartOptions:
        return self._popart

    _Popart = Popart

    @property
    def Tremula(self) -> _TremulaOptions:
        return self._tremula

    # Batching

    def deviceIterations(self, device_iterations: int) -> Self:
        """How many weight updates, or inference batches, one call runs."""
        self.set(device_iterations=device_iterations)
        return self

    def replicationFactor(self, replication_factor: int) -> Self:
        """How many copies of the model this process runs, each on its own data."""
        self.set(replication_factor=replication_factor)
        return self

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Self:
        """Let groups of replicas read the same inputs. Set ``replicationFactor`` first."""
        if input_group_type == CommGroupType.All:
            raise ValueError("input_group_type cannot be All")
        if input_group_type == CommGroupType.NoGrouping:
            input_group_size, input_group_type = 1, CommGroupType.Consecutive
        if input_group_size > self.replication_factor:
            raise ValueError("input_group_size cannot be larger than replication_factor")
        if input_group_size < 1 or self.replication_factor % input_group_size:
            raise ValueError("input_group_size must be a factor of replication_factor")
        self.set(input_cgt=input_group_type, input_group_size=input_group_size)
        return self

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Self:
        """False lets each replica change its own copy of the buffers."""
        self.set(broadcast_buffers=broadcast_buffers)
        return self

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        """Which micro-batches' results a call returns. Only ``EveryN`` takes a period."""
        require_type(output_mode, OutputMode, "output_mode")
        if output_mode == OutputMode.EveryN:
            require(
                output_return_period and output_return_period > 0,
                "EveryN anchor must have output_return_period set to valid positive integer",
            )
        elif output_return_period:
            logger.info(
                "Anchor return period argument ignored with output_mode set to %s", output_mode.name
            )
        self.set(output_mode=output_mode.value, output_return_period=output_return_period or 1)
        return self

    def defaultOutputMode(self) -> bool:
        return self.output_mode == OutputMode.Default

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int | None = 1,
    ) -> Self:
        """Keep one of ``getTensorNames()`` at each call, for ``getAnchoredTensor(short_name)``."""
        require_type(long_name, str, "long_name")
        if output_mode is not None:
            require_type(output_mode, OutputMode, "output_mode")
        period = output_return_period if output_mode == OutputMode.EveryN else 1
        require(
            isinstance(period, int) and period > 0,
            "EveryN anchor must have output_return_period set to valid positive integer",
        )
        anchor = [long_name, output_mode is None, output_mode, period]
        self.set(anchored_tensors=self.anchored_tensors | {short_name: anchor})
        return self

    # Execution

    def setExecutionStrategy(self, strategy: _IExecutionStrategy) -> Self:
        require(
            isinstance(strategy, _IExecutionStrategy),
            f"Expected a strategy such as poptorch.PipelinedExecution(), not {strategy!r}.",
        )
        self._execution_strategy = strategy
        return self

    def randomSeed(self, random_seed: int) -> Self:
        """Seed the model's random numbers, and PyTorch's too."""
        require_type(random_seed, int, "random_seed")
        self.createOrSet(random_seed=random_seed)
        torch.manual_seed(random_seed)
        return self

    def enableSyntheticData(self, enabled: bool) -> Self:
        """Run on fixed random data in place of the inputs, to time the model alone."""
        self._popart.set("syntheticDataMode", 2 if enabled else 0)
        return self

    def enableExecutableCaching(self, path: str | os.PathLike[str] | None) -> Self:
        """Keep compiled code under ``path``. None goes back to Tremula's own cache."""
        if path is not None:
            self._popart.set("cachePath", os.fspath(path))
        self._popart.set("enableEngineCaching", path is not None)
        return self

    def updatableNamedBuffers(self, buffers: list[str]) -> Self:
        """The buffers that ``copyNamedBuffersToDevice()`` copies."""
        self._popart.set("updatableNamedBuffers", buffers)
        return self

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Self:
        """Stop warning about optimiser attributes that have no effect."""
        self._relax_optimizer_checks = relax
        return self

    def showCompilationProgressBar(self, show: bool = True) -> Self:
        self._show_compilation_progress_bar = show
        return self

    # Devices

    def connectionType(self, connection_type: ConnectionType) -> Self:
        require_type(connection_type, ConnectionType, "connection_type")
        self.set(connection_type=connection_type.value)
        return self

    def useIpuId(self, ipu_id: int) -> Self:
        """Take this device of the pool, which may be a group of several IPUs."""
        require_type(ipu_id, int, "ipu_id")
        self.createOrSet(ipu_id=ipu_id)
        return self

    def useIpuModel(self, use_model: bool) -> Self:
        """Run on the CPU without taking IPUs from the pool."""
        self.createOrSet(use_model=use_model)
        return self

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Self:
        """Compile without taking IPUs. The model cannot then run."""
        self.connectionType(ConnectionType.Never).createOrSet(ipu_version=ipu_version)
        return self

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Self:
        """Reserve the next power of two when the model needs some other number of IPUs."""
        self.set(auto_round_num_ipus=auto_round_num_ipus)
        return self

    # Hints: checked and recorded, with no effect away from IPU hardware

    def setAvailableMemoryProportion(self, available_memory_proportion: dict[str, float]) -> Self:
        for key in available_memory_proportion:
            require(
                isinstance(key, str) and key.startswith("IPU") and key[3:].isdecimal(),
                'Available memory proportions are expected to be in a dictionary of {"IPU0": 0.5} '
                f"where the 0 in IPU is the index of the IPU. Invalid key: {key}",
            )
        by_ipu = {int(key[3:]): share for key, share in available_memory_proportion.items()}
        self.set(available_memory_proportion=by_ipu)
        return self

    def syncPattern(self, sync_pattern: SyncPattern) -> Self:
        require_type(sync_pattern, SyncPattern, "sync_pattern")
        self.set(sync_pattern=sync_pattern.value)
        return self

    def enableStableNorm(self, enabled: bool) -> Self:
        self._popart.set("enableStableNorm", enabled)
        return self

    def logCycleCount(self, log_cycle_count: bool) -> Self:
        self._popart.set("instrumentWithHardwareCycleCounter", log_cycle_count)
        return self

    def enableProfiling(self, profile_dir: str | None = None) -> Self:
        """Write a report to a subfolder of ``profile_dir``, in place of PopVision's profile."""
        profiling = {
            "debug.allowOutOfMemory": "true",
            "autoReport.directory": profile_dir or ".",
            "autoReport.all": "true",
        }
        self._popart.setEngineOptions(self._popart.options.get("engineOptions", {}) | profiling)
        return self

    def logDir(self, log_dir: str) -> Self:
        self.set(log_dir=log_dir)
        return self

    def maxRepeatLogs(self, max_lines: int | None) -> Self:
        self.set(max_repeat_logs=2**64 - 1 if max_lines is None else max_lines)
        return self

    def modelName(self, name: str) -> Self:
        self.createOrSet(model_name=name)
        return self

    def disableModuleNamescope(self) -> Self:
        self._module_namescope_enabled = False
        return self

    def sourceLocationExcludes(self, excludes: list[str]) -> Self:
        self._source_location_excludes = list(excludes)
        return self

    def appendToLocationExcludes(self, *excludes: str) -> Self:
        return self.sourceLocationExcludes([*self._source_location_excludes, *excludes])

    # Whole sets of options

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> Self:
        """Apply a file with one call on each line, such as ``deviceIterations(4)``."""
        config.load_file(self, filepath)
        return self

    def from_json(self, string: str) -> Self:
        """Apply calls written as JSON, such as ``{"Training.gradientAccumulation": 4}``."""
        config.load_json(self, string)
        return self

    def toDict(self) -> dict[str, Any]:
        require(not self.defaultOutputMode(), "An output mode must be picked before serialisation")
        merged = self._execution_strategy.backendOptions() | self._popart.options
        for group in (self, self._training, self._distributed, self._tensor_locations):
            twice = sorted(merged.keys() & group._values.keys())
            require(not twice, f"{twice} cannot be set through _Popart. Use the Options method.")
            merged |= group._values
        return merged

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        groups = ("Distributed", "Precision", "TensorLocations", "Training", "Tremula", "_Popart")
        return describe(self, self._values | {name: getattr(self, name) for name in groups})
