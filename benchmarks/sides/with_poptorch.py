"""Tremula, through PopTorch."""

import itertools
import os
from collections.abc import Callable

import torch

import poptorch
from benchmarks.sides.side import Changes, Result, Side, output_result, sketches
from benchmarks.workload import BETAS, DECAY, EPS, MOMENTUM, Workload


def make_optimizer(workload: Workload, model: torch.nn.Module, half: bool = False) -> object:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if workload.optimizer == "lamb":
        return poptorch.optim.LAMB(weights, workload.rate, BETAS, EPS, DECAY, bias_correction=False)
    if workload.optimizer == "adamw":
        return poptorch.optim.AdamW(weights, workload.rate, BETAS, EPS, DECAY)
    if workload.optimizer == "sgd":
        return poptorch.optim.SGD(weights, workload.rate)
    return poptorch.optim.SGD(
        weights,
        workload.rate,
        MOMENTUM,
        use_combined_accum=half,
        loss_scaling=128.0 if half else 1.0,
    )


def _state_bytes(wrapper: poptorch.PoplarExecutor) -> int:
    summary = wrapper.summary()
    return sum(x.nbytes for x in (*summary.weights.values(), *summary.optimizer_state.values()))


def prepare(
    workload: Workload, device: str, default: bool = False, half: bool = False
) -> Callable[[], Side]:
    model, batches = workload.model(), workload.batches()
    if half:
        model, batches = model.half(), [(x.half(), labels) for x, labels in batches]
    x, stream = batches[0][0], itertools.cycle(batches)
    options = poptorch.Options().deviceIterations(workload.iterations)
    if not default:
        options.Tremula.backend(os.environ["TREMULA_BACKEND"])
    for stage in range(1, workload.stages):
        poptorch.BeginBlock(model.network.layers[stage], ipu_id=stage)
    changes = Changes(model)

    def train() -> Side:
        options.Training.gradientAccumulation(workload.accumulation)
        options.Precision.enableStochasticRounding(half)
        optimizer = make_optimizer(workload, model, half)
        trainer = poptorch.trainingModel(model, options, optimizer)

        def result(loss: torch.Tensor) -> Result:
            trainer.copyWeightsToHost()
            found = changes.of_model(model, loss if workload.accumulation == 1 else None)
            if half:  # An update is a few roundings of a half-precision weight, at random.
                del found["change"]
            state = optimizer.state_dict()["ipu_state"]
            optimizer._ipu_state = None  # That copy would count as memory from now on.
            parts = ((*key.partition("___"), tensor) for key, tensor in state.items())
            moments = sketches((name, x) for kind, _, name, x in parts if kind in ("Accl", "Accl1"))
            scale = MOMENTUM if half else 1  # A combined accumulator is stored already decayed.
            return found | {"gradient": {name: x / scale for name, x in moments.items()}}

        return Side(lambda: trainer(*next(stream)), result, lambda: _state_bytes(trainer))

    def infer() -> Side:
        wrapper = poptorch.inferenceModel(model, options)
        return Side(lambda: wrapper(x), output_result, lambda: _state_bytes(wrapper))

    return train if workload.optimizer else infer
