"""Where the SDK's meaning silently differs from PyTorch's, one warning names the fix."""

import dataclasses
import logging
import random
from random import gauss

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch
from tests.test_poptorch.support import batch


class Net(nn.Module):
    def __init__(self, loss=lambda net, out, y: F.mse_loss(out, y)):
        super().__init__()
        self.body, self.drop, self.head = nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 2)
        self.loss, self.generator = loss, np.random.default_rng(0)

    def forward(self, x, y):
        return self.loss(self, self.head(self.drop(self.body(x))), y)


def sgd(weights, **settings):
    return torch.optim.SGD(weights.parameters(), lr=0.1, **settings)


@pytest.fixture
def check(caplog):
    """Trains, doing ``between`` after each call, and expects ``warning`` once, or nothing."""

    def run(warning, model=None, make_optimizer=sgd, between=lambda *_: None):
        model = model or Net()
        optimizer = make_optimizer(model)
        trainer = poptorch.trainingModel(model, optimizer=optimizer)
        for _ in range(3):
            trainer(*batch())
            between(model, optimizer, trainer)
        said = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
        assert [warning in text for text in said] == [True] if warning else not said, said

    return run


def with_metric(net, out, y):
    with torch.no_grad():
        metric = F.l1_loss(out, y)
    return (out - y).square().mean(), metric


def beside(loss, function):
    return function(loss), loss


@pytest.mark.parametrize(
    ("loss", "warning"),
    [
        (lambda net, out, y: F.mse_loss(out, y) / 4, "identity_loss"),
        (lambda net, out, y: F.mse_loss(out, y, reduction="none").mean(), "identity_loss"),
        (lambda net, out, y: beside(F.mse_loss(out, y), out.sum().add), "identity_loss"),
        (with_metric, "no_grad"),
        (lambda net, out, y: F.mse_loss(out * np.random.rand(), y), "out * np.random.rand()"),
        (lambda net, out, y: F.mse_loss(out * random.random(), y), "random.random"),
        (lambda net, out, y: F.mse_loss(out * gauss(0, 1), y), "draws from random"),
        (lambda net, out, y: F.mse_loss(out * net.generator.random(), y), "Generator"),
        (lambda net, out, y: F.mse_loss(out * np.random.default_rng(1).random(), y), None),
        (lambda net, out, y: (out, F.mse_loss(out, y, reduction="none").sum().view(1)), None),
        (lambda net, out, y: beside(F.mse_loss(out, y), torch.exp), None),
        (lambda net, out, y: poptorch.identity_loss(F.mse_loss(out, y) / 4, "none") * 4, None),
    ],
)
def test_in_forward(check, loss, warning):
    check(warning, Net(loss))


def hooked(model):
    optimizer = sgd(model)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


@pytest.mark.parametrize(
    ("make", "warning"),
    [
        (lambda model: sgd(model.head), "requires_grad=False"),
        (lambda model: sgd(model, momentum=0.9, dampening=0.5), "dampening"),
        (hooked, "hooks"),
    ],
)
def test_optimizers(check, make, warning):
    check(warning, make_optimizer=make)


def halve_the_rate(model, optimizer, trainer):
    optimizer.param_groups[0]["lr"] /= 2


def validate(model, optimizer, trainer):
    model.training = False
    with torch.no_grad():
        trainer(*batch())


def keep_the_rules(model, optimizer, trainer):
    halve_the_rate(model, optimizer, trainer)
    trainer.setOptimizer(optimizer)
    optimizer.zero_grad()
    trainer.load_state_dict(model.state_dict())
    nn.init.zeros_(model.head.bias)
    trainer.copyWeightsToDevice()
    poptorch.inferenceModel(model.eval())(*batch())
    model.train()


@pytest.mark.parametrize(
    ("between", "warning"),
    [
        (halve_the_rate, "setOptimizer"),
        (validate, "inferenceModel"),
        (lambda model, *_: model.body.requires_grad_(False), "requires_grad"),
        (lambda model, *_: model.load_state_dict(Net().state_dict()), "copyWeightsToDevice"),
        (lambda model, *_: model.eval(), "eval()"),
        (lambda model, *_: nn.utils.clip_grad_norm_(model.parameters(), 1), "max_grad_norm"),
        (lambda _, o, __: nn.utils.clip_grad_norm_(o.param_groups[0]["params"], 1), "max_grad"),
        (keep_the_rules, None),
    ],
)
def test_between_calls(check, between, warning):
    check(warning, between=between)


@pytest.mark.parametrize("reads", [False, True])
def test_a_mode_that_the_wrapper_missed(caplog, reads):
    model = Net(lambda net, out, y: F.dropout(out, 0.5, reads and net.training))
    wrapper = poptorch.inferenceModel(model)
    model.eval()
    wrapper(*batch())
    assert ("self.training" in caplog.text) == reads
    assert type(wrapper.model) is Net


def test_tensors_in_a_plain_object_and_in_a_dataclass(caplog):
    class Batch:
        def __init__(self, x):
            self.x = x
            self.__post_init__()

        def __post_init__(self):
            self.doubled = 2 * self.x

    @dataclasses.dataclass
    class Known(Batch):
        x: torch.Tensor

    wrapper = poptorch.inferenceModel(lambda batch: batch.x + batch.doubled)
    assert [wrapper(Known(torch.tensor([x]))).item() for x in (1, 2)] == [3, 6]
    assert not caplog.text
    poptorch.inferenceModel(lambda batch: batch.x + 1)(Batch(torch.ones(1)))
    assert "registerCustomArgParser" in caplog.text
