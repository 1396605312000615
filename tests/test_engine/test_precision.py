"""Half precision, loss scaling and stochastic rounding."""

import copy

import pytest
import torch
from torch import nn

import poptorch
from tests.test_engine.models import MODELS
from tests.test_engine.oracle import Run
from tremula.ops.random_bits import round_stochastically

BACKENDS = pytest.mark.parametrize("backend", ["direct", "inductor"])


class Pulled(nn.Module):
    """Each weight's gradient is the input."""

    def __init__(self, size=4096):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size, dtype=torch.half))

    def forward(self, x):
        return poptorch.identity_loss(self.weight * x, "sum")


@pytest.mark.parametrize("name", ["batch-norm", "group-norm", "masked-loss", "recurrent"])
def test_half_follows_float(name):
    model, run = MODELS[name]().half(), Run(iterations=1, calls=1)
    batch = [x.half() if x.is_floating_point() else x for x in model.data(run.samples)]
    wide = [x.float() if x.is_floating_point() else x for x in batch]
    expected, losses = run.plain_loop(copy.deepcopy(model).float(), [wide])
    loss = poptorch.trainingModel(model, run.options(), run.optimizer.build(model))(*batch)[-1]
    assert loss.dtype == torch.half
    close = {"atol": 1e-4, "rtol": 1e-3, "check_dtype": False}
    torch.testing.assert_close(loss, losses[0], **close)
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), **close)


@BACKENDS
def test_explicit_casts_round(backend):
    options, x = poptorch.Options(), torch.randn(67) * 1e3
    options.Tremula.backend(backend)
    wrapper = poptorch.inferenceModel(lambda x: (x.half().float() - x) * 2, options)
    assert torch.equal(wrapper(x), (x.half().float() - x) * 2)


def train_with_tiny_steps(backend, stochastic):
    model, options = Pulled(), poptorch.Options().deviceIterations(100).randomSeed(1)
    options.Precision.enableStochasticRounding(stochastic)
    options.Tremula.backend(backend)
    optimizer = poptorch.optim.SGD(model.parameters(), lr=1e-4)
    poptorch.trainingModel(model, options, optimizer)(torch.ones(100, dtype=torch.half))
    return model.weight.data.float()


def test_stochastic_rounding_keeps_steps_that_nearest_loses():
    assert train_with_tiny_steps("direct", False).eq(1).all()
    weights = train_with_tiny_steps("direct", True)
    assert weights.mean().item() == pytest.approx(0.99, abs=2e-4)
    # Each step moves a weight by one spacing, 2**-11, or not at all.
    chance = 1e-4 * 2**11
    assert weights.std().item() == pytest.approx((100 * chance * (1 - chance)) ** 0.5 / 2**11, 0.15)
    assert weights.ne(train_with_tiny_steps("inductor", True)).float().mean() < 0.01


@pytest.mark.parametrize("number", [1.0003, -2047.3, 3.3e-8, -7.7e-6, 6.1e-5, 60001.0, 0.0, 0.5])
def test_stochastic_rounding_is_unbiased(number):
    x = torch.full((64,), number)
    keys = torch.randint(-(2**31), 2**31, (500, 2), dtype=torch.int32)
    draws = torch.stack([round_stochastically(x, key) for key in keys]).double()
    low, high = draws.min(), draws.max()
    assert low <= x[0] <= high
    assert high in (low, torch.nextafter(low.half(), torch.tensor(torch.inf).half()))
    assert (draws.mean() - x[0]).abs() <= 0.02 * (high - low)


def test_stochastic_rounding_keeps_what_is_not_finite():
    x = torch.tensor([torch.inf, -torch.inf, 1e9, torch.nan])
    key = torch.tensor([5, 123456789], dtype=torch.int32)
    torch.testing.assert_close(round_stochastically(x, key), x.half(), equal_nan=True)


def test_stochastic_rounding_picks_between_the_neighbours_of_every_half():
    halves = torch.arange(0x7C00, dtype=torch.int16).view(torch.half).float()
    for sign in (1, -1):
        low, high = sign * halves[:-1], sign * halves[1:]
        for share in (0.0, 0.25, 0.75):
            keys = torch.randint(-(2**31), 2**31, (8, 2), dtype=torch.int32)
            draws = torch.stack([round_stochastically(low.lerp(high, share), k) for k in keys])
            assert ((draws == low) | (draws == high)).all()
            assert (draws == high).float().mean() == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize(("scale", "moves"), [(1.0, False), (1024.0, True)])
def test_loss_scaling_saves_gradients_from_a_half_accumulator(scale, moves):
    model, options = Pulled(4).float(), poptorch.Options()
    options.Training.gradientAccumulation(2)
    options.Tremula.maxFusion(1)
    optimizer = poptorch.optim.SGD(
        model.parameters(), 1e6, loss_scaling=scale, accum_type=torch.half
    )
    poptorch.trainingModel(model, options, optimizer)(torch.full((2,), 1e-8))
    assert model.weight.data[0].item() == pytest.approx(0.99 if moves else 1, abs=1e-4)


def test_running_mean_does_not_overflow():
    model, options = Pulled(4), poptorch.Options()
    options.Training.gradientAccumulation(8)
    options.Tremula.maxFusion(2)
    optimizer = poptorch.optim.SGD(model.parameters(), 1e-5, accum_type=torch.half)
    poptorch.trainingModel(model, options, optimizer)(torch.full((8,), 5e4, dtype=torch.half))
    assert model.weight.data[0].item() == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("fusion", [1, 2])
def test_automatic_loss_scaling_skips_an_overflow(fusion):
    model, options = Pulled(4).float(), poptorch.Options().deviceIterations(3)
    options.Training.gradientAccumulation(2).setAutomaticLossScaling(True)
    options.Tremula.maxFusion(fusion)
    optimizer = poptorch.optim.SGD(model.parameters(), 0.125, momentum=0.5)
    trainer = poptorch.trainingModel(model, options, optimizer)
    trainer(torch.tensor([1, 1, 1, torch.inf, 1, 1]))
    assert model.weight.data.tolist() == [1 - 0.125 - 0.125 * 1.5] * 4
    assert trainer._executable.loss_scale == 0.5
