"""Compiled code repeats a kernel's first call, without Python."""

import pytest
import torch
from torch import nn

import poptorch
from tests.test_engine.models import Classifier, MaskedLanguageModel, Recurrent
from tests.test_engine.oracle import Optimizer, Run
from tremula.backends import direct, native, replay
from tremula.backends.inductor import Compilation
from tremula.cache import Cache, default_folder
from tremula.kernels import zero_rows


def convolutional():
    return Classifier(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.SiLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1, groups=16)),
        *(nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 16, 1), nn.Flatten(), nn.Linear(256, 4)),
        shape=(3, 8, 8),
    )


class Bags(Classifier):
    def __init__(self):
        super().__init__(nn.EmbeddingBag(50, 4))

    def data(self, count):
        return torch.randint(50, (count, 3)), torch.randint(4, (count,))


@pytest.fixture
def in_python(monkeypatch):
    """The calls of kernels that Python has run."""
    calls, run = [], replay.run_opaque
    monkeypatch.setattr(replay, "run_opaque", lambda x, n: calls.append(n) or run(x, n))
    return calls


@pytest.fixture
def quickly(monkeypatch):
    """Runs the graph that Inductor would be given, without the wait for it."""
    cache = Cache(default_folder())
    native._driver(cache)

    def build(routine):
        module = Compilation.of(routine, cache).graph.module()
        return lambda arguments: module(*arguments)

    monkeypatch.setattr(direct, "build", build)
    monkeypatch.setattr("tremula.kernels.choice.Chooser.fuses", False)
    monkeypatch.setattr("tremula.transforms.routine.Routine.for_direct", property(lambda x: x))


@pytest.mark.parametrize(
    "build",
    [convolutional, lambda: Classifier(Recurrent(), shape=(5, 3)), Bags, MaskedLanguageModel],
)
def test_a_second_run_needs_no_python(quickly, in_python, build):
    run = Run(Optimizer("SGD", {"lr": 0.03}), accumulation=1)
    assert run.check(build(), run.options()).kernels
    in_python.clear()
    run.check(build(), run.options())
    assert not in_python


def test_an_output_layer_follows_each_call_s_labels(quickly, in_python):
    class Words(Classifier):
        def forward(self, x, labels):
            labels = labels.masked_fill(x[:, 0] > 0.5, -100)
            return (nn.functional.cross_entropy(self.layers(x), labels, reduction="sum"),)

    run = Run(calls=4)
    summary = run.check(Words(nn.Linear(6, 100_000)), run.options())
    assert "output layer with cross-entropy" in summary.kernels
    assert len(in_python) > len(set(in_python))


def test_rows_of_zeros_that_come_later_are_still_left_out(quickly, in_python, monkeypatch):
    monkeypatch.setattr(zero_rows, "_LEAST_WORK", 0)
    monkeypatch.setattr(zero_rows, "CALL", 0)

    class Product(nn.Module):
        def forward(self, x, y):
            return x @ y

    model, y = poptorch.inferenceModel(Product()), torch.randn(256, 256)
    for zeros, calls in [(0, 1), (0, 0), (60, 1), (0, 0)]:
        in_python.clear()
        x = torch.randn(64, 256)
        x[:zeros] = 0
        torch.testing.assert_close(model(x, y), x @ y, atol=1e-4, rtol=1e-4)
        assert len(in_python) == calls


def test_an_error_in_python_reaches_the_caller(quickly, monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(replay, "run_opaque", fail)
    with pytest.raises((MemoryError, RuntimeError), match=r"no room|A kernel failed"):
        poptorch.inferenceModel(nn.Linear(37, 41))(torch.randn(43, 37))


def test_inductor_calls_python_once_for_each_kernel(in_python):
    model = Classifier(Bags().layers[0], nn.Tanh(), nn.Linear(4, 4))
    model.data = Bags().data
    run = Run(Optimizer("SGD", {"lr": 0.03}))
    summary = run.check(model, run.options("inductor"))
    assert summary.backend == "inductor" and {"product", "row update"} <= set(summary.kernels)
    assert 0 < len(in_python) <= sum(summary.kernels.values())  # Of four updates' calls.
