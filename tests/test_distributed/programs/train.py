"""Trains as an IPU program does under poprun, and checks the weights against a plain loop."""

import copy
import os

import torch

import popdist
import popdist.horovod as hvd
import popdist.poptorch
import poptorch

BATCH, ACCUMULATION, ITERATIONS, CALLS = 3, 2, 2, 2


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(5, 7)
        self.second = torch.nn.Linear(7, 3)

    def forward(self, x, labels):
        return torch.nn.functional.cross_entropy(self.second(self.first(x).tanh()), labels)


def train(name, sharded, **settings):
    torch.manual_seed(popdist.getInstanceIndex())
    model = Model()
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    reference = copy.deepcopy(model)

    options = popdist.poptorch.Options(ipus_per_replica=1)
    options.deviceIterations(ITERATIONS).randomSeed(7)
    options.Training.gradientAccumulation(ACCUMULATION)
    if sharded:
        location = poptorch.TensorLocationSettings().useReplicatedTensorSharding(True)
        location.minElementsForReplicatedTensorSharding(1)
        options.TensorLocations.setOptimizerLocation(location)
    updates = CALLS * ITERATIONS
    count = updates * ACCUMULATION * popdist.getNumTotalReplicas() * BATCH
    x, labels = torch.randn(count, 5), torch.randint(3, (count,))
    loader = poptorch.DataLoader(options, torch.utils.data.TensorDataset(x, labels), BATCH)
    optimizer = getattr(poptorch.optim, name)(model.parameters(), **settings)
    trainer = poptorch.trainingModel(model, options, optimizer)
    for batch in loader:
        trainer(*batch)
    trainer.detachFromDevice()

    # Each instance reads one run of the data, and every update takes a slice of each run.
    order = torch.arange(count).view(popdist.getNumInstances(), updates, -1).transpose(0, 1)
    plain = getattr(torch.optim, name)(reference.parameters(), **settings)
    for rows in order.flatten(1):
        plain.zero_grad()
        reference(x[rows], labels[rows]).backward()
        plain.step()
    torch.testing.assert_close(dict(model.state_dict()), dict(reference.state_dict()))


popdist.init()
train("SGD", sharded=False, lr=0.3)
train("AdamW", sharded=True, lr=0.01, weight_decay=0.1, eps=1e-3)
print(f"matched on {os.environ['GLOO_SOCKET_IFNAME']} as {hvd.local_rank()} of {hvd.local_size()}")
