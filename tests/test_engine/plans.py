"""Draws random models and plans."""

import random

import torch

import poptorch
from tests.test_engine.models import Staged
from tests.test_engine.oracle import OPTIMIZERS, Run

STANDARD_RECOMPUTATION = 1


def _location(draw):
    location = poptorch.TensorLocationSettings().useOnChipStorage(draw.random() < 0.7)
    location.useReplicatedTensorSharding(draw.random() < 0.5)
    location.minElementsForOffChip(draw.choice([1, 10]))
    return location.minElementsForReplicatedTensorSharding(draw.choice([1, 10]))


def _strategy(draw, stages):
    blocks = [str(stage) for stage in range(stages)]
    kind = draw.choice(["pipelined", "pipelined", "sharded", "serial", "parallel"])
    if kind == "pipelined":
        return poptorch.PipelinedExecution()
    if kind == "sharded":
        return poptorch.ShardedExecution()
    phased = (
        poptorch.SerialPhasedExecution if kind == "serial" else poptorch.ParallelPhasedExecution
    )
    strategy = phased(*blocks)
    for index, block in enumerate(blocks):
        strategy.stage(block).ipu(0 if kind == "serial" else index % 2)
    return strategy


def process_options(local_replicas, processes=1, index=0):
    """What popdist would set, but for any number of replicas in each process."""
    options = poptorch.Options().replicationFactor(local_replicas)
    if processes > 1:
        options.Distributed.configureProcessId(index, processes)
        options._Popart.set("enableDistributedReplicatedGraphs", True)
        options._Popart.set("globalReplicationFactor", local_replicas * processes)
        options._Popart.set("globalReplicaOffset", local_replicas * index)
    return options


def own_share(batch, rounds, processes, index):
    """This process's part of a batch that is laid out for all replicas."""
    return [x.unflatten(0, (rounds, processes, -1))[:, index].flatten(0, 1) for x in batch]


def draw_case(seed, processes=1, process_index=0, backend="direct"):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    stages, local = draw.choice([1, 2, 2, 4]), draw.choice([1, 1, 2])
    modes = [None, None, *list(poptorch.MatMulSerializationMode)[:3]]
    model = Staged(stages, draw.random() < 0.3, draw.random() < 0.4, draw.choice(modes))
    run = Run(
        OPTIMIZERS[draw.choice(sorted(OPTIMIZERS))],
        iterations=draw.choice([1, 2]),
        accumulation=2 * stages - 1 + draw.choice([0, 1, 5]),
        replicas=local * processes,
        mean=draw.random() < 0.8,
        micro_batch=4,
    )
    if not run.mean:  # Keep a sum's steps as small as a mean's, or rounding errors grow.
        settings = {**run.optimizer.settings, "lr": 0.003}
        run.optimizer = type(run.optimizer)(run.optimizer.kind, settings)
    options = process_options(local, processes, process_index)
    run.options(backend, draw.choice([None, 1, 2]), options)
    options.setExecutionStrategy(_strategy(draw, stages))
    options.Tremula.mergeStages(draw.random() < 0.3)
    if draw.random() < 0.3:
        options._Popart.set("autoRecomputation", STANDARD_RECOMPUTATION)
    if draw.random() < 0.3:
        running = poptorch.MeanReductionStrategy.Running
        options.Training.setMeanAccumulationAndReplicationReductionStrategy(running)
    if draw.random() < 0.7:
        locations = options.TensorLocations
        locations.setWeightLocation(_location(draw)).setOptimizerLocation(_location(draw))
        locations.setAccumulatorLocation(_location(draw)).setActivationLocation(_location(draw))
    return model, run, options


def check_across_processes(model, run, options, processes, index):
    batches = [model.data(run.samples) for _ in range(run.calls)]
    expected, _ = run.plain_loop(model, batches)
    trainer = poptorch.trainingModel(model, options, run.optimizer.build(model))
    for batch in batches:
        trainer(*own_share(batch, run.iterations * run.accumulation, processes, index))
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), atol=1e-4, rtol=1e-3)
    summary = trainer.summary()
    trainer.destroy()
    return summary
