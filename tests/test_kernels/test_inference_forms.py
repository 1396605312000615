"""The rows that keep PyTorch's operators, in another form."""

import copy
import random

import pytest
import torch
from torch import nn

import poptorch
from tests.test_kernels.support import assert_within, bound, scrambled
from tremula._torch import onednn
from tremula._torch.tracing import Tracer
from tremula.graph import Key, Spec
from tremula.kernels.choice import Chooser
from tremula.kernels.rows import Stage


class Block(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.width = width = draw.choice([2, 6, 18])
        settings = (draw.choice([1, 2, 5]), draw.choice([1, 2]), 2, 1, 2)
        self.main, self.skip = (nn.Conv2d(width, 6, *settings, bias) for bias in (True, False))
        self.norm = draw.choice([nn.Identity(), nn.BatchNorm2d(6), nn.BatchNorm2d(6, affine=False)])
        self.adds, self.last = draw.random() < 0.6, draw.choice([nn.Identity(), nn.ReLU()])
        for x in self.norm.state_dict().values():
            x += (torch.rand(x.shape) / 2).to(x.dtype)

    def forward(self, x):
        y = self.norm(self.main(x))
        return self.last(y + self.skip(x) if self.adds else y)


@pytest.mark.skipif(not onednn.is_available(), reason="needs PyTorch with oneDNN, on x86")
@pytest.mark.parametrize("seed", range(12))
def test_packed_convolutions(seed):
    draw = random.Random(seed)
    model = Block(draw).eval()
    x = scrambled(draw, torch.randn(draw.choice([1, 3]), model.width, 9, draw.choice([5, 12])))
    if seed % 4 == 3:
        x[0, 0, 0, 0] = float("nan")
    exact = copy.deepcopy(model).double()(x.double()).detach()
    wrapper = poptorch.inferenceModel(model)
    assert_within(wrapper(x), exact, bound("packed convolution"))
    assert "packed convolution" in wrapper.summary().kernels


@pytest.mark.parametrize("seed", range(12))
def test_products_as_inductor_gets_them(seed):
    draw = random.Random(seed)
    m, n, k = (draw.choice([0, 1, 7, 7, 33]) for _ in range(3))
    given = [scrambled(draw, torch.randn(shape)) for shape in ([n], [m, k], [k, n])]
    if seed % 4 == 3:
        given[1][:1, :1] = float("inf")

    def products(bias, left, right):
        return torch.addmm(bias, left, right), (left @ right).t()

    tracer, chooser = Tracer(), Chooser(torch.device("cpu"))
    with tracer.active(gradients=False):
        inputs = [tracer.input(Key("input", i), Spec.of(x)) for i, x in enumerate(given)]
        graph = tracer.finish({Key("output", i): x for i, x in enumerate(products(*inputs))})
    found = chooser.rewrite(graph, Stage.COMPILED).run(lambda key: given[key.name]).values()
    rows = ["separate bias", "transposed product"]
    assert set(chooser.chosen) == set(rows)
    for row, *pair in zip(rows, found, products(*(x.double() for x in given)), strict=True):
        assert_within(*pair, bound(row))
