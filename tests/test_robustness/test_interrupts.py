"""Ctrl-C at any moment of a step, or of reading its results, leaves whole weights."""

import contextlib
import signal
import sys

import numpy as np
import pytest
import torch

import poptorch
from tests.test_robustness.support import Counting, Session, at_event, onnx_model


def ours(frame, event, function):
    """Python handles a signal as a function starts, or as a built-in one returns."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return event in ("call", "c_return") and package in ("tremula", "poptorch", "popart")


def interrupted(work, moment):
    """Returns the moments that passed, and checks that an interrupt was not swallowed."""
    seen = []
    with contextlib.suppress(KeyboardInterrupt):
        try:
            seen = at_event(moment, ours, lambda: signal.raise_signal(signal.SIGINT))
            work()
        finally:
            sys.setprofile(None)
        assert not 0 < moment <= len(seen)
    return len(seen)


def moments(work, most):
    work()
    count = interrupted(work, 0)
    assert count > 100
    return range(1, count + 1, -(-count // most))


@pytest.fixture(autouse=True)
def default_handler():
    """A test run in the background of a shell would otherwise ignore the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("off_chip", [False, True])
def test_poptorch(off_chip):
    model, options = Counting(3), poptorch.Options().deviceIterations(2)
    options.Training.gradientAccumulation(2)
    options.Tremula.backend("direct").maxFusion(1)
    location = poptorch.TensorLocationSettings().useOnChipStorage(not off_chip)
    options.TensorLocations.setWeightLocation(location)
    trainer = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 1.0))
    torn = []

    def step_and_read():
        trainer(torch.ones(4))
        model.weights[0].sum()

    for moment in moments(step_and_read, 1000):
        interrupted(step_and_read, moment)
        updates = trainer._executable.step
        if not torch.cat(list(model.weights)).eq(-updates).all():
            torn.append(moment)
            trainer.load_state_dict({n: torch.full([3], -updates) for n in model.state_dict()})
        if trainer.rng_state[1] != 2 * updates:
            torn.append(moment)
            trainer.rng_state = [0, 2 * updates]
    assert torn == []


def test_popart():
    session, reference = Session(*onnx_model()), Session(*onnx_model())

    def step_and_read():
        session.train([0]).popart.weightsToHost()

    for moment in moments(step_and_read, 300):
        interrupted(step_and_read, moment)
        reference.train([0] * (session.popart._executable.step - reference.popart._executable.step))
        np.testing.assert_equal(session.weights(), reference.weights(), f"at moment {moment}")
