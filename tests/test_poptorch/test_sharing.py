"""Weights that a model only reads are not held again, yet behave as a copy would."""

import copy

import pytest
import torch
from torch import nn

import poptorch
from tests.test_poptorch.support import assert_same_weights, batch, eager_steps, trained
from tremula._torch.storage import address

X = batch()[0]


def addresses(wrapper):
    tensors = wrapper._executable.state.tensors
    return {key.name: address(x) for key, x in tensors.items() if key.kind == "state"}


@pytest.mark.parametrize("compiled_first", [False, True])
def test_inference_uses_the_trainers_tensors(compiled_first):
    trainer, model, reference = trained(0)
    inference = poptorch.inferenceModel(model)
    if compiled_first:
        inference(X)
    for _ in range(2):
        trainer(*batch())
        eager_steps(reference)
        torch.testing.assert_close(inference(X), reference(X))
        assert addresses(inference) == addresses(trainer)
        assert not inference._executable.state.derived


@pytest.mark.parametrize("to_trainer", [False, True])
def test_a_copy_to_one_wrapper_does_not_reach_the_other(to_trainer):
    trainer, model, reference = trained()
    inference = poptorch.inferenceModel(model)
    inference(X)
    edited = copy.deepcopy(reference)
    nn.init.ones_(edited.second.weight)
    (trainer if to_trainer else inference).load_state_dict(edited.state_dict())
    torch.testing.assert_close(inference(X), (reference if to_trainer else edited)(X))
    trainer(*batch())
    eager_steps(expected := edited if to_trainer else reference)
    assert_same_weights(model, expected)
    torch.testing.assert_close(inference(X), expected(X))


def test_a_wrapper_of_one_layer_does_not_follow_the_training():
    trainer, model, reference = trained()
    inference = poptorch.inferenceModel(model.first)
    inference(X)
    assert addresses(inference)["weight"] == addresses(trainer)["first.weight"]
    trainer(*batch())
    torch.testing.assert_close(inference(X), reference.first(X))


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(1024, 256).requires_grad_(False), nn.Linear(256, 1)

    def forward(self, ids):
        return poptorch.identity_loss(self.head(self.table(ids)), "sum")


@pytest.mark.parametrize("wrap", [poptorch.inferenceModel, poptorch.trainingModel])
@pytest.mark.parametrize("edit", [lambda w: w.mul_(2), lambda w: w.data.numpy().fill(1)])
def test_frozen_weights_share_the_hosts_memory_until_it_is_edited(wrap, edit):
    model, ids = Frozen(), torch.arange(4)
    wrapper, table = wrap(model), copy.deepcopy(model.table)
    wrapper(ids)
    wrapper.copyWeightsToHost()
    assert addresses(wrapper)["table.weight"] == address(model.table.weight)
    edit(model.table.weight)
    expected = model.head(table(ids)).sum()
    torch.testing.assert_close(wrapper(ids), expected)
    expected = model(ids)
    wrapper.copyWeightsToDevice()
    torch.testing.assert_close(wrapper(ids), expected)


def test_memory_that_numpy_also_has_is_copied():
    model, ids = Frozen(), torch.arange(4)
    array, wrapper = model.table.weight.numpy(), poptorch.inferenceModel(model)
    expected = wrapper(ids)
    array.fill(0)
    assert wrapper(ids) == expected
