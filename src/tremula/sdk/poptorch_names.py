"""The names of the SDK's ``poptorch`` package. ``_Popart``'s keys are in ``session_options``."""

from tremula.sdk.entry import Effect, Entry


def _rows(effect: Effect, owner: str, names: str, note: str = "") -> list[Entry]:
    prefix = f"poptorch.{owner}." if owner else "poptorch."
    return [Entry(prefix + name, effect, note) for name in names.split()]


def _semantic(owner: str, names: str, note: str = "") -> list[Entry]:
    return _rows(Effect.SEMANTIC, owner, names, note)


def _hints(owner: str, names: str, note: str = "") -> list[Entry]:
    return _rows(Effect.HINT, owner, names, note)


_FLOAT32_SUMS = "Products are always summed in float32."

ENTRIES: tuple[Entry, ...] = (
    *_semantic(
        "",
        """AsynchronousDataAccessor AutoStage BeginBlock Block BlockFunction CommGroupType
        ConfigFileError ConnectionType DataLoader DataLoaderMode Error ICustomArgParser Liveness
        MatMulSerializationMode MeanReductionStrategy Options OutputMode ParallelPhasedExecution
        Phase PoplarExecutor ReductionType SerialPhasedExecution ShardedExecution SharingStrategy
        Stage TensorLocationSettings createPoptorchError identity_loss inferenceModel
        isRunningOnIpu module_repr optim poptorch_core recomputationCheckpoint
        registerCustomArgParser removeBlocks setLogLevel trainingModel""",
    ),
    *_semantic("", "PipelinedExecution", "Recomputes only where asked to, not by default."),
    *_semantic("", "serializedMatMul", "keep_precision is a hint."),
    *_semantic("", "VariableRetrievalMode", "AllReplicas needs groups of one replica."),
    *_semantic("", "ipuHardwareIsAvailable ipuHardwareVersion", "Describes the virtual IPUs."),
    *_hints("", "RecoverableError UnrecoverableError", "Never raised: they are hardware faults."),
    *_hints("", "HalfFloatCastingBehavior MultiConvPlanType OverlapMode SyncPattern"),
    *_semantic("optim", "Adam LAMB Optimizer RMSprop SGD VariableAttributes"),
    *_semantic("optim", "AdamW", "As in the SDK, bias_correction=False has no effect."),
    *_semantic(
        "Options",
        """Distributed Jit Popart Precision TensorLocations Training autoRoundNumIPUs
        broadcastBuffers clone connectionType defaultOutputMode deviceIterations
        enableExecutableCaching from_json inputReplicaGrouping outputMode randomSeed
        relaxOptimizerAttributesChecks replicationFactor setExecutionStrategy
        showCompilationProgressBar toDict updatableNamedBuffers useIpuId useOfflineIpuTarget""",
    ),
    *_semantic("Options", "Tremula", "Tremula's own settings."),
    *_semantic("Options", "loadFromFile", "The file is parsed, never executed."),
    *_semantic("Options", "enableSyntheticData", "Outputs are still computed and returned."),
    *_semantic("Options", "useIpuModel", "Runs on the CPU without taking IPUs from the pool."),
    *_hints(
        "Options",
        """appendToLocationExcludes disableModuleNamescope logDir maxRepeatLogs modelName
        setAvailableMemoryProportion sourceLocationExcludes syncPattern""",
    ),
    *_hints("Options", "enableStableNorm", "The stable form is always used."),
    *_hints("Options", "enableProfiling", "Warns that no PopVision profile is written."),
    *_hints("Options", "logCycleCount", "There are no IPU cycles to count."),
    Entry("poptorch.Options.anchorTensor", Effect.IMPOSSIBLE, "Return the tensor from forward()."),
    *_semantic(
        "Options.Training",
        """accumulationAndReplicationReductionType gradientAccumulation
        setMeanAccumulationAndReplicationReductionStrategy""",
    ),
    *_semantic("Options.Training", "setAutomaticLossScaling", "The scale follows overflows."),
    *_hints("Options.Training", "setConvolutionDithering"),
    *_semantic("Options.Precision", "enableFloatingPointExceptions enableStochasticRounding"),
    *_hints("Options.Precision", "setPartialsType", _FLOAT32_SUMS),
    *_hints("Options.Precision", "halfFloatCasting runningStatisticsAlwaysFloat", "Deprecated."),
    *_hints("Options.Jit", "traceModel", "Deprecated."),
    *_semantic("Options.Popart", "set", "Each key has its own row."),
    *_hints("Options.Popart", "setEngineOptions setPatterns"),
    *_semantic(
        "Options.Distributed",
        "configureProcessId disable numProcesses processId setEnvVarNames",
        "Shares out the data. popdist makes the processes train together.",
    ),
    *_semantic(
        "Options.TensorLocations",
        "setAccumulatorLocation setActivationLocation setOptimizerLocation setWeightLocation",
    ),
    *_hints("Options.TensorLocations", "numIOTiles"),
    *_semantic(
        "TensorLocationSettings",
        """minElementsForOffChip minElementsForReplicatedTensorSharding useOnChipStorage
        useReplicatedTensorSharding""",
    ),
    *_hints("TensorLocationSettings", "useIOTilesToLoad useIOTilesToStore"),
    *_semantic("ParallelPhasedExecution", "sendTensorsOffChipAfterFwd"),
    *_semantic(
        "SerialPhasedExecution",
        "setTensorsLiveness",
        "Every value but AlwaysLive moves activations off chip.",
    ),
    *_hints("ParallelPhasedExecution", "useSeparateBackwardPhase"),
    *_hints("SerialPhasedExecution", "useSeparateBackwardPhase"),
    *_semantic(
        "PoplarExecutor",
        """attachToDevice compile copyNamedBuffersToDevice copyWeightsToDevice copyWeightsToHost
        copyWeightsToHostIfNeeded destroy detachFromDevice isAttachedToDevice isCompiled
        load_state_dict model options setOptimizer""",
    ),
    *_semantic("PoplarExecutor", "rng_state", "Two numbers: the seed, and a position."),
    *_semantic("PoplarExecutor", "summary", "Tremula's own."),
    Entry("poptorch.PoplarExecutor.cycleCount", Effect.IMPOSSIBLE, "Time the call instead."),
)
