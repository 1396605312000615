"""Chains through the engine: what is matched, and what nearly is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.test_engine.models import Classifier
from tests.test_kernels.support import check_training

NORM, POOL, LAYOUT = "channel norm", "max pooling", "channels last"
POINTWISE, DEPTHWISE = "pointwise chain", "depthwise convolution"


class Formula(nn.Module):
    """``function(x, *layers)``."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def unit(inputs, outputs, taps=1, stride=1, groups=1, activation=nn.Identity):
    convolution = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


def inverted_residual(activation, *middle):
    expand, spatial = unit(6, 20, activation=activation), unit(20, 20, 3, 1, 20, activation)
    return nn.Sequential(expand, spatial, *middle, unit(20, 6))


def excitation():
    return Formula(
        lambda x, mix: mix(F.adaptive_avg_pool2d(x, 1)).sigmoid() * x, nn.Conv2d(20, 20, 1)
    )


def depth_dropped(x, branch):
    kept = (x.detach()[:, :1, :1, :1] > 0).to(x.dtype) * 2
    return branch(x) * kept + x


def bottlenecks():
    def block(shortcut):
        branch = [unit(6, 5, activation=nn.ReLU), unit(5, 5, 3, activation=nn.ReLU), unit(5, 6)]
        return Formula(lambda x, a, b: (a(x).add_(b(x))).relu_(), nn.Sequential(*branch), shortcut)

    stem = [unit(6, 6, 3, activation=nn.ReLU), nn.MaxPool2d(3, 2, 1, ceil_mode=True)]
    return [*stem, block(unit(6, 6)), block(nn.Identity())]


def after_convolution(function, *layers):
    return [nn.Conv2d(6, 6, 3, padding=1), Formula(function, *layers)]


def shuffled(x, groups):
    split = x.view(len(x), groups, -1, *x.shape[2:])
    return split.transpose(1, 2).contiguous().view(x.shape)


def norm():
    return nn.BatchNorm2d(6)


MODELS = {
    "inverted residual": lambda: (
        [Formula(lambda x, f: x + f(x), inverted_residual(nn.ReLU6)), unit(6, 6, 5, 2, 6)],
        {DEPTHWISE: 2},
    ),
    "excitation": lambda: (
        [Formula(depth_dropped, inverted_residual(nn.SiLU, excitation()))],
        {DEPTHWISE: 1, POINTWISE: 1},
    ),
    "bottlenecks": lambda: (bottlenecks(), {POOL: 1, POINTWISE: 5, "joined gradients": 1}),
    "frozen": lambda: ([inverted_residual(nn.Hardswish).eval(), norm().eval()], {DEPTHWISE: 1}),
    "group norm": lambda: (
        after_convolution(lambda x, n: F.gelu(n(x) + x), nn.GroupNorm(2, 6)),
        {NORM: 1},
    ),
    "instance norm": lambda: (
        after_convolution(
            lambda x, a, b: a(x).relu_() * b(x),
            nn.InstanceNorm2d(6, affine=True, track_running_stats=True),
            nn.InstanceNorm2d(6),
        ),
        {NORM: 2},
    ),
    "sequences": lambda: (
        [nn.Flatten(2), nn.Conv1d(6, 6, 4, 2, 3, 2, 6), nn.BatchNorm1d(6), nn.LeakyReLU(0.2)],
        {DEPTHWISE: 1},
    ),
    "depthwise alone": lambda: ([nn.Conv2d(6, 6, 7, padding=3, groups=6)], {DEPTHWISE: 1}),
    "normalised twice over": lambda: (
        after_convolution(lambda x, n: (y := n(x)).relu() + y + n(x).tanh(), norm()),
        {NORM: 2},
    ),
    "sum with itself": lambda: (after_convolution(lambda x, n: (y := n(x)) + y, norm()), {NORM: 1}),
    "weighted sum": lambda: (
        after_convolution(lambda x, n: x.add(n(x), alpha=2).relu(), norm()),
        {NORM: 1},
    ),
    "broadcast sum": lambda: (
        after_convolution(lambda x, n: (n(x) + x[:1]).relu(), norm()),
        {NORM: 1},
    ),
    "trained factor": lambda: (
        after_convolution(lambda x, n: n(x) * x.mean((2, 3), keepdim=True) + x, norm()),
        {NORM: 1},
    ),
    "mean over other axes": lambda: (
        after_convolution(lambda x, n: (y := n(x).relu()) * y.mean((1, 2), keepdim=True), norm()),
        {NORM: 1},
    ),
    "indices in use": lambda: (
        after_convolution(lambda x, n: torch.mul(*F.max_pool2d_with_indices(n(x), 2)), norm()),
        {NORM: 1, POOL: 0},
    ),
    "shuffled": lambda: (
        after_convolution(lambda x, f: shuffled(torch.cat([x[:, :2], f(x)], 1), 2), unit(6, 4)),
        {POINTWISE: 1, LAYOUT: None},
    ),
    "shuffled with channels first": lambda: (
        [Formula(lambda x: shuffled(torch.cat([x[:, 4:], x[:, :4]], 1), 3)), norm()],
        {NORM: 1, LAYOUT: None},
    ),
    "not depthwise": lambda: (
        [unit(6, 12, 3, 1, 6, nn.ReLU), unit(12, 6, 1, 1, 2, nn.ReLU), unit(6, 6, stride=2)],
        {NORM: 3, DEPTHWISE: 0, POINTWISE: 0},
    ),
}


def classifier(layers):
    head = Formula(lambda x: x.flatten(2).sin().mean(2))
    return Classifier(*layers, head, nn.Linear(6, 4), shape=(6, 9, 8))


@pytest.mark.parametrize(
    ("name", "accumulation"),
    [*((name, 2) for name in MODELS), ("inverted residual", 1), ("bottlenecks", 1)],
)
def test_training(name, accumulation):
    torch.manual_seed(0)
    layers, rows = MODELS[name]()
    model = classifier(layers)
    summary = check_training(model, model.data(6), [], accumulation)
    for row, count in rows.items():
        found = summary.kernels.get(row, 0)
        assert found > 1 if count is None else found == count, row


def test_inductor():
    torch.manual_seed(0)
    model = classifier([*bottlenecks(), unit(6, 6, 3, 1, 6, nn.SiLU)])
    check_training(model, model.data(6), [DEPTHWISE, POINTWISE, POOL], 1, "inductor")
