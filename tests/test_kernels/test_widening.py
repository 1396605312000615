import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch
from tests.test_kernels.support import assert_within, bound, scrambled


class Layer(nn.Module):
    """Its weights' gradients are those of one operator, as its result's gradient is given."""

    def __init__(self, function, tensors):
        super().__init__()
        self.function, self.tensors = function, nn.ParameterList(tensors)

    def forward(self, slopes):
        y = self.function(*(x.to(slopes.dtype) for x in self.tensors))
        return y, poptorch.identity_loss((y * slopes).float(), "sum")


@pytest.mark.parametrize("seed", range(6))
def test_products_and_convolutions_round_only_their_results(seed, monkeypatch):
    monkeypatch.setattr("tremula.kernels.widening._has_bfloat16", lambda: False)
    draw = random.Random(seed)
    m, n, k = (draw.choice([2, 7, 33, 70]) for _ in range(3))
    function, shapes = [
        (torch.mm, [(m, k), (k, n)]),
        (torch.bmm, [(3, m, k), (3, k, n)]),
        (F.conv2d, [(2, k, 9, 6), (n, k, 3, 3), (n,)]),
    ][seed % 3]
    tensors = [scrambled(draw, torch.randn(shape).bfloat16().float()) for shape in shapes]
    if seed > 3:
        tensors[0][0, 0] = float("inf")
    wide = [x.double().requires_grad_() for x in tensors]
    exact = function(*wide)
    slopes = torch.randn(exact.shape).bfloat16()
    exact.backward(slopes.double())
    model, rate = Layer(function, [x.clone() for x in tensors]), 2.0**20
    trainer = poptorch.trainingModel(model, optimizer=poptorch.optim.SGD(model.parameters(), rate))
    error = bound("widened bfloat16")
    assert_within(trainer(slopes)[0], exact.detach(), error)
    assert trainer.summary().kernels["widened bfloat16"] >= 2
    pairs = list(zip(wide, model.tensors, strict=True))
    for old, new in pairs[seed > 3 :]:
        assert_within((old.detach() - new.detach()) / rate, old.grad, error)
