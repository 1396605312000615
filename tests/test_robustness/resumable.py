"""A training loop that saves after every step. Under poprun, its optimiser's state is sharded."""

import sys
from pathlib import Path

import torch

import popdist.poptorch
import poptorch
from tests.test_robustness.support import Network, data, trainer_of
from tremula.files import replacing

STEPS, STEPS_PER_EPOCH, ROWS = 5, 3, 16


def batch_of(step, options, dtype):
    """This process's share. The order depends on nothing but the step."""
    epoch, place = divmod(step, STEPS_PER_EPOCH)
    x, labels = data(STEPS_PER_EPOCH * ROWS)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(epoch))
    processes = options.Distributed
    rows = order.view(STEPS_PER_EPOCH, processes.numProcesses, -1)[place, processes.processId]
    return x[rows].to(dtype), labels[rows]


def train(model, options, optimizer, folder, start):
    dtype = model.layers[0].weight.dtype
    trainer, optimizer = trainer_of(model, options, optimizer)
    trainer.compile(*batch_of(0, options, dtype))
    if start:
        saved = torch.load(folder / f"{start}.pt", weights_only=True)
        trainer.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        trainer.rng_state = saved["rng_state"]
    for step in range(start, STEPS):
        optimizer.param_groups[0]["lr"] = 0.05 / (1 + step)
        trainer.setOptimizer(optimizer)
        trainer(*batch_of(step, options, dtype))
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        if options.Distributed.processId == 0:
            with replacing(folder / f"{step + 1}.pt") as stream:
                torch.save(saved | {"rng_state": trainer.rng_state}, stream)
    return trainer.summary()


if __name__ == "__main__":
    popdist.init()
    launched, location = popdist.poptorch.Options(), poptorch.TensorLocationSettings()
    location.useReplicatedTensorSharding(True).minElementsForReplicatedTensorSharding(1)
    launched.TensorLocations.setOptimizerLocation(location)
    summary = train(Network(), launched, "AdamW", Path(sys.argv[1]), 0)
    assert all(placement.sharded for placement in summary.optimizer_state.values())
