"""What the schedule says, and that the native interpreter does it."""

import ctypes
from collections import Counter

import pytest
import torch

import poptorch
from tests.test_engine.models import Staged
from tests.test_engine.oracle import OPTIMIZERS, Run
from tests.test_engine.steps import built
from tremula.plan import Location, Tuning
from tremula.runtime.interpreter import Interpreter
from tremula.transforms.layout import Life
from tremula.transforms.schedule import walk

OFF_CHIP = Location(off_chip=True)
APART = Tuning(backend="direct", merge_stages=False, max_fusion=1)


def step_for(accumulation, **changes):
    run = Run(accumulation=8)
    return built(Staged(4), None, run, tuning=APART, accumulation=accumulation, **changes)


def test_a_pipeline_prints_and_does_not_grow_with_its_micro_batches():
    short, long = step_for(8).schedule, step_for(80).schedule
    assert len(list(walk(short.body))) == len(list(walk(long.body)))
    lines = [line.strip() for line in str(long).splitlines()]
    assert lines[0] == "for round in range(2):"
    full = lines.index("for chunk in range(74):")
    assert lines[full + 1] == "run forward 0 on cpu, chunk 80 round + chunk + 6"


@pytest.mark.parametrize("accumulation", [1, 3, 9])
@pytest.mark.parametrize("changes", [{}, {"recompute": True}, {"activation_location": OFF_CHIP}])
def test_each_routine_meets_each_chunk_once_and_no_value_outlives_the_call(accumulation, changes):
    step, seen, left = step_for(accumulation, **changes), Counter(), []
    slots = step.layout.slots
    rows = {Life.CHUNK: (2 * accumulation,), Life.UPDATE: (2,)}
    tensors = {k: torch.zeros(rows.get(s.life, ()) + s.spec.shape) for k, s in slots.items()}
    spills = {key: tensors[key] for key in slots if key.kind == "spill"}
    interpreter = Interpreter(step.schedule, tensors | dict(step.constants), lambda routine: None)

    def pretend(run, number, kernel, arguments):
        seen[run.role, run.routine.name, number] += 1
        left[:] = interpreter._values
        return [
            torch.zeros(run.routine.graph.outputs[key].meta["val"].shape)
            for key in run.routine.results
        ]

    interpreter.watch = pretend
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tremula.runtime.off_chip.evict", lambda x: None)
        interpreter.run({}, 2, ctypes.c_int64())
    assert set(seen.values()) == {1} and not left
    for role, name in {key[:2] for key in seen}:
        count = 2 if role.work == "update" else 2 * accumulation
        assert sorted(key[2] for key in seen if key[:2] == (role, name)) == list(range(count))
    assert bool(spills) == ("activation_location" in changes)


def test_a_compiled_pipeline_with_off_chip_tensors_never_returns_to_python(monkeypatch):
    run = Run(OPTIMIZERS["sgd-momentum"], accumulation=5, calls=3)
    options = run.options("inductor", fusion=1)
    options.TensorLocations.setActivationLocation(
        poptorch.TensorLocationSettings().useOnChipStorage(False)
    )
    interpreted, original = [], Interpreter.run

    def noting(self, call, rounds, done):
        interpreted.append(rounds)
        original(self, call, rounds, done)

    monkeypatch.setattr(Interpreter, "run", noting)
    summary = run.check(Staged(2), options, tolerance=1e-4)
    assert (summary.backend, summary.overlapped) == ("inductor", True)
    assert "evict spill" in summary.schedule
    assert interpreted.count(run.iterations) <= 1  # The first call compares the two back ends.


def test_gradients_wait_off_chip_for_an_optimiser_that_is_there():
    run = Run(OPTIMIZERS["adam"], accumulation=1)
    options = run.options()
    options.TensorLocations.setOptimizerLocation(
        poptorch.TensorLocationSettings().useOnChipStorage(False)
    )
    summary = run.check(Staged(1), options, tolerance=1e-4)
    assert {place.off_chip for place in summary.accumulators.values()} == {True}
