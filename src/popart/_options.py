"""SessionOptions and its groups. ``tremula.sdk.popart_names`` says what each option does here."""

import os
from dataclasses import dataclass, field, replace
from typing import Any, Self

from popart import _enums as enums
from popart._errors import translated
from popart._locations import TensorLocation, TensorLocationSettings
from popart._logging import log
from popart._settings import Settings
from tremula.plan import Tuning
from tremula.sdk.tuning import TuningOptions

__all__ = [
    "AccumulateOuterFragmentSettings",
    "AutodiffSettings",
    "AutomaticLossScalingSettings",
    "BatchSerializationSettings",
    "ExecutionPhaseSettings",
    "ExperimentalSettings",
    "ReplicatedCollectivesSettings",
    "SessionOptions",
]

_IO = enums.ExecutionPhaseIOSchedule


@dataclass
class AccumulateOuterFragmentSettings(Settings):
    schedule: enums.AccumulateOuterFragmentSchedule = enums.AccumulateOuterFragmentSchedule.Serial
    excludedVirtualGraphs: list[int] = field(default_factory=list)


@dataclass
class AutodiffSettings(Settings):
    stitchStrategy: enums.AutodiffStitchStrategy = (
        enums.AutodiffStitchStrategy.RecomputeAllNonInputs
    )


@dataclass
class AutomaticLossScalingSettings(Settings):
    enabled: bool = False
    toTrackTensors: list[str] | None = None
    binEdgeLocation: float = 0.125
    thresholdUpperCountProportion: float = 1e-7
    updatePeriod: int = 1
    gradientTensorTrackingMethod: enums.GradientTensorTrackingMethod = (
        enums.GradientTensorTrackingMethod.AllNonViewChangingGradientTensors
    )


@dataclass
class BatchSerializationSettings(Settings):
    factor: int = 0
    concatOnVirtualGraphChange: bool = True
    concatOnExecutionPhaseChange: bool = True
    concatOnPipelineStageChange: bool = True
    transformContext: enums.BatchSerializationTransformContext = (
        enums.BatchSerializationTransformContext.Fwd
    )
    method: enums.BatchSerializationMethod = enums.BatchSerializationMethod.UnrollDynamic
    batchSchedule: enums.BatchSerializationBatchSchedule = (
        enums.BatchSerializationBatchSchedule.Isomorphic
    )


@dataclass
class ExecutionPhaseSettings(Settings):
    phases: int = 0
    stages: int = 2
    weightIOSchedule: _IO = _IO.Preload
    activationIOSchedule: _IO = _IO.Preload
    optimizerStateIOSchedule: _IO = _IO.OnDemand
    accumulatorIOSchedule: _IO = _IO.Preload
    schedule: enums.ExecutionPhaseSchedule = enums.ExecutionPhaseSchedule.Interleaving


@dataclass
class ExperimentalSettings(Settings):
    customTransformApplierSettings: dict[str, list[str]] = field(default_factory=dict)
    createHostTransferableTensorWithOffset: bool = False


@dataclass
class ReplicatedCollectivesSettings(Settings):
    prepareScheduleForMergingCollectives: bool = False
    mergeAllReduceCollectives: bool = False
    mergeReduceScatterCollectives: bool = False
    mergeAllGatherCollectives: bool = False


class _TremulaOptions(TuningOptions):
    """Tremula's own settings, as in PopTorch. Unset ones come from the ``TREMULA_*`` variables."""

    __slots__ = ("_values",)

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def _tune(self, **values: Any) -> Self:
        with translated():
            replace(self._tuning(), **values)
        self._values.update(values)
        return self

    def _tuning(self) -> Tuning:
        return Tuning(**self._values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TremulaOptions) and self._values == other._values


def _renamed(old: str, new: str) -> property:
    def write(options: "SessionOptions", value: Any) -> None:
        log.warn(f"The session option {old} has been deprecated. Use {new} instead.")
        setattr(options, new, value)

    return property(lambda options: getattr(options, new), write)


def _cache_folder() -> str:
    return os.environ.get("POPART_CACHE_DIR", "")


@dataclass(kw_only=True)
class SessionOptions(Settings):
    """A session takes a copy, so later changes do not reach it."""

    # Batches and replicas
    enableGradientAccumulation: bool = False
    accumulationFactor: int = 1
    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = 1
    enableDistributedReplicatedGraphs: bool = False
    globalReplicationFactor: int = 1
    globalReplicaOffset: int = 0
    accumulationAndReplicationReductionType: enums.ReductionType = enums.ReductionType.Sum
    meanAccumulationAndReplicationReductionStrategy: enums.MeanReductionStrategy = (
        enums.MeanReductionStrategy.Post
    )
    syntheticDataMode: enums.SyntheticDataMode = enums.SyntheticDataMode.Off

    # Placement and memory
    virtualGraphMode: enums.VirtualGraphMode = enums.VirtualGraphMode.Off
    virtualGraphSplitRatios: list[float] = field(default_factory=list)
    enablePipelining: bool = False
    createImplicitPipeliningFwdOnlyProgram: bool = False
    executionPhaseSettings: ExecutionPhaseSettings = field(default_factory=ExecutionPhaseSettings)
    autoRecomputation: enums.RecomputationType = enums.RecomputationType.NoRecompute
    activationTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    weightTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    optimizerStateTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    accumulatorTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    tensorLocationSettingsOverride: dict[str, TensorLocation] = field(default_factory=dict)

    # Numbers
    automaticLossScalingSettings: AutomaticLossScalingSettings = field(
        default_factory=AutomaticLossScalingSettings
    )
    enableFloatingPointChecks: bool = False
    enableStochasticRounding: bool = False
    enableLoadAndOffloadRNGState: bool = False
    enableSupportedDataTypeCasting: bool = True
    groupNormStridedChannelGrouping: bool = False

    # Weights and compilation
    constantWeights: bool = True
    updatableNamedBuffers: list[str] = field(default_factory=list)
    disableOptimizerStateTensorStreams: bool = False
    compileEngine: bool = True
    enableEngineCaching: bool = field(default_factory=lambda: bool(_cache_folder()))
    cachePath: str = field(default_factory=lambda: _cache_folder() or "session_cache")
    Tremula: _TremulaOptions = field(default_factory=_TremulaOptions)

    # Impossible without Poplar
    customCodelets: list[str] = field(default_factory=list)
    experimentalSettings: ExperimentalSettings = field(default_factory=ExperimentalSettings)

    # Hints
    _enableRngStateManagement: bool = False
    accumulateOuterFragmentSettings: AccumulateOuterFragmentSettings = field(
        default_factory=AccumulateOuterFragmentSettings
    )
    aliasZeroCopy: bool = False
    autodiffSettings: AutodiffSettings = field(default_factory=AutodiffSettings)
    batchSerializationSettings: BatchSerializationSettings = field(
        default_factory=BatchSerializationSettings
    )
    bufferingDepthMap: dict[str, int] = field(default_factory=dict)
    convolutionOptions: dict[str, str] = field(default_factory=dict)
    customCodeletCompileFlags: str = ""
    decomposeGradSum: bool = False
    defaultBufferingDepth: int = 1
    delayVarUpdates: bool = True
    disableGradAccumulationTensorStreams: bool = False
    dotChecks: set[str] = field(default_factory=set)
    dotOpNames: bool = False
    enableConstantFoldingOfMultipleConsumers: bool = True
    enableEfficientOverlapIOTopoCons: bool = False
    enableExplicitMainLoops: bool = False
    enableFullyConnectedPass: bool = True
    enableInplaceAmbiguityChecking: bool = False
    enableMergeExchange: bool = True
    enableNonStableSoftmax: bool = False
    enableOutlining: bool = True
    enableOutliningCopyCostPruning: bool = True
    enablePrefetchDatastreams: bool = True
    enableStableNorm: bool = False
    enableVariablesCaching: bool = True
    engineOptions: dict[str, str] = field(default_factory=dict)
    ensureFp32LossScaleTensor: bool = False
    explicitRecomputation: bool = False
    exportPoplarComputationGraph: bool = False
    exportPoplarVertexGraph: bool = False
    finalDotOp: int = 10000
    firstDotOp: int = 0
    gclOptions: dict[str, str] = field(default_factory=dict)
    groupHostSync: bool = False
    hardwareInstrumentations: set[enums.Instrumentation] = field(
        default_factory=lambda: {enums.Instrumentation.Outer}
    )
    instrumentWithHardwareCycleCounter: bool = False
    kahnTieBreaker: str = "greedy"
    logDir: str = ""
    lstmOptions: dict[str, str] = field(default_factory=dict)
    matmulOptions: dict[str, str] = field(default_factory=dict)
    mergeVarUpdate: enums.MergeVarUpdateType = enums.MergeVarUpdateType.Off
    mergeVarUpdateMemThreshold: int = 1000000
    numIOTiles: int = 0
    opxAliasChecking: bool = False
    opxModifyChecking: bool = False
    outlineSequenceBreakCost: float = 10000.0
    outlineThreshold: float = 1.0
    partialsTypeMatMuls: str = ""
    rearrangeAnchorsOnHost: bool = True
    rearrangeStreamsOnHost: bool = False
    replicatedCollectivesSettings: ReplicatedCollectivesSettings = field(
        default_factory=ReplicatedCollectivesSettings
    )
    reportOptions: dict[str, str] = field(default_factory=dict)
    scheduleNonWeightUpdateGradientConsumersEarly: bool = False
    separateCallOpPdfs: bool = True
    serializedPoprithmsShiftGraphsDir: str = ""
    stashAllTensorsInferencePipeline: bool = False
    strictOpVersions: bool = True
    subgraphCopyingStrategy: enums.SubgraphCopyingStrategy = (
        enums.SubgraphCopyingStrategy.OnEnterAndExit
    )
    swapLimitScheduler: int = 10**9
    throwIfLog2ScaleTensorNotInRange: bool = True
    timeLimitScheduler: float = 1e9
    transitiveClosureOptimizationThreshold: int = 100000
    useHostCopyOps: bool = False
    useLoopCandidateCreator: bool = False

    defaultPrefetchBufferingDepth = _renamed(
        "defaultPrefetchBufferingDepth", "defaultBufferingDepth"
    )
    prefetchBufferingDepthMap = _renamed("prefetchBufferingDepthMap", "bufferingDepthMap")
    serializedPoprithmsAnnealGraphsDir = _renamed(
        "serializedPoprithmsAnnealGraphsDir", "serializedPoprithmsShiftGraphsDir"
    )

    def enableExplicitIR(self, enable: bool) -> None:
        self.useHostCopyOps = self.enableExplicitMainLoops = self.explicitRecomputation = enable

    def getGlobalReplicationFactor(self) -> int:
        if self.enableDistributedReplicatedGraphs:
            return self.globalReplicationFactor
        return self.replicatedGraphCount if self.enableReplicatedGraphs else 1
