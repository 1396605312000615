import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.test_engine.models import Classifier
from tests.test_kernels.support import assert_within, bound, check_training, scrambled
from tremula.kernels import convolutions as kernels


def drawn(draw, winograd):
    def pair(*choices):
        return [draw.choice(choices) for _ in range(2)]

    while True:
        size, padding, dilation = pair(1, 3, 4, 7, 9, 18, 37), pair(0, 1, 1, 3), pair(1, 1, 1, 2, 3)
        taps, stride = ([3, 3], [1, 1]) if winograd else (pair(1, 2, 3, 7), pair(1, 2, 2, 3))
        axes = zip(size, padding, dilation, taps, strict=True)
        groups, (channels, filters) = draw.choice([1, 1, 3]), pair(1, 3, 8, 17, 64, 70, 700)
        if all(n + 2 * p > d * (k - 1) for n, p, d, k in axes) and channels * filters < 20_000:
            x = torch.randn(draw.choice([0, 1, 2, 2, 5]), groups * channels, *size)
            weight = torch.randn(groups * filters, channels, *taps)
            return x, weight, (stride, padding, dilation, groups)


@pytest.mark.parametrize("row", ["convolution", "Winograd convolution"])
@pytest.mark.parametrize("seed", range(3))
def test_any_geometry(row, seed, threads):
    draw, winograd = random.Random(seed + 10 * threads), row != "convolution"
    for _ in range(25):
        x, weight, settings = drawn(draw, winograd)
        if spoilt := x.numel() and draw.random() < 0.15:
            draw.choice([x, weight])[0, 0, -1, 0] = draw.choice([float("nan"), float("inf")])
        bias = draw.choice([None, torch.randn(len(weight))])
        wide = [t.double().requires_grad_() for t in (x, weight)]
        exact = F.conv2d(*wide, None if bias is None else bias.double(), *settings)
        dy = torch.randn(exact.shape)
        exact = [exact.detach(), *torch.autograd.grad(exact, wide, dy.double())]
        x, weight, dy = (scrambled(draw, t) for t in (x, weight, dy))
        found = [
            kernels.convolution(x, weight, bias, *settings, winograd),
            kernels.convolution_input_gradient(dy, weight, None, x.shape, *settings, winograd),
            kernels.convolution_weight_gradient(x, dy, weight.shape, *settings, winograd),
        ]
        for name, pair in zip(("y", "dx", "dw"), zip(found, exact, strict=True), strict=True):
            # NaN may spread to the rest of a patch, and Winograd's zeros are sums that cancel.
            if not pair[1].isfinite().all() if spoilt else pair[1].any() or not winograd:
                assert_within(*pair, bound(row), f"{name} of {x.shape} {weight.shape} {settings}")


def test_many_blocks_of_winograd(threads):
    x, weight = torch.randn(3, 530, 28, 29), torch.randn(150, 530, 3, 3)
    exact = F.conv2d(x.double(), weight.double(), padding=1)
    settings, dy = ([1, 1], [1, 1], [1, 1], 1, True), torch.randn(exact.shape)
    error = bound("Winograd convolution")
    assert_within(kernels.convolution(x, weight, None, *settings), exact, error)
    exact = nn.grad.conv2d_weight(x.double(), weight.shape, dy.double(), padding=1)
    assert_within(kernels.convolution_weight_gradient(x, dy, weight.shape, *settings), exact, error)


@pytest.mark.parametrize(("backend", "accumulation"), [("direct", 1), ("inductor", 2)])
def test_training(backend, accumulation):
    model = Classifier(
        *(nn.Conv2d(3, 40, 5, 2, 2), nn.Tanh(), nn.Conv2d(40, 48, 3, padding=1, bias=False)),
        *(nn.Conv2d(48, 32, 1), nn.ConvTranspose2d(32, 32, 3, 2, 1, 1, groups=2), nn.Tanh()),
        *(nn.ConvTranspose2d(32, 33, 3), nn.Flatten(2), nn.Conv1d(33, 4, 4, 3)),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten()),
        shape=(3, 23, 24),
    )
    rows = ["convolution", "Winograd convolution", "pointwise convolution"]
    check_training(model, model.data(8), rows, accumulation, backend)
