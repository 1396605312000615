"""The settings as ``poptorch.Options``."""

import math
from argparse import Namespace

import torch

import popdist
import popdist.poptorch
import poptorch
from classifier.log import logger

_STANDARD_RECOMPUTATION = 1  # popart.RecomputationType.Standard
_IMAGES_PER_VALIDATION_CALL = 64


def stages(args: Namespace) -> int:
    return len(args.pipeline_splits) + 1


def for_training(args: Namespace) -> poptorch.Options:
    options = for_inference(args)
    options.outputMode(poptorch.OutputMode.Sum)
    options.Training.gradientAccumulation(args.gradient_accumulation)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
    options.Training.setAutomaticLossScaling(args.auto_loss_scaling)
    options.Precision.enableStochasticRounding(args.enable_stochastic_rounding)
    options.Precision.enableFloatingPointExceptions(args.enable_fp_exceptions)
    if args.recompute_mode == "auto":
        options._Popart.set("autoRecomputation", _STANDARD_RECOMPUTATION)
    if args.offload_optimizer or args.enable_optimizer_rts:
        location = poptorch.TensorLocationSettings()
        location.useOnChipStorage(not args.offload_optimizer)
        location.useReplicatedTensorSharding(args.enable_optimizer_rts)
        options.TensorLocations.setOptimizerLocation(location)
    return options


def for_inference(args: Namespace) -> poptorch.Options:
    """Replicated as the flags say, or as poprun does."""
    if popdist.isPopdistEnvSet():
        options = popdist.poptorch.Options(ipus_per_replica=stages(args))
        if args.replicas not in (1, popdist.getNumTotalReplicas()):
            logger.warning("The launcher overrides --replicas %d.", args.replicas)
    else:
        options = poptorch.Options().replicationFactor(args.replicas)
    options.deviceIterations(args.device_iterations)
    options.randomSeed(args.seed)
    _set_common(options, args, args.backend)
    if args.profile:
        options.enableProfiling(args.log_dir or "profile")
    return options


def for_validation(args: Namespace) -> poptorch.Options:
    """The same computation in every instance, however many there are.

    Back ends and fusion widths round differently, which could turn a close prediction. So
    validation has one replica, a fixed call size and a back end that never switches.
    """
    options = poptorch.Options()
    options.Distributed.disable()
    iterations = math.ceil(_IMAGES_PER_VALIDATION_CALL / args.micro_batch_size)
    options.deviceIterations(max(iterations, stages(args)))
    _set_common(options, args, "inductor" if args.backend == "inductor" else "direct")
    return options


def _set_common(options: poptorch.Options, args: Namespace, backend: str) -> None:
    options.Tremula.backend(backend)
    options.autoRoundNumIPUs(True)
    if args.model_cache_path:
        options.enableExecutableCaching(args.model_cache_path)
    if args.data == "synthetic":
        options.enableSyntheticData(True)
    if args.enable_fast_groupnorm:
        options._Popart.set("groupNormStridedChannelGrouping", True)

    if args.half_partial:
        options.Precision.setPartialsType(torch.float16)
    if args.disable_stable_batchnorm:
        options.enableStableNorm(False)
    if args.exchange_memory_target:
        target = {"opt.internalExchangeOptimisationTarget": args.exchange_memory_target}
        options._Popart.set("engineOptions", target)
    if shares := args.available_memory_proportion:
        options.setAvailableMemoryProportion(
            {f"IPU{stage}": shares[stage % len(shares)] for stage in range(stages(args))}
        )
