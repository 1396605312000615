"""Trains a function of tensors for one step, and compares that with eager PyTorch."""

import copy

import torch
from torch import nn

import poptorch

MICRO_BATCHES = 2
SHAPE = (2, 4, 6)


def assigned(x, where, values):
    x = x.clone()
    x[where] = values
    return x


class Model(nn.Module):
    """``function`` takes the layer if any, floats of SHAPE, and [2, 4] integers below 4."""

    def __init__(self, function=None, layer=None):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(SHAPE) + 0.5)
        self.function, self.layer = function, layer

    def forward(self, x, i):
        x = x * self.scale
        if self.layer is None:
            results = self.function(x, i)
        else:
            results = self.function(self.layer, x, i) if self.function else self.layer(x)
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        loss = sum((y + 1).sin().sum() for y in [x, *results] if y.is_floating_point())
        return [y[None] for y in results], poptorch.identity_loss(loss, "none")


def assert_trains_like_eager(model, fusion, index_type=torch.int32, reference=None):
    """With a learning rate of 1, the weights move by exactly their gradients."""
    reference = reference or copy.deepcopy(model)
    x = torch.randn(MICRO_BATCHES * SHAPE[0], *SHAPE[1:])
    i = torch.randint(4, x.shape[:2])
    expected = []
    for inputs in zip(x.chunk(MICRO_BATCHES), i.chunk(MICRO_BATCHES), strict=True):
        results, loss = reference(*inputs)
        loss.backward()
        expected.append(results)
    torch.optim.SGD(reference.parameters(), lr=1 / MICRO_BATCHES).step()

    options = poptorch.Options().outputMode(poptorch.OutputMode.All)
    options.Training.gradientAccumulation(MICRO_BATCHES)
    options.Tremula.maxFusion(fusion)
    trainer = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=1.0))
    actual, _ = trainer(x, i.to(index_type))

    assert trainer.summary().fusion_width == fusion
    close = {"rtol": 1e-4, "atol": 1e-4, "check_dtype": False}
    torch.testing.assert_close(actual, [*map(torch.cat, zip(*expected, strict=True))], **close)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), **close)
    trainer.destroy()
