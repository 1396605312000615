"""Direct, compiled, fused and unfused runs all give the weights of the plain loop."""

import pytest
import torch
from torch import nn

from tests.test_engine.models import MODELS, Classifier, mlp
from tests.test_engine.oracle import OPTIMIZERS, Run

WAYS = pytest.mark.parametrize(
    ("backend", "fusion"),
    [("direct", 1), ("direct", 2), ("direct", 4), ("inductor", 1), ("inductor", 4)],
)


@WAYS
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizer(optimizer, backend, fusion):
    run = Run(OPTIMIZERS[optimizer])
    summary = run.check(mlp(), run.options(backend, fusion))
    assert (summary.backend, summary.fusion_width) == (backend, fusion)


@WAYS
@pytest.mark.parametrize("model", MODELS)
def test_model(model, backend, fusion):
    run = Run()
    summary = run.check(MODELS[model](), run.options(backend, fusion))
    assert summary.backend == backend
    if model == "feedback-buffer":
        assert summary.fusion_width == 1
        assert "layers.1.average" in summary.fusion_reason
    else:
        assert summary.fusion_width == fusion


@pytest.mark.parametrize("fusion", [1, 4])
@pytest.mark.parametrize("model", MODELS)
def test_replicas_in_one_process(model, fusion):
    run = Run(replicas=2, mean=False)
    run.check(MODELS[model](), run.options(fusion=fusion).broadcastBuffers(False), 1e-4)


def test_combined_sgd_needs_no_accumulator():
    combined, separate = Run(OPTIMIZERS["sgd-combined"]), Run(OPTIMIZERS["sgd-momentum"])
    assert not combined.check(mlp(), combined.options(fusion=1)).accumulators
    assert len(separate.check(mlp(), separate.options(fusion=1)).accumulators) == 4


def test_frequencies_of_indices_are_counted_in_each_micro_batch():
    model = Classifier(nn.Embedding(3, 4, scale_grad_by_freq=True))
    model.data = lambda count: (torch.randint(3, (count,)), torch.randint(4, (count,)))
    assert Run().check(model, Run().options()).fusion_width == 4


@pytest.mark.parametrize("height", [1, 3])
def test_the_instance_norm_of_one_image(height):
    layers = (nn.Conv2d(2, 4, 1), nn.InstanceNorm2d(4), nn.Flatten(), nn.Linear(20 * height, 4))
    run = Run(accumulation=1, micro_batch=1)
    run.check(Classifier(*layers, shape=(2, height, 5)), run.options())
