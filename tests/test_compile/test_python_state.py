"""What the function reads of Python's state, and what it does to it."""

import functools
import itertools
import logging
import math
import random
import time
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tremula
from tests.test_compile.plain import Net, batch, both_ways, sgd, strict

GAIN = 1.0


class Slotted:
    __slots__ = ("gain",)


def in_a_global():
    return (lambda: GAIN), lambda x: globals().update(GAIN=x)


def in_a_closure():
    gain = None

    def write(x):
        nonlocal gain
        gain = x

    return (lambda: gain), write


def in_a_dictionary():
    config = {"loss": {}}
    return (lambda: config["loss"]["gain"]), lambda x: config["loss"].update(gain=x)


def in_a_list():
    gains = [0]
    return (lambda: sum(gains)), functools.partial(gains.__setitem__, 0)


def in_an_attribute(holder):
    return (lambda: holder.gain), functools.partial(setattr, holder, "gain")


def under_a_computed_name():
    holder, number = types.SimpleNamespace(), 3
    return (lambda: getattr(holder, f"gain{number}")), functools.partial(setattr, holder, "gain3")


def behind_a_property():
    class Schedule:
        gain = property(lambda self: self.hidden)

    holder = Schedule()
    return (lambda: holder.gain), functools.partial(setattr, holder, "hidden")


def in_a_tensor():
    gain = torch.zeros(())
    return (lambda: gain), gain.fill_


def in_a_new_tensor():
    read, write = in_a_closure()
    return read, lambda x: write(torch.tensor(x))


PLACES = {
    **{f.__name__: f for f in (in_a_global, in_a_closure, in_a_dictionary, in_a_list)},
    **{f.__name__: f for f in (under_a_computed_name, behind_a_property)},
    **{f.__name__: f for f in (in_a_tensor, in_a_new_tensor)},
    "in_a_namespace": lambda: in_an_attribute(types.SimpleNamespace()),
    "in_a_slot": lambda: in_an_attribute(Slotted()),
    "in_a_class": lambda: in_an_attribute(type("Config", (), {})),
    "in_a_module": lambda: in_an_attribute(nn.Identity()),
}


def trained(compile, loss, between=lambda net, number: None, steps=3, **settings):
    net, losses = Net(loss), []
    step = compile(net, sgd(net), **settings)
    for number in range(steps):
        between(net, number)
        losses.append(step(*batch(number)))
    return losses, net.state_dict()


@pytest.mark.parametrize("place", PLACES)
def test_a_number_that_changes_with_every_call(place, executables):
    def script(compile):
        read, write = PLACES[place]()
        return trained(
            compile,
            lambda net, out, y: F.mse_loss(out * read(), y),
            lambda net, number: write(1 + number / 7),
            steps=8,
        )

    both_ways(script)
    assert len(executables) <= 2


USES = {
    "arithmetic": lambda out, n: out * min(1.0, n / 5) + (n % 3) ** 2 - 1 / (n + 1),
    "math": lambda out, n: out * math.exp(-n / 9) * math.cos(math.pi * n),
    "branch": lambda out, n: out if n < 6 else -out,
    "clamp": lambda out, n: out.clamp(-0.1 * n, max=2),
    "power": lambda out, n: (out.abs() + 1) ** (n / 4) + 1.1**n,
    "tensor": lambda out, n: out * torch.tensor(n) + torch.where(out > 0, n, 0.5),
    "in place": lambda out, n: out.clone().mul_(n).masked_fill_(out > 0.5, n),
    "scalar": lambda out, n: out + out.mean() * (n / 3),
    "type": lambda out, n: out * n if isinstance(n, int) else None,
}


@pytest.mark.parametrize("use", USES)
def test_what_a_step_counter_is_used_for(use, executables):
    def script(compile):
        return trained(
            compile,
            lambda net, out, y: F.mse_loss(USES[use](out, net.count), y).log1p(),
            lambda net, number: setattr(net, "count", number),
            steps=10,
        )

    both_ways(script)
    assert len(executables) <= 4


def test_a_scheduled_dropout_rate(executables):
    dropout = nn.Dropout()
    run = strict(dropout)
    for rate in (0.1, 0.3, 0.5, 0.8):
        dropout.p = rate
        out = run(torch.ones(4000))
        assert (out == 0).float().mean() == pytest.approx(rate, abs=0.03)
        assert out.max() == pytest.approx(1 / (1 - rate))
    assert len(executables) == 2


def test_pytorchs_seed_rules_the_random_numbers():
    run, x = strict(nn.Dropout()), torch.ones(100)
    state, first, second = torch.get_rng_state(), run(x), run(x)
    torch.set_rng_state(state)
    assert torch.equal(run(x), first)
    assert not torch.equal(first, second)


def test_a_value_that_python_needs_gets_few_captures(executables):
    def script(compile):
        return trained(
            compile,
            lambda net, out, y: F.huber_loss(out, y, delta=net.delta),
            lambda net, number: setattr(net, "delta", 1 / (1 + number)),
            steps=60,
        )

    with pytest.warns(tremula.EagerWarning, match="'delta' keeps changing") as said:
        both_ways(script, tremula.compile)
    assert len(said) == 1
    assert len(executables) <= 8


CHANGES = {
    "module": lambda net: setattr(net, "head", nn.Linear(4, 2)),
    "parameter": lambda net: setattr(net.head, "bias", nn.Parameter(torch.ones(2))),
    "loaded by assignment": lambda net: net.head.load_state_dict(
        Net().head.state_dict(), assign=True
    ),
    "transposed": lambda net: setattr(
        net.head.weight, "data", net.head.weight.data.T.contiguous().T
    ),
    "shared memory": lambda net: net.share_memory(),
    "forward": lambda net: setattr(net.body, "forward", lambda x: F.pad(x, (0, 1))),
    "new attribute": lambda net: setattr(net, "extra", 2),
    "pre-hook": lambda net: net.head.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "backward hook": lambda net: net.head.register_full_backward_hook(
        lambda _, inputs, outputs: (inputs[0].clamp(-0.01, 0.01),)
    ),
    "late hook": lambda net: net.head.bias.register_post_accumulate_grad_hook(
        lambda x: x.grad.mul_(2) is None or None
    ),
    "parametrisation": lambda net: nn.utils.parametrizations.weight_norm(net.head),
    "pruning": lambda net: __import__("torch.nn.utils.prune").nn.utils.prune.l1_unstructured(
        net.head, "weight", 0.5
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model(change):
    def script(compile):
        return trained(
            compile,
            lambda net, out, y: F.mse_loss(out * getattr(net, "extra", 1), y),
            lambda net, number: number == 1 and CHANGES[change](net),
            steps=4,
            accumulation=2,
        )

    both_ways(script)


def test_what_the_function_does_not_read_may_change(executables):
    def meddle(net, number):
        net.notes = [number] * number
        setattr(net, f"note{number}", object())

    trained(strict, lambda net, out, y: F.mse_loss(out, y), meddle)
    assert len(executables) == 1


def test_an_array_that_is_edited():
    def script(compile):
        gains = np.ones(2, np.float32)
        return trained(
            compile,
            lambda net, out, y: F.mse_loss(out * torch.tensor(gains), y),
            lambda net, number: gains.fill(number),
        )

    both_ways(script)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_what_the_function_stores_is_stored_on_every_call(accumulation, executables):
    def script(compile):
        net, seen, history = Net(), {}, []
        net.calls, net.memory = 0, (torch.zeros(2), None)
        net.body.register_forward_hook(lambda _, __, out: seen.update(hidden=out.detach()))

        def loss_fn(x, y):
            net.calls += 1
            net.memory = (net.memory[0] / 2 + y.mean(0), None)
            net.last = net(x, y + net.memory[0]) * net.calls
            return net.last

        step = compile(loss_fn, sgd(net), accumulation)
        for number in range(6):
            step(*batch(number))
            history.append((net.calls, net.memory, net.last.detach(), seen["hidden"]))
        return history, net.state_dict()

    both_ways(script)
    assert len(executables) <= 3


def test_a_memoised_tensor_stays_real():
    ramp = functools.cache(lambda size: torch.arange(size))
    both_ways(lambda c: trained(c, lambda net, out, y: F.mse_loss(out * ramp(2), y)))
    assert ramp(2).tolist() == [0, 1]


def test_a_lazy_module_needs_no_first_call(executables):
    def script(compile):
        layer = nn.LazyLinear(2)
        step = compile(lambda x, y: F.mse_loss(layer(x), y), sgd(layer))
        return [step(*batch(number)) for number in range(3)]

    both_ways(script)
    assert len(executables) == 1


def uncapturable():
    """Each line is a function, and the things that it uses."""
    rng, numbers, kept = np.random.default_rng(0), itertools.count(), []
    generator, log = torch.Generator().manual_seed(0), logging.getLogger("model")
    return kept, {
        "branch": lambda out: out if out.sum() > 0 else -out,
        "item": lambda out: out / out.abs().max().item(),
        "shape": lambda out: out + out[out > 0].sum(),
        "numpy": lambda out: out * np.random.rand(),
        "python": lambda out: out * random.random(),
        "numpy's generator": lambda out: out * rng.normal(),
        "torch's generator": lambda out: out * torch.rand((), generator=generator),
        "iterator": lambda out: out * next(numbers),
        "list": lambda out: kept.append(out.detach()) or out,
        "text": lambda out: out * len(str(out.detach()[0, 0])),
        "clock": lambda out: out * (time.time() > 0),
        "print": lambda out: print("called") or out,
        "log": lambda out: log.warning("called") or out,
    }


@pytest.mark.parametrize("name", uncapturable()[1])
def test_what_cannot_be_captured_runs_eagerly(name, capsys, caplog):
    def script(compile):
        kept, functions = uncapturable()
        result = trained(compile, lambda net, out, y: F.mse_loss(functions[name](out), y))
        said = capsys.readouterr().out.count("called"), len(caplog.records)
        caplog.clear()
        return result, kept, said

    line = uncapturable()[1][name].__code__.co_firstlineno
    with warnings.catch_warnings(record=True, action="always") as said:
        both_ways(script, tremula.compile)
    assert [(w.category, w.filename, w.lineno) for w in said] == [
        (tremula.EagerWarning, __file__, line)
    ]
    with pytest.raises(tremula.CaptureError, match=f"line {line}"):
        script(strict)


def test_a_refusal_that_the_function_catches_still_counts():
    def loss(net, out, y):
        try:
            return F.mse_loss(out, y) * y.max().item()
        except Exception:
            return F.mse_loss(out, y)

    with pytest.warns(tremula.EagerWarning):
        both_ways(lambda compile: trained(compile, loss), tremula.compile)


def test_the_functions_own_check_of_its_data_still_raises(executables):
    def loss(net, out, y):
        if y.isnan().any():
            raise ValueError("A target is missing.")
        return F.mse_loss(out, y)

    net = Net(loss)
    step, (x, y) = tremula.compile(net, sgd(net)), batch()
    step(x, y)
    assert len(executables) == 1
    with pytest.raises(ValueError, match="missing"):
        step(x, y * math.nan)
    assert step(x, y).isfinite()


def test_only_the_mode_that_needs_it_runs_eagerly(executables):
    net = Net(lambda net, out, y: out * random.random() if net.training else out)
    run = tremula.compile(net)
    with pytest.warns(tremula.EagerWarning):
        run(*batch())
    net.eval()
    torch.testing.assert_close(run(*batch()), net(*batch()))
    assert len(executables) == 1


def test_the_users_own_error_is_raised_as_it_is():
    net = Net()
    step = tremula.compile(net, sgd(net))
    with warnings.catch_warnings(action="error"):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            step(torch.ones(4, 5), torch.ones(4, 2))
        step(*batch())
