"""Convolutions and products with packed weights, what they take in, and networks of them."""

import copy
import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch
from tests.test_engine.models import Classifier
from tests.test_engine.test_calls import Worth, set_worth
from tests.test_kernels.support import assert_within, bound, check_training, scrambled
from tremula.kernels import frozen_layers
from tremula.kernels.chains.operators import Activation, Kind
from tremula.kernels.convolutions import Geometry
from tremula.kernels.frozen_layers import STORED_POINTS, Method, frozen_convolution
from tremula.kernels.packed_products import pack, packed_product


def any_activation(draw, exact):
    high = 0.7 * exact.nan_to_num().abs().max().item()
    return draw.choice(
        [
            (Activation(), exact),
            (Activation(), exact),
            (Activation(Kind.RELU), exact.relu()),
            (Activation(Kind.CLAMP, -1.0, high), exact.clamp(-1, high)),
            (Activation(Kind.CLAMP, -math.inf, high), exact.clamp(max=high)),
            (Activation(Kind.LEAKY, 0.2), F.leaky_relu(exact, 0.2)),
            (Activation(Kind.SILU), F.silu(exact)),
            (Activation(Kind.HARDSWISH), F.hardswish(exact)),
            (Activation(Kind.GELU), F.gelu(exact)),
            (Activation(Kind.GELU_TANH), F.gelu(exact, approximate="tanh")),
        ]
    )


@pytest.mark.parametrize(
    "method", [Method.WINDOWS, Method.DEPTHWISE, *STORED_POINTS], ids=lambda method: method.name
)
def test_odd_shapes(method, threads):
    for seed in range(60):
        draw = random.Random(seed)
        torch.manual_seed(seed)

        def pair(*options, draw=draw):
            return [draw.choice(options) for _ in range(2)]

        (channels, filters), sizes = pair(1, 3, 16, 21, 70, 200), pair(9, 10, 23)
        taps, stride = pair(1, 2, 3, 5), pair(1, 2, 3)
        padding, dilation = pair(0, 1, 2, 4), pair(1, 1, 2)
        if method == Method.STRIDED_PATCHES:
            taps, stride, dilation = [3, 3], [2, 2], [1, 1]
        elif method in STORED_POINTS:
            taps, stride = [3, 3], [1, 1]
        elif seed % 2:  # The commonest layers have kernels of their own.
            taps = [3, 3] if method == Method.DEPTHWISE else [1, 1]
            stride, dilation, sizes = pair(1, 1, 2), [1, 1], pair(1, 2, 3, 4, 9, 23)
            padding = [draw.choice([0, taps[0] // 2]) if size > 2 else 1 for size in sizes]
        if seed % 20 > 17:
            channels, filters = 700, min(filters, 21)
        groups = channels if method == Method.DEPTHWISE else 1
        x = torch.randn(draw.choice([1, 3]), channels, *sizes)
        weight = torch.randn(
            groups if method == Method.DEPTHWISE else filters, channels // groups, *taps
        )
        bias, settings = torch.randn(len(weight)), (stride, padding, dilation, groups)
        if seed % 5 == 4:
            x[0, 0, 0, 0] = math.nan
        exact = F.conv2d(x.double(), weight.double(), bias.double(), *settings)
        addend = draw.choice([None, scrambled(draw, torch.randn(exact.shape))])
        activation, exact = any_activation(draw, exact if addend is None else exact + addend)
        x = draw.choice([x, scrambled(draw, x)])
        operands = x, scrambled(draw, weight), scrambled(draw, bias), addend
        g = Geometry(x.shape, weight.shape, *settings)
        row = "frozen Winograd convolution" if method in STORED_POINTS else "frozen convolution"
        found = frozen_convolution(g, method, activation, *operands)
        assert_within(found, exact, bound(row), f"case {seed}")


def test_packed_products_of_any_size(threads):
    for seed in range(100):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        sizes = [1, 2, 5, 6, 7, 16, 17, 33, 64, 100, 257, 800]
        rows, columns, depth = (draw.choice(sizes) for _ in range(3))
        shape = draw.choice([[], [columns], [columns], [rows, 1], [rows, columns]])
        shapes = [rows, depth], [depth, columns], shape
        left, right, addend = (scrambled(draw, torch.randn(shape)) for shape in shapes)
        addend = addend if seed % 3 else None
        if seed % 5 == 4:
            left[0, -1] = math.nan
        exact = left.double() @ right.double() + (0 if addend is None else addend)
        activation, exact = any_activation(draw, exact)
        found = packed_product(left, pack(right), columns, addend, *activation)
        assert_within(found, exact, bound("packed product"), f"case {seed}")


def check(model, x, row, backend="direct"):
    """Returns the rows that ran."""
    options = poptorch.Options()
    options.Tremula.backend(backend)
    wrapper = poptorch.inferenceModel(model.eval(), options)
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(x.double())
    for pair in zip(wrapper(x), exact, strict=True):
        assert_within(*pair, bound(row))
    return wrapper.summary().kernels


class Linears(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.last = nn.Linear(9, 70), nn.Linear(70, 9), nn.Linear(9, 9)

    def forward(self, x):
        y = self.down(F.gelu(self.up(x))) + x
        rows, multiply = y.flatten(0, 1), partial(torch.addmm, mat2=self.last.weight)
        by_row, scaled = multiply(rows[:, :1], rows), multiply(rows, rows, beta=2)
        return y, by_row.relu(), scaled, multiply(rows, rows) + rows


@pytest.mark.parametrize("rows", [1, 250])
def test_linear_layers_take_their_activations(rows):
    torch.manual_seed(0)
    assert check(Linears(), torch.randn(2, rows, 9), "packed product")["packed product"] == 4


def test_training_on_many_rows_keeps_no_packed_copies(monkeypatch):
    """Repeated layers have routines of their own, whose outputs do not show that they train."""
    set_worth(monkeypatch, Worth(2, 2))
    frozen = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()).requires_grad_(False) for _ in range(6)]
    model = Classifier(nn.Linear(6, 8), *frozen, nn.Linear(8, 4))
    assert "packed product" not in check_training(model, model.data(400), ["product"]).kernels


class Blocks(nn.Module):
    """Random layers. A sum, or the caller, may also read any of their results."""

    def __init__(self, draw, x):
        super().__init__()
        self.layers, self.addends, maps = nn.ModuleList(), [], [x]
        while len(maps) < 9:
            width, stride = maps[-1].shape[1], draw.choice([1, 1, 1, 2])
            taps, gap = draw.choice([3, 3, 5]), draw.choice([1, 1, 2])
            filters = draw.choice([5, 24])
            layer = draw.choice(
                [
                    nn.Conv2d(width, filters, 1, stride, draw.choice([0, 0, 2])),
                    nn.Conv2d(width, filters, taps, stride, taps // 2 * gap, gap),
                    nn.Conv2d(width, width, taps, stride, taps // 2 * gap, gap, groups=width),
                    nn.MaxPool2d(3, stride, 1, ceil_mode=draw.random() < 0.5),
                ]
            )
            self.layers.append(layer)
            y = layer(maps[-1])
            alike = [at for at, other in enumerate(maps) if other.shape == y.shape]
            self.addends.append(draw.choice([None, None, *alike[-2:]]))
            maps.append(y)
        self.activations = draw.choices([F.relu6, F.silu, torch.clone, torch.clone], k=len(maps))
        self.mean = draw.choice([None, None, "kept", "dropped"])
        self.returned = sorted({-1, draw.choice([-1, 3, 6])})

    def forward(self, x):
        maps = [x]
        for layer, at, activate in zip(self.layers, self.addends, self.activations, strict=False):
            y = layer(maps[-1])
            if isinstance(layer, nn.Conv2d):
                y = activate(y if at is None else y + maps[at])
            maps.append(y)
        maps[-1] = maps[-1].mean((2, 3), self.mean == "kept") if self.mean else maps[-1]
        return [maps[at] for at in self.returned]


@pytest.mark.parametrize("seed", range(8))
def test_random_networks(seed, threads, monkeypatch):
    draw = random.Random(2 * seed + threads // 2)
    torch.manual_seed(seed)
    monkeypatch.setattr(frozen_layers, "_SMALLEST_BANDED_MAP", draw.choice([0, 0, 4000]))
    monkeypatch.setattr(frozen_layers, "_SMALLEST_SUM_IN_PLACE", 0)
    frozen_layers._plan.cache_clear()
    x = torch.randn(draw.choice([1, 4, 7]), draw.choice([3, 17]), draw.choice([12, 61]), 37)
    model = Blocks(draw, x)
    if seed % 4 == 3:
        x[0, 0, 5, 5] = math.nan
    assert check(model, x, "frozen network")["frozen network"] >= 1


class Bottlenecks(nn.Module):
    """The second sum's addend is read again, and the third's is its layer's input too."""

    def __init__(self):
        super().__init__()
        self.wide = nn.ModuleList(nn.Conv2d(n, 70, 1) for n in (8, 8, 8, 70, 8))
        self.narrow = nn.Conv2d(70, 8, 3, padding=1)

    def forward(self, x):
        a = self.wide[0](x)
        b = (self.wide[1](self.narrow(a)) + a).relu()
        c = self.wide[2](x) + b
        d = self.wide[3](c) + c
        return [self.narrow(self.wide[4](self.narrow(b)) + d)]


@pytest.mark.parametrize("smallest_banded", [0, 10**9])
def test_a_sum_replaces_only_an_addend_that_nothing_else_needs(
    smallest_banded, threads, monkeypatch
):
    monkeypatch.setattr(frozen_layers, "_SMALLEST_BANDED_MAP", smallest_banded)
    monkeypatch.setattr(frozen_layers, "_SMALLEST_SUM_IN_PLACE", 0)
    real, answers = frozen_layers._sums_in_place, []
    monkeypatch.setattr(
        frozen_layers, "_sums_in_place", lambda *xs: answers.append(real(*xs)) or answers[-1]
    )
    frozen_layers._plan.cache_clear()
    torch.manual_seed(0)
    check(Bottlenecks(), torch.randn(1, 8, 30, 31), "frozen network")
    assert set(answers) == {True, False}


def test_an_empty_batch_is_left_to_pytorch():
    class Empty(nn.Sequential):
        def forward(self, x):
            return [super().forward(x[:0])]

    model = Empty(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1), nn.Linear(3, 2))
    rows = check(model, torch.randn(2, 3, 5, 5), "frozen network")
    assert not any("frozen" in row for row in rows)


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
