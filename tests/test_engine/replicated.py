"""Checks of what replicas do together. Each runs in one process, or in every one of several."""

import copy

import pytest
import torch
from torch import nn

import poptorch
from tests.test_engine.models import Staged, mlp
from tests.test_engine.oracle import OPTIMIZERS, Run
from tests.test_engine.plans import check_across_processes, own_share, process_options
from tremula import collectives

REPLICAS = 4


class Talking(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 3))

    def forward(self, x):
        h = (x @ self.weight).tanh()
        pairs = collectives.all_gather(h, group_size=2, stride=2)
        y = collectives.all_to_all(h) * collectives.all_reduce(h) + pairs[0] * pairs[1]
        y = y * (collectives.replica_index() + 1) + collectives.all_reduce(h, group_size=2)
        return y, poptorch.identity_loss(y.square(), "mean")


def check_collectives(processes=1, index=0, backend="direct"):
    model, x = Talking(), torch.randn(2, REPLICAS, REPLICAS, 3)  # Accumulation, replica, row.
    weight = model.weight.detach().clone().requires_grad_()
    h = (x @ weight).tanh()
    expected = torch.stack(
        [
            (h[:, :, r] * h.sum(1) + h[:, r % 2] * h[:, r % 2 + 2]) * (r + 1)
            + h[:, r // 2 * 2 : r // 2 * 2 + 2].sum(1)
            for r in range(REPLICAS)
        ],
        1,
    )
    expected.square().mean().backward()
    options = process_options(REPLICAS // processes, processes, index)
    options.outputMode(poptorch.OutputMode.All).Training.gradientAccumulation(2)
    options.Tremula.backend(backend)
    trainer = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 0.01))
    own_x, own_y = own_share([x.view(-1, 3), expected.view(-1, 3)], 2, processes, index)
    torch.testing.assert_close(trainer(own_x)[0], own_y, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.weight.data, weight.data - 0.01 * weight.grad)
    assert trainer.summary().backend == backend


class PerGroup(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.common = nn.Parameter(torch.randn(2, 3)), nn.Parameter(torch.randn(3))

    def forward(self, x):
        return poptorch.identity_loss((x * self.own + self.common).square(), "mean")


def check_weight_groups(processes=1, index=0):
    for kind, members in (("Consecutive", [0, 0, 1, 1]), ("Orthogonal", [0, 1, 0, 1])):
        model, x = PerGroup(), torch.randn(REPLICAS, 3)
        plain = copy.deepcopy(model)
        (x * plain.own[members] + plain.common).square().mean(1).sum().backward()
        options = process_options(REPLICAS // processes, processes, index)
        optimizer = poptorch.optim.SGD(model.parameters(), 0.1)
        trainer = poptorch.trainingModel(model, options, optimizer)
        retrieval = poptorch.VariableRetrievalMode.OnePerGroup
        trainer.own.replicaGrouping(getattr(poptorch.CommGroupType, kind), 2, retrieval)
        trainer(*own_share([x], 1, processes, index))
        torch.testing.assert_close(model.own.data, plain.own.data - 0.025 * plain.own.grad)
        torch.testing.assert_close(model.common.data, plain.common.data - 0.025 * plain.common.grad)


def _sharded_options(run, processes, index, backend="direct"):
    options = run.options(backend, options=process_options(1, processes, index))
    sharded = poptorch.TensorLocationSettings().useReplicatedTensorSharding(True)
    options.TensorLocations.setOptimizerLocation(sharded.minElementsForReplicatedTensorSharding(7))
    return options


def check_sharding(processes, index, backend):
    """Norms over a whole weight, or all of them, are right although no process has one."""
    for optimizer in ("lamb", "adamw-clipped"):
        run = Run(OPTIMIZERS[optimizer], replicas=processes)
        options = _sharded_options(run, processes, index, backend)
        summary = check_across_processes(Staged(1), run, options, processes, index)
        assert summary.backend == backend
        odd, small = (summary.optimizer_state[f"layers.0.{n}.bias", "mean"] for n in (0, 4))
        assert (odd.sharded, odd.nbytes) == (True, 4 * -(-7 // processes))
        assert (small.sharded, small.nbytes) == (False, 4 * 6)


def check_half_weights_stay_equal(processes, index):
    model, run = mlp().half(), Run(replicas=processes)
    options = _sharded_options(run, processes, index).randomSeed(index)
    options.Precision.enableStochasticRounding(True)
    trainer = poptorch.trainingModel(model, options, run.optimizer.build(model))
    x, labels = model.data(run.samples // processes)
    trainer(x.half(), labels)
    own = torch.cat([weight.data.flatten() for weight in model.parameters()]).float()
    everyone = [torch.empty_like(own) for _ in range(processes)]
    torch.distributed.all_gather(everyone, own)
    assert all(torch.equal(own, other) for other in everyone)


def check_bad_label_stops_every_process(processes, index):
    model = mlp()
    trainer = poptorch.trainingModel(model, process_options(1, processes, index))
    x, labels = model.data(2)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(poptorch.Error, match="Label 9" if index == 1 else "Process 1"):
        trainer(x, torch.full_like(labels, 9) if index == 1 else labels)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert trainer(x, labels)[1].isfinite()


if __name__ == "__main__":
    import popdist
    from tests.test_engine.plans import draw_case

    place = popdist.getNumInstances(), popdist.getInstanceIndex()
    for seed in range(100, 116):
        print("plan", seed)
        check_across_processes(*draw_case(seed, *place), *place)
    for check, *arguments in (
        (check_collectives,),
        (check_collectives, "inductor"),
        (check_weight_groups,),
        (check_sharding, "direct"),
        (check_sharding, "inductor"),
        (check_half_weights_stay_equal,),
        (check_bad_label_stops_every_process,),
    ):
        print(check.__name__, *arguments)
        torch.manual_seed(0)
        check(*place, *arguments)
    print("all checks passed")
