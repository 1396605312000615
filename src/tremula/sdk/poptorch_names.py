"""The names of the SDK's ``poptorch`` package. ``_Popart``'s keys are in ``session_options``."""

from tremula.sdk.entry import Effect, Entry


def _rows(effect: Effect, owner: str, names: str, note: str = "") -> list[Entry]:
    prefix = f"poptorch.{owner}." if owner else "poptorch."
    return [Entry(prefix + name, effect, note) for name in names.split()]


def _semantic(owner: str, names: str, note: str = "") -> list[Entry]:
    return _rows(Effect.SEMANTIC, owner, names, note)


def _hints(owner: str, names: str, note: str = "") -> list[Entry]:
    return _rows(Effect.HINT, owner, names, note)


def _impossible(owner: str, names: str, way_round: str) -> list[Entry]:
    return _rows(Effect.IMPOSSIBLE, owner, names, way_round)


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
        registerCustomArgParser registerGeometricCustomArgParsers removeBlocks setLogLevel
        trainingModel""",
    ),
    *_semantic(
        "",
        """ctc_beam_search_decoder enums fps ipu_print_tensor logger nearest ops options print
        profiling registerPostCompileHook registerPreCompileHook testing""",
    ),
    *_semantic("", "CPU", "Also works in training, where no gradient has to pass through it."),
    *_semantic("", "cond", "Both sides may be computed, but only one has effects."),
    *_semantic("", "for_loop", "A body with effects is unrolled, up to 10,000 times."),
    *_semantic("", "dynamic_slice dynamic_update", "A slice outside the tensor raises."),
    *_semantic("", "custom_op", "Calls a registered or a shipped PyTorch function."),
    *_semantic("", "registerCustomOp", "Tremula's own."),
    *_semantic("", "load", "Reads Tremula's files, not the SDK's."),
    *_semantic("testing", "allclose"),
    *_semantic("profiling", "Channel"),
    *_semantic("profiling.Channel", "instrument tracepoint", "Spans go to torch.profiler."),
    *_hints(
        "",
        """Attribute MultiConv NameScope nop set_available_memory set_overlap_for_input
        set_overlap_for_output""",
    ),
    *_hints(
        "MultiConv",
        """availableMemoryProportions cycleBackOff enableConvDithering partialsTypes
        perConvReservedTiles planType""",
    ),
    *_impossible("", "accessAttributes", "A registered custom operator is passed its attributes."),
    *_impossible("", "getIpuTensorId", "Tensors have no IPU ids. Use Python's id()."),
    *_impossible("", "importPoptorchMetadataFromFile", "Use poptorch.load()."),
    *_impossible("", "poptorchAtExit", "Remove the call: IPUs are freed when the process ends."),
    *(
        entry
        for strategy in ("Pipelined", "Sharded", "ParallelPhased", "SerialPhased")
        for entry in _impossible(
            f"{strategy}Execution",
            "onEndTracing onStartTracing",
            "Use registerPreCompileHook() and registerPostCompileHook().",
        )
    ),
    *_semantic("", "LegacyBeginBlockFn"),
    *_semantic("LegacyBeginBlockFn", "forward"),
    *_semantic("Options.Popart", "checkIsFrozen"),
    *_impossible("CPU", "execute registerPersistentData", "Call the CPU object itself."),
    *_semantic("Block", "start useAutoId"),
    *_semantic("Stage", "blocks ipu"),
    *_semantic("Phase", "ipus stage"),
    *_semantic("PipelinedExecution", "backendOptions stage"),
    *_semantic("ShardedExecution", "backendOptions stage"),
    *_semantic("ParallelPhasedExecution", "backendOptions phase stage"),
    *_semantic("SerialPhasedExecution", "backendOptions phase stage"),
    *_semantic("DataLoader", "combinedBatchSize options terminate"),
    *_semantic("DataLoader", "state_dict load_state_dict", "Tremula's own."),
    *_semantic("AsynchronousDataAccessor", "terminate"),
    *_semantic("ICustomArgParser", "reconstruct yieldTensors"),
    *_semantic("optim.VariableAttributes", "isConstant markAsConstant markAsVariable"),
    *_semantic(
        "optim.Optimizer", "get_state_dict has_state load_state_dict set_state_dict state_dict"
    ),
    *_semantic("optim.LAMB", "max_weight_norm step"),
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
        """appendToLocationExcludes disableModuleNamescope logDir maxRepeatLogs
        setAvailableMemoryProportion sourceLocationExcludes syncPattern""",
    ),
    *_hints("Options", "enableStableNorm", "The stable form is always used."),
    *_semantic("Options", "enableProfiling", "Writes Tremula's report, not PopVision's profile."),
    *_semantic("Options", "modelName", "Names the report and its folder."),
    *_semantic("Options.Popart", "setEngineOptions", "All but the autoReport keys are hints."),
    *_hints("Options", "logCycleCount", "There are no IPU cycles to count."),
    *_semantic("Options", "anchorTensor", "Activations are named after their modules."),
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
    *_hints("Options.Popart", "setPatterns"),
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
    *_semantic("PoplarExecutor", "report summary", "Tremula's own."),
    *_semantic("PoplarExecutor", "compilationTime getAnchoredTensor getTensorNames"),
    *_semantic(
        "PoplarExecutor",
        "compileAndExport loadExecutable save",
        "The file describes the model. Compiled code stays in the cache.",
    ),
    *_semantic(
        "PoplarExecutor",
        "getComputeLatency getHostIpuLatency getIpuHostLatency getLatency getPerfCounters",
        "The micro-batches of one call share their times.",
    ),
    *_impossible("PoplarExecutor", "cycleCount", "Use getComputeLatency() instead."),
)
