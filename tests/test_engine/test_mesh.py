"""Replicas on several devices of one process. PyTorch copies to "cpu:1" as it does to a GPU."""

import copy
import os
import signal
import threading
from dataclasses import replace

import pytest
import torch
from torch import nn

import poptorch
from tests.test_engine import tensor_parallel
from tests.test_engine.models import Staged, mlp
from tests.test_engine.oracle import OPTIMIZERS, Run
from tests.test_engine.plans import draw_case
from tests.test_engine.replicated import check_collectives
from tests.test_engine.steps import executable_for
from tests.test_engine.tensor_parallel import HIDDEN, WIDTH, Case, groups_of
from tremula import collectives
from tremula.errors import DeviceError, PlanError
from tremula.graph import Spec
from tremula.plan import Grouping, Location, Plan
from tremula.program import LOSS
from tremula.runtime import mesh, team
from tremula.runtime.executable import Executable
from tremula.transforms.parts import Part


@pytest.fixture
def devices(monkeypatch):
    def have(count):
        monkeypatch.setenv("TREMULA_DEVICE", f"cpu:{','.join(map(str, range(count)))}")

    have(2)
    return have


def test_holders_are_grouped_so_that_no_group_is_cut():
    for size, stride, each in (
        (s, t, e) for s in (1, 2, 3, 4) for t in (1, 2, 3) for e in (1, 2, 3, 4, 6)
    ):
        grouping, groups = Grouping(size, stride), groups_of(72, size, stride)
        for holder in range(72 // each):
            holders = grouping.across(each).members(holder)
            together = sorted(r for h in holders for r in range(h * each, (h + 1) * each))
            held = grouping.groups_at(holder, each)
            assert sorted(r for number in held for r in groups[number]) == together


@pytest.mark.parametrize(
    ("replicas", "stages", "count", "expected"),
    [
        (4, 1, 1, [[0]]),
        (4, 1, 2, [[0], [1]]),
        (4, 1, 3, [[0], [1], [2], [0]]),
        (2, 2, 2, [[0, 1]]),
        (4, 2, 4, [[0, 1], [2, 3]]),
        (2, 3, 2, [[0, 1, 0]]),
    ],
)
def test_replicas_that_share_devices_are_one_rank(replicas, stages, count, expected):
    real = [torch.device("cuda", ipu % count) for ipu in range(replicas * stages)]
    rows = mesh.place(Plan(replicas=replicas), real, stages)
    assert [[device.index for device in row] for row in rows] == expected


def test_replicas_must_spread_their_stages_alike():
    with pytest.raises(DeviceError, match="share devices alike"):
        mesh.place(Plan(replicas=2), [torch.device("cuda", i) for i in (0, 1, 2, 2)], 2)


def test_every_device_works_and_replicas_that_share_one_are_fused(devices):
    devices(4)
    run = Run(OPTIMIZERS["adamw-clipped"], replicas=4)
    model, options = Staged(2, norm=True), run.options()
    summary = run.check(copy.deepcopy(model), options, tolerance=1e-4)
    assert summary.devices == ("cpu:0", "cpu:1", "cpu:2", "cpu:3")
    trainer = poptorch.trainingModel(model, options)
    trainer.compile(*model.data(run.samples))
    assert trainer._executable.transformed.layout.lanes.replicas == 2


@pytest.mark.parametrize("seed", [s for s in range(200, 224) if draw_case(s)[1].replicas == 2])
def test_random_plan(devices, seed):
    model, run, options = draw_case(seed)
    devices(8)
    assert len(set(run.check(model, options, tolerance=1e-4).devices)) > 1


@pytest.mark.parametrize("seed", range(18))
def test_random_groups(devices, seed):
    replicas, count = [(4, 4), (8, 2), (8, 4), (6, 3), (12, 3), (6, 1)][seed % 6]
    devices(count)
    tensor_parallel.check(Case.draw(seed, replicas))


@pytest.mark.parametrize("backend", ["direct", "inductor"])
def test_collectives(devices, backend):
    check_collectives(backend=backend)


def test_a_device_holds_only_its_own_share(devices):
    devices(4)
    summary = tensor_parallel.check(Case(4, 2, accumulation=2, sharded=("Optimizer",)))
    one = 4 * WIDTH * HIDDEN
    assert summary.weights["up"].nbytes == summary.accumulators["up", 0].nbytes == one
    assert summary.optimizer_state["up", "mean"].nbytes == 4 * -(-WIDTH * HIDDEN // 2)


def test_inputs_are_shared_and_changed_as_on_one_device(devices):
    class Doubling(nn.Module):
        def forward(self, x):
            x.mul_(2)
            return x + torch.rand_like(x)

    def results(count):
        devices(count)
        options = poptorch.Options().replicationFactor(4).deviceIterations(3).randomSeed(1)
        options.inputReplicaGrouping(2, poptorch.CommGroupType.Orthogonal)
        model, x = poptorch.inferenceModel(Doubling(), options), torch.arange(12.0)
        return model(x), model(x), x

    torch.testing.assert_close(results(2), results(1))
    torch.testing.assert_close(results(4), results(1))


@pytest.mark.parametrize("count", [1, 2])
def test_each_replica_may_change_a_value_of_its_own(devices, count):
    class Totals(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.arange(8.0).view(4, 2))

        def forward(self, x):
            return self.total.add_(x.sum()) * 1

    devices(count)
    options = poptorch.Options().replicationFactor(4).deviceIterations(3).broadcastBuffers(False)
    model, x = poptorch.inferenceModel(Totals(), options), torch.randn(12)
    own = poptorch.CommGroupType.NoGrouping, 0, poptorch.VariableRetrievalMode.OnePerGroup
    model.per_replica_params["total"] = own
    expected = torch.arange(8.0).view(4, 2) + x.view(3, 4, 1).cumsum(0)
    torch.testing.assert_close(model(x), expected.flatten())
    torch.testing.assert_close(model._executable.read_state()["total"], expected[-1])


@pytest.mark.parametrize("backend", ["direct", "inductor"])
def test_ranks_may_take_different_branches(devices, backend):
    def product(x):
        return (x @ x).tanh()

    class Choosing(nn.Module):
        def forward(self, x):
            flag = x[0, 0] > 0
            (own,) = poptorch.cond(flag, product, [x], torch.neg, [x])
            (shared,) = poptorch.cond(flag, collectives.all_reduce, [x], torch.neg, [x])
            return own + shared

    x = torch.rand(2, 256, 256) / 16
    x[1, 0, 0] = -1
    options = poptorch.Options().replicationFactor(2)
    options.Tremula.backend(backend)
    model = poptorch.inferenceModel(Choosing(), options)
    expected = torch.cat([product(x[0]) + x.sum(0), -2 * x[1]])
    torch.testing.assert_close(model(x.flatten(0, 1)), expected)
    assert "if " in model.summary().schedule


def test_a_bad_label_on_the_second_device_changes_nothing(devices):
    model = mlp()
    trainer = poptorch.trainingModel(model, poptorch.Options().replicationFactor(2))
    (x, labels), before = model.data(4), copy.deepcopy(model.state_dict())
    with pytest.raises(poptorch.Error, match="Label 9"):
        trainer(x, torch.tensor([0, 0, 0, 9]))
    trainer.copyWeightsToHost()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert trainer(x, labels)[1].isfinite().all()


def test_ranks_compute_at_once_and_an_error_frees_those_that_wait():
    pair, both = team.Team(2, 0), threading.Barrier(2, timeout=60)

    def job(rank):
        with team.side_by_side():
            both.wait()
        if rank == failing:
            raise KeyError(rank)
        return team.meet(rank, lambda ranks: ranks[::-1])

    failing = 1
    with pytest.raises(KeyError):
        pair.run(job)
    failing = None
    assert pair.run(job) == [1, 0]


def test_ctrl_c_waits_for_every_rank():
    finished = []

    def job(rank):
        if rank == 0:
            os.kill(os.getpid(), signal.SIGINT)
        finished.append(team.meet(rank, list))

    with pytest.raises(KeyboardInterrupt):
        team.Team(2, 0).run(job)
    assert sorted(finished) == [0, 1]


@pytest.mark.parametrize("weight_location", [Location(), Location(False, True, 1, 1)])
def test_one_state_serves_training_on_two_devices_and_evaluation_on_one(weight_location):
    run, model = Run(OPTIMIZERS["adam"], iterations=1, accumulation=1, replicas=2), mlp()
    batches = [model.data(run.samples) for _ in range(3)]
    expected, losses = run.plain_loop(model, batches)
    training, _ = executable_for(model, run=run, weight_location=weight_location)
    graph = training.program.graph
    graph = graph.extract({key: node for key, node in graph.outputs.items() if key != LOSS})
    program = replace(training.program, graph=graph, parameters=frozenset())
    evaluation = Executable(program, Plan(replicas=2), training.state)
    training.attach([torch.device("cpu", index) for index in range(2)])
    evaluation.attach([torch.device("cpu", 0)] * 2)
    for batch, loss in zip(batches, losses, strict=True):
        torch.testing.assert_close(evaluation.run(batch)[-1].flatten(), loss)
        training.run(batch)
    torch.testing.assert_close(training.read_state(), dict(expected))


def test_a_domain_that_cuts_across_a_weights_groups_is_refused():
    part = Part(Spec((2, 9), torch.float32), Grouping(4), replicas=1, ranks=8, rank=0)
    assert part.sharded_over(Grouping(2, 2)).stored.shape == (1, 5)
    assert part.sharded_over(Grouping(8)).stored.shape == (1, 3)
    with pytest.raises(PlanError, match="cuts across"):
        part.sharded_over(Grouping(2, 4))


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("backend", ["direct", "inductor"])
def test_replicas_on_two_gpus(monkeypatch, backend):
    monkeypatch.setenv("TREMULA_DEVICE", "cuda:0,1")
    case = Case(4, 2, talking=(2, 2), sharded=("Optimizer",), backend=backend)
    assert tensor_parallel.check(case).devices == ("cuda:0", "cuda:1")
