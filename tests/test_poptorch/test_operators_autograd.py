"""Whatever changes the backward pass: custom Functions, hooks, and code that hides from it."""

import pytest
import torch
import torchvision
from torch import nn

import poptorch
from tests.test_poptorch.operator_support import (
    MICRO_BATCHES,
    SHAPE,
    Model,
    assert_trains_like_eager,
    assigned,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
any_fusion = pytest.mark.parametrize("fusion", [1, MICRO_BATCHES])


class Through(torch.autograd.Function):
    """Returns its input, and passes the gradient through ``rule``."""

    @staticmethod
    def forward(context, x, rule):
        context.rule = rule
        context.save_for_backward(x)
        return x

    @staticmethod
    def backward(context, gradient):
        return context.rule(gradient, *context.saved_tensors), None


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x.relu_())
        context.save_for_backward(x)
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient * (context.saved_tensors[0] + 2)


class Several(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor, y):
        values, indices = x.max(-1)
        context.mark_non_differentiable(indices)
        return values * factor, indices, x + y

    @staticmethod
    def backward(context, first, _, third):
        return first[..., None] + third, None, third * 2


def reversed_gradient(x):
    return Through.apply(x, lambda gradient, _: -gradient)


def hooked(x, i):
    y = x * 2
    y.register_hook(lambda gradient: gradient * x)
    y.register_hook(lambda gradient: gradient * 5).remove()
    y.register_hook(lambda gradient: gradient + 1)
    return y.mul_(3)


def masked_twice(x, i):
    y = x * 2
    for column in (0, 1):
        y.data[..., column] = -torch.inf
    return y.softmax(-1)


def penalty(x, i):
    return torch.autograd.grad(x.tanh().sum(), x, create_graph=True)


FUNCTIONS = {
    "chained": lambda x, i: Through.apply(reversed_gradient(x), torch.mul),
    "in place": lambda x, i: InPlace.apply(x * 2),
    "several outputs": lambda x, i: Several.apply(x, 2.0, x[0, 0])[1:],
    "written in C++": lambda x, i: torchvision.ops.roi_align(x[None], [torch.eye(4)[2:] * 3], 2),
    "hooks": hooked,
    "data": masked_twice,
    "second order": penalty,
}


@any_fusion
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradient(name, fusion):
    assert_trains_like_eager(Model(FUNCTIONS[name]), fusion)


@pytest.mark.parametrize(
    "rule",
    [
        lambda gradient, weight: assigned(gradient * weight, weight > 0, 0.0),
        lambda gradient, weight: assigned(gradient, weight > 0, 1.0),
        lambda gradient, weight: gradient.clamp(-0.2, 0.2),
        lambda gradient, weight: gradient * gradient,
        lambda gradient, weight: gradient + weight,
        lambda gradient, weight: weight,
    ],
)
def test_a_weights_rule_sees_each_micro_batch(rule):
    model = Model(lambda layer, x, i: x @ Through.apply(layer.weight, rule), nn.Linear(2, 6))
    assert_trains_like_eager(model, MICRO_BATCHES)


@any_fusion
def test_derivatives_that_write_in_place_survive_recomputation(fusion):
    def function(layer, x, i):
        spectrum = torch.fft.rfft(layer(x)).abs()
        return poptorch.recomputationCheckpoint(spectrum).sin()

    assert_trains_like_eager(Model(function, nn.BatchNorm1d(4)), fusion)


def twins(make):
    for _ in range(2):
        torch.manual_seed(0)
        yield make()


@any_fusion
def test_hooks_on_a_weight_run_in_order(fusion):
    model, reference = twins(lambda: Model(layer=nn.Linear(6, 2)))
    for weight in (model.layer.weight, reference.layer.weight):
        weight.register_hook(lambda gradient: gradient * 2)
        weight.register_hook(lambda gradient: gradient + 1)
    assert_trains_like_eager(model, fusion, reference=reference)


@any_fusion
@pytest.mark.parametrize(
    ("make", "function"),
    [
        (lambda: nn.Bilinear(6, 6, 2), lambda layer, x, i: layer(x, x)),
        (lambda: nn.Embedding(4, 3), lambda layer, x, i: layer(i)),
    ],
)
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_module_backward_hooks(make, function, fusion):
    def mix(layer, at_inputs, at_outputs):
        factor = at_outputs[0].mean() + layer.weight.mean()
        return tuple(g if g is None else g * factor + n for n, g in enumerate(at_inputs))

    model = Model(function, make())
    model.layer.register_full_backward_pre_hook(lambda layer, at: (at[0].clamp(-0.3, 0.5),))
    model.layer.register_full_backward_hook(mix)
    assert_trains_like_eager(model, fusion)
    assert not model.layer._forward_hooks


def gelu(x):
    return x * 0.5 * (1 + torch.erf(x / 1.41421))


@pytest.mark.parametrize("compile", [torch.jit.script, torch.compile(backend="eager")])
def test_compiled_function(compile):
    compiled = compile(gelu)
    assert_trains_like_eager(Model(lambda x, i: compiled(reversed_gradient(x))), MICRO_BATCHES)


def test_scripted_module():
    model, reference = twins(lambda: Model(layer=nn.Sequential(nn.Linear(6, 2), nn.BatchNorm1d(4))))
    model.layer = torch.jit.script(model.layer)
    assert_trains_like_eager(model, MICRO_BATCHES, reference=reference)


def hooked_view(layer, x, i):
    part = x[0]
    part.register_hook(torch.neg)
    return part.relu_()


def test_a_hooked_view_cannot_change_in_place():
    with pytest.raises(poptorch.Error, match="cannot be changed in place"):
        poptorch.trainingModel(Model(hooked_view, nn.LayerNorm(6)))(
            torch.ones(SHAPE), torch.ones(2, 4)
        )
