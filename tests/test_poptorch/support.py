"""A small model, and the plain PyTorch loop that its training is compared with."""

import copy

import torch
from torch import nn

import poptorch


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 4)
        self.second = nn.Linear(4, 2)

    def forward(self, x, target=None):
        out = self.second(self.first(x).tanh())
        return out if target is None else (out, nn.functional.mse_loss(out, target))


def twins(kind=Regression):
    torch.manual_seed(0)
    model = kind()
    return model, copy.deepcopy(model)


def batch(rows=4):
    generator = torch.Generator().manual_seed(rows)
    return torch.randn(rows, 3, generator=generator), torch.randn(rows, 2, generator=generator)


def eager_steps(model, optimizer=None, steps=1):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(*batch())[1].backward()
        optimizer.step()


def trained(steps=1):
    """A wrapped model whose trained weights are still unread, and its eager twin."""
    model, reference = twins()
    trainer = poptorch.trainingModel(model)
    for _ in range(steps):
        trainer(*batch())
    eager_steps(reference, steps=steps)
    return trainer, model, reference


def assert_same_weights(model, reference, **tolerances):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), **tolerances)
