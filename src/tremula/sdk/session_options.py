"""PopART's session options: the value that each takes, and what it does here."""

from dataclasses import dataclass

from tremula.sdk.entry import Effect, Entry


@dataclass(frozen=True)
class SessionOption(Entry):
    """A dotted name is a field of a nested group of settings."""

    kind: type = bool
    """bool, int, float, str, list (any collection) or dict."""
    choices: int | None = None
    """For an enumeration, how many values it has. They count from 0."""


def _semantic(name: str, kind: type, note: str = "", choices: int | None = None) -> SessionOption:
    return SessionOption(name, Effect.SEMANTIC, note, kind, choices)


def _hints(kind: type, names: str, note: str = "") -> list[SessionOption]:
    return [SessionOption(name, Effect.HINT, note, kind) for name in names.split()]


_ENUMERATED_HINTS = {
    "accumulateOuterFragmentSettings.schedule": 4,
    "autodiffSettings.stitchStrategy": 4,
    "automaticLossScalingSettings.gradientTensorTrackingMethod": 3,
    "batchSerializationSettings.batchSchedule": 4,
    "batchSerializationSettings.method": 3,
    "batchSerializationSettings.transformContext": 2,
    "mergeVarUpdate": 4,
    "subgraphCopyingStrategy": 2,
}
_LOSS_SCALING = "The scale follows overflows, not a histogram of the gradients."

_ROWS = (
    _semantic("accumulationAndReplicationReductionType", int, choices=3),
    _semantic("accumulationFactor", int),
    _semantic("autoRecomputation", int, "Every kind but None recomputes in the same way.", 5),
    _semantic("automaticLossScalingSettings.enabled", bool, _LOSS_SCALING),
    _semantic("cachePath", str),
    _semantic("enableDistributedReplicatedGraphs", bool),
    _semantic("enableEngineCaching", bool, "When false, Tremula uses its own cache folder."),
    _semantic("enableFloatingPointChecks", bool),
    _semantic("enableGradientAccumulation", bool),
    _semantic("enablePipelining", bool),
    _semantic("enableReplicatedGraphs", bool),
    _semantic("enableStochasticRounding", bool),
    _semantic("globalReplicaOffset", int),
    _semantic("globalReplicationFactor", int),
    _semantic("groupNormStridedChannelGrouping", bool),
    _semantic("meanAccumulationAndReplicationReductionStrategy", int, choices=2),
    _semantic("syntheticDataMode", int, "Outputs are still computed and returned.", 4),
    _semantic("updatableNamedBuffers", list),
    _semantic("virtualGraphMode", int, "PopTorch derives it from the model's blocks.", 4),
    SessionOption(
        "customCodelets",
        Effect.IMPOSSIBLE,
        "Codelets need Poplar. Write the operator as a PyTorch function instead.",
        list,
    ),
    *(SessionOption(name, Effect.HINT, "", int, n) for name, n in _ENUMERATED_HINTS.items()),
    *_hints(bool, "enableStableNorm enableNonStableSoftmax", "The stable form is always used."),
    *_hints(dict, "engineOptions", "Only the autoReport keys have an effect."),
    *_hints(str, "partialsTypeMatMuls", "Products are always summed in float32."),
    *_hints(str, "saveInitializersToFile", "No file is written: there is no 2 GB limit to avoid."),
    *_hints(bool, "instrumentWithHardwareCycleCounter", "There are no IPU cycles to count."),
    *_hints(int, "automaticLossScalingSettings.updatePeriod", _LOSS_SCALING),
    *_hints(
        float,
        """automaticLossScalingSettings.binEdgeLocation
        automaticLossScalingSettings.thresholdUpperCountProportion""",
        _LOSS_SCALING,
    ),
    *_hints(
        bool,
        """aliasZeroCopy batchSerializationSettings.concatOnExecutionPhaseChange
        batchSerializationSettings.concatOnPipelineStageChange
        batchSerializationSettings.concatOnVirtualGraphChange compileEngine constantWeights
        decomposeGradSum delayVarUpdates disableGradAccumulationTensorStreams
        disableOptimizerStateTensorStreams dotOpNames enableExplicitIR enableExplicitMainLoops
        enableFullyConnectedPass enableInplaceAmbiguityChecking enableLoadAndOffloadRNGState
        enableMergeExchange enableOutlining enableOutliningCopyCostPruning
        enablePrefetchDatastreams enableSerializedMatmuls enableSupportedDataTypeCasting
        ensureFp32LossScaleTensor explicitRecomputation exportPoplarComputationGraph
        exportPoplarVertexGraph groupHostSync opxAliasChecking opxModifyChecking
        rearrangeAnchorsOnHost rearrangeStreamsOnHost
        replicatedCollectivesSettings.mergeAllReduceCollectives
        replicatedCollectivesSettings.prepareScheduleForMergingCollectives
        scheduleNonWeightUpdateGradientConsumersEarly separateCallOpPdfs strictOpVersions
        useHostCopyOps""",
    ),
    *_hints(
        int,
        """batchSerializationSettings.factor compilationProgressTotal defaultBufferingDepth
        defaultPrefetchBufferingDepth executionPhaseSettings.phases executionPhaseSettings.stages
        finalDotOp firstDotOp looseThresholdAtPeak mergeVarUpdateMemThreshold numIOTiles
        swapLimitScheduler transitiveClosureOptimizationThreshold""",
    ),
    *_hints(float, "outlineSequenceBreakCost outlineThreshold timeLimitScheduler"),
    *_hints(
        str, "customCodeletCompileFlags kahnTieBreaker logDir serializedPoprithmsShiftGraphsDir"
    ),
    *_hints(
        list,
        "accumulateOuterFragmentSettings.excludedVirtualGraphs dotChecks hardwareInstrumentations",
    ),
    *_hints(dict, "convolutionOptions gclOptions lstmOptions matmulOptions reportOptions"),
)

SESSION_OPTIONS: dict[str, SessionOption] = {row.name: row for row in _ROWS}
