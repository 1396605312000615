"""Placement on GPUs, with fake CUDA tensors; and with real ones where there is a GPU."""

import itertools
import weakref

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import poptorch
from tests.test_cuda.fakes import differentiate
from tests.test_engine.models import MODELS, Staged
from tests.test_engine.oracle import OPTIMIZERS, Run
from tests.test_engine.steps import built, executable_for
from tremula.graph import Key
from tremula.plan import Location
from tremula.runtime.interpreter import Interpreter
from tremula.runtime.runner import Runner
from tremula.transforms.schedule import Copy, Repeat, Send, runs_in, walk

CPU = torch.device("cpu")
GPUS = [torch.device("cuda", index) for index in range(4)]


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


def test_a_spilled_activation_is_on_the_gpu_before_anything_reads_it():
    """The host does not wait for the copy out, so it must not touch the pinned memory."""
    run = Run(OPTIMIZERS["adam"], accumulation=8)
    step = built(Staged(2), GPUS[:1] * 2, run, activation_location=Location(off_chip=True))
    actions = [action for action, _ in walk(step.schedule.body)]
    assert any(isinstance(a, Copy) and a.target.key.kind == "spill" and not a.wait for a in actions)
    read = (ref for run in runs_in(actions) for ref in run.refs(run.routine.arguments))
    assert "spill" not in {ref.key.kind for ref in read}


class Frozen(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.table = torch.randn(4, 4)  # Neither a parameter nor a buffer, so a constant.

    def data(self, samples):
        return (torch.randn(samples, 4),)

    def forward(self, x):
        return poptorch.identity_loss(super().forward(x @ self.table), "mean")


def test_a_call_computes_in_float32_and_detaching_frees_its_constants(monkeypatch):
    run, model, held, tf32, emptied = Run(), Frozen(), [], [], []
    executable, _ = executable_for(model, run=run)

    def interpret(self, *_):
        held.extend(map(weakref.ref, self._fixed.values()))
        tf32.append(torch.backends.cudnn.allow_tf32)

    monkeypatch.setattr(Interpreter, "run", interpret)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    mode, allocate = FakeTensorMode(allow_non_fake_inputs=True), Runner._allocate

    def allocate_fakes(self):  # A real constant would be copied to a real GPU.
        self.step.constants.update({k: mode.from_tensor(x) for k, x in self.step.constants.items()})
        return allocate(self)

    monkeypatch.setattr(Runner, "_allocate", allocate_fakes)
    with mode:
        executable.attach(GPUS)
        executable.run(model.data(run.samples))
        assert executable.transformed.constants and all(x().is_cuda for x in held)
        executable.detach()
    assert emptied and [x() for x in held] == [None] * len(held)
    assert tf32 == [False] and torch.backends.cudnn.allow_tf32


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
