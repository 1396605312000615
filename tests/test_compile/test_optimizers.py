import copy
import functools
import inspect
import math
import warnings

import pytest
import torch
from torch import nn, optim

import tremula
from tests.test_compile.plain import Net, batch, both_ways, everything, plain, sgd, strict
from tremula.optim.pytorch import FORMULAS
from tremula.plan import Gradients, PyTorch

CLASSES = {
    name: kind
    for name, kind in vars(optim).items()
    if inspect.isclass(kind) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
}


@pytest.mark.parametrize("name", sorted(CLASSES.keys() - {"SparseAdam"}))
def test_every_optimiser_of_pytorch(name, executables):
    def script(compile):
        net = Net()
        weights = [x for x in net.parameters() if name != "Muon" or x.dim() == 2]
        optimizer = CLASSES[name](weights, **({"max_iter": 2} if name == "LBFGS" else {}))
        step = compile(net, optimizer, accumulation=2, clip_norm=0.7)
        losses = [
            (step(*batch(number)), step.grad_norm) for number in range(1 if name == "LBFGS" else 8)
        ]
        assert all(x.grad is None for x in weights)
        return losses, everything(net, optimizer)

    both_ways(script, **({"atol": 1e-3} if name == "Muon" else {}))
    executable = executables[0]
    assert executable.plan.optimizer.rule == (PyTorch(name) if name in FORMULAS else Gradients())


@pytest.mark.parametrize("base", [optim.SGD, optim.RMSprop, optim.AdamW])
def test_a_subclass_takes_its_own_step(base):
    class Shrinking(base):
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].data.mul_(0.9)
            self.param_groups[0]["lr"] *= 0.5

    def script(compile):
        net = Net()
        optimizer = Shrinking(net.parameters(), lr=0.1, weight_decay=0.1)
        step = compile(net, optimizer)
        return [step(*batch(n)) for n in range(4)], everything(net, optimizer)

    both_ways(script)


def test_sparse_gradients_stay_sparse():
    def script(compile):
        table = nn.Embedding(5, 2, sparse=True)
        optimizer = optim.SparseAdam(table.parameters())
        compile(lambda rows: table(rows).square().sum(), optimizer)(torch.tensor([1, 3]))
        return everything(table, optimizer)

    with pytest.warns(tremula.EagerWarning, match="sparse=False"):
        both_ways(script, tremula.compile)


@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1)], ids=["number", "tensor"])
def test_a_scheduler_neither_recompiles_nor_warns(rate, executables):
    def script(compile):
        net = Net()
        optimizer = optim.AdamW(net.parameters(), lr=copy.deepcopy(rate))
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        step = compile(net, optimizer)
        for number in range(5):
            step(*batch(number))
            scheduler.step()
        return everything(net, optimizer)

    with warnings.catch_warnings(action="error", category=UserWarning):
        both_ways(script)
    assert len(executables) == 1


def test_the_step_works_in_the_callers_own_memory(executables):
    net = Net()
    optimizer = optim.Adam(net.parameters())
    step = strict(net, optimizer)
    step(*batch())
    step(*batch(rows=6))
    strict(net)(*batch())
    own = {x.data_ptr() for state in optimizer.state.values() for x in state.values()}
    own |= {x.data_ptr() for x in net.parameters()}
    assert len(executables) == 3
    assert all({x.data_ptr() for x in e.state.tensors.values()} <= own for e in executables)


def test_step_hooks_see_the_gradients():
    def script(compile):
        net, seen = Net(), []
        optimizer = sgd(net)
        step = compile(net, optimizer)
        step(*batch())
        optimizer.register_step_pre_hook(lambda *_: seen.append(net.head.bias.grad.clone()))
        optimizer.register_step_post_hook(lambda *_: net.head.weight.data.clamp_(-0.1, 0.1))
        step(*batch(1))
        return seen, net.state_dict()

    both_ways(script)


def test_a_wrapper_round_the_optimisers_step_runs():
    net, calls = Net(), []
    optimizer = sgd(net)
    optim.lr_scheduler.StepLR(optimizer, 1)
    inner = optimizer.step
    optimizer.step = functools.wraps(inner)(lambda: calls.append(inner()))
    strict(net, optimizer)(*batch())
    assert len(calls) == 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.bfloat16])
def test_other_types_keep_their_precision(dtype):
    def script(compile):
        layer = nn.Linear(3, 2, dtype=dtype)
        optimizer = optim.Adam(layer.parameters(), lr=0.01)
        step = compile(lambda x: layer(x).abs().square().mean(), optimizer, accumulation=3)
        losses = [step(torch.randn(6, 3, dtype=dtype)) for _ in range(3)]
        return losses, everything(layer, optimizer)

    bound = {torch.float64: 1e-12, torch.complex64: 1e-5, torch.bfloat16: 2e-2}[dtype]
    both_ways(script, rtol=bound, atol=bound)


def test_two_optimisers_take_turns():
    def script(compile):
        maker, judge = nn.Linear(3, 2), nn.Linear(2, 1)
        first, second = optim.Adam(maker.parameters()), optim.RMSprop(judge.parameters())
        fool = compile(lambda x: -judge(maker(x)).sigmoid().mean(), first)
        tell = compile(lambda x, y: (judge(maker(x).detach()) - judge(y)).tanh().mean(), second)
        for number in range(3):
            fool(batch(number)[0])
            tell(*batch(number))
        return everything(maker, first), everything(judge, second)

    both_ways(script)


def test_an_argument_can_be_what_trains():
    def script(compile):
        net, (x, y) = Net(), batch()
        step = compile(net, optim.Adam([x.requires_grad_()], lr=0.1))
        return step(x, y), step(x, y), x

    both_ways(script)


def test_a_bad_label_costs_no_state():
    layer = nn.Linear(3, 2)
    optimizer = optim.Adam(layer.parameters())
    step = strict(lambda x, y: nn.functional.cross_entropy(layer(x), y), optimizer)
    step(batch()[0], torch.tensor([0, 1, 0, 1]))
    before = copy.deepcopy(everything(layer, optimizer))
    with pytest.raises(Exception, match="7"):
        step(batch()[0], torch.tensor([0, 7, 0, 1]))
    torch.testing.assert_close(everything(layer, optimizer), before, rtol=0, atol=0)


def test_autograd_learns_that_the_weights_have_changed():
    for compile in (strict, plain):
        net = Net()
        stale = net(*batch())
        compile(net, sgd(net))(*batch())
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            stale.backward()


class Corrected(optim.Optimizer):
    """Adam, as users write it."""

    def __init__(self, weights, root=math.sqrt):
        super().__init__(weights, {"lr": 0.05, "betas": (0.9, 0.99)})
        self.root = root

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            first, second = group["betas"]
            for x in (x for x in group["params"] if x.grad is not None):
                state = self.state[x]
                if not state:
                    state.update(step=0, mean=torch.zeros_like(x), square=torch.zeros_like(x))
                state["step"] += 1
                state["mean"].lerp_(x.grad, 1 - first)
                state["square"].mul_(second).addcmul_(x.grad, x.grad, value=1 - second)
                rate = group["lr"] * self.root(1 - second ** state["step"])
                x.data.addcdiv_(state["mean"], state["square"].sqrt() + 1e-3, value=-rate)


@pytest.mark.parametrize(("root", "count"), [(math.sqrt, 2), (lambda x: float(x) ** 0.5, 1)])
def test_a_users_optimiser_is_compiled_if_it_can_be(root, count, executables):
    def script(compile):
        net = Net()
        optimizer = Corrected(net.parameters(), root)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        step = compile(net, optimizer)
        for number in range(6):
            step(*batch(number))
            scheduler.step()
            if number == 3:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return everything(net, optimizer)

    both_ways(script)
    assert len(executables) == count
