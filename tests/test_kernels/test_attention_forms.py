import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch
from tests.test_kernels.support import assert_within, check_training

KERNEL, PRODUCTS = "attention", "attention from products"
sdpa = F.scaled_dot_product_attention


class Layer(nn.Module):
    """Four heads of five numbers, over seven tokens."""

    def __init__(self, attend):
        super().__init__()
        torch.manual_seed(0)
        self.project, self.out = nn.Linear(6, 60), nn.Linear(20, 3)
        self.bias = nn.Parameter(torch.randn(4, 7, 7))
        self.attend = attend

    def forward(self, x, visible):
        heads = self.project(x).unflatten(-1, (3, 4, 5)).permute(2, 0, 3, 1, 4)
        found = self.attend(*heads, visible[:, None], self.bias)
        found = self.out(found.transpose(1, 2).contiguous().flatten(2))
        return poptorch.identity_loss(found.square(), "mean")


def data():
    torch.manual_seed(1)
    return torch.randn(4, 7, 6), (torch.rand(4, 7, 7) < 0.6) | torch.eye(7, dtype=torch.bool)


def repeated(x, times=2):
    return x[:, : 4 // times, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


def plain(q, k, v, change=lambda scores: scores, then=lambda weights: weights):
    return then(change(q @ k.mT).softmax(-1)) @ v


def blind(mask):
    """The first query sees nothing."""
    return mask & (torch.arange(7) > 0)[:, None]


def stacked(q, k, v, m, b):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scores = torch.baddbmm(b[:1], q, k.mT, alpha=0.4)
    return scores.softmax(2).bmm(v).unflatten(0, (-1, 4))


def masked_apart(q, k, v, m, b):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scores = q.bmm(k.mT).unflatten(0, (-1, 4)) + m.log().to(q.dtype)
    return scores.flatten(0, 1).softmax(-1).bmm(v).unflatten(0, (-1, 4))


def weights_reused(q, k, v, m, b):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + weights[..., :1]


FORMS = {
    "causal": (KERNEL, lambda q, k, v, m, b: sdpa(q, k, v, is_causal=True)),
    "mask": (KERNEL, lambda q, k, v, m, b: sdpa(q * 2, k, v * 3, blind(m), scale=0.2)),
    "flat mask": (KERNEL, lambda q, k, v, m, b: sdpa(q, k, v, m[0, 0])),
    "grouped": (KERNEL, lambda q, k, v, m, b: sdpa(q, k[:, :2], v[:, :2], enable_gqa=True)),
    "repeated": (KERNEL, lambda q, k, v, m, b: sdpa(q, repeated(k), repeated(v), m)),
    "repeated unlike": (KERNEL, lambda q, k, v, m, b: sdpa(q, repeated(k), repeated(v, 4))),
    "cross": (KERNEL, lambda q, k, v, m, b: sdpa(q, k[:, :, :3], v[:, :, :3])),
    "trained bias": (PRODUCTS, lambda q, k, v, m, b: sdpa(q, repeated(k), repeated(v), b)),
    "added": (PRODUCTS, lambda q, k, v, m, b: plain(q, k, v, lambda s: s / 2 + b + b[0, 0])),
    "filled": (
        PRODUCTS,
        lambda q, k, v, m, b: plain(q, k, v, lambda s: s.masked_fill(~m, -math.inf) * 0.5),
    ),
    "filled finitely": (
        PRODUCTS,
        lambda q, k, v, m, b: plain(q, k, v, lambda s: (s + b).where(blind(m), -1e9)),
    ),
    "one key head": (PRODUCTS, lambda q, k, v, m, b: plain(q, k[:, :1], v[:, :1])),
    "stacked": (PRODUCTS, stacked),
    "masked apart": (PRODUCTS, masked_apart),
    "scaled bias": (None, lambda q, k, v, m, b: plain(q, k, v, lambda s: (s + b) * 2)),
    "bias after fill": (
        None,
        lambda q, k, v, m, b: plain(q, k, v, lambda s: s.masked_fill(m, -1.0) + b),
    ),
    "capped": (None, lambda q, k, v, m, b: plain(q, k, v, torch.tanh)),
    "other axis": (None, lambda q, k, v, m, b: (q @ k.mT).softmax(-2) @ v),
    "gated": (None, lambda q, k, v, m, b: plain(q, k, v, then=lambda w: w * (b < 0.5))),
    "weights reused": (None, weights_reused),
}


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("form", FORMS)
def test_training(form, accumulation):
    row, attend = FORMS[form]
    summary = check_training(Layer(attend), data(), [], accumulation)
    assert {KERNEL, PRODUCTS} & set(summary.kernels) == {row} - {None}


def test_under_inductor():
    check_training(Layer(FORMS["repeated"][1]), data(), [KERNEL], 2, "inductor")


class Heads(nn.Module):
    """Its weights are the operands themselves."""

    def __init__(self, attend):
        super().__init__()
        self.heads, self.attend = (
            nn.Parameter(torch.randn(3, 4, 4, 7, 5).bfloat16().float()),
            attend,
        )

    def forward(self, visible, slopes):
        query, key, value = self.heads
        with torch.autocast("cpu", torch.bfloat16):  # It leaves float64 alone.
            found = self.attend(query, key, value.to(slopes.dtype), visible[:, None], None)
        return found, poptorch.identity_loss((found * slopes).float(), "sum")


@pytest.mark.parametrize("form", ["causal", "flat mask", "grouped", "repeated", "cross", "bias"])
def test_bfloat16_rounds_only_operands_and_results(form, monkeypatch):
    monkeypatch.setattr("tremula.kernels.attention_forms._has_matrix_unit", lambda: False)
    forms = FORMS | {"bias": (KERNEL, lambda q, k, v, m, b: sdpa(q, k, v, m.to(v.dtype) * 1.5))}
    model, rate = Heads(forms[form][1]), 2.0**20
    visible, slopes = data()[1], torch.randn(4, 4, 7, 5).bfloat16()
    exact = copy.deepcopy(model).double()
    expected, loss = exact(visible, slopes.double())
    loss.backward()
    trainer = poptorch.trainingModel(model, optimizer=poptorch.optim.SGD(model.parameters(), rate))
    found = trainer(visible, slopes)[0]
    assert found.dtype == torch.bfloat16 and KERNEL in trainer.summary().kernels
    assert_within(found, expected.detach(), 4e-3)
    assert_within((exact.heads - model.heads).detach() / rate, exact.heads.grad, 4e-3)


def with_and_without_kernels(model, inputs, accumulation=2):
    """Eager PyTorch draws other random numbers, so PyTorch's operators in the engine judge."""
    found = []
    for kernels in (False, True):
        own = copy.deepcopy(model)
        options = poptorch.Options().randomSeed(3)
        options.Training.gradientAccumulation(accumulation)
        options.Tremula.backend("direct").kernels(kernels)
        trainer = poptorch.trainingModel(own, options, poptorch.optim.SGD(own.parameters(), 1e3))
        trainer(*inputs)
        pairs = zip(own.parameters(), model.parameters(), strict=True)
        found.append(torch.cat([(new - old).detach().flatten() for new, old in pairs]))
    assert_within(found[1], found[0].double(), 1e-5)
    return trainer.summary().kernels


DROPOUTS = {
    "kernel": lambda q, k, v, m, b: sdpa(q, k, v, blind(m), dropout_p=0.3),
    "causal": lambda q, k, v, m, b: sdpa(q, k, v, dropout_p=0.3, is_causal=True),
    "by hand": lambda q, k, v, m, b: plain(q, k, v, then=lambda w: F.dropout(w, 0.1)),
    "native": lambda q, k, v, m, b: plain(
        q, k, v, then=lambda w: torch.native_dropout(w, 0.4, True)[0]
    ),
}


@pytest.mark.parametrize("form", DROPOUTS)
def test_dropout_draws_the_same_numbers(form):
    assert PRODUCTS in with_and_without_kernels(Layer(DROPOUTS[form]), data())
