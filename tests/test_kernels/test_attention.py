import math
import random

import pytest
import torch

from tests.test_kernels.support import assert_within, bound, scrambled
from tremula.kernels.attention import Attention, Settings
from tremula.ops import random_bits

LENGTHS, DEPTHS = [0, 1, 2, 5, 6, 7, 16, 17, 50, 97, 197, 300], [1, 3, 8, 20, 64, 70]
LOWEST = torch.finfo(torch.float32).min


def by_definition(query, key, value, bias, visible, seeds, settings):
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = query @ key.mT * settings.scale + (0 if bias is None else bias)
    if visible is not None:
        scores = scores.where(visible, settings.fill)
    if settings.causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1) if settings.safe else scores.softmax(-1)
    if seeds is not None:
        draws = torch.stack([random_bits.uniform(seed, scores.shape[1:]) for seed in seeds])
        weights = weights * ((draws < settings.threshold) == settings.keeps_below) * settings.boost
    return weights @ value


def draw_visible(draw, shape):
    rows, columns = torch.arange(shape[-2])[:, None], torch.arange(shape[-1])
    ends = torch.randint(shape[-1] + 1, [*(draw.choice([1, n]) for n in shape[:3]), 1, 1])
    visible = draw.choice(
        [
            columns < ends,
            (columns <= rows) & (columns >= ends),
            ((rows - columns).abs() < 20) & (columns < ends),
            (rows // 40 == columns // 40) & (ends >= 0),
            (rows // 13 % 3 == columns // 90) & (ends >= 0),
            torch.rand([draw.choice([1, n]) for n in shape]) < 0.6,
        ]
    )
    return scrambled(draw, visible) if draw.random() < 0.3 else visible


def compare(tensors, settings, gradient):
    wide = [x.detach().double().requires_grad_() for x in tensors[:4] if x is not None]
    given = [x.requires_grad_() for x in tensors[:4] if x is not None]
    exact = by_definition(*[*wide, None][:4], *tensors[4:], settings)
    found = Attention.apply(*tensors, settings)
    assert_within(found.detach(), exact.detach(), bound("attention"))
    ours = torch.autograd.grad(found, given, gradient)
    theirs = torch.autograd.grad(exact, wide, gradient.double())
    # A query that sees one key has no gradient, but for rounding. So all share one scale.
    ours, theirs = (torch.cat([x.flatten() for x in each]) for each in (ours, theirs))
    assert_within(ours, theirs, bound("attention"), "a gradient")


@pytest.mark.parametrize("seed", range(150))
def test_any_sizes_strides_and_masks(seed, threads):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    lanes, batch, key_heads, group = (draw.choice([1, 1, 2, 3]) for _ in range(4))
    queries, keys = draw.choices(LENGTHS, k=2)
    if queries * keys > 10_000:
        lanes, batch = min(lanes, 2), 1
    depth, value_depth = draw.choices(DEPTHS, k=2)
    shape = lanes, batch, key_heads * group, queries, keys

    def normal(*sizes):
        x = torch.randn(lanes, batch, *sizes)
        return scrambled(draw, x) if draw.random() < 0.5 else x

    tensors = [normal(shape[2], queries, depth)]
    tensors += [normal(key_heads, keys, depth), normal(key_heads, keys, value_depth)]
    bias = draw.choice([None, torch.randn([draw.choice([1, n]) for n in shape])])
    if draw.random() < 0.3:
        hidden = draw.choice([-math.inf, LOWEST])
        bias = torch.where(draw_visible(draw, shape), 0.0 if bias is None else bias, hidden)
    visible = draw.choice([None, draw_visible(draw, shape)])
    seeds = draw.choice([None, torch.randint(2**32, [lanes])])
    settings = Settings(
        scale=depth**-0.5,
        causal=draw.random() < 0.3,
        fill=draw.choice([-math.inf, -math.inf, -1e9, 0.0, -2.0]),
        threshold=draw.choice([0.1, 0.5, 0.9]),
        keeps_below=draw.random() < 0.5,
        boost=1 if seeds is None else 1.25,
    )
    compare([*tensors, bias, visible, seeds], settings, normal(shape[2], queries, value_depth))


@pytest.mark.parametrize("number", [math.nan, math.inf])
@pytest.mark.parametrize("spoilt", range(5))
def test_nan_and_infinity_reach_the_result(spoilt, number):
    torch.manual_seed(0)
    *tensors, gradient = everything = [torch.randn(1, 1, 2, 19, 19) for _ in range(5)]
    everything[spoilt][0, 0, 1, 7, 3] = number
    compare([*tensors, None, None], Settings(0.3), gradient)


def test_a_plain_softmax_gives_nan_for_a_query_that_sees_nothing():
    tensors = [torch.randn(1, 1, 1, 9, 4) for _ in range(3)]
    visible = torch.arange(9).view(1, 1, 1, 9, 1) != 4
    found = Attention.apply(*tensors, None, visible, None, Settings(1, safe=False))
    assert torch.equal(found.isfinite(), visible.expand_as(found))
