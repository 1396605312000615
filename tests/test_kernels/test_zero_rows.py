import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch
from tests.test_kernels.support import assert_within, bound, check_training
from tremula.kernels import products, zero_rows
from tremula.transforms import ignored


@pytest.fixture(autouse=True)
def done(monkeypatch):
    """Leaves out even one small row, and lists the multiplications of each product."""
    for name in ("_LEAST_WORK", "BYTE", "CALL"):
        monkeypatch.setattr(zero_rows, name, 0)
    counts, multiply = [], products._multiply

    def counted(result, left, right, addend):
        if not left.is_meta:
            counts.append(left.numel() * right.shape[-1])
        multiply(result, left, right, addend)

    monkeypatch.setattr(products, "_multiply", counted)
    return counts


@pytest.mark.parametrize("seed", range(100))
def test_any_rows_of_zeros(seed, threads):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    tokens, width, other = (draw.choice([1, 2, 7, 16, 40, 150]) for _ in range(3))
    gradient = torch.randn(tokens, width + 1)[:, :width]
    gradient[torch.rand(tokens) < draw.choice([0.2, 0.9, 1])] = draw.choice([0.0, -0.0])
    x, weight = torch.randn(tokens, other), torch.randn(width, other)
    for each in (gradient, x, weight):
        if draw.random() < 0.3:
            each[draw.randrange(len(each)), -1] = draw.choice([1.0, float("nan"), float("inf")])
    for left, right in (gradient, weight), (gradient.T, x), (x.T, gradient):
        result = torch.randn(len(left), right.shape[1])
        addend = draw.choice([None, result, torch.randn(right.shape[1])])
        exact = left.double() @ right.double() + (0 if addend is None else addend)
        assert_within(products.multiply_into(result, left, right, addend), exact, bound("product"))


def test_padding_costs_nothing_in_the_backward_pass(done):
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))

        def forward(self, x, mask):
            return poptorch.identity_loss(self.layers(x).sin() * mask, "sum")

    mask = (torch.arange(20) < 5).float()[:, None]
    check_training(Padded(), [torch.randn(20, 8), mask], ["product"])
    assert sorted(count // 64 for count in done) == [5, 5, 6, 20, 20]


class Tail(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 30)
        self.between = between

    def forward(self, x, labels):
        x = self.between(x + self.first(x))
        logits = self.head(x + self.second(x).tanh())
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


BETWEEN = {
    "layer norm": (True, lambda x: F.layer_norm(x, [8])),
    "root mean square": (True, lambda x: x * x.square().mean(-1, keepdim=True).rsqrt()),
    "norm of all tokens": (False, lambda x: F.layer_norm(x, [8, 8])),
    "mean of tokens": (False, lambda x: x - x.mean(1, keepdim=True)),
    "mean as a row": (False, lambda x: x - x.mean(-1)[:, None]),
    "transposed": (False, lambda x: x.mT.contiguous()),
    "two rows as one": (False, lambda x: x.view(-1, 16).log_softmax(1).view(x.shape)),
}


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("between", BETWEEN)
def test_ignored_tokens_cost_nothing_once_tokens_are_apart(
    between, accumulation, done, monkeypatch
):
    monkeypatch.setattr(ignored, "_LEAST_WIDTH", 0)
    monkeypatch.setattr(ignored, "_LEAST_ROWS", 0)
    torch.manual_seed(0)
    apart, function = BETWEEN[between]
    labels = torch.randint(30, [4, 8]).where(torch.arange(8) == 3, -100)
    check_training(Tail(function), [torch.randn(4, 8, 8), labels], ["product"], accumulation)
    # The four live tokens, and one row of zeros.
    assert [count // 64 for count in done[:2]] == [5 if apart else 32, 5]
