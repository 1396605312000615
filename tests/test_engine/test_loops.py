"""Loops and branches as parts of the schedule, against Python's own ``for`` and ``if``."""

import itertools

import pytest
import torch
from torch import nn

import poptorch
from tests.test_engine.oracle import OPTIMIZERS, Run
from tremula import ops

TRIPS = 30


def inference(model, *inputs, backend="direct", iterations=1):
    options = poptorch.Options().deviceIterations(iterations)
    options.Tremula.backend(backend)
    compiled = poptorch.inferenceModel(model, options)
    return compiled(*inputs), compiled


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.cell, self.last = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 1)

    def data(self, samples):
        return torch.randn(samples, 4), torch.randn(samples, 1)

    def forward(self, x, target):
        with poptorch.Block("in", ipu_id=0):
            hidden = self.middle(self.first(x))
        with poptorch.Block("out", ipu_id=1):
            return (nn.functional.mse_loss(self.last(hidden), target),)


class Iterating(Model):
    """One carried value starts without a gradient, and one is a counter."""

    def middle(self, start):
        def body(hidden, total, count):
            hidden = (self.cell(hidden) + start).tanh()
            return hidden, total + hidden / (count + 1), count + 1

        zeros, count = torch.zeros_like(start), torch.zeros((), dtype=torch.int64)
        return ops.for_loop(TRIPS, body, [start, zeros, count])[1]


class Nesting(Model):
    def middle(self, start):
        def inner(hidden):
            return 0.9 * hidden + 0.1 * self.cell(hidden).sin()

        return ops.for_loop(17, lambda x: ops.for_loop(18, inner, [x])[0] + 0.1 * start, [start])[0]


class Branching(Model):
    def middle(self, start):
        def deep(x):
            for _ in range(25):
                x = x + 0.1 * self.cell(x).tanh()
            return x

        return ops.cond(start.sum() > 0, deep, [start], lambda x: x.sin(), [start])[0]


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def data(self, samples):
        return (torch.randn(samples, TRIPS, 3),)

    def forward(self, x):
        outputs, _ = self.layer(x)
        return (poptorch.identity_loss((outputs - 0.3).square(), "mean"),)


@pytest.mark.parametrize("kind", [Iterating, Nesting, Branching])
@pytest.mark.parametrize(("fusion", "replicas", "staged"), [(1, 1, 0), (2, 2, 0), (1, 1, 1)])
def test_training(kind, fusion, replicas, staged):
    run = Run(OPTIMIZERS["sgd-momentum"], iterations=1, replicas=replicas)
    options = run.options(fusion=fusion)
    if staged:
        options.Tremula.mergeStages(False)
        options._Popart.set("autoRecomputation", 1)
    schedule = run.check(kind(), options, tolerance=2e-4).schedule
    if kind is Branching:
        assert ("if " in schedule) == (fusion == 1)
    else:
        assert f"range({TRIPS - 2 if kind is Iterating else 16})" in schedule


@pytest.mark.parametrize("fusion", [1, 2])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [(nn.LSTM, {"proj_size": 2}), (nn.GRU, {"bidirectional": True}), (nn.RNN, {"bias": False})],
)
def test_a_recurrent_layer_without_a_kernel_is_a_loop(kind, settings, fusion, monkeypatch):
    monkeypatch.setenv("TREMULA_KERNELS", "0")
    run = Run(iterations=1, accumulation=2)
    summary = run.check(
        Recurrent(kind(3, 5, batch_first=True, **settings)), run.options(fusion=fusion)
    )
    assert f"range({TRIPS})" in summary.schedule


def test_compiled_loops_and_branches_run_natively(monkeypatch):
    def model(x):
        def step(value):
            slow = lambda v: ops.for_loop(TRIPS, lambda v: v.cos() * 1.5, [v])  # noqa: E731
            return ops.cond(value.sum() > 1, slow, [value], lambda v: v + 1, [value])

        return step(x)[0]

    xs = torch.tensor([[0.2, 0.1], [3.0, 1.0]])
    _, compiled = inference(model, xs[0], backend="inductor")
    for x in [*xs] * 3:  # Each side's code is tried when it first runs.
        compiled(x)
    monkeypatch.delattr("tremula.runtime.interpreter.Interpreter.run")
    for x in xs:
        torch.testing.assert_close(compiled(x), model(x), atol=1e-4, rtol=1e-4)


def test_a_long_loop_is_traced_as_quickly_as_a_short_one():
    def sizes(count):
        result, compiled = inference(
            lambda x: ops.for_loop(count, lambda x: x + 1, [x]), torch.zeros(1)
        )
        assert result[0].item() == count
        return len(compiled._executable.program.graph.nodes)

    assert sizes(20_000) == sizes(20)


def test_an_index_is_checked_in_every_trip():
    def model(table, start):
        def body(index, total):
            return (index + 1) % 25, total + table[index]

        return ops.for_loop(TRIPS, body, [start, torch.zeros(1)])[1]

    start = torch.zeros(1, dtype=torch.int64)
    result, _ = inference(model, torch.arange(25.0), start)
    assert result.item() == sum(n % 25 for n in range(TRIPS))
    with pytest.raises(poptorch.Error, match="Index 24 is out of range"):
        inference(model, torch.arange(24.0), start)


def test_a_tensor_kept_from_the_body_is_the_last_trips():
    def model(x):
        kept = []
        (result,) = ops.for_loop(TRIPS, lambda x: kept.append(x * 2) or x + 1, [x])
        return result, kept[-1]

    x = torch.arange(4.0)
    torch.testing.assert_close(inference(model, x, iterations=2)[0], model(x))


def test_trips_that_differ_or_have_effects_are_unrolled():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def count(self, x):
            self.calls += 1
            return x + self.calls

        def forward(self, x):
            numbers = itertools.count()
            (x,) = ops.for_loop(TRIPS, lambda x: x + next(numbers), [x])
            return ops.for_loop(TRIPS, self.count, [x])[0]

    torch.testing.assert_close(inference(Counting(), torch.ones(2))[0], Counting()(torch.ones(2)))


def test_the_budget_for_fusion_counts_every_trip(monkeypatch):
    class Wide(Model):
        def middle(self, start):
            wide = self.cell(start).repeat(1, 1000)  # 72 kB, so that all trips keep 4 MB.
            return ops.for_loop(TRIPS, lambda x: (x * 0.9).sin(), [wide])[0][:, :6]

    run = Run(iterations=1, accumulation=8, calls=1)
    monkeypatch.setenv("TREMULA_FUSION_BUDGET_MB", "10")
    assert run.check(Wide(), run.options(), tolerance=2e-4).fusion_width == 2


def test_a_body_reads_broadcast_tensors_and_those_with_gaps():
    def model(x, number):
        wide, gaps = (number + 1).expand(2, 3), (x * 2).repeat(1, 2)[:, ::2]
        (y,) = ops.for_loop(TRIPS, lambda y: (y * wide).sin() + gaps, [x])
        inner = lambda: ops.for_loop(TRIPS, lambda y: y.cos() * wide, [y])  # noqa: E731
        return ops.cond(number > 0, inner, [], lambda: y + gaps, [])[0]

    x, number = torch.rand(2, 3), torch.tensor(0.1)
    torch.testing.assert_close(
        inference(model, x, number)[0], model(x, number), atol=1e-4, rtol=1e-3
    )
