"""Real compilations: beside training, interrupted, damaged, and of awkward operators."""

import copy
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch
from tests.test_engine.models import mlp
from tests.test_engine.oracle import Run
from tremula.backends import workers
from tremula.backends.inductor import Compilation
from tremula.cache import Cache
from tremula.runtime import compile_costs
from tremula.runtime.trial import Trial

pytestmark = pytest.mark.filterwarnings("error:Compil", "error:Inductor has changed")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TREMULA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("tremula.toolchain._warned", set())
    return tmp_path / "cache"


def pinned():
    options = poptorch.Options()
    options.Tremula.backend("inductor")
    return options


def routine_of(wrapper):
    (routine,) = wrapper._executable.transformed.routines
    return routine


def test_inductor_works_beside_training_and_its_code_is_kept(cache, monkeypatch):
    run = Run(iterations=10, calls=2)
    assert run.check(mlp(), run.options("auto")).backend == "direct"
    assert not cache.exists()

    monkeypatch.setattr(Trial, "is_faster", lambda self: True)
    with monkeypatch.context() as patch:  # The second call has lost what compiling costs.
        patch.setattr(compile_costs, "estimate", lambda _: compile_costs.Costs(1, 0, 10, 2))
        model = mlp()
        start, batches = copy.deepcopy(model), []
        trainer = poptorch.trainingModel(model, run.options("auto"), run.optimizer.build(model))
        while not batches or trainer.summary().backend == "direct":
            batches.append(model.data(run.samples))
            trainer(*batches[-1])
            if len(batches) == 5:
                trainer._executable._runner.kernels._wait(
                    trainer._executable._runner.kernels._batch
                )
    assert len(batches) == 6 and trainer.summary().compile_seconds == 0
    torch.testing.assert_close(dict(model.state_dict()), dict(run.plain_loop(start, batches)[0]))
    assert trainer._executable._runner.kernels[routine_of(trainer)].flat

    monkeypatch.delattr(Trial, "fault")
    other = Run(iterations=3, calls=1)  # Neither iterations nor hyper-parameters are compiled in.
    other.optimizer = type(run.optimizer)("SGD", {**run.optimizer.settings, "lr": 0.5})
    assert other.check(mlp(), other.options("auto")).backend == "inductor"

    (library,) = cache.glob("*/routine.so")
    library.unlink()
    library.touch()
    assert other.check(mlp(), other.options("auto")).backend == "direct"
    assert other.check(mlp(), other.options("inductor")).backend == "inductor"
    assert library.stat().st_size > 1000


@torch.library.custom_op("tremula_tests::rolled", mutates_args=())
def rolled(x: torch.Tensor, shifts: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    return x.roll(shifts[0]), x.mT.contiguous().mT.roll(shifts[1], 0)


rolled.register_fake(lambda x, shifts: (torch.empty_like(x), torch.empty_like(x)))


class Awkward(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(1, 1, 5, 5))

    def forward(self, x):
        return poptorch.identity_loss(self.function(self.weight * x).sin(), "sum")


def overhanging(x):
    return F.avg_pool2d(x, 2, ceil_mode=True)


def assert_trains_compiled(model):
    x, eager = torch.randn(1, 1, 5, 5), copy.deepcopy(model)
    eager(x).backward()
    trainer = poptorch.trainingModel(model, pinned(), torch.optim.SGD(model.parameters(), 1.0))
    trainer(x)
    assert trainer.summary().backend == "inductor"
    torch.testing.assert_close(model.weight, eager.weight - eager.weight.grad)


def test_inductor_with_its_known_faults_and_an_operator_that_only_this_process_has(cache):
    def function(x):
        x = overhanging(x * rolled(x.detach()[0, 0], [1, 2])[1])
        x = F.interpolate(x, scale_factor=1.7) * x.detach().clone()[0, 0, 1].resize_(1)
        return F.interpolate(x, scale_factor=1.7, mode="bilinear")

    assert_trains_compiled(Awkward(function))


def test_inductor_with_a_fault_that_is_not_known(cache, monkeypatch):
    monkeypatch.setattr("tremula.backends.inductor.known_faults", lambda nodes: set())
    with pytest.warns(UserWarning, match="other values.*'weight'.*avg_pool2d_backward") as caught:
        assert_trains_compiled(Awkward(overhanging))
    assert len(caught) == 1


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Makes a script the compiler."""

    def install(body):
        script = tmp_path / "g++"
        script.write_text(f'#!/bin/sh\n{body}\nexec g++ "$@"\n')
        script.chmod(0o700)
        monkeypatch.setenv("CXX", str(script))

    return install


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert condition()


def has_ended(pid_file):
    status = Path(f"/proc/{pid_file.read_text().strip()}/stat")
    return not status.exists() or status.read_text().rpartition(") ")[2].startswith("Z")


def hang_in(folder):
    """Notes the worker and itself. Inductor's test of the compiler fails at once, to save time."""
    note = f"cd {folder}; echo $PPID >worker; echo $$ >draft; mv draft cc"
    return f'case "$*" in */tremula-*) {note}; exec sleep 200;; *.cpp*) exit 1;; esac'


def test_inductor_leaves_nothing_after_ctrl_c_and_is_tried_again(
    cache, tmp_path, compiler, monkeypatch
):
    def interrupt():
        wait_for((tmp_path / "cc").exists)
        os.kill(os.getpid(), signal.SIGINT)

    compiler(hang_in(tmp_path))
    wrapper, x = poptorch.inferenceModel(nn.ReLU(), pinned()), torch.randn(4)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        wrapper(x)
    assert has_ended(tmp_path / "worker")
    wait_for(lambda: has_ended(tmp_path / "cc"))
    assert list(cache.iterdir()) == []

    monkeypatch.delenv("CXX")
    assert torch.equal(wrapper(x), x.relu())
    assert wrapper.summary().backend == "inductor"


def test_inductor_stops_when_its_user_is_killed(cache, tmp_path, compiler, monkeypatch):
    compiler(hang_in(tmp_path))
    monkeypatch.setenv("TREMULA_BACKEND", "inductor")
    program = "import poptorch, torch; poptorch.inferenceModel(torch.nn.ReLU())(torch.ones(1))"
    with subprocess.Popen([sys.executable, "-c", program]) as user:
        try:
            wait_for((tmp_path / "cc").exists)
        finally:
            user.kill()
    wait_for(lambda: has_ended(tmp_path / "worker") and has_ended(tmp_path / "cc"))


def test_inductor_with_a_worker_that_dies(cache, monkeypatch):
    monkeypatch.setattr(workers, "_idle", [])
    monkeypatch.setattr(sys, "executable", "false")
    run = Run()
    with pytest.warns(UserWarning, match="compilation failed: .*status 1") as caught:
        assert run.check(mlp(), run.options("inductor")).backend == "direct"
    assert len(caught) == 1


def test_inductor_with_spaces_in_its_folders(tmp_path, monkeypatch):
    (folder := tmp_path / "my files").mkdir()
    for name in ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TREMULA_CACHE_DIR"):
        monkeypatch.setenv(name, str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(workers, "_idle", [])
    assert_trains_compiled(Awkward(torch.tanh))


@pytest.fixture
def compilation(cache):
    model = Awkward(torch.tanh)
    trainer = poptorch.trainingModel(model, None, torch.optim.SGD(model.parameters(), 1.0))
    trainer.compile(torch.ones(1, 1, 5, 5))
    return lambda: Compilation.of(routine_of(trainer), Cache(cache))


def test_the_key_covers_the_compiler_and_our_generators(compilation, monkeypatch):
    keys = [compilation().key, compilation().key]
    monkeypatch.setenv("CXX", "g++ -DOTHER")
    keys.append(compilation().key)
    monkeypatch.setattr("tremula.backends.inductor._generators", lambda: ["edited"])
    assert len({*keys, compilation().key}) == 3


def test_a_private_name_that_has_moved_in_inductor_is_a_warning(compilation, monkeypatch):
    monkeypatch.delattr("torch._inductor.graph.GraphLowering.compile_to_module")
    with pytest.warns(UserWarning, match="Inductor has changed.*compile_to_module"):
        assert compilation()._flat() is None


def test_inductor_keeps_a_gpus_form_of_code_in_our_cache(compilation, monkeypatch):
    """The same calls save and load code for a CPU."""
    each = compilation()
    with warnings.catch_warnings(action="ignore"):
        each.cache.get_or_build(each.key, each._build_artifact)
    found = [torch.randn(spec.shape).to(spec.dtype) for spec in each.graph.arguments]
    expected = copy.deepcopy(found)
    each.load()(found)
    each.graph.module()(*expected)
    torch.testing.assert_close(found, expected)
