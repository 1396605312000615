"""Message passing and the softmax over neighbours, against PyTorch's gathers and scatters."""

import math
import random

import pytest
import torch
from torch import nn

import poptorch
from tests.test_kernels.support import assert_within, bound, check_training, scrambled
from tremula.kernels.edge_filters import ACTIVATIONS, FilteredMessages
from tremula.kernels.messages import EdgeSoftmax, Messages


def scatter(rows, index, nodes, how="sum"):
    wide = index.view(-1, *[1] * (rows.dim() - 1)).expand_as(rows)
    zeros = rows.new_zeros(nodes, *rows.shape[1:])
    if how == "sum":
        return zeros.scatter_add_(0, wide, rows)
    return zeros.scatter_reduce_(0, wide, rows, how, include_self=False)


def softmax(scores, index, nodes, peaks=None):
    highest = scatter(scores.detach(), index if peaks is None else peaks, nodes, "amax")
    powers = (scores - highest.index_select(0, index)).exp()
    return powers / (scatter(powers, index, nodes) + 1e-16).index_select(0, index)


def compare(kernel, reference, operands, draw, row):
    ours = [scrambled(draw, x).requires_grad_() for x in operands]
    exact = [x.double().requires_grad_() for x in operands]
    found, expected = kernel(*ours), reference(*exact)
    assert_within(found, expected, bound(row))
    seed = torch.randn_like(found)
    pairs = torch.autograd.grad(found, ours, seed), torch.autograd.grad(expected, exact, seed)
    for gradient, wanted in zip(*pairs, strict=True):
        assert_within(gradient, wanted, 10 * bound(row), "a gradient")


@pytest.mark.parametrize("seed", range(24))
def test_messages(seed, threads):
    draw = random.Random(seed)
    sources, targets, edges = draw.randint(1, 90), draw.randint(1, 90), draw.choice([0, 7, 3000])
    groups, size = draw.choice([1, 3, 21]), [1, 2, 4, 5, 8, 16, 35][seed % 7]
    x, weights = torch.randn(sources, groups, size), torch.randn(edges, groups)
    ends = torch.randint(sources, (edges,)), torch.randint(targets, (edges, 2))[:, 0]
    if seed % 4 == 3 and edges:
        x[ends[0][0], 0, 0] = draw.choice([math.nan, math.inf])
    compare(
        lambda x, w=None: Messages.apply(x, w, *ends, targets),
        lambda x, w=None: scatter(
            x[ends[0]] * (1 if w is None else w[..., None]), ends[1], targets
        ),
        [x, weights][: 1 + (seed % 3 > 0)],
        draw,
        "message passing",
    )


@pytest.mark.parametrize("seed", range(12))
def test_softmax(seed, threads):
    draw = random.Random(seed)
    nodes, edges = draw.randint(1, 60), draw.choice([0, 200, 3000])
    scores, ends = 4 * torch.randn(edges, draw.choice([1, 8, 19])), torch.randint(nodes, (edges,))
    if seed % 4 == 3 and edges:
        scores[0, 0] = draw.choice([math.nan, math.inf])
    compare(
        lambda x: EdgeSoftmax.apply(x, ends, nodes, 1e-16),
        lambda x: softmax(x, ends, nodes),
        [scores],
        draw,
        "softmax over neighbours",
    )


@pytest.mark.parametrize("seed", range(16))
def test_edge_filters(seed, threads):
    draw = random.Random(seed)
    sources, targets, edges = (
        draw.randint(1, 90),
        draw.randint(1, 90),
        draw.choice([0, 7, 900, 900]),
    )
    k, h, d = (draw.choice([1, 5, 16, 67]) for _ in range(3))
    ends = torch.randint(sources, (edges,)), torch.randint(targets, (edges, 2))[:, 0]
    shapes = [(sources, d), (edges, k), (k, h), (h, d), (h,), (d,), (edges,)]
    operands = [torch.randn(shape) for shape in shapes[: draw.randint(4, 7)]]
    if seed % 5 == 4 and edges:
        operands[0][ends[0][0], 0] = math.nan

    def kernel(x, features, first, second, bias=None, last=None, scales=None):
        tensors = features, first, bias, second, last, scales, x
        return FilteredMessages.apply(*ends, targets, seed % 4, -0.5, *tensors)

    def reference(x, features, first, second, bias=0, last=0, scales=None):
        filters = (ACTIVATIONS[seed % 4](features @ first + bias) - 0.5) @ second + last
        filters = filters if scales is None else filters * scales[:, None]
        return scatter(x[ends[0]] * filters, ends[1], targets)

    compare(kernel, reference, operands, draw, "edge filter")


def attending(x, s, t, scores):
    return scatter(softmax(scores, t, len(x)).unsqueeze(-1) * x.index_select(0, s), t, len(x))


def averaging(x, s, t, scores):
    rows = x.index_select(0, s)
    counts = rows.new_zeros(len(x)).scatter_add_(0, t, rows.new_ones(len(t)))
    return scatter(rows, t, len(x)) / counts.clamp(min=1)[:, None, None]


def filtering(x, s, t, scores):
    rows = x.index_select(0, s) * scores[..., None].repeat(1, 1, 4)
    return torch.zeros_like(x).index_add(0, t, rows)


def weighting_features(x, s, t, scores):
    return scatter(x.index_select(0, s) * scores[:, None, :1].repeat(1, 1, 4), t, len(x))


def peaks_of_other_nodes(x, s, t, scores):
    return scatter(softmax(scores, t, len(x), s)[..., None].expand(-1, -1, 4).sin(), t, len(x))


class Network(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.rows, self.scores = layer, nn.Linear(5, 12), nn.Linear(2, 3)

    def forward(self, x, edges, features):
        result = self.layer(self.rows(x).view(-1, 3, 4), *edges, self.scores(features))
        return poptorch.identity_loss((result - 1).square(), "mean")


@pytest.mark.parametrize(
    ("layer", "rows", "backend"),
    [
        (attending, {"message passing", "softmax over neighbours"}, "direct"),
        (averaging, {"message passing"}, "direct"),
        (filtering, {"message passing"}, "direct"),
        (weighting_features, set(), "direct"),
        (peaks_of_other_nodes, set(), "direct"),
        (attending, {"message passing", "softmax over neighbours"}, "inductor"),
    ],
)
def test_layers(layer, rows, backend):
    for count in (1, 3) if backend == "direct" else (2,):
        edges = torch.randint(9, (2 * count, 40))
        inputs = torch.randn(9 * count, 5), edges, torch.randn(40 * count, 2)
        summary = check_training(Network(layer), inputs, rows, count, backend)
        assert rows == {"message passing", "softmax over neighbours"} & summary.kernels.keys()


class Filtered(nn.Module):
    def __init__(self, activation, scaled, bias):
        super().__init__()
        self.rows, self.edges, self.scaled = nn.Linear(5, 12), nn.Linear(2, 3), scaled
        self.first, self.second = nn.Linear(3, 7, bias), nn.Linear(7, 12, bias)
        self.activation = activation

    def forward(self, x, edges, features):
        features = self.edges(features)
        filters = self.second(self.activation(self.first(features)))
        filters = features[:, :1].cos() * filters if self.scaled else filters
        result = scatter(self.rows(x).index_select(0, edges[0]) * filters, edges[1], len(x))
        return poptorch.identity_loss((result - 1).square(), "mean")


@pytest.mark.parametrize(
    ("activation", "scaled", "bias", "row"),
    [
        (lambda x: nn.functional.softplus(x) - 0.7, True, True, "edge filter"),
        (nn.SiLU(), False, False, "edge filter"),
        (nn.Tanh(), True, False, "edge filter"),
        (nn.ReLU(), False, True, "edge filter"),
        (nn.Softplus(beta=2), True, True, "message passing"),
    ],
)
def test_filtered_layers(activation, scaled, bias, row):
    count = 1 + 2 * scaled
    inputs = (
        torch.randn(9 * count, 5),
        torch.randint(9, (2 * count, 40)),
        torch.randn(40 * count, 2),
    )
    summary = check_training(Filtered(activation, scaled, bias), inputs, {row}, count, "direct")
    assert {"edge filter", "message passing"} & summary.kernels.keys() == {row}


class Scored(nn.Module):
    def __init__(self, shape, keep):
        super().__init__()
        self.rows, self.vectors, self.keep = (
            nn.Linear(5, 12),
            nn.Parameter(torch.randn(shape)),
            keep,
        )

    def forward(self, x):
        scores = (self.vectors * self.rows(x).view(-1, 3, 4)).sum(-1, self.keep)
        return poptorch.identity_loss((scores - 1).square(), "mean")


@pytest.mark.parametrize(("shape", "keep", "count"), [((1, 3, 4), False, 1), ((3, 4), True, 3)])
def test_head_scores(shape, keep, count):
    inputs = (torch.randn(9 * count, 5),)
    summary = check_training(Scored(shape, keep), inputs, {"head scores"}, count, "direct")
    assert summary.kernels["head scores"]


def test_a_bad_node_is_an_error_that_costs_no_state():
    model, edges = Network(attending), torch.randint(9, (2, 40))
    before, trainer = model.rows.weight.detach().clone(), poptorch.trainingModel(model)
    edges[1, 5] = 9
    with pytest.raises(poptorch.Error, match="Index 9 is out of range"):
        trainer(torch.randn(9, 5), edges, torch.randn(40, 2))
    assert torch.equal(model.rows.weight, before)
