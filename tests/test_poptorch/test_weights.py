"""When weights move between the user's model and the executable."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import poptorch
from tests.test_poptorch.support import (
    Regression,
    assert_same_weights,
    batch,
    eager_steps,
    trained,
    twins,
)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        lambda m: m.first.weight + 0,
        lambda m: m.first.weight.data,
        lambda m: m.first.weight[1],
        lambda m: m.first.weight.tolist(),
        lambda m: torch.cat(tensors=[m.first.bias, m.second.bias]),
        lambda m: torch.zeros(4).copy_(m.first.bias),
        lambda m: torch.from_numpy(np.array(m.first.bias.detach().numpy())),
        lambda m: m(batch()[0]),
        lambda m: m.double().first.weight,
        lambda m: saved(m.state_dict()),
        lambda m: saved(m.first.weight),
        lambda m: copy.deepcopy(m).state_dict(),
        lambda m: pickle.loads(pickle.dumps(m)).state_dict(),
    ],
)
@pytest.mark.parametrize("unwrapped", [False, True])
def test_any_read_sees_the_trained_weights(read, unwrapped):
    _trainer, model, reference = trained()
    if unwrapped:  # A second handle on the same tensors, which only they can keep up to date.
        model = copy.copy(model)
    torch.testing.assert_close(read(model), read(reference), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(
    "read",
    [
        lambda m: nn.Parameter(m.first.weight),
        lambda m: [torch.as_tensor(p, dtype=torch.float16) for p in m.parameters()],
    ],
)
def test_constructors_see_weights_reached_through_the_model(read):
    _trainer, model, reference = trained()
    torch.testing.assert_close(read(model), read(reference))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_have_the_original_classes(duplicate):
    _, model, _ = trained()
    twin = duplicate(model)
    assert type(twin) is Regression
    assert all(type(p) is nn.Parameter and not vars(p) for p in twin.parameters())


def test_only_reading_values_copies_weights():
    trainer, model, _ = trained()
    trainer._optimizer.zero_grad()
    trainer.setOptimizer(trainer._optimizer)
    model.train()
    assert trainer.copyWeightsToHostIfNeeded()
    assert not trainer.copyWeightsToHostIfNeeded()


def test_host_edits_wait_for_a_copy():
    model, reference = twins()
    inference, x = poptorch.inferenceModel(model), batch()[0]
    inference(x)
    nn.init.zeros_(model.second.weight)
    torch.testing.assert_close(inference(x), reference(x))
    inference.copyWeightsToDevice()
    torch.testing.assert_close(inference(x), model(x))
    inference.load_state_dict(reference.state_dict())
    torch.testing.assert_close(inference(x), reference(x))


def test_an_edit_after_training_keeps_the_rest_of_the_training():
    trainer, model, reference = trained()
    for each in (model, reference):
        nn.init.ones_(each.first.bias)
    trainer.copyWeightsToDevice()
    trainer(*batch())
    eager_steps(reference)
    assert_same_weights(model, reference)


def test_inference_follows_training():
    trainer, model, reference = trained()
    inference, x = poptorch.inferenceModel(model), batch()[0]
    for finish in (lambda: None, trainer.detachFromDevice, trainer.destroy):
        inference(x)
        trainer(*batch())
        finish()
        eager_steps(reference)
        torch.testing.assert_close(inference(x), reference(x))


def test_a_trained_model_can_be_a_constant_of_another():
    _, model, reference = trained()
    student = poptorch.inferenceModel(lambda x: x + model.first.bias)
    torch.testing.assert_close(student(torch.zeros(4)), reference.first.bias)


def test_two_trainers_each_report_the_weights_that_they_train():
    model, reference = twins()
    trainers = []
    for frozen in (model.first, model.second):
        model.requires_grad_(True)
        frozen.requires_grad_(False)
        trainers.append(poptorch.trainingModel(copy.copy(model)))
        trainers[-1].compile(*batch())
    for trainer in trainers:
        trainer(*batch())
    eager_steps(reference)
    assert_same_weights(model, reference)


def test_wrapping_twice_needs_destroy():
    trainer, model, reference = trained()
    with pytest.raises(RuntimeError, match="already been wrapped"):
        poptorch.trainingModel(model)
    model.destroy()
    assert type(model) is Regression
    with pytest.raises(poptorch.Error, match="has been destroyed"):
        trainer.copyWeightsToHost()
    trainer(*batch())
    eager_steps(reference)
    assert_same_weights(model, reference)


def test_dropping_the_executor_frees_its_ipu_and_keeps_the_training():
    model, reference = twins()
    options = poptorch.Options().useIpuId(5)
    optimizer = poptorch.optim.Adam(model.parameters())
    gc.disable()
    try:
        for _ in range(2):
            trainer = poptorch.trainingModel(model, options, optimizer)
            trainer(*batch())
            reference_to_trainer = weakref.ref(trainer)
            del trainer
            assert reference_to_trainer() is None
    finally:
        gc.enable()
    eager_steps(reference, torch.optim.Adam(reference.parameters()), steps=2)
    assert_same_weights(model, reference)


def test_an_executor_can_be_pickled():
    trainer, _, reference = trained()
    twin = pickle.loads(pickle.dumps(trainer))
    twin(*batch())
    eager_steps(reference)
    assert_same_weights(twin, reference)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))
        self.register_buffer("offset", torch.zeros(1))

    def forward(self, x):
        self.total += x
        return self.total + self.offset


def test_buffers_change_in_inference_and_copy_by_name():
    model = Counter()
    inference = poptorch.inferenceModel(model, poptorch.Options().updatableNamedBuffers(["offset"]))
    assert [inference(torch.ones(1)).item() for _ in range(2)] == [1, 2]
    assert model.total == 0
    model.offset += 10
    inference.copyNamedBuffersToDevice()
    assert inference(torch.ones(1)) == 13
    inference.copyWeightsToHost()
    assert model.total == 3


def test_replicas_need_permission_to_change_buffers():
    options = poptorch.Options().replicationFactor(2)
    x = torch.tensor([1.0, 5.0])
    with pytest.raises(poptorch.Error, match=r"broadcastBuffers\(False\)"):
        poptorch.inferenceModel(Counter(), options)(x)
    inference = poptorch.inferenceModel(Counter(), options.clone().broadcastBuffers(False))
    inference(x)
    assert inference(x).tolist() == [2, 10]


def test_batch_norm_is_exempt_and_reports_the_first_replica():
    class Normalised(nn.BatchNorm1d):
        def forward(self, x):
            return poptorch.identity_loss(super().forward(x), "mean")

    model, x = Normalised(3), batch()[0]
    poptorch.trainingModel(model, poptorch.Options().replicationFactor(2))(x)
    torch.testing.assert_close(model.running_mean, 0.1 * x[:2].mean(0))


@pytest.mark.parametrize(
    ("kind", "gradients"),
    [(poptorch.CommGroupType.Consecutive, [3, 12]), (poptorch.CommGroupType.Orthogonal, [5, 10])],
)
def test_replica_grouping(kind, gradients):
    class Grouped(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.zeros(2, 1))

        def forward(self, x):
            return poptorch.identity_loss(self.w * x, "sum")

    model, options = Grouped(), poptorch.Options().replicationFactor(4)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    trainer = poptorch.trainingModel(model, options)
    trainer.w.replicaGrouping(kind, 2, poptorch.VariableRetrievalMode.OnePerGroup)
    trainer(torch.tensor([1.0, 2.0, 4.0, 8.0]))
    torch.testing.assert_close(trainer.w.flatten(), -0.01 * torch.tensor(gradients))
