"""The oracle: the loop that ``tremula.compile`` promises to equal."""

import functools
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import tremula

TOLERANCES = {"rtol": 2e-4, "atol": 2e-5}


def plain(loss_fn, optimizer, accumulation=1, clip_norm=None, **_):
    def backward(args, kwargs):
        def part(x, index):
            splits = isinstance(x, torch.Tensor) and x.dim() and count > 1
            return x.tensor_split(count)[index] if splits else x

        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        count, losses = min([accumulation, *(len(x) for x in tensors if x.dim())]), []
        optimizer.zero_grad()
        for index in range(count):
            named = {name: part(x, index) for name, x in kwargs.items()}
            loss = loss_fn(*(part(x, index) for x in args), **named)
            (loss / count).backward()
            losses.append(loss.detach())
        if clip_norm:
            weights = [x for group in optimizer.param_groups for x in group["params"]]
            step.grad_norm = nn.utils.clip_grad_norm_(weights, clip_norm)
        return torch.stack(losses).mean()

    def step(*args, **kwargs):
        if isinstance(optimizer, torch.optim.LBFGS):
            loss = optimizer.step(lambda: backward(args, kwargs))
        else:
            loss = backward(args, kwargs)
            optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


strict = functools.partial(tremula.compile, strict=True)


def both_ways(script, compile=strict, **tolerances):
    """``script(compile)`` returns the same with Tremula as with the plain loop."""
    results = []
    for make_step in (compile, plain):
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        results.append(script(make_step))
    torch.testing.assert_close(*results, **TOLERANCES | tolerances)


class Net(nn.Module):
    def __init__(self, loss=lambda net, out, y: F.mse_loss(out, y)):
        super().__init__()
        self.body, self.head, self.loss = nn.Linear(3, 4), nn.Linear(4, 2), loss

    def forward(self, x, y):
        return self.loss(self, self.head(self.body(x).tanh()), y)


def batch(number=0, rows=4):
    generator = torch.Generator().manual_seed(number)
    return torch.randn(rows, 3, generator=generator), torch.randn(rows, 2, generator=generator)


def sgd(model, **settings):
    return torch.optim.SGD(model.parameters(), lr=0.1, **settings)


def everything(model, optimizer):
    state = optimizer.state_dict()["state"]
    return model.state_dict(), {index: own for index, own in state.items() if own}
