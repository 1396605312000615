"""CUDA graphs: with stand-ins for CUDA's calls, and on a GPU where there is one."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from tests.test_engine.models import Staged
from tests.test_engine.oracle import OPTIMIZERS, Run
from tests.test_engine.steps import built
from tremula._torch import cuda, versions
from tremula.runtime import graph_loop
from tremula.runtime.binding import Binding
from tremula.runtime.graph_loop import GraphLoop


class Replayer:
    """Stands in for CUDA's graphs and streams, so that the values are real."""

    def __init__(self, device):
        self.device = device

    def capture(self, work):
        return work

    def upload(self, x):
        return x.clone()

    def finish_uploads(self):
        pass


def blocks_of_a_run(monkeypatch, fusion=1, **limits):
    """The rounds in each graph of a run of 18, whose result is checked."""
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    for name, x in {"Gpu": Replayer, "suits_a_graph": lambda step: True, **limits}.items():
        monkeypatch.setattr(graph_loop, name, x)
    loops = []

    def loop_for(self, call):
        loops.append(self._graph(call))
        return loops[-1]

    monkeypatch.setattr(Binding, "_native", loop_for)
    run = Run(OPTIMIZERS["adam"], accumulation=2, iterations=18, calls=2)
    options = run.options("direct")
    options.Tremula.maxFusion(fusion)
    run.check(Staged(1), options, tolerance=1e-3)
    return [loop._block for loop in loops if loop]


@pytest.mark.parametrize("fusion", [1, 2])
def test_a_call_passes_through_the_graph_in_blocks(fusion, monkeypatch):
    (block,) = blocks_of_a_run(monkeypatch, fusion, _ENOUGH_OPERATORS=1500)
    assert 1 < block < 18


@pytest.mark.parametrize(
    ("limits", "blocks"), [({"_MOST_BYTES": 1}, [1]), ({"_MOST_OPERATORS": 20}, [])]
)
def test_a_graphs_size_is_bounded(limits, blocks, monkeypatch):
    assert blocks_of_a_run(monkeypatch, **limits) == blocks


def test_the_gpus_rows_can_be_in_a_graph(fake_gpu):
    class Classifier(torch.nn.Linear):
        def data(self, samples):
            return torch.randn(samples, 4), torch.zeros(samples, dtype=torch.int64)

        def forward(self, x, labels):
            return torch.nn.functional.cross_entropy(super().forward(x), labels)

    step = built(Classifier(4, 5), [fake_gpu])
    assert any(routine.chooser.chosen for routine in step.runs) and graph_loop.suits_a_graph(step)


@pytest.mark.parametrize("release", [(2, 11), (2, 14)])
def test_a_capture_that_cannot_end_is_undone(release, monkeypatch):
    """The stand-ins leave behind what that release's ``capture_end`` does when it raises."""
    state = SimpleNamespace(stream="own", routed=set(), held=set(), generator="idle")

    class Graph:
        def reset(self):
            if release >= (2, 14):
                state.routed.remove("pool"), state.held.remove("pool")

    @contextlib.contextmanager
    def graph(_, pool, stream, capture_error_mode):
        before, state.stream, state.generator = state.stream, stream, "capturing"
        if pool:
            state.routed.add(pool), state.held.add(pool)
        yield
        state.stream, state.generator = before, "idle"

    def fail():
        raise RuntimeError("operation not permitted when stream is capturing")

    for name, stand_in in {
        "graph": graph,
        "CUDAGraph": Graph,
        "Stream": lambda: "side",
        "graph_pool_handle": lambda: "pool",
        "device": contextlib.nullcontext,
        "current_device": lambda: 0,
        "current_stream": lambda: state.stream,
        "set_stream": lambda stream: setattr(state, "stream", stream),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    for name, pools in (("endAllocateToPool", state.routed), ("releasePool", state.held)):
        monkeypatch.setattr(torch._C, f"_cuda_{name}", lambda _, p, s=pools: s.remove(p), False)
    monkeypatch.setattr(versions, "RELEASE", release)
    with pytest.raises(RuntimeError, match="not permitted"):
        cuda.capture(torch.device("cpu"), fail)
    assert state == SimpleNamespace(stream="own", routed=set(), held=set(), generator="idle")


@pytest.mark.cuda
def test_a_failed_capture_on_a_gpu_changes_nothing():
    device, stream = torch.device("cuda", 0), torch.cuda.current_stream()
    with pytest.raises(RuntimeError):
        cuda.capture(device, lambda: torch.ones(2**28, device=device).sum().item())
    assert torch.cuda.current_stream() == stream
    assert torch.randn(100, device=device).std() > 0.5
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 2**30


@pytest.mark.cuda
def test_iterations_replay_a_cuda_graph(monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cuda:0")
    monkeypatch.setattr(graph_loop, "_ENOUGH_OPERATORS", 1500)
    runs, original = [], GraphLoop.run
    monkeypatch.setattr(GraphLoop, "run", lambda *args: runs.append(original(*args)))
    run = Run(OPTIMIZERS["adam"], iterations=18, calls=3)
    for _ in ("compiled", "from the cache"):
        assert run.check(Staged(1), run.options("inductor"), tolerance=1e-3).backend == "inductor"
    assert len(runs) == 4
