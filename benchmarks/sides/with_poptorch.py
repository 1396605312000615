"""Tremula, through PopTorch."""

import os
from collections.abc import Callable

import torch

import poptorch
from benchmarks.sides.side import Changes, Side
from benchmarks.workloads import BETAS, DECAY, EPS, MOMENTUM, Workload


def make_optimizer(workload: Workload, model: torch.nn.Module, half: bool = False) -> object:
    if workload.optimizer == "lamb":
        return poptorch.optim.LAMB(
            model.parameters(), workload.rate, BETAS, EPS, DECAY, bias_correction=False
        )
    return poptorch.optim.SGD(
        model.parameters(),
        workload.rate,
        MOMENTUM,
        use_combined_accum=half,
        loss_scaling=128.0 if half else 1.0,
    )


def prepare(
    workload: Workload, device: str, direct: bool = False, half: bool = False
) -> Callable[[], Side]:
    model, (x, labels) = workload.model(), workload.data()
    if half:
        model, x = model.half(), x.half()
    options = poptorch.Options().deviceIterations(workload.iterations)
    options.Tremula.backend("direct" if direct else os.environ["TREMULA_BACKEND"])
    for stage in range(1, workload.stages):
        poptorch.BeginBlock(model.network.layers[stage], ipu_id=stage)
    changes = Changes(model)

    def train() -> Side:
        options.Training.gradientAccumulation(workload.accumulation)
        options.Precision.enableStochasticRounding(half)
        trainer = poptorch.trainingModel(model, options, make_optimizer(workload, model, half))
        return Side(lambda: trainer(x, labels), lambda: changes.of(trainer.state_dict()))

    def infer() -> Side:
        wrapper = poptorch.inferenceModel(model, options)
        return Side(lambda: wrapper(x), lambda: wrapper(x).numpy().ravel())

    return train if workload.optimizer else infer
