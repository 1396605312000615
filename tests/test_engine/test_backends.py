"""Explicit compilation, life without a compiler, and Ctrl-C on each back end."""

import os
import signal
import threading
import warnings

import pytest
import torch
from torch import nn

import poptorch
from tests.test_engine.models import Classifier, mlp
from tests.test_engine.oracle import Run


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TREMULA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("tremula.toolchain._warned", set())
    return tmp_path


def test_explicit_compile(cache):
    options, model = poptorch.Options(), nn.Linear(2, 2)
    options.Tremula.backend("auto")
    wrapper, x = poptorch.inferenceModel(model, options), torch.randn(3, 2)
    wrapper.compile(x)
    assert wrapper.summary().backend == "inductor"
    torch.testing.assert_close(wrapper(x), model(x))


def test_without_a_compiler_it_warns_once(cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    run = Run()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert {run.check(mlp(), run.options("inductor")).backend for _ in range(2)} == {"direct"}
    assert sum("No C++ compiler" in str(warning.message) for warning in caught) == 1


def test_fusion_stays_inside_its_budget():
    run = Run(accumulation=12, micro_batch=64, iterations=1, calls=1)
    options = run.options()
    options.Tremula.fusionBudgetMB(3)  # Two activations of 256 kB each, so six would not fit.
    summary = run.check(Classifier(nn.Linear(6, 1024), nn.Tanh(), nn.Linear(1024, 4)), options)
    assert (summary.fusion_width, "budget" in summary.fusion_reason) == (4, True)


class Counting(nn.Module):
    """Both weights fall by one in every update."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.zeros(9999)), nn.Parameter(torch.zeros(9999))

    def forward(self, x):
        return poptorch.identity_loss((self.a + self.b) * x, "sum")


@pytest.mark.parametrize("backend", ["direct", "inductor"])
def test_interrupt_leaves_whole_weights(backend):
    model, iterations = Counting(), 2_000_000
    options = poptorch.Options().deviceIterations(iterations)
    options.Training.gradientAccumulation(2)
    options.Tremula.backend(backend).maxFusion(1)
    trainer = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 1.0))
    x = torch.ones(2 * iterations)
    trainer.compile(x)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        trainer(x)
    updates = trainer._executable.step
    assert updates < iterations
    assert torch.cat([model.a, model.b]).eq(-updates).all()


def test_a_model_whose_time_is_in_kernels_stays_direct():
    options, model = poptorch.Options(), nn.Sequential(nn.Linear(256, 1024), nn.Linear(1024, 256))
    options.Tremula.backend("auto")
    wrapper, x = poptorch.inferenceModel(model, options), torch.randn(512, 256)
    wrapper.compile(x)
    assert wrapper.summary().backend == "direct"
    torch.testing.assert_close(wrapper(x), model(x))
