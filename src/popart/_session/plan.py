"""SessionOptions -> the engine's Plan, with the SDK's checks."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from popart import _names as names
from popart._devices import DeviceInfo
from popart._enums import (
    DeviceType,
    MeanReductionStrategy,
    RecomputationType,
    ReductionType,
    ReplicatedTensorSharding,
    TensorStorage,
    VirtualGraphMode,
)
from popart._errors import popart_exception, translated
from popart._locations import TensorLocation, TensorLocationSettings
from popart._logging import log
from popart._options import SessionOptions
from popart._session.hints import fields
from popart._variables import CommGroup
from tremula.plan import Grouping, Location, Plan, Reduction, Strategy
from tremula.runtime import mesh
from tremula.sdk.entry import Effect
from tremula.sdk.popart_names import OPTIONS

_FORWARD_ONLY = "Implicit pipelining forward-only program is not supported "


def check_options(options: SessionOptions, training: bool, ipus: int | None) -> None:
    """Refuse settings that contradict one another, whatever the model.

    ``ipus`` is the number that one replica has, if there is a limit.
    """
    scaling, pipelined = options.automaticLossScalingSettings, options.enablePipelining
    accumulates, forward_only = (
        options.enableGradientAccumulation,
        options.createImplicitPipeliningFwdOnlyProgram,
    )
    mode = options.virtualGraphMode
    phased = mode is VirtualGraphMode.ExecutionPhases
    depths = [options.defaultBufferingDepth, *options.bufferingDepthMap.values()]
    scale = "[AutomaticLossScale transform] "
    faults = {
        "Gradient Accumulation only available when training.": accumulates and not training,
        "enableGradientAccumulation is false, but accumulationFactor > 1. Either enable gradient "
        "accumulation, or set the accumulation factor to 1": (
            options.accumulationFactor > 1 and not accumulates
        ),
        "accumulationFactor must be at least 1.": options.accumulationFactor < 1,
        "accumulationAndReplicationReductionType must be Sum or Mean.": (
            options.accumulationAndReplicationReductionType is ReductionType.NoReduction
        ),
        f"Pipelining requires more than 1 IPU (currently {ipus or 1}) and the 'virtualGraphMode' "
        f"session option to not be VirtualGraphMode::Off (currently {mode.name}).": (
            pipelined
            and (
                mode is VirtualGraphMode.Off or (ipus == 1 and not options.enableExplicitMainLoops)
            )
        ),
        "> 1 execution phases requires VirtualGraphMode::ExecutionPhases": (
            options.executionPhaseSettings.phases > 1 and not phased
        ),
        "enableExplicitMainLoops requires useHostCopyOps.": (
            options.enableExplicitMainLoops and not options.useHostCopyOps
        ),
        f"Unable to support a buffering depth of {min(depths)} (minimum buffering depth is 1)": (
            min(depths) < 1
        ),
        _FORWARD_ONLY + "with explicit pipelining.": (
            forward_only and pipelined and options.enableExplicitMainLoops
        ),
        _FORWARD_ONLY + "without implicit pipelining.": forward_only and not pipelined,
        _FORWARD_ONLY + "without gradient accumulation.": forward_only and not accumulates,
        scale + "Only compatible when doing training": scaling.enabled and not training,
        scale + "Automatic loss scaling is not currently supported when the 'enablePipelining' "
        "SessionOption is set to 'true', but the 'enableGradientAccumulation' SessionOption is "
        "set to 'false'": scaling.enabled and pipelined and not accumulates,
        scale + "Out of range value for 'binEdgeLocation'. It must be in [0, 1].": (
            scaling.enabled and not 0 <= scaling.binEdgeLocation <= 1
        ),
        "Out of range value for 'thresholdUpperCountProportion'. It must be in [0, 1].": (
            scaling.enabled and not 0 <= scaling.thresholdUpperCountProportion <= 1
        ),
    }
    for message, found in faults.items():
        if found:
            raise popart_exception(message)
    for name, value in fields(options):
        if OPTIONS[name].effect is Effect.IMPOSSIBLE and value:
            raise popart_exception(f"The session option {name} cannot work. {OPTIONS[name].note}")
    if options.replicatedGraphCount > 1 and not options.enableReplicatedGraphs:
        log.warn("replicatedGraphCount has no effect unless enableReplicatedGraphs is set.")


def replicas(options: SessionOptions) -> int:
    """Those in this process."""
    if options.replicatedGraphCount < 1:
        raise popart_exception("replicatedGraphCount must be at least 1.")
    return options.replicatedGraphCount if options.enableReplicatedGraphs else 1


def ipus_per_replica(options: SessionOptions, device: DeviceInfo) -> int | None:
    """None on the Cpu device, which stands in for as many IPUs as a model is spread over."""
    count = replicas(options)
    if device.type is DeviceType.Cpu:
        return None
    if device.numIpus % count:
        raise popart_exception(
            "For replicated graphs, the number of IPUs must be divisible by the replication "
            f"factor. The device has {device.numIpus}, for {count} replicas."
        )
    return device.numIpus // count


def make_plan(options: SessionOptions, batches: int, weights: Collection[str]) -> Plan:
    """Without the inputs' groups, the outputs' modes and the optimiser."""
    local, total = replicas(options), options.getGlobalReplicationFactor()
    offset = options.globalReplicaOffset if options.enableDistributedReplicatedGraphs else 0
    with translated():
        index, processes = mesh.place_of_process(local, total, offset)
    tuning = options.Tremula._tuning()
    if options.enableEngineCaching:
        tuning = replace(tuning, cache_dir=options.cachePath)
    overrides = options.tensorLocationSettingsOverride

    def location(settings: TensorLocationSettings, *prefixes: str) -> Location:
        own = {w: overrides[p + w] for p in prefixes for w in weights if p + w in overrides}
        return _location(settings, own, total)

    return Plan(
        iterations=batches,
        accumulation=options.accumulationFactor,
        replicas=local,
        processes=processes,
        process_index=index,
        reduction=_reduction(options),
        strategy=_strategy(options),
        recompute=options.autoRecomputation is not RecomputationType.NoRecompute,
        stochastic_rounding=options.enableStochasticRounding,
        check_floats=options.enableFloatingPointChecks,
        weight_location=location(options.weightTensorLocationSettings, ""),
        optimizer_location=location(options.optimizerStateTensorLocationSettings, *names.STATE),
        accumulator_location=location(options.accumulatorTensorLocationSettings, names.ACCUMULATOR),
        activation_location=location(options.activationTensorLocationSettings),
        tuning=tuning,
    )


def _strategy(options: SessionOptions) -> Strategy:
    if options.virtualGraphMode is VirtualGraphMode.ExecutionPhases:
        return Strategy.PHASED
    return Strategy.PIPELINED if options.enablePipelining else Strategy.SHARDED


def _reduction(options: SessionOptions) -> Reduction:
    if options.accumulationAndReplicationReductionType is ReductionType.Sum:
        return Reduction.SUM
    strategy = options.meanAccumulationAndReplicationReductionStrategy
    return Reduction.RUNNING_MEAN if strategy is MeanReductionStrategy.Running else Reduction.MEAN


def _location(
    settings: TensorLocationSettings, own: Mapping[str, TensorLocation], replicas: int
) -> Location:
    sharded = settings.location.replicatedTensorSharding is ReplicatedTensorSharding.On
    domain = (settings.location.shardingDomain if sharded else CommGroup()).toReplicaGrouping(
        replicas
    )
    exceptions = {name: TensorLocationSettings(at, 0, 0) for name, at in own.items()}
    return Location(
        settings.location.storage is TensorStorage.OffChip,
        sharded,
        settings.minElementsForOffChip,
        settings.minElementsForReplicatedTensorSharding,
        tuple((name, _location(at, {}, replicas)) for name, at in exceptions.items()),
        Grouping(domain.getGroupSize(), domain.getStride()) if domain.getNumGroups() > 1 else None,
    )
