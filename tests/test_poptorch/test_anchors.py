"""``anchorTensor``, against the values that eager PyTorch holds."""

import pytest
import torch

import poptorch
from tests.test_poptorch.support import Regression, assert_same_weights, batch, twins


def anchoring(*names, mode=None):
    options = poptorch.Options()
    for name in names:
        options.anchorTensor(name, name, mode)
    return options


def test_every_kind_of_tensor():
    model, reference = twins()
    x, target = batch()
    hidden = reference.first(x)
    hidden.retain_grad()
    loss = torch.nn.functional.mse_loss(reference.second(hidden.tanh()), target)
    loss.backward()
    weight = reference.first.weight
    expected = {
        "input": x,
        "input/1": target,
        "first:0": hidden,
        "first.weight": weight,
        "loss": loss,
        "Gradient___first:0": hidden.grad * 8,
        "Gradient___first.weight": weight.grad * 8,
        "UpdatedVar___first.weight": weight - 0.1 * weight.grad.sign(),
        "Accl1___first.weight": 0.1 * weight.grad,
        "finalLossScale": torch.tensor(8.0),
    }
    optimizer = poptorch.optim.Adam(model.parameters(), lr=0.1, loss_scaling=8.0)
    trainer = poptorch.trainingModel(model, anchoring(*expected), optimizer)
    assert len(trainer(x, target)) == 2
    anchored = {name: trainer.getAnchoredTensor(name) for name in expected}
    torch.testing.assert_close(anchored, expected)


def test_every_listed_name_can_be_anchored_and_training_is_unchanged():
    model, reference = twins()
    plain = poptorch.trainingModel(reference)
    plain(*batch())
    names = plain.getTensorNames()
    trainer = poptorch.trainingModel(model, anchoring(*names))
    trainer(*batch())
    assert all(trainer.getAnchoredTensor(name).isfinite().all() for name in names)
    assert_same_weights(model, reference)


@pytest.mark.parametrize(
    ("mode", "select"),
    [
        (poptorch.OutputMode.All, lambda rows: rows),
        (poptorch.OutputMode.Final, lambda rows: rows[-2:]),
        (poptorch.OutputMode.Sum, lambda rows: rows.view(3, 2, 4).sum(0)),
    ],
)
def test_an_anchor_has_its_own_output_mode(mode, select):
    model, (x, _) = Regression(), batch(6)
    options = anchoring("first:0", mode=mode).deviceIterations(3).replicationFactor(2)
    compiled = poptorch.inferenceModel(model, options)
    torch.testing.assert_close(compiled(x), model(x))
    torch.testing.assert_close(compiled.getAnchoredTensor("first:0"), select(model.first(x)))


@pytest.mark.parametrize(
    ("name", "message"),
    [("Gradient___frist.bias", "Did you mean Gradient___first.bias"), ("finalLossScale", "Final")],
)
def test_bad_anchors_raise_at_compilation(name, message):
    options = anchoring(name, mode=poptorch.OutputMode.All).deviceIterations(2)
    with pytest.raises(poptorch.Error, match=message):
        poptorch.trainingModel(Regression(), options).compile(*batch())
