"""The names of the SDK's ``popart`` package. Options that PopTorch has too are in
``session_options``; a row here takes the place of one there."""

from tremula.sdk.entry import Effect, Entry
from tremula.sdk.session_options import SESSION_OPTIONS

SEMANTIC, HINT, IMPOSSIBLE = Effect.SEMANTIC, Effect.HINT, Effect.IMPOSSIBLE


def _rows(effect: Effect, owners: str, names: str, note: str = "") -> list[Entry]:
    prefixes = [f"popart.{owner}." for owner in owners.split()] or ["popart."]
    return [Entry(prefix + name, effect, note) for prefix in prefixes for name in names.split()]


_SESSIONS = "InferenceSession TrainingSession"
_OPTIONS = "SessionOptions"
_NO_IR = "Tremula has no Poplar graph or PopART IR. Call summary() or report() instead."
_NO_REPORT = "Only Poplar writes this report. Call summary() or report() instead."
_ACTIVATIONS = "Activations all follow activationTensorLocationSettings."

_MODULE = (
    *_rows(
        SEMANTIC,
        "",
        """Adam AdamMode Adaptive AdaptiveMode AnchorReturnType AnchorReturnTypeId
        AutomaticLossScalingSettings Builder ClipNormSettings CollectiveOperator CommGroup
        CommGroupType ConstSGD DataFlow DataType DeviceConnectionType DeviceInfo DeviceManager
        DeviceSelectionCriterion DeviceType ExecutionPhaseSettings GraphTransformer IStepIO
        IWeightsIO InferenceSession InitType InputSettings InputShapeInfo Logger
        MeanReductionStrategy OperatorIdentifier Optimizer OptimizerValue OptimizerValueMap
        PyStepIO PyStepIOCallback PyWeightsIO RecomputationType RecomputeType ReductionType
        ReplicaGrouping ReplicatedStreamMode ReplicatedTensorSharding SGD SGDAccumulatorAndMomentum
        ScatterReduction SessionOptions SyntheticDataMode TensorInfo TensorLocation
        TensorLocationSettings TensorStorage TrainingSession VariableRetrievalMode VariableSettings
        VirtualGraphMode WeightDecayMode defaultAiGraphcoreOpset defaultAiOnnxMlOpset
        defaultAiOnnxOpset getLogger getSupportedOperations getTensorInfo getUnsupportedOperations
        packageHash popart_exception popart_internal_exception popart_runtime_error
        poplar_application_runtime_error poplar_exception poplar_runtime_error versionNumber
        versionString""",
    ),
    *_rows(
        SEMANTIC,
        "",
        """OutOfMemoryException RecoveryAction poplar_recoverable_runtime_error
        poplar_system_runtime_error poplar_unknown_runtime_error
        poplar_unrecoverable_runtime_error poplibs_exception""",
        "It describes a fault of IPU hardware, which never happens here.",
    ),
    *_rows(
        HINT,
        "",
        """AccumulateOuterFragmentSchedule AccumulateOuterFragmentSettings AutodiffSettings
        AutodiffStitchStrategy BatchSerializationBatchSchedule BatchSerializationMethod
        BatchSerializationSettings BatchSerializationTransformContext ExchangeStrategy
        ExecutionPhaseIOSchedule ExecutionPhaseSchedule ExperimentalSettings
        GradientTensorTrackingMethod Instrumentation IrSerializationFormat MergeVarUpdateType
        ReplicatedCollectivesSettings SubgraphCopyingStrategy SyncPattern TensorRemapType TileSet
        syncPatternFromString syncPatternToString""",
    ),
    *_rows(HINT, "", "Patterns PatternsLevel", "The engine chooses its own rewrites."),
    *_rows(
        IMPOSSIBLE,
        "",
        "initializePoplarDebugInfo closePoplarDebugInfo",
        "Only Poplar writes debug information. Call a session's report() instead.",
    ),
    *_rows(
        SEMANTIC,
        "",
        "getSupportedOperationsDefinition OpDefinition",
        "Only ONNX's own operators list their types.",
    ),
)

_SESSION = (
    *_rows(
        SEMANTIC,
        _SESSIONS,
        """accumulationFactor buffersFromHost dataFlow getAllTensorIds getInfo getRandomSeed
        hasInfo initAnchorArrays loadEngineAndConnectStreams modelToHost prepareDevice readWeights
        replicationFactor resetHostWeights run setRandomSeed updateExternallySavedTensorLocations
        weightsFromHost weightsToHost writeWeights""",
    ),
    *_rows(SEMANTIC, _SESSIONS, "getRNGState setRNGState", "The state is four numbers."),
    *_rows(SEMANTIC, _SESSIONS, "report summary", "Tremula's own."),
    *_rows(
        SEMANTIC,
        _SESSIONS,
        "compileAndExport loadExecutable saveExecutable saveVariables",
        "The file is an ONNX model with its weights. Compiled code stays in the cache.",
    ),
    *_rows(SEMANTIC, "InferenceSession", "fromIr"),
    *_rows(SEMANTIC, "TrainingSession", "broadcastWeights getTensorIds updateOptimizerFromHost"),
    *_rows(IMPOSSIBLE, _SESSIONS, "getIr getSerializedGraph", _NO_IR),
    *_rows(IMPOSSIBLE, _SESSIONS, "getReport getSummaryReport", _NO_REPORT),
    *_rows(IMPOSSIBLE, _SESSIONS, "getCycleCount", "A virtual IPU has no cycles. Time run()."),
)

_BUILDER = (
    *_rows(
        HINT,
        "Builder",
        """excludePatterns outlineAttributes schedulePriority setAvailableMemoryProportion
        setEnableConvDithering setInplacePreferences""",
    ),
    *_rows(HINT, "Builder", "setPartialsType", "Products are always summed in float32."),
    *_rows(HINT, "Builder", "outputTensorLocation", _ACTIVATIONS),
)

_OWN_OPTIONS = (
    *_rows(
        SEMANTIC,
        _OPTIONS,
        """Tremula accumulatorTensorLocationSettings activationTensorLocationSettings compileEngine
        constantWeights createImplicitPipeliningFwdOnlyProgram disableOptimizerStateTensorStreams
        enableLoadAndOffloadRNGState executionPhaseSettings.phases executionPhaseSettings.stages
        optimizerStateTensorLocationSettings replicatedGraphCount syntheticDataMode
        virtualGraphMode virtualGraphSplitRatios weightTensorLocationSettings""",
    ),
    *_rows(
        SEMANTIC,
        f"{_OPTIONS}.automaticLossScalingSettings",
        "binEdgeLocation enabled thresholdUpperCountProportion updatePeriod",
        "Only the weights' gradients are counted, and an update that overflows is skipped.",
    ),
    *_rows(SEMANTIC, _OPTIONS, "tensorLocationSettingsOverride", _ACTIVATIONS),
    *_rows(
        HINT,
        _OPTIONS,
        """_enableRngStateManagement automaticLossScalingSettings.toTrackTensors bufferingDepthMap
        enableConstantFoldingOfMultipleConsumers enableEfficientOverlapIOTopoCons
        enableVariablesCaching executionPhaseSettings.accumulatorIOSchedule
        executionPhaseSettings.activationIOSchedule executionPhaseSettings.optimizerStateIOSchedule
        executionPhaseSettings.schedule executionPhaseSettings.weightIOSchedule
        experimentalSettings.createHostTransferableTensorWithOffset
        replicatedCollectivesSettings.mergeAllGatherCollectives
        replicatedCollectivesSettings.mergeReduceScatterCollectives
        stashAllTensorsInferencePipeline throwIfLog2ScaleTensorNotInRange
        useLoopCandidateCreator""",
    ),
    *_rows(HINT, _OPTIONS, "enableSupportedDataTypeCasting", "64-bit types are computed as such."),
    *_rows(
        IMPOSSIBLE,
        _OPTIONS,
        "experimentalSettings.customTransformApplierSettings",
        "It names transforms of PopART's IR. Change the ONNX model instead.",
    ),
)

OPTIONS: dict[str, Entry] = {
    **SESSION_OPTIONS,
    **{row.name.removeprefix(f"popart.{_OPTIONS}."): row for row in _OWN_OPTIONS},
}
"""By the name of a field of SessionOptions, which is dotted in a nested group."""

ENTRIES: tuple[Entry, ...] = (*_MODULE, *_SESSION, *_BUILDER, *_OWN_OPTIONS)
"""The Builder's other methods, and the ``reserved...Prefix`` functions, are all semantic."""
