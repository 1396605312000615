import random

import pytest
import torch

from tremula.transforms.convolution import convolve


@pytest.mark.parametrize("seed", range(10))
def test_equals_pytorch_on_small_maps(seed):
    draw = random.Random(seed)
    for _ in range(40):
        axes, groups = draw.choice([1, 2, 3]), draw.choice([1, 1, 2])
        size, taps, stride, padding, dilation = (
            [draw.choice(choices) for _ in range(axes)]
            for choices in ([1, 1, 2, 3], [1, 2, 3, 3, 5], [1, 2, 3], [0, 1, 1, 2], [1, 1, 1, 2])
        )
        geometry = zip(size, taps, padding, dilation, strict=True)
        if any(n + 2 * p < d * (k - 1) + 1 for n, k, p, d in geometry):
            continue
        shapes = ((3, 4, *size), (2, 4 // groups, *taps), (2,))
        operands = [torch.randn(shape, dtype=torch.double, requires_grad=True) for shape in shapes]
        settings = (stride, padding, dilation, False, [0] * axes, groups)
        results = [f(*operands, *settings) for f in (convolve, torch.convolution)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.square().sum(), operands) for y in results)
        )
