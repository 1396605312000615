"""Translate ``Options`` into the engine's Plan, making the SDK's checks on the way."""

import itertools
from collections.abc import Collection, Mapping, Sequence

import torch

from poptorch._errors import create_error
from poptorch._logging import logger
from poptorch._options.strategies import _IPhasedExecution
from poptorch.enums import (
    CommGroupType,
    Liveness,
    MeanReductionStrategy,
    OutputMode,
    ReductionType,
    VariableRetrievalMode,
)
from poptorch.options import Options
from tremula.cache import inside
from tremula.plan import (
    Grouping,
    Keep,
    Location,
    Optimizer,
    Output,
    Plan,
    Reduction,
    Strategy,
    Tuning,
)
from tremula.program import Program
from tremula.runtime import mesh

_KEEP = {OutputMode.Final: Keep.FINAL, OutputMode.Sum: Keep.SUM}


def ipus_needed(program: Program, options: Options) -> int:
    return mesh.ipus_per_replica(program) * options.replication_factor


def total_replicas(options: Options) -> int:
    return options.replication_factor * _processes(options)[1]


def output_mode(mode: OutputMode, period: int) -> Output:
    return Output(_KEEP.get(mode, Keep.ALL), period if mode == OutputMode.EveryN else 1)


def make_plan(
    program: Program,
    options: Options,
    optimizer: Optimizer | None,
    buffers: Collection[str],
    anchors: Sequence[Output],
) -> Plan:
    """``anchors`` has the modes of the Program's last outputs."""
    popart = options._Popart.options
    training = optimizer is not None
    strategy = _strategy(options)
    if strategy is Strategy.PIPELINED:
        _check_pipeline_is_filled(program, options, training)
    _check_buffers(program, options, buffers)
    _warn_of_overridden(options)
    process_index, processes = _processes(options)
    replicas = options.replication_factor
    inputs = grouping(options.input_cgt, options.input_group_size, replicas)
    output = output_mode(options.output_mode, options.output_return_period)
    tuning = options.Tremula.toDict()
    if popart.get("enableEngineCaching") and (cache := popart.get("cachePath", "session_cache")):
        tuning = tuning | {"cache_dir": str(inside(cache))}
    phases = options._execution_strategy
    phased = isinstance(phases, _IPhasedExecution)
    offloads = (
        isinstance(phases, _IPhasedExecution) and phases._tensors_liveness != Liveness.AlwaysLive
    )
    return Plan(
        iterations=options.device_iterations,
        accumulation=options.Training.gradient_accumulation,
        replicas=replicas,
        processes=processes,
        process_index=process_index,
        input_groups=(inputs,) * len(program.inputs) if inputs.size > 1 else (),
        outputs=(output,) * (len(program.outputs) - len(anchors)) + tuple(anchors),
        optimizer=optimizer,
        reduction=_reduction(options),
        strategy=strategy,
        recompute=training and bool(popart.get("autoRecomputation")),
        stochastic_rounding=popart.get("enableStochasticRounding", False),
        check_floats=popart.get("enableFloatingPointChecks", False),
        broadcast_buffers=training and options.broadcast_buffers and replicas * processes > 1,
        weight_location=_location(options, "location_weight", phased),
        optimizer_location=_location(options, "location_optimizer", phased),
        accumulator_location=_location(options, "location_accumulator", phased),
        activation_location=_location(options, "location_activation", offloads),
        tuning=Tuning(**tuning, show_progress=options._show_compilation_progress_bar),
    )


def grouping(kind: CommGroupType, size: int, replicas: int) -> Grouping:
    if kind == CommGroupType.NoGrouping:
        return Grouping()
    if kind == CommGroupType.All:
        return Grouping(replicas)
    if size < 1 or replicas % size:
        raise create_error(
            f"{replicas} replicas cannot form groups of {size}. "
            "Choose a group size that divides the replication factor."
        )
    return Grouping(size, replicas // size if kind == CommGroupType.Orthogonal else 1)


def weight_grouping(
    name: str,
    tensors: Mapping[str, torch.Tensor],
    setting: tuple[CommGroupType, int, VariableRetrievalMode],
    options: Options,
) -> Grouping:
    kind, size, retrieval = setting
    groups = grouping(kind, size, total_replicas(options))
    if name not in tensors:
        raise create_error(f"replicaGrouping: the model has no weight named {name}.")
    if not tensors[name].dim():
        raise create_error("Scalars cannot be passed as per-replica weight tensor values")
    if retrieval == VariableRetrievalMode.AllReplicas and groups.size > 1:
        raise create_error(
            f"{name} has room for one value for each group, not for each replica. "
            "Use VariableRetrievalMode.OnePerGroup."
        )
    return groups


def _strategy(options: Options) -> Strategy:
    kind = options._execution_strategy._kind
    pipelining = options._Popart.options.get("enablePipelining")
    if pipelining is None or kind is Strategy.PHASED:
        return kind
    return Strategy.PIPELINED if pipelining else Strategy.SHARDED


def _reduction(options: Options) -> Reduction:
    training = options.Training
    if training.accumulation_and_replication_reduction_type == ReductionType.Sum:
        return Reduction.SUM
    if training.meanAccumulationAndReplicationReductionStrategy == MeanReductionStrategy.Running:
        return Reduction.RUNNING_MEAN
    return Reduction.MEAN


def _processes(options: Options) -> tuple[int, int]:
    """This process's index among those that train together, and how many they are."""
    popart, local = options._Popart.options, options.replication_factor
    if not popart.get("enableDistributedReplicatedGraphs"):
        return 0, 1
    total = popart.get("globalReplicationFactor", options.Distributed.numProcesses * local)
    offset = popart.get("globalReplicaOffset", options.Distributed.processId * local)
    return mesh.place_of_process(local, total, offset)


def _location(options: Options, name: str, off_chip_by_default: bool) -> Location:
    settings, default = getattr(options.TensorLocations, name, {}), Location()
    return Location(
        off_chip=not settings.get("onChip", not off_chip_by_default),
        sharded=bool(settings.get("useReplicatedTensorSharding")),
        min_elements_off_chip=settings.get("minElementsForOffChip", default.min_elements_off_chip),
        min_elements_sharded=settings.get(
            "minElementsForReplicatedTensorSharding", default.min_elements_sharded
        ),
    )


def _check_pipeline_is_filled(program: Program, options: Options, training: bool) -> None:
    stages = len(list(itertools.groupby(block.ipu for block in program.blocks)))
    if training and options.Training.gradient_accumulation < 2 * stages - 1:
        raise create_error(
            "poptorch.Options().Training.gradientAccumulation must be greater than or equal to "
            f"the number of pipeline stages ({2 * stages - 1}) when using "
            f"poptorch.PipelinedExecution. Please note that a model with {stages} pipeline stages "
            f"in PopTorch will have an additional {stages - 1} stages when training."
        )
    if not training and options.device_iterations < stages:
        raise create_error(
            "poptorch.Options().deviceIterations must be greater than or equal to the number of "
            f"pipeline stages ({stages}) when using PopTorch.PipelinedExecution."
        )


def _check_buffers(program: Program, options: Options, buffers: Collection[str]) -> None:
    for name in options._Popart.options.get("updatableNamedBuffers", ()):
        if name not in buffers:
            raise create_error(
                f"updatableNamedBuffers names {name}, but the model's buffers are {list(buffers)}."
            )
    changing = sorted(set(buffers) & set(program.written) - set(program.statistics))
    if changing and options.broadcast_buffers and options.replication_factor > 1:
        raise create_error(
            "PopTorch does not support broadcasting buffers. If your model is able to tolerate "
            "buffers becoming out of sync between replicas, you can disable buffer broadcasting "
            f"using poptorch.Options.broadcastBuffers(False). forward() changes {changing}."
        )


def _warn_of_overridden(options: Options) -> None:
    """Some of PopART's options repeat one of PopTorch's, which decides."""
    training = options.Training
    decided = {
        "accumulationFactor": training.gradient_accumulation,
        "accumulationAndReplicationReductionType": (
            training.accumulation_and_replication_reduction_type
        ),
        "enableGradientAccumulation": training.gradient_accumulation > 1,
        "enableReplicatedGraphs": options.replication_factor > 1,
        "virtualGraphMode": 3 if _strategy(options) is Strategy.PHASED else 1,
    }
    for name, value in decided.items():
        given = options._Popart.options.get(name, value)
        if given != value and given is not True:
            logger.warning(
                "Ignoring _Popart.set(%r, %r): poptorch.Options makes it %r.", name, given, value
            )
