"""The differences from an IPU that docs/migrating.md states and a program can see."""

import pytest
import torch
import torch.nn.functional as F

import poptorch


def test_int64_is_narrowed_only_on_the_way_out():
    large = torch.tensor([2**20])
    result = poptorch.inferenceModel(lambda x: x * x // 2**30)(large)
    assert (result.dtype, result.item()) == (torch.int32, 2**10)


def test_half_activations_overflow_on_a_cpu_only_in_casts_and_outputs():
    def model(x):
        return x * x / 1000, x * x, (x.float() * x).half() / 1000

    results = poptorch.inferenceModel(model)(torch.tensor([1000.0]).half())
    assert [result.item() for result in results] == [1000, torch.inf, torch.inf]


class Shift(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4000).half())

    def forward(self, x):
        return self.weight + x, poptorch.identity_loss(self.weight, "sum")


def test_stochastic_rounding_reaches_weights_but_not_activations():
    model, small = Shift(), 2.0**-13  # A quarter of the gap below 1.
    options = poptorch.Options()
    options.Precision.enableStochasticRounding(True)
    trainer = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), small))
    shifted, _ = trainer(torch.full((4000,), -small).half())
    assert shifted.eq(1).all()
    assert model.weight.lt(1).float().mean().item() == pytest.approx(0.25, abs=0.03)


class TwoStages(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(4, 4)
        self.second = poptorch.BeginBlock(torch.nn.Linear(4, 3), ipu_id=1)

    def forward(self, x, labels):
        return F.cross_entropy(self.second(self.first(x)), labels)


def test_stages_merge_replicas_share_weights_and_a_bad_label_changes_nothing():
    model, options = TwoStages(), poptorch.Options().replicationFactor(2)
    options.Training.gradientAccumulation(3)
    trainer = poptorch.trainingModel(model, options)
    trainer(torch.randn(6, 4), torch.tensor([0, 1, 2] * 2))
    summary = trainer.summary()
    assert (summary.stages, summary.recomputed_segments) == (1, 0)
    assert summary.weights["first.weight"].nbytes == model.first.weight.nbytes

    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(poptorch.Error, match=r"label|target"):
        trainer(torch.randn(6, 4), torch.tensor([0, 1, 3] * 2))
    trainer.copyWeightsToHost()
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
