"""Annotations for IPU hardware: they are checked, and change no value or gradient."""

import pytest
import torch
from torch import nn

import poptorch
from tests.test_poptorch.support import Regression, assert_same_weights, batch, eager_steps, twins

OVERLAP = poptorch.OverlapMode.OverlapAccumulationLoop
convolve = nn.functional.conv1d


def with_io_tiles():
    options = poptorch.Options().setExecutionStrategy(poptorch.ShardedExecution())
    options.TensorLocations.numIOTiles(32)
    return options


def test_hints_leave_training_as_it_is():
    class Hinted(Regression):
        def forward(self, x, target):
            x, target = poptorch.set_overlap_for_input((x, target), OVERLAP)
            with poptorch.NameScope("first"), poptorch.Attribute(__outline={"layer": "first"}):
                x = poptorch.set_available_memory(self.first(x), 0.3)
            with poptorch.MultiConv().partialsTypes([torch.half, torch.float]).cycleBackOff(0.3):
                one = torch.ones(1, 1, 1)
                x = (convolve(x[:, None], one) + convolve(x[:, None], one))[:, 0] / 2
            out = self.second(poptorch.nop(x).tanh())
            loss = nn.functional.mse_loss(out, target)
            return poptorch.set_overlap_for_output(out, OVERLAP), loss

    (model, _), (reference, _) = twins(Hinted), twins()
    poptorch.trainingModel(model, with_io_tiles())(*batch())
    eager_steps(reference)
    assert_same_weights(model, reference)


def inside(*contexts, function=lambda x: convolve(x, x)):
    def model(x):
        with contexts[0]:
            return inside(*contexts[1:])(x) if contexts[1:] else function(x)

    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: poptorch.nop(1), "must take a torch.tensor"),
        (lambda x: poptorch.set_available_memory(x, 1.5), "from 0 to 1"),
        (lambda x: poptorch.set_overlap_for_input(x + 1, OVERLAP), "not a tensor input"),
        (lambda x: poptorch.set_overlap_for_input(x, OVERLAP) + x, "the only op"),
        (lambda x: poptorch.set_overlap_for_output(x, OVERLAP) + 1, "not a tensor output"),
        (inside(poptorch.MultiConv(), poptorch.MultiConv()), "Nested"),
        (inside(poptorch.MultiConv(), function=torch.sin), "holds no convolution"),
        (inside(poptorch.MultiConv().enableConvDithering([True] * 2)), "2 values for 1"),
    ],
)
def test_misuse(model, message):
    with pytest.raises(poptorch.Error, match=message):
        poptorch.inferenceModel(model, with_io_tiles())(torch.ones(1, 1, 2))


def test_overlap_needs_io_tiles_and_no_pipeline():
    sharded = poptorch.Options().setExecutionStrategy(poptorch.ShardedExecution())
    for options, message in ((None, "switch to poptorch.Sharded"), (sharded, "No IO tiles")):
        model = poptorch.inferenceModel(
            lambda x: poptorch.set_overlap_for_output(x + 1, OVERLAP), options
        )
        with pytest.raises(poptorch.Error, match=message):
            model(torch.ones(1))
