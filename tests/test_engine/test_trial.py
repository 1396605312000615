"""Compiled code takes over only if it is right and faster. Here direct code stands in for it."""

import copy
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import poptorch
from tests.test_engine.models import Classifier, mlp
from tests.test_engine.oracle import OPTIMIZERS, Run
from tremula.backends import direct
from tremula.backends.inductor import Compilation
from tremula.graph import Spec
from tremula.ops import host_call
from tremula.runtime.backend_switch import BackendSwitch
from tremula.runtime.trial import Trial


@pytest.fixture
def compile_to(tmp_path, monkeypatch):
    """Takes ``code(routine, kept, kernel, arguments)``, where ``kernel`` is a right one."""
    monkeypatch.setenv("TREMULA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("tremula.toolchain._warned", set())
    monkeypatch.setattr(BackendSwitch, "_missing", lambda self: [])
    monkeypatch.setattr(BackendSwitch, "_may_be_cached", lambda self: True)
    sources, describe = {}, Compilation.of

    def remembering(routine, cache, kept=()):
        compilation = describe(routine, cache, kept)
        sources[compilation.key] = (routine, kept, direct.build(routine.for_inductor))
        return compilation

    def install(code):
        monkeypatch.setattr(Compilation, "of", remembering)
        monkeypatch.setattr(Compilation, "load", lambda c: lambda xs: code(*sources[c.key], xs))

    return install


def right(routine, kept, kernel, arguments):
    return kernel(list(arguments))


def with_one_long_step(routine, kept, kernel, arguments):
    """One weight moves a twentieth too far."""
    weights = [
        x for key, x in zip(routine.arguments, arguments, strict=True) if key.kind == "state"
    ]
    old = weights[0].clone()
    results = kernel(list(arguments))
    weights[0].lerp_(old, -0.05)
    return results


def with_nan(routine, kept, kernel, arguments):
    results = kernel(list(arguments))
    arguments[list(routine.arguments).index(routine.writes[0])].view(-1)[-1] = torch.nan
    return results


def raising_halfway(routine, kept, kernel, arguments):
    with_one_long_step(routine, kept, kernel, arguments)
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize("backend", ["auto", "inductor"])
@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (with_one_long_step, "other values"),
        (with_nan, "other values"),
        (raising_halfway, "no such"),
    ],
)
def test_wrong_code_stays_out_with_one_warning(compile_to, code, reason, backend):
    compile_to(code)
    run = Run(calls=4)
    with pytest.warns(UserWarning, match=f"rejected.*{reason}.*uncompiled") as caught:
        assert run.check(mlp(), run.options(backend)).backend == "direct"
    assert len(caught) == 1


def test_a_fault_costs_only_the_uncommon_operators_and_is_remembered(compile_to, monkeypatch):
    def code(routine, kept, *rest):
        return (right if kept else with_one_long_step)(routine, kept, *rest)

    def train():
        torch.manual_seed(0)
        model, run = mlp(), Run()
        monkeypatch.setattr("tremula.toolchain._warned", set())
        with pytest.warns(UserWarning, match="left to PyTorch: .*scatter_add"):
            assert run.check(model, run.options("inductor")).backend == "inductor"
        return model.state_dict()

    compile_to(code)
    first = train()
    monkeypatch.delattr(Trial, "fault")
    torch.testing.assert_close(train(), first, rtol=0, atol=0)


def test_only_the_wrong_routine_stays_direct(compile_to):
    used = set()

    def code(routine, *rest):
        used.add(routine.name)
        return (with_one_long_step if "update" in routine.name else right)(routine, *rest)

    compile_to(code)
    model, run = mlp(), Run(accumulation=2)
    options = run.options("inductor")
    options.Tremula.maxFusion(1)
    trainer = poptorch.trainingModel(model, options, run.optimizer.build(model))
    with pytest.warns(UserWarning, match="rejected"):
        trainer(*model.data(run.samples))
    used.clear()
    trainer(*model.data(run.samples))
    assert len(used) == 1 and "update" not in used.pop()


def test_a_fault_that_the_first_step_hides_is_found_in_the_second(compile_to):
    """The last layer starts at zero, so the first one has no gradient yet."""
    compile_to(with_one_long_step)
    model = Classifier(nn.Linear(6, 8, bias=False), nn.Linear(8, 4, bias=False))
    nn.init.zeros_(list(model.parameters())[-1])
    options = poptorch.Options().deviceIterations(3)
    options.Tremula.backend("inductor")
    eager, (x, labels) = copy.deepcopy(model), model.data(6)
    with pytest.warns(UserWarning, match="rejected"):
        poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), 1.0))(x, labels)
    optimizer = torch.optim.SGD(eager.parameters(), 1.0)
    for batch in zip(x.chunk(3), labels.chunk(3), strict=True):
        optimizer.zero_grad()
        eager(*batch)[-1].backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("seed", range(4))
def test_gradients_that_are_all_rounding_error_are_no_fault(compile_to, seed):
    """A bias before a normalisation has none, and Adam makes whole steps of the error."""

    def rounding_differently(routine, kept, kernel, arguments):
        keyed = zip(routine.arguments, arguments, strict=True)
        floats = [key.kind == "input" and x.is_floating_point() for key, x in keyed]
        return kernel([x * (1 + 2e-7) if f else x for f, x in zip(floats, arguments, strict=True)])

    compile_to(rounding_differently)
    torch.manual_seed(seed)
    model = Classifier(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))
    run = Run(OPTIMIZERS["adam"], micro_batch=8)
    trainer = poptorch.trainingModel(model, run.options("inductor"), run.optimizer.build(model))
    with warnings.catch_warnings(action="error", category=UserWarning):
        trainer(*model.data(run.samples))
    assert trainer.summary().backend == "inductor"


def test_slower_code_stays_out_silently_unless_it_is_pinned(compile_to):
    runs = []

    def slow(*arguments):
        runs.append(time.sleep(0.02))
        return right(*arguments)

    compile_to(slow)
    run = Run()
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert run.check(mlp(), run.options("auto")).backend == "direct"
    runs.clear()
    summary = run.check(mlp(), run.options("auto"))
    assert (summary.backend, summary.compiling_gains, runs) == ("direct", False, [])
    assert run.check(mlp(), run.options("inductor")).backend == "inductor"


def test_a_trial_does_not_call_the_host(compile_to):
    seen = []

    def note(x):
        seen.append(x.clone())
        return [x + 1]

    compile_to(right)
    options, x = poptorch.Options(), torch.randn(3)
    options.Tremula.backend("inductor")
    model = poptorch.inferenceModel(
        lambda x: host_call(note, [x * 2], [Spec((3,), x.dtype)])[0], options
    )
    torch.testing.assert_close((model(x), seen), (x * 2 + 1, [x * 2]))


def test_processes_switch_at_the_same_call_or_not_at_all():
    launch = [sys.executable, "-m", "tremula.poprun", "--num-instances=2", sys.executable]
    command, root = [*launch, "-m", "tests.test_engine.switching"], Path(__file__).parents[2]
    job = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert job.stdout.count("switched together") == 2, job.stdout + job.stderr
