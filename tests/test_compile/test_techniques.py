"""Things that loss functions do, all of which compile. ``net.gain`` changes with each step."""

import collections
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tremula
from tests.test_compile.plain import Net, batch, both_ways, sgd


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, gain):
        ctx.save_for_backward(x, weight)
        ctx.gain = gain
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return -ctx.gain * (gradient @ weight), gradient.T @ x, None


def own_backward(net, x, y):
    return F.mse_loss(Reversal.apply(net.body(x), net.head.weight, net.gain), y)


def gradient_penalty(net, x, y):
    loss = net(x.requires_grad_(), y)
    return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


def inner_step(net, x, y):
    names = ["body.weight", "head.bias"]
    weights = list(map(net.get_parameter, names))
    gradients = torch.autograd.grad(net(x, y), weights, create_graph=True)
    moved = {name: w - 0.1 * g for name, w, g in zip(names, weights, gradients, strict=True)}
    return torch.func.functional_call(net, moved, (x, y))


def moving_teacher(net, x, y):
    for slow, fast in zip(net.teacher.parameters(), net.body.parameters(), strict=True):
        slow.data.mul_(0.9).add_(fast.data, alpha=0.1 / net.gain)
    return net(x, y) + F.mse_loss(net.body(x), net.teacher(x))


def hook_on_an_activation(net, x, y):
    hidden = net.body(x)
    hidden.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01) * net.gain)
    return F.mse_loss(net.head(hidden), y)


def passing_hook(net, x, y):
    features = []
    with net.body.register_forward_hook(lambda _, __, out: features.append(out)):
        return net(x, y) + features[0].square().mean()


def statistics(net, x, y):
    net.totals["calls"] += 1
    net.totals["loss"] += net(x, y).detach()
    return net(x, y) / net.totals["calls"]


def checkpointed(net, x, y):
    return F.mse_loss(net.head(checkpoint(net.body, x, use_reentrant=False)), y)


TECHNIQUES = {
    **{f.__name__: f for f in (own_backward, gradient_penalty, inner_step, moving_teacher)},
    **{f.__name__: f for f in (hook_on_an_activation, passing_hook, statistics, checkpointed)},
    "penalty": lambda net, x, y: net(x, y) + sum(w.square().sum() for w in net.parameters()),
    "spectral norm": lambda net, x, y: net(net.spectral(x), y),
    "recurrent": lambda net, x, y: net(net.recurrent(x[:, None])[0][:, 0], y),
    "distribution": lambda net, x, y: net(x, y) - net.prior.log_prob(net.body(x)).mean(),
    "environment": lambda net, x, y: net(x, y) * float(os.getenv("GAIN")),
    "numpy": lambda net, x, y: net(x, y) * np.exp(-net.gain),
    "length": lambda net, x, y: net(x[: int(net.gain)], y[: int(net.gain)]),
    "vmap": lambda net, x, y: torch.vmap(net)(x, y).mean(),
    "nested": lambda net, x, y: net(x, y) + net.compiled(x).sum(),
}


@pytest.mark.parametrize("name", TECHNIQUES)
def test_a_technique(name, monkeypatch):
    def script(compile):
        net, losses = Net(), []
        net.teacher = nn.Linear(3, 4).requires_grad_(False)
        net.spectral, net.recurrent = nn.utils.spectral_norm(nn.Linear(3, 3)), nn.LSTM(3, 3)
        net.prior = torch.distributions.Normal(torch.zeros(4), torch.ones(4))
        net.totals, net.compiled = collections.defaultdict(int), tremula.compile(net.body)
        step = compile(lambda x, y: TECHNIQUES[name](net, x, y), sgd(net), 2)
        for number in range(3):
            net.gain = 1.0 + number
            monkeypatch.setenv("GAIN", str(net.gain) if name == "environment" else "")
            losses.append(step(*batch(number, rows=8)))
        return losses, net.state_dict(), dict(net.totals)

    both_ways(script)
