"""Placement on GPUs, with fake CUDA tensors; and with real ones where there is a GPU."""

import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import get_gradient_edge

import poptorch
from tests.test_engine.models import MODELS, Staged
from tests.test_engine.oracle import OPTIMIZERS, Run
from tests.test_engine.steps import built, executable_for
from tremula.graph import Key
from tremula.plan import Location
from tremula.runtime import graph_loop
from tremula.runtime.binding import Binding
from tremula.runtime.graph_loop import GraphLoop
from tremula.runtime.runner import Runner
from tremula.transforms.schedule import Repeat, Send, runs_in

CPU = torch.device("cpu")
GPUS = [torch.device("cuda", index) for index in range(4)]


@torch.no_grad()
def differentiate(outputs, inputs, gradients, allow_unused):
    """``torch.autograd.grad`` without its engine, which asks the driver about streams."""
    incoming = {}

    def add(node, index, gradient):
        wanted = node._input_metadata[index]
        gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
        known = incoming.setdefault(node, {})
        known[index] = known[index] + gradient if index in known else gradient

    for output, gradient in zip(outputs, gradients, strict=True):
        add(*get_gradient_edge(output)[:2], gradient)
    while pending := [node for node in incoming if node.next_functions]:
        node = max(pending, key=lambda node: node._sequence_nr())
        given = incoming.pop(node)
        results = getattr(node, "apply", node)(*map(given.get, range(len(node._input_metadata))))
        results = results if isinstance(results, tuple) else (results,)
        for (parent, index), result in zip(node.next_functions, results, strict=True):
            if parent is not None and result is not None:
                add(parent, index, result)
    return [incoming.get(get_gradient_edge(x).node, {}).get(0) for x in inputs]


@pytest.fixture(autouse=True)
def fake_gpus(request, monkeypatch):
    if not request.node.get_closest_marker("cuda") and "copies" not in request.node.name:
        if torch.cuda.is_available():
            pytest.skip("fake GPUs would be mistaken for the real ones")
        if not torch.backends.cuda.is_built():
            pytest.skip("fake CUDA tensors need a CUDA build of PyTorch")
        monkeypatch.setattr(torch.autograd, "grad", differentiate)


def test_each_stage_and_its_state_is_on_its_own_gpu():
    step = built(Staged(4), GPUS, Run(OPTIMIZERS["adamw-clipped"], accumulation=8))
    assert step.overlap
    assert [stage.forward[0].routine.device for stage in step.stages] == GPUS
    assert [r.device for r in step.routines if r.name.startswith("update")] == GPUS
    for key, slot in step.layout.slots.items():
        if "layers.2." in str(key.name):
            assert slot.device == GPUS[2]
    for routine in step.routines:
        for node in routine.graph.nodes:
            if isinstance(node.meta["val"], torch.Tensor):
                assert node.meta["val"].device == routine.device


@pytest.mark.parametrize("name", MODELS)
def test_models_trace_for_a_gpu(name):
    (routine, _) = built(MODELS[name](), GPUS).routines
    assert not any("cpu" in str(node.target) for node in routine.graph.nodes)
    assert {node.meta["val"].device for node in routine.graph.outputs.values()} == {GPUS[0]}


@pytest.mark.parametrize(("device", "dtype"), [(CPU, torch.float), (GPUS[0], torch.half)])
def test_only_a_gpu_computes_in_half(device, dtype):
    nodes = built(MODELS["group-norm"]().half(), [device]).routines[0].graph.nodes
    convolutions = [n for n in nodes if n.target is torch.ops.aten.convolution.default]
    assert {node.meta["val"].dtype for node in convolutions} == {dtype}


def test_stages_overlap_and_off_chip_state_visits_its_gpu(monkeypatch):
    run, model = Run(OPTIMIZERS["adam"], accumulation=8, iterations=1), Staged(4)
    executable, _ = executable_for(model, run=run, optimizer_location=Location(off_chip=True))
    monkeypatch.setattr(Runner, "_failure", lambda *_: None)  # It would read a value.
    with FakeTensorMode(allow_non_fake_inputs=True):
        data = model.data(run.samples)
        executable.attach(GPUS)
        assert {x.device for x in executable.run(data)} == {CPU}  # Mixed devices would raise.
        tensors = executable.state.tensors
        assert tensors[Key("state", "layers.3.0.bias")].device == GPUS[3]
        assert tensors[Key("optimizer", ("layers.3.0.bias", "mean"))].device == CPU
        executable.detach()
        assert {x.device for x in tensors.values()} == {CPU}
    # Between two rounds of copies, which make devices wait, all four are given work.
    (full,) = (a for a in executable.transformed.schedule.body if isinstance(a, Repeat))
    copies = list(itertools.takewhile(lambda action: isinstance(action, Send), full.body))
    assert {send.device for send in copies} == set(GPUS)
    later = [action for action in full.body[len(copies) :] if isinstance(action, Send)]
    assert not {send.source.key.kind for send in later} & {"cut", "cotangent"}
    assert {run.routine.device for run in runs_in(full.body)} == set(GPUS)


def test_copies_between_devices_keep_the_result():
    """PyTorch copies to "cpu:1" as it would to another device, so here the values are real."""
    run, model = Run(OPTIMIZERS["adamw-clipped"], accumulation=8), Staged(4, norm=True)
    batch = model.data(run.samples)
    expected, _ = run.plain_loop(model, [batch])
    executable, devices = executable_for(model, [torch.device("cpu", i) for i in range(4)], run)
    executable.attach(devices)
    executable.run(batch)
    assert executable.summary().stages == 4
    torch.testing.assert_close(executable.read_state(), dict(expected), atol=1e-4, rtol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["direct", "inductor"])
def test_pipeline_with_pinned_state_on_a_gpu(backend, monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cuda")
    run = Run(OPTIMIZERS["lamb"], accumulation=8)
    options = run.options(backend)
    options.Tremula.mergeStages(False)
    off_chip = poptorch.TensorLocationSettings().useOnChipStorage(False)
    options.TensorLocations.setOptimizerLocation(off_chip).setActivationLocation(off_chip)
    summary = run.check(Staged(4), options, tolerance=1e-3)
    assert summary.backend == backend
    assert all(device.startswith("cuda") for device in summary.devices)
    assert all(place.off_chip for place in summary.optimizer_state.values())


class Replayer:
    """Stands in for CUDA's graphs and streams, so that the values are real."""

    def __init__(self, device):
        self.device = device

    def capture(self, work):
        return work

    def upload(self, x):
        return x.clone()


@pytest.mark.parametrize("fusion", [1, 2])
def test_graph_loop_copies_blocks_in_and_out(fusion, monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    monkeypatch.setattr(graph_loop, "Gpu", Replayer)
    monkeypatch.setattr(graph_loop, "suits_a_graph", lambda step: True)
    loops = []

    def loop_for(self, call):
        loops.append(self._graph(call))
        return loops[-1]

    monkeypatch.setattr(Binding, "_native", loop_for)
    run = Run(OPTIMIZERS["adam"], accumulation=2, iterations=18, calls=2)
    options = run.options("direct")
    options.Tremula.maxFusion(fusion)
    run.check(Staged(1), options, tolerance=1e-3)
    assert [type(loop) for loop in loops] == [GraphLoop]


@pytest.mark.cuda
def test_iterations_replay_a_cuda_graph(monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cuda:0")
    runs, original = [], GraphLoop.run
    monkeypatch.setattr(GraphLoop, "run", lambda *args: runs.append(original(*args)))
    run = Run(OPTIMIZERS["adam"], iterations=18, calls=3)
    run.check(Staged(1), run.options("inductor"), tolerance=1e-3)
    assert len(runs) == 2
