"""Random networks, in which rows meet each other in ways that no test of one row foresees."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch
from tests.test_kernels.support import check_training

ACTIVATIONS = [F.relu, F.relu6, F.silu, F.gelu, F.hardswish, F.leaky_relu, torch.tanh, F.elu]


def convolution(draw, x):
    channels, taps = x.shape[1], draw.choice([1, 1, 3, 3, 5])
    groups, filters = draw.choice([(1, 5), (1, 16), (1, 24), (1, channels), (channels, channels)])
    stride = draw.choice([1, 1, 1, 2])
    return nn.Conv2d(channels, filters, taps, stride, taps // 2, 1, groups, draw.random() < 0.5)


def channel_norm(draw, x):
    channels = x.shape[1]
    if x[0, 0].numel() < 9:
        return nn.BatchNorm2d(channels).eval()
    return draw.choice(
        [
            nn.BatchNorm2d(channels),
            nn.BatchNorm2d(channels, affine=False),
            nn.BatchNorm2d(channels).eval(),
            nn.GroupNorm(2 - channels % 2, channels),
            nn.InstanceNorm2d(channels),
        ]
    )


def pool(draw, x):
    return draw.choice([nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, 1, 1), nn.AdaptiveAvgPool2d(1)])


def linear(draw, x):
    layer = nn.Linear(x.shape[-1], draw.choice([x.shape[-1], 9, 16]), draw.random() < 0.5)
    return layer.requires_grad_(draw.random() < 0.8)


def row_norm(draw, x):
    kind = draw.choice([nn.LayerNorm, nn.RMSNorm])
    return kind(x.shape[-draw.choice([1, 1, 2]) :], eps=0.1)


def activation(draw, x):
    return draw.choice(ACTIVATIONS)


def view(draw, x):
    order, axis = [0, *draw.sample([1, 2, 3], 3)], draw.choice([1, 2, 3])
    half = (x.shape[axis] + 1) // 2
    return draw.choice(
        [
            lambda x: x.permute(order),
            lambda x: x.permute(order).reshape(x.shape),
            lambda x: x.narrow(axis, x.shape[axis] - half, half),
            lambda x: x[:, :, ::2],
            lambda x: x[:, :, :1],
            lambda x: torch.cat([-x.narrow(axis, half, x.shape[axis] - half), x], axis),
            lambda x: F.pad(x, (1, 2)),
            lambda x: x.roll(1, axis),
        ]
    )


def arithmetic(draw, x):
    axes = draw.sample([0, 1, 2, 3], draw.choice([1, 1, 2, 3]))
    return draw.choice(
        [
            lambda x: x * x.mean(axes, keepdim=True).sigmoid(),
            lambda x: x * (x.square().mean(axes, keepdim=True) + 0.5).rsqrt(),
            lambda x: x - 0.5 * x.mean(axes, keepdim=True).detach(),
            lambda x: x + x.softmax(axes[0]),
            lambda x: x.log_softmax(axes[0]) / 3 + x,
            lambda x: torch.where(x > 0.3, x.clamp(max=2), 1 - x.pow(2).neg().exp()),
            lambda x: x.masked_fill(x[..., :1] < -0.2, 0.5),
        ]
    )


def attention(draw, x):
    causal = draw.random() < 0.5
    return draw.choice(
        [
            lambda x: F.scaled_dot_product_attention(x, x.tanh(), x, is_causal=causal),
            lambda x: (x @ x.mT / 8).softmax(-1) @ x,
        ]
    )


IMAGE_STEPS = [convolution, channel_norm, activation]
STEPS = [*IMAGE_STEPS, pool, linear, linear, row_norm, view, view, *[arithmetic] * 3, attention]
JOINS = [torch.add, torch.add, torch.sub, lambda a, b: a * b.sigmoid()]


class Network(nn.Module):
    def __init__(self, draw, x):
        super().__init__()
        self.layers, self.steps = nn.ModuleList([nn.Conv2d(x.shape[1], 16, 1)]), []
        values, plan = [self.layers[0](x)], []
        while len(plan) < 14:
            plan += IMAGE_STEPS if draw.random() < 0.25 else [draw.choice(STEPS)]
        for make in plan:
            shape = values[-1].shape
            fitting = [i for i, y in enumerate(values[:-1]) if y.shape == shape]
            if fitting and draw.random() < 0.35:
                self._add(values, draw.choice(JOINS), draw.choice(fitting))
            self._add(values, make(draw, values[-1]))
        self.read = [len(values) - 1, *draw.sample(range(len(values)), draw.choice([0, 1, 2]))]
        self.heads = nn.ModuleList(nn.Linear(values[i][0].numel(), 5) for i in self.read)

    def _add(self, values, function, *others):
        values.append(function(values[-1], *(values[i] for i in others)))
        if isinstance(function, nn.Module):
            self.layers.append(function)
            function = len(self.layers) - 1
        self.steps.append((function, others))

    def forward(self, x, labels):
        values = [self.layers[0](x)]
        for function, others in self.steps:
            function = self.layers[function] if isinstance(function, int) else function
            values.append(function(values[-1], *(values[i] for i in others)))
        pairs = zip(self.heads, self.read, strict=True)
        losses = [F.cross_entropy(head(values[i].flatten(1)), labels) for head, i in pairs]
        return poptorch.identity_loss(sum(losses), "sum")


@pytest.mark.parametrize("seed", range(int(os.environ.get("TREMULA_TEST_PROGRAMS", 20))))
def test_a_random_network_trains_as_in_eager_pytorch(seed):
    draw = random.Random(seed)
    accumulation, batch = draw.choice([1, 1, 2, 3]), draw.choice([1, 2, 3])
    x = torch.randn(accumulation * batch, 3, draw.choice([6, 9, 12]), draw.choice([7, 8, 17]))
    model, labels = Network(draw, x[:batch]), torch.randint(5, x.shape[:1])
    check_training(model, [x, labels], [], accumulation, error=2e-3, each_alone=False)
