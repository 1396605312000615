"""Random operators have the right distributions, and do not depend on how they are run."""

import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import poptorch
from tests.test_engine.models import Staged
from tests.test_engine.oracle import Run

SIZE = 20000


def sample(function, options=None, rows=1):
    wrapper = poptorch.inferenceModel(function, (options or poptorch.Options()).randomSeed(7))
    return wrapper(torch.ones(rows, SIZE))


@pytest.mark.parametrize(
    ("function", "distribution"),
    [
        (torch.rand_like, stats.uniform()),
        (lambda x: torch.randn(x.shape), stats.norm()),
        (lambda x: torch.normal(2 * x, 3.0), stats.norm(2, 3)),
        (lambda x: torch.empty_like(x).uniform_(-1, 3), stats.uniform(-1, 4)),
        (lambda x: torch.empty_like(x).normal_(1, 2), stats.norm(1, 2)),
        (lambda x: torch.empty_like(x).exponential_(2), stats.expon(scale=0.5)),
        (lambda x: torch.empty_like(x).log_normal_(0, 0.5), stats.lognorm(0.5)),
        (lambda x: torch.empty_like(x).cauchy_(1, 2), stats.cauchy(1, 2)),
        (lambda x: F.rrelu(-x, 0.1, 0.3, training=True), stats.uniform(-0.3, 0.2)),
    ],
)
def test_continuous(function, distribution):
    assert stats.kstest(sample(function).flatten().numpy(), distribution.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("function", "chances"),
    [
        (lambda x: torch.bernoulli(0.2 * x), [0.8, 0.2]),
        (lambda x: F.dropout(x, 0.75), [0.75, 0, 0, 0, 0.25]),
        (lambda x: torch.randint(1, 4, x.shape), [0, 1 / 3, 1 / 3, 1 / 3]),
        (lambda x: torch.randint(2**62, x.shape) >> 60, [0.25] * 4),
        (lambda x: torch.randperm(SIZE)[: SIZE // 2] * 2 // SIZE, [0.5, 0.5]),
        (lambda x: torch.tensor([1.0, 0, 3]).multinomial(SIZE, True), [0.25, 0, 0.75]),
        (lambda x: (x.T * torch.tensor([1.0, 0, 3])).multinomial(1), [0.25, 0, 0.75]),
    ],
)
def test_discrete(function, chances):
    draws = sample(function).flatten().long()
    assert (draws.bincount() / len(draws)).tolist() == pytest.approx(chances, abs=0.015)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_never_reaches_the_upper_bound(dtype):
    unit = sample(lambda x: torch.rand_like(x, dtype=dtype))
    wide = sample(lambda x: torch.empty_like(x, dtype=dtype).uniform_(1, 2))
    assert 0.99 < unit.max() < 1 and 1.98 < wide.max() < 2 and wide.min() == 1


@pytest.mark.parametrize(
    "function",
    [torch.rand_like, torch.randn_like, lambda z: z.normal_(1, 2), lambda z: z.uniform_(-1, 3)],
)
def test_complex(function):
    def parts(x):
        return torch.view_as_real(function(torch.complex(x, x))).flatten(0, 1).T

    torch.manual_seed(0)
    found = sample(parts)
    assert found.corrcoef()[0, 1].abs() < 0.03
    for ours, eager in zip(found, parts(torch.ones(1, SIZE)), strict=True):
        assert stats.ks_2samp(ours.numpy(), eager.numpy()).pvalue > 1e-3


@pytest.mark.parametrize(
    ("dtype", "bounds"), [(torch.long, ()), (torch.long, (-(2**63), None)), (torch.double, ())]
)
def test_integers_fill_the_range_of_their_type(dtype, bounds):
    def draw(x):
        return torch.empty_like(x, dtype=dtype).random_(*bounds) / 2**63

    assert stats.ks_2samp(sample(draw).flatten(), draw(torch.ones(SIZE))).pvalue > 1e-3


def test_streams_are_independent():
    options = poptorch.Options().deviceIterations(3).replicationFactor(2).randomSeed(3)
    wrapper = poptorch.inferenceModel(lambda x: (torch.rand_like(x), torch.rand_like(x)), options)
    streams = torch.cat([y for _ in range(2) for y in wrapper(torch.ones(6, SIZE))])
    shifted = torch.cat([streams[:, 1:], streams[:1, :-1]])
    assert (shifted.corrcoef() - torch.eye(25)).abs().max() < 0.03


def test_same_numbers_however_it_runs():
    def losses(backend="direct", fusion=None, merge=True, checkpoints=False):
        torch.manual_seed(0)
        model, run = Staged(2, checkpoints, dropout=0.5), Run()
        options = run.options(backend, fusion).randomSeed(5)
        options.Tremula.mergeStages(merge)
        trainer = poptorch.trainingModel(model, options, run.optimizer.build(model))
        batch = model.data(run.samples)
        return torch.cat([trainer(*batch)[1] for _ in range(2)])

    expected = losses(fusion=1)
    for way in (
        {},
        {"fusion": 2},
        {"merge": False},
        {"checkpoints": True},
        {"backend": "inductor"},
    ):
        torch.testing.assert_close(losses(**way), expected, atol=1e-4, rtol=1e-4)
