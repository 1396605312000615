"""The model that the examples scale, and the plain PyTorch loop that they must agree with."""

import torch
from torch import Tensor, nn

import poptorch

MICRO_BATCH, CALLS, LEARNING_RATE = 4, 3, 0.05


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        sizes = [(32, 128), (128, 128), (128, 128), (128, 128)]
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(*s), nn.Tanh()) for s in sizes))
        self.head = nn.Linear(128, 10)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.head(self.layers(x)), labels)


def train(model: Classifier, options: poptorch.Options) -> poptorch.PoplarExecutor:
    """Train for a few calls, and check the weights against plain PyTorch's."""
    instances = options.Distributed.numProcesses
    replicas = options.replication_factor * instances
    global_batch = MICRO_BATCH * options.Training.gradient_accumulation * replicas
    updates = CALLS * options.device_iterations
    x, labels = torch.randn(updates * global_batch, 32), torch.randint(10, [updates * global_batch])

    optimizer = poptorch.optim.SGD(model.parameters(), lr=LEARNING_RATE, momentum=0.9)
    trainer = poptorch.trainingModel(model, options, optimizer)
    data = torch.utils.data.TensorDataset(x, labels)
    for batch in poptorch.DataLoader(options, data, batch_size=MICRO_BATCH):
        trainer(*batch)

    # Each instance reads its own part of the data, and every update takes a slice of each part.
    order = torch.arange(len(x)).view(instances, updates, -1).transpose(0, 1).flatten(1)
    reference = Classifier()
    plain = torch.optim.SGD(reference.parameters(), lr=LEARNING_RATE, momentum=0.9)
    for rows in order:
        plain.zero_grad()
        reference(x[rows], labels[rows]).backward()
        plain.step()
    torch.testing.assert_close(dict(model.state_dict()), dict(reference.state_dict()))
    print(f"{updates} updates of {global_batch} samples match PyTorch: {trainer.summary()}")
    return trainer
