import copy
import io
import pickle

import pytest
import torch

import poptorch
from poptorch import optim
from tests.test_poptorch.support import assert_same_weights, batch, eager_steps, twins

OURS = [
    (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1, "loss_scaling": 8.0}),
    (optim.SGD, {"momentum": 0.9, "use_combined_accum": True, "velocity_scaling": 4.0}),
    (optim.SGD, {"momentum": 0.5, "nesterov": True}),
    (optim.Adam, {"weight_decay": 0.5}),
    (optim.AdamW, {"weight_decay": 0.5, "betas": (0.5, 0.7)}),
    (optim.RMSprop, {"momentum": 0.5, "centered": True}),
    (optim.LAMB, {"max_weight_norm": 0.5}),
    (optim.LAMB, {"bias_correction": False}),
]
TORCH = [
    (torch.optim.SGD, {"momentum": 0.9}),
    (torch.optim.Adam, {"weight_decay": 0.5}),
    (torch.optim.Adam, {"weight_decay": 0.5, "decoupled_weight_decay": True}),
    (torch.optim.AdamW, {"weight_decay": 0.5}),
    (torch.optim.RMSprop, {"weight_decay": 0.1}),
]


@pytest.mark.parametrize(("kind", "settings"), OURS + TORCH)
def test_the_device_follows_the_cpu_with_groups_and_a_scheduler(kind, settings):
    def make(model):
        groups = [{"params": model.first.parameters(), "lr": 0.03}]
        groups.append({"params": model.second.parameters()})
        optimizer = kind(groups, lr=0.01, **settings)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    model, reference = twins()
    (optimizer, schedule), (eager, eager_schedule) = make(model), make(reference)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    for _ in range(3):
        trainer(*batch())
        schedule.step()
        trainer.setOptimizer(optimizer)
        eager_steps(reference, eager)
        eager_schedule.step()
    assert_same_weights(model, reference)


def test_lamb_on_the_cpu_follows_its_formula():
    weight = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
    weight.grad = torch.tensor([2.0, -1.0])
    optim.LAMB([weight], lr=0.1, weight_decay=0.5, max_weight_norm=2.0).step()
    step = torch.tensor([1 + 1.5, -1 + 2.0])
    torch.testing.assert_close(weight.data, torch.tensor([3.0, 4.0]) - 0.1 * 2 * step / step.norm())


def test_changes_wait_for_set_optimizer():
    model, reference = twins()
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    optimizer.param_groups[0]["lr"] = 1.0
    trainer(*batch())
    eager_steps(reference)
    assert_same_weights(model, reference)


def test_weights_outside_every_group_train_with_the_defaults():
    model, reference = twins()
    groups = [{"params": model.first.parameters(), "lr": 0.0}]
    poptorch.trainingModel(model, optimizer=optim.SGD(groups, lr=0.1))(*batch())
    eager_steps(reference, torch.optim.SGD(reference.second.parameters(), lr=0.1))
    assert_same_weights(model, reference)


def test_clipping_uses_one_norm():
    model, reference = twins()
    optimizer = optim.SGD(model.parameters(), lr=1.0, max_grad_norm=0.05)
    poptorch.trainingModel(model, optimizer=optimizer)(*batch())
    reference(*batch())[1].backward()
    torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.05)
    torch.optim.SGD(reference.parameters(), lr=1.0).step()
    assert_same_weights(model, reference)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda m: optim.SGD(m.parameters(), 1.0, momentum=0.5), "markAsVariable.'momentum'"),
        (lambda m: optim.SGD(m.parameters(), 1.0, loss_scaling=2.0), "loss_scaling was compiled"),
        (lambda m: optim.SGD(m.parameters(), 1.0, max_grad_norm=1.0), "max_grad_norm cannot"),
        (lambda m: optim.Adam(m.parameters()), "type cannot change"),
        (lambda m: optim.SGD([{"params": [p]} for p in m.parameters()], 1.0), "number of param"),
    ],
)
def test_a_refused_replacement_changes_nothing(replacement, message):
    model, reference = twins()
    trainer = poptorch.trainingModel(model)
    trainer(*batch())
    with pytest.raises(poptorch.Error, match=message):
        trainer.setOptimizer(replacement(model))
    trainer(*batch())
    eager_steps(reference, steps=2)
    assert_same_weights(model, reference)


def test_an_attribute_marked_variable_can_change():
    model, reference = twins()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    optimizer.variable_attrs.markAsVariable("weight_decay")
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer.compile(*batch())
    optimizer.param_groups[0]["weight_decay"] = 0.5
    trainer.setOptimizer(optimizer)
    trainer(*batch())
    eager_steps(reference, torch.optim.SGD(reference.parameters(), lr=0.1, weight_decay=0.5))
    assert_same_weights(model, reference)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda p: torch.optim.Adam(p, amsgrad=True), ValueError),
        (lambda p: optim.SGD(p, 0.1, maximize=True), ValueError),
        (lambda p: optim.SGD(p, 0.1, loss_scaling=0.0), ValueError),
        (lambda p: optim.Adam(p, max_grad_norm=float("nan")), ValueError),
        (lambda p: optim.Adam(p, accum_type=torch.int32), AssertionError),
        (torch.optim.Adagrad, AssertionError),
    ],
)
def test_unsupported_optimisers_raise_and_leave_the_model_unwrapped(make, error):
    model, reference = twins()
    with pytest.raises(error):
        poptorch.trainingModel(model, optimizer=make(model.parameters()))
    assert type(model) is type(reference)


def test_an_optimiser_of_another_model_is_refused():
    model, other = twins()
    with pytest.raises(poptorch.Error, match="not one of this model's parameters"):
        poptorch.trainingModel(model, optimizer=optim.Adam(other.parameters()))(*batch())


@pytest.mark.parametrize("compiled_first", [False, True])
@pytest.mark.parametrize(("kind", "settings"), OURS)
def test_a_checkpoint_resumes_exactly(kind, settings, compiled_first):
    model, resumed = twins()
    optimizer = kind(model.parameters(), lr=0.02, **settings)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    for _ in range(2):
        trainer(*batch())
    file = io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    trainer(*batch())

    weights, state = torch.load(io.BytesIO(file.getvalue()))
    changed = {"loss_scaling": 2.0} if "loss_scaling" in settings else {}
    second = kind(resumed.parameters(), lr=0.5, **settings | changed)
    resumer = poptorch.trainingModel(resumed, optimizer=second)
    if compiled_first:
        resumer(*batch())
    resumer.load_state_dict(weights)
    second.load_state_dict(state)
    resumer(*batch())
    assert_same_weights(resumed, model, rtol=0, atol=0)


def test_state_has_popart_names_and_the_chosen_types():
    model, reference = twins()
    optimizer = optim.Adam(model.parameters(), lr=0.25, first_order_momentum_accum_type=torch.half)
    assert optimizer.state_dict()["ipu_state"] is None
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer(*batch())
    reference(*batch())[1].backward()
    gradient = reference.first.bias.grad
    for each in (optimizer, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        state = each.state_dict()
        assert state["ipu_param"]["learningRate___specific___first.bias"] == 0.25
        tensors = state["ipu_state"]
        assert tensors["Step___first.bias"] == 1
        torch.testing.assert_close(tensors["Accl1___first.bias"], (0.1 * gradient).half())
        torch.testing.assert_close(tensors["Accl2___first.bias"], 0.001 * gradient**2)


def test_bad_states_are_refused_and_training_carries_on():
    model, reference = twins()
    optimizer, eager = optim.Adam(model.parameters()), torch.optim.Adam(reference.parameters())
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer(*batch())
    state = optimizer.state_dict()
    with pytest.raises(RuntimeError, match="Only IPU optimizer states"):
        optimizer.load_state_dict(eager.state_dict())
    with pytest.raises(RuntimeError, match="format version 99"):
        optimizer.load_state_dict(state | {"ipu_version": 99})
    state["ipu_state"]["Accl1___first.bias"] = torch.zeros(9)
    optimizer.load_state_dict(state)
    with pytest.raises(poptorch.Error, match=r"Accl1___first\.bias has shape"):
        trainer(*batch())
    trainer(*batch())
    eager_steps(reference, eager, steps=2)
    assert_same_weights(model, reference)


TORCH_OPTIMIZERS = [
    lambda weights: torch.optim.AdamW(weights, lr=0.1),
    lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9),
    lambda weights: torch.optim.RMSprop(weights, momentum=0.5, centered=True),
]


@pytest.mark.parametrize("make", TORCH_OPTIMIZERS)
def test_torch_optimizers_exchange_state_with_eager_pytorch(make):
    model, reference = twins()
    optimizer, eager = make(model.parameters()), make(reference.parameters())
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    eager_steps(reference, eager)
    trainer.load_state_dict(reference.state_dict())
    optimizer.load_state_dict(copy.deepcopy(eager.state_dict()))
    for afterwards in (lambda: None, trainer.destroy, lambda: None):
        trainer(*batch())
        afterwards()
        eager_steps(reference, eager)
        for each in (pickle.loads(pickle.dumps(optimizer)), optimizer):
            torch.testing.assert_close(each.state_dict()["state"], eager.state_dict()["state"])
    assert_same_weights(model, reference)


def edited(optimizer, prefix, number):
    state = optimizer.state_dict()
    names = [name for name in state["ipu_param"] if name.startswith(prefix)]
    state["ipu_param"].update(dict.fromkeys(names, torch.tensor(number)))
    return state


@pytest.mark.parametrize(
    ("kind", "settings", "prefix", "number", "change"),
    [
        ("Adam", {"betas": (0.9, 0.99)}, "learningRate", 0.25, {"lr": 0.25}),
        ("Adam", {"betas": (0.9, 0.99)}, "adamBeta1", 0.5, {"betas": (0.5, 0.99)}),
        ("SGD", {"weight_decay": 0.1}, "weightDecayScale", 0.95, {"weight_decay": 0.5}),
        ("SGD", {"momentum": 0.9}, "scaledMomentum", 0.5, {"momentum": 0.5}),
    ],
)
def test_edits_to_ipu_param_are_loaded(kind, settings, prefix, number, change):
    model, reference = twins()
    optimizer = getattr(optim, kind)(model.parameters(), lr=0.1, **settings)
    eager = getattr(torch.optim, kind)(reference.parameters(), lr=0.1, **settings)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer(*batch())
    eager_steps(reference, eager)
    optimizer.load_state_dict(edited(optimizer, prefix, number))
    eager.param_groups[0].update(change)
    trainer(*batch())
    eager_steps(reference, eager)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_edit_for_part_of_a_group_lasts_until_the_optimiser_changes(replicas):
    model, reference = twins()
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    rest = [p for name, p in reference.named_parameters() if not name.startswith("first")]
    eager = torch.optim.Adam([{"params": reference.first.parameters()}, {"params": rest}], lr=0.01)
    options = poptorch.Options().replicationFactor(replicas)
    trainer = poptorch.trainingModel(model, options, optimizer)

    def step(first, others):
        trainer(*batch())
        eager.param_groups[0]["lr"], eager.param_groups[1]["lr"] = first, others
        eager_steps(reference, eager)
        assert_same_weights(model, reference)

    step(0.01, 0.01)
    optimizer.load_state_dict(edited(optimizer, "learningRate___specific___first", 0.125))
    step(0.125, 0.01)
    saved = optimizer.state_dict()
    assert saved["ipu_param"]["learningRate___specific___first.bias"] == 0.125
    trainer.destroy()
    step(0.125, 0.01)
    optimizer.param_groups[0]["lr"] = 0.02
    trainer.setOptimizer(optimizer)
    step(0.02, 0.02)
    optimizer.load_state_dict(saved | {"ipu_state": {}})
    step(0.125, 0.01)


@pytest.mark.parametrize(
    ("name", "number", "error", "match"),
    [
        ("adamBeta1", 0.5, poptorch.Error, "Values are constant"),
        ("learningRate", float("nan"), ValueError, "lr must be finite"),
    ],
)
def test_a_bad_edit_for_part_of_a_group_changes_nothing(name, number, error, match):
    model, reference = twins()
    optimizer, eager = optim.Adam(model.parameters()), torch.optim.Adam(reference.parameters())
    optimizer.variable_attrs.markAsVariable("lr")
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer(*batch())
    optimizer.load_state_dict(edited(optimizer, f"{name}___specific___first", number))
    with pytest.raises(error, match=match):
        trainer(*batch())
    trainer(*batch())
    eager_steps(reference, eager, steps=2)
    assert_same_weights(model, reference)


def test_automatic_loss_scaling_resumes_from_its_factor():
    model, _ = twins()
    options = poptorch.Options()
    options.Training.setAutomaticLossScaling(True)
    optimizer = optim.Adam(model.parameters())
    trainer = poptorch.trainingModel(model, options, optimizer)
    x, target = batch()
    for _ in range(2):
        trainer(x, target * float("inf"))
        trainer.destroy()
    assert optimizer.state_dict()["ipu_state"]["lossScaleUpdateFactor"] == 0.25


@pytest.mark.parametrize("pause", ["detachFromDevice", "destroy"])
def test_state_survives_a_pause(pause):
    model, reference = twins()
    trainer = poptorch.trainingModel(model, optimizer=optim.Adam(model.parameters()))
    trainer(*batch())
    getattr(trainer, pause)()
    trainer(*batch())
    eager_steps(reference, torch.optim.Adam(reference.parameters()), steps=2)
    assert_same_weights(model, reference)
