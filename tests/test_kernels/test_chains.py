"""Chains against PyTorch's operators in float64, without the engine."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.test_kernels.support import assert_within, bound, scrambled
from tremula.kernels.chains import operators
from tremula.kernels.chains.operators import Activation, Axis, Kind
from tremula.kernels.chains.passes import Chain, Layer, Link, Norm, Over, Weights

CHANNELS = [1, 2, 6, 8, 12, 16, 24, 33, 70]
ACTIVATIONS = {
    Activation(): lambda x: x,
    Activation(Kind.RELU): F.relu,
    Activation(Kind.CLAMP, -0.5, 1.0): lambda x: F.hardtanh(x, -0.5, 1.0),
    Activation(Kind.LEAKY, 0.1): lambda x: F.leaky_relu(x, 0.1),
    Activation(Kind.SILU): F.silu,
    Activation(Kind.HARDSWISH): F.hardswish,
    Activation(Kind.GELU): F.gelu,
    Activation(Kind.GELU_TANH): lambda x: F.gelu(x, approximate="tanh"),
}
KINKS = {Kind.RELU: [0], Kind.CLAMP: [-0.5, 1], Kind.LEAKY: [0], Kind.HARDSWISH: [-3, 3]}


class Unfair(Exception):
    """Rounding could change which side of a kink a number lies on."""


def draw_axis(draw, size, layer):
    taps, stride = draw.choice([1, 2, 3, 3, 5, 7]), draw.choice([1, 1, 2, 2, 3])
    dilation = draw.choice([1, 1, 2]) if layer is Layer.DEPTHWISE or size > 2 else 1
    padding = draw.randint(0, taps // 2 if layer is Layer.MAX_POOL else taps)
    room = size + 2 * padding - dilation * (taps - 1) - 1
    return Axis(room // stride + 1, taps, stride, padding, dilation) if room >= 0 else Axis(size)


def draw_link(draw, layer, shape, last):
    """A link, its weights and the shape of one of its images."""
    channels, *sizes = shape
    window, weights = (), Weights()
    if layer in (Layer.DEPTHWISE, Layer.MAX_POOL):
        window = (Axis(), *(draw_axis(draw, size, layer) for size in sizes))[-2:]
        sizes = [axis.outputs for axis in window[-len(sizes) :]]
    if layer is Layer.DEPTHWISE:
        weights = Weights(torch.randn(channels, 1, *[a.taps for a in window[-len(sizes) :]]))
    if layer is Layer.POINTWISE:
        weights = Weights(torch.randn(draw.choice(CHANNELS), channels, *[1] * len(sizes)))
        channels = len(weights.kernel)
    if weights.kernel is not None and draw.random() < 0.5:
        weights = weights._replace(bias=torch.randn(channels))
    if last and layer is not Layer.NONE and draw.random() < 0.4:
        return Link(layer, window), weights, (channels, *sizes)
    over, groups = draw.choice(list(Over)), channels
    if over is Over.IMAGE:
        groups = draw.choice([n for n in range(1, channels + 1) if channels % n == 0])
    if over is Over.NOTHING:
        weights = weights._replace(mean=torch.randn(channels), variance=torch.rand(channels) + 1)
    if draw.random() < 0.8:
        weights = weights._replace(scale=torch.randn(channels), shift=torch.randn(channels))
    link = Link(layer, window, Norm(over, groups, 0.1), draw.choice(list(ACTIVATIONS)))
    return link, weights, (channels, *sizes)


def one_lane(chain, x, gate, factor, residual, weights):
    x, statistics = x if gate is None else x * gate, []
    for link, w in zip(chain.links, weights, strict=True):
        axes = list(zip(*link.window[2 - x.dim() :], strict=True))
        convolve = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}.get(x.dim())
        if link.layer is Layer.POINTWISE:
            x = convolve(x, w.kernel, w.bias)
        elif link.layer is Layer.DEPTHWISE:
            x = convolve(x, w.kernel, w.bias, *axes[2:], groups=x.shape[1])
        elif link.layer is Layer.MAX_POOL:
            pooled, winners = F.max_pool2d(x, *axes[1:], return_indices=True)
            rounded = F.max_pool2d((x + 8).float(), *axes[1:], return_indices=True)[1]
            if len(chain.links) > 1 and not winners.equal(rounded):
                raise Unfair
            x = pooled
        if not link.norm:
            break
        over, groups, eps = link.norm
        mean, variance, along = w.mean, w.variance, (-1, *[1] * (x.dim() - 2))
        if over is Over.NOTHING:
            x = (x - mean.view(along)) / (variance.view(along) + eps).sqrt()
        else:
            turned = x.transpose(0, 1) if over is Over.LANE else x
            rows = turned.reshape(groups if over is Over.LANE else len(x) * groups, -1)
            variance, mean = torch.var_mean(rows, 1, correction=0)
            turned = ((rows - mean[:, None]) / (variance[:, None] + eps).sqrt()).view(turned.shape)
            x = turned.transpose(0, 1) if over is Over.LANE else turned
            statistics += [mean.detach(), variance.detach()]
        x = x if w.scale is None else x * w.scale.view(along) + w.shift.view(along)
        if w is weights[-1]:
            x = x if factor is None else x * factor
            x = x if residual is None else x + residual
        if any(((x - kink).abs() < 1e-5).any() for kink in KINKS.get(link.activation.kind, [])):
            raise Unfair
        x = ACTIVATIONS[link.activation](x)
    return [x, *([x.flatten(2).mean(2).flatten()] if chain.pooled else []), *statistics]


def check(draw, layers, shape, row, poison=None):
    lanes, batch = draw.choice([1, 1, 3]), draw.choice([1, 2, 5])
    x = torch.randn(lanes, batch, *shape)
    if poison:
        x[0, 0].view(-1)[draw.randrange(x[0, 0].numel())] = poison
    ones = [1] * (len(shape) - 1)
    gated = layers[0] is Layer.POINTWISE and draw.random() < 0.4
    gate = torch.randn(lanes, batch, shape[0], *ones) if gated else None
    links, weights = [], []
    for number, layer in enumerate(layers, 1):
        link, link_weights, shape = draw_link(draw, layer, shape, number == len(layers))
        links.append(link)
        weights.append(link_weights)
    has_factor, has_residual, pooled = (link.norm and draw.random() < 0.3 for _ in range(3))
    factor = torch.randn(lanes, batch, draw.choice([1, shape[0]]), *ones) if has_factor else None
    residual = torch.randn(lanes, batch, *shape) if has_residual else None
    chain = Chain(tuple(links), bool(pooled and ones))
    given = [x, gate, factor, residual, *(w for each in weights for w in each)]
    fixed = [factor, *(w for each in weights for w in each[-2:])]
    trained = [t is not None and all(t is not f for f in fixed) for t in given]
    trained = [flag and draw.random() < 0.85 for flag in trained]
    trained[0] |= not any(trained)

    def leaves(prepare):
        pairs = zip(given, trained, strict=True)
        return [t if t is None else prepare(t).requires_grad_(flag) for t, flag in pairs]

    ours, wide = leaves(lambda t: scrambled(draw, t)), leaves(torch.Tensor.double)
    by_link = [Weights(*wide[at : at + 6]) for at in range(4, len(wide), 6)]
    try:
        each = [
            one_lane(chain, *(t if t is None else t[lane] for t in wide[:4]), by_link)
            for lane in range(lanes)
        ]
    except Unfair:
        return 0
    found, exact = chain(*ours), [torch.stack(results) for results in zip(*each, strict=True)]
    for number, (result, expected) in enumerate(zip(found, exact, strict=True)):
        assert_within(result.detach(), expected.detach(), bound(row), f"{number} of {chain}")
    if poison:
        return 1
    seeds = [torch.randn(t.shape) for t in found[: 1 + chain.pooled]]
    torch.autograd.backward(found[: len(seeds)], [scrambled(draw, seed) for seed in seeds])
    torch.autograd.backward(exact[: len(seeds)], [seed.double() for seed in seeds])
    pairs = [(a.grad, b.grad) for a, b, flag in zip(ours, wide, trained, strict=True) if flag]
    # A normalisation makes some gradients cancel, so errors are relative to the largest.
    scale = max(seeds[0].norm().item(), *(expected.abs().max().item() for _, expected in pairs))
    for number, (result, expected) in enumerate(pairs):
        size = expected.abs().max().item()
        error = bound(row) * (size if number == 0 and trained[0] and size > 1 else scale)
        assert (result - expected).abs().max() <= error, f"gradient {number} of {chain}"
    return 1


ROWS = {
    "channel norm": ([[Layer.NONE]], [0, 1, 2, 3]),
    "pointwise chain": ([[Layer.POINTWISE], [Layer.NONE, Layer.POINTWISE]], [1, 2, 3]),
    "depthwise convolution": (
        [[Layer.DEPTHWISE], [Layer.POINTWISE, Layer.DEPTHWISE, Layer.POINTWISE]],
        [1, 2, 2],
    ),
    "max pooling": ([[Layer.MAX_POOL], [Layer.NONE, Layer.MAX_POOL]], [2]),
}


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("poison", [None, float("nan"), float("inf")])
def test_random_chains(row, poison, threads):
    draw, (layers, ranks) = random.Random(threads), ROWS[row]
    torch.manual_seed(threads)
    checked, count = 0, 12 if poison else 70
    for _ in range(count):
        rank = draw.choice(ranks)
        sizes = [draw.choice([1, 2, 3, 7, 8, 15, 30][: 10 - 2 * rank]) for _ in range(rank)]
        checked += check(draw, draw.choice(layers), (draw.choice(CHANNELS), *sizes), row, poison)
    assert checked > count / 2


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("shape", [(1100, 3, 4), (40, 3, 400), (130, 1, 190), (3, 90, 70)])
def test_maps_that_are_cut_into_pieces(row, shape, threads):
    draw = random.Random(threads)
    torch.manual_seed(threads)
    for layers in ROWS[row][0]:
        assert any(check(draw, layers, shape, row) for _ in range(20))


@pytest.mark.parametrize("layer", [Layer.NONE, Layer.POINTWISE, Layer.DEPTHWISE])
def test_a_large_mean_leaves_the_variance_exact(layer, threads):
    torch.manual_seed(0)
    x = torch.randn(1, 4, 10, 40, 40) + 1e4
    kernel = {Layer.POINTWISE: torch.eye(10), Layer.DEPTHWISE: torch.ones(10, 1)}.get(layer)
    link = Link(layer, (Axis(40), Axis(40)), Norm(Over.LANE, 10, 1e-5))
    _, _, variance = Chain((link,))(x, None, None, None, *Weights(kernel))
    assert_within(variance[0], x[0].double().var((0, 2, 3), correction=0), 1e-6)


def test_results_that_bypass_the_cache(threads):
    torch.manual_seed(0)
    x, seed = (torch.randn(1, 2, 32, 190, 190) for _ in range(2))
    ours, wide = x.requires_grad_(), x.detach()[0].double().requires_grad_()
    chain = Chain((Link(norm=Norm(Over.LANE, 32, 1e-5), activation=Activation(Kind.SILU)),))
    found = chain(ours, None, None, None, *Weights())[0][0]
    exact = F.silu(F.batch_norm(wide, None, None, training=True))
    found.backward(seed[0])
    exact.backward(seed[0].double())
    assert_within(found.detach(), exact.detach(), bound("channel norm"))
    assert_within(ours.grad[0], wide.grad, bound("channel norm"))


def test_a_flat_activation_stops_an_infinite_gradient_and_a_live_one_passes_nan():
    x = torch.tensor([-1.0, 1, -2, 2]).view(1, 4, 1).requires_grad_()
    chain = Chain((Link(norm=Norm(Over.LANE, 1, 1e-5), activation=Activation(Kind.RELU)),))
    y = chain(x, None, None, None, *Weights())[0]
    for at, poison, finite in [(0, "inf", True), (1, "inf", False), (1, "nan", False)]:
        seed = torch.ones_like(y).index_fill(1, torch.tensor(at), float(poison))
        (gradient,) = torch.autograd.grad(y, x, seed, retain_graph=True)
        assert gradient.isfinite().tolist() == [[[finite]] * 4]


def test_the_padding_never_wins_a_window():
    x = torch.full((1, 1, 2, 4, 4), -torch.inf, requires_grad=True)
    chain = Chain((Link(Layer.MAX_POOL, (Axis(2, 3, 2, 1),) * 2),))
    (found,) = torch.autograd.grad(chain(x, None, None, None, *Weights())[0].sum(), x)
    assert found.equal(torch.autograd.grad(F.max_pool2d(x[0], 3, 2, 1).sum(), x)[0])


@pytest.mark.parametrize("shape", [(0, 3, 3, 4), (2, 0, 3, 4), (2, 3, 3, 0)])
def test_empty_maps(shape):
    x, none, channels = torch.empty(shape), Activation(), shape[-1]
    table, window = torch.ones(1, 3, channels), (Axis(shape[1]), Axis(3))
    assert not operators.channel_moments(x, 1).any()
    assert operators.activate(x, table, *none, x, False)[0].shape == shape
    assert operators.max_pool(x, table, *none, *window)[0].shape == shape
    gradient, operand = (x, None, None, *none), (x, table, *none, False)
    square, column = torch.ones(channels, channels), torch.ones(channels, 1)
    assert operators.pointwise(x, table, *none, square, None, 1)[0].shape == shape
    assert operators.depthwise(x, table, *none, column, None, 1, *window)[0].shape == shape
    for _, sums, of_weight in (
        operators.pointwise_backward(*gradient, *operand, square, True, True),
        operators.depthwise_backward(*gradient, *operand, column, *window),
    ):
        assert not sums.any()
        assert not of_weight.any()
