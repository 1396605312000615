"""Tremula, through ``tremula.compile``, with PyTorch's own optimisers."""

import itertools
from collections.abc import Callable

import torch

import tremula
from benchmarks.sides.side import Changes, Result, Side, output_result, sketches
from benchmarks.workload import BETAS, DECAY, EPS, MOMENTUM, Workload

_OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "momentum": lambda weights, rate: torch.optim.SGD(weights, rate, MOMENTUM),
    "adamw": lambda weights, rate: torch.optim.AdamW(weights, rate, BETAS, EPS, DECAY),
}


def prepare(workload: Workload, device: str, backend: str = "auto") -> Callable[[], Side]:
    model, batches = workload.model().to(device), workload.batches()
    stream, changes = itertools.cycle(batches), Changes(model)
    settings = {"backend": backend, "strict": True}

    def train() -> Side:
        weights = {name: x for name, x in model.named_parameters() if x.requires_grad}
        optimizer = _OPTIMIZERS[workload.optimizer](weights.values(), workload.rate)
        count, steps = workload.accumulation, workload.iterations
        step = tremula.compile(model, optimizer, count, iterations=steps, **settings)

        def result(loss: float) -> Result:
            # The others give the last micro-batch's loss, and this side the mean.
            found = changes.of_model(model, loss if count * steps == 1 else None)
            slot = "exp_avg" if workload.optimizer == "adamw" else "momentum_buffer"
            states = {name: optimizer.state.get(x) for name, x in weights.items()}
            return found | {"gradient": sketches((n, s[slot]) for n, s in states.items() if s)}

        def state_bytes() -> int:
            states = (x for state in optimizer.state.values() for x in state.values())
            return sum(x.nbytes for x in states if isinstance(x, torch.Tensor))

        return Side(lambda: step(*(x.to(device) for x in next(stream))).item(), result, state_bytes)

    def infer() -> Side:
        run = tremula.compile(model, **settings)
        return Side(lambda: run(batches[0][0].to(device)).cpu(), output_result)

    return train if workload.optimizer else infer
