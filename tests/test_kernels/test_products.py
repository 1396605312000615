import random

import pytest
import torch
from torch import nn

from tests.test_engine.models import Classifier
from tests.test_kernels.support import assert_within, bound, check_training, scrambled
from tremula.kernels.products import product

SIZES = [0, 1, 2, 5, 6, 7, 16, 17, 33, 64, 100, 257, 800]


@pytest.mark.parametrize("seed", range(4))
def test_any_sizes_and_strides(seed, threads):
    draw = random.Random(seed)
    for _ in range(40):
        rows, columns, depth = (draw.choice(SIZES) for _ in range(3))
        count = draw.choice([[], [], [0], [1], [4]]) if rows * columns * depth < 1e7 else []
        left = scrambled(draw, torch.randn(*count, rows, depth))
        right = scrambled(draw, torch.randn(*count, depth, columns))
        shape = draw.choice([None, [columns], [rows, 1], [rows, columns]])
        addend = shape and scrambled(draw, torch.randn(shape))
        if left.numel() and draw.random() < 0.2:
            left[..., 0, -1] = draw.choice([float("nan"), float("inf")])
        exact = left.double() @ right.double() + (0 if addend is None else addend)
        assert_within(product(left, right, addend), exact, bound("product"))


@pytest.mark.parametrize(("backend", "accumulation"), [("direct", 1), ("inductor", 2)])
def test_training(backend, accumulation):
    model = Classifier(nn.Linear(6, 70), nn.Tanh(), nn.Linear(70, 4))
    check_training(model.eval(), model.data(10), ["product"], accumulation, backend)
