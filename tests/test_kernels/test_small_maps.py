import random

import pytest
import torch
from torch import nn

import poptorch
from tests.test_kernels.support import bound, check_training


class Convolutions(nn.Module):
    """Of many small maps, each with a geometry of its own."""

    def __init__(self, draw):
        super().__init__()
        self.layers, self.maps = nn.ModuleList(), nn.ParameterList()
        while len(self.layers) < 25:
            axes, groups = draw.choice([1, 2, 3]), draw.choice([1, 1, 2])
            size, taps, stride, padding, dilation = (
                [draw.choice(each) for _ in range(axes)]
                for each in ([1, 1, 2, 3], [1, 2, 3, 3, 5], [1, 2, 3], [0, 1, 1, 2], [1, 1, 1, 2])
            )
            geometry = zip(size, taps, padding, dilation, strict=True)
            if all(n + 2 * p > d * (k - 1) for n, k, p, d in geometry):
                kind = getattr(nn, f"Conv{axes}d")
                self.layers.append(kind(4, 2, taps, stride, padding, dilation, groups))
                self.maps.append(torch.randn(3, 4, *size))

    def forward(self, scale):
        pairs = zip(self.layers, self.maps, strict=True)
        total = sum(layer(x * scale).square().sum() for layer, x in pairs)
        return poptorch.identity_loss(total, "sum")


@pytest.mark.parametrize("seed", range(4))
def test_any_geometry(seed):
    model, row = Convolutions(random.Random(seed)), "small-map convolution"
    check_training(model, [torch.rand(1 + seed % 2) + 1], [row], 1 + seed % 2, error=bound(row))
