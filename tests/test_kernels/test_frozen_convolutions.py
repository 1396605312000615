"""Convolutions with packed weights, and the residual and clamp that they take in."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch
from tests.test_kernels.support import assert_within, bound, scrambled
from tremula.kernels.frozen_convolutions import frozen_convolution, pack_convolution

ROWS = {
    "windows": "frozen convolution",
    "depthwise": "frozen convolution",
    "winograd": "frozen Winograd convolution",
}


@pytest.mark.parametrize("method", ROWS)
def test_odd_shapes(method, threads):
    for seed in range(60):
        draw = random.Random(seed)
        torch.manual_seed(seed)

        def pair(*options, draw=draw):
            return [draw.choice(options) for _ in range(2)]

        channels, filters = pair(1, 3, 16, 21, 70, 200)
        taps, stride = (
            ([3, 3], [1, 1]) if method == "winograd" else (pair(1, 2, 3, 5), pair(1, 2, 3))
        )
        groups = channels if method == "depthwise" else 1
        settings = stride, pair(0, 1, 2, 4), pair(1, 1, 2)
        x = torch.randn(draw.choice([1, 3]), channels, *pair(9, 10, 23))
        weight = torch.randn(
            groups if method == "depthwise" else filters, channels // groups, *taps
        )
        bias = torch.randn(len(weight))
        if seed % 5 == 4:
            x[0, 0, 0, 0] = float("nan")
        exact = F.conv2d(x.double(), weight.double(), bias.double(), *settings, groups)
        addend = draw.choice([None, scrambled(draw, torch.randn(exact.shape))])
        exact = exact if addend is None else exact + addend
        low, high = draw.choice(
            [(None, None), (0.0, None), (-1.0, 0.7 * exact.nan_to_num().max().item())]
        )
        exact = exact if low is None else exact.clamp(low, high)
        packed = pack_convolution(scrambled(draw, weight), method)
        operands = scrambled(draw, x), packed, scrambled(draw, bias), addend
        found = frozen_convolution(*operands, method, low, high, groups, weight.shape, *settings)
        assert_within(found, exact, bound(ROWS[method]), f"case {seed}")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(3, 64, 3, 2, 1), nn.ReLU6(), nn.Conv2d(64, 64, 3, 1, 1, groups=64)
        )
        self.second = nn.Sequential(nn.Conv2d(64, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64))
        nn.init.normal_(self.second[1].running_mean)

    def forward(self, x):
        x = self.first(x).clamp(max=0.5)
        return (self.second(x) + x).relu()


@pytest.mark.parametrize("poisoned", [False, True])
def test_a_model_with_a_norm_a_residual_and_clamps(poisoned):
    model, x = Residual().eval(), 5 * torch.randn(2, 3, 32, 32)
    if poisoned:
        x[0, 0, 0, 0] = float("nan")
    wrapper = poptorch.inferenceModel(model)
    assert_within(wrapper(x), copy.deepcopy(model).double()(x.double()).detach(), 1e-5)
    rows = wrapper.summary().kernels
    assert (rows["frozen convolution"], rows["frozen Winograd convolution"]) == (2, 1)
