"""One State under many executables, against the plain loop."""

import copy

import pytest
import torch
from torch import nn

from tremula.capture import capture_module
from tremula.graph import Key
from tremula.ops import mark_loss
from tremula.plan import SGD, Group, Location, Optimizer, Plan, Tuning
from tremula.runtime.executable import Executable
from tremula.runtime.state import State

RATE = 0.1


def network():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 4 * 4, 2))


def tensors_of(model):
    return dict(model.state_dict(keep_vars=True))


def executable(model, state, batch, training, **settings):
    def call(inputs):
        result = model.train(training)(*inputs)
        return [mark_loss(result.square().mean()) if training else result]

    program = capture_module(model, call, [torch.empty(batch, 3, 8, 8)], training=training)
    group = Group(program.trainable, frozenset({"momentum", "weight_decay"}))
    optimizer = Optimizer(SGD(), (group,)) if training else None
    numbers = {"momentum": 0, "dampening": 0, "weight_decay": 0, "velocity_scaling": 1}
    plan = Plan(optimizer=optimizer, tuning=Tuning(backend="direct"), **settings)
    made = Executable(program, plan, state, [{"lr": RATE, **numbers}] if training else [])
    made.attach([torch.device("cpu")] * made.ipus)
    return made


def plain_step(model, x):
    model.train().zero_grad()
    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), RATE).step()


def evaluate(made, x):
    return made.run([x])[0].view(len(x), -1)


def bytes_held(*executables):
    tensors = (x for made in executables for x in made._runner.bind().tensors.values())
    return sum({x.data_ptr(): x.nbytes for x in tensors}.values())


@pytest.mark.parametrize("borrow", [False, True])
@pytest.mark.parametrize("evaluation_first", [False, True])
def test_shapes_and_evaluation_share_the_weights(borrow, evaluation_first):
    model = network()
    reference, state = copy.deepcopy(model), State(tensors_of(model), borrow=borrow)
    x = torch.randn(5, 3, 8, 8)
    if evaluation_first:
        evaluator = executable(model, state, 5, training=False)
        torch.testing.assert_close(evaluate(evaluator, x), reference.eval()(x))
    trainers = {batch: executable(model, state, batch, training=True) for batch in (4, 3)}
    if not evaluation_first:
        evaluator = executable(model, state, 5, training=False)
    for batch in (4, 3, 4):
        data = torch.randn(batch, 3, 8, 8)
        trainers[batch].run([data])
        plain_step(reference, data)
        torch.testing.assert_close(
            evaluate(evaluator, x), reference.eval()(x), atol=1e-4, rtol=1e-4
        )
    trained = dict(model.state_dict()) if borrow else evaluator.read_state()
    torch.testing.assert_close(trained, dict(reference.state_dict()), atol=1e-4, rtol=1e-4)
    one_copy = sum(x.nbytes for x in reference.state_dict().values())
    assert one_copy <= bytes_held(evaluator, *trainers.values()) < 1.05 * one_copy


def test_shapes_share_what_is_derived_from_frozen_weights_until_the_host_writes():
    model = nn.Sequential(nn.Flatten(), nn.utils.parametrizations.weight_norm(nn.Linear(192, 8)))
    state, name = State(tensors_of(model)), "1.parametrizations.weight.original0"
    small, large = (executable(model, state, batch, training=False) for batch in (64, 96))
    assert state.derived and bytes_held(small, large) < 1.05 * bytes_held(small)
    for _ in range(2):
        for made, x in ((small, torch.randn(64, 3, 8, 8)), (large, torch.randn(96, 3, 8, 8))):
            torch.testing.assert_close(evaluate(made, x), model(x), atol=1e-4, rtol=1e-4)
        small.write_state({name: model.state_dict()[name].mul_(2)})


@pytest.mark.parametrize("settings", [{}, {"weight_location": Location(off_chip=True)}])
def test_borrowed_tensors_are_the_truth_between_calls(settings):
    model = network()
    reference, state = copy.deepcopy(model), State(tensors_of(model), borrow=True)
    trainer = executable(model, state, 4, training=True, **settings)
    for _ in range(2):
        data = torch.randn(4, 3, 8, 8)
        trainer.run([data])
        plain_step(reference, data)
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-4, rtol=1e-4)
        for edited in (model, reference):
            edited[0].bias.data.mul_(2)
            edited[3].weight.data = edited[3].weight.data.transpose(0, 1) / 2
        state.borrow({Key("state", "3.weight"): model[3].weight})
