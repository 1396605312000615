"""Arguments, results and keywords."""

import collections
import copy
import dataclasses
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tremula
from tests.test_compile.plain import Net, batch, both_ways, everything, plain, sgd, strict

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor


class Plain:
    def __init__(self, x, y):
        self.x, self.y = x, y


@pytest.mark.parametrize(
    "kind", [Pair, Record, Plain, types.SimpleNamespace, dict, collections.UserDict]
)
def test_containers_are_split(kind, executables):
    def script(compile):
        net = Net()

        def loss_fn(data, *, gain, name):
            pair = (data["x"], data["y"]) if hasattr(data, "keys") else (data.x, data.y)
            return net(*pair) * gain

        if compile is plain:
            step = plain(lambda x, y, gain: net(x, y) * gain, sgd(net), 2)
            return [step(*batch(n), n + 0.5) for n in range(3)]
        step = compile(loss_fn, sgd(net), 2)
        data = [kind(x=x, y=y) for x, y in map(batch, range(3))]
        return [step(data[n], gain=n + 0.5, name=f"batch {n}") for n in range(3)]

    both_ways(script)
    assert len(executables) == 1


@pytest.mark.parametrize("rows", [6, 5, 2])
def test_results_are_joined_whatever_the_batch_size(rows):
    net, (x, y) = Net(lambda net, out, y: out), batch(rows=rows)
    expected = net(x, y).detach()

    def loss_fn(x, y, scale):
        out = net(x, y)
        return {"out": out, "loss": F.mse_loss(out, y) * scale, "more": [(out > 0).sum(), "text"]}

    result = strict(loss_fn, sgd(net), accumulation=3)(x, y, torch.tensor(2.0))
    parts = zip(expected.tensor_split(min(rows, 3)), y.tensor_split(min(rows, 3)), strict=True)
    loss = torch.stack([2 * F.mse_loss(*part) for part in parts]).mean()
    assert result["more"].pop() == "text"
    assert_close(result, {"out": expected, "loss": loss, "more": [(expected > 0).sum()]})
    assert not result["loss"].requires_grad


def test_many_shapes_make_few_executables(executables):
    run = tremula.compile(torch.sin)
    with pytest.warns(tremula.EagerWarning, match="fewer shapes"):
        results = [run(torch.ones(size)) for size in range(1, 100)]
    assert_close(results, [torch.ones(size).sin() for size in range(1, 100)])
    assert len(executables) <= 18


def test_a_change_to_an_argument_is_not_lost():
    seen = {}
    with pytest.warns(tremula.EagerWarning, match="arguments"):
        tremula.compile(lambda x, seen: seen.update(total=x.sum()))(torch.ones(2), seen)
    strict(lambda x: x.add_(1))(seen["total"])
    assert seen == {"total": 3}


def test_a_gradient_reaches_what_made_an_argument():
    def script(compile):
        net, (x, y) = Net(), batch()
        compile(net, sgd(net))(x.requires_grad_() * 2, y)
        return x.grad

    with pytest.warns(tremula.EagerWarning, match="requires a gradient"):
        both_ways(script, tremula.compile)


def test_evaluation_follows_training():
    net = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    step, predict = strict(lambda x, y: F.mse_loss(net(x), y), sgd(net)), strict(net)
    for number in range(3):
        net.train()
        step(*batch(number))
        net.eval()
        with torch.inference_mode():
            assert_close(predict(batch()[0]), net(batch()[0]))


@pytest.mark.parametrize("rows", [12, 7])
def test_iterations_are_steps(rows):
    def script(compile):
        net, (x, y) = Net(), batch(rows=rows)
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.1)
        step = compile(net, optimizer, 2, iterations=3)
        parts = zip(x.tensor_split(3), y.tensor_split(3), strict=True)
        loss = (
            torch.stack([step(*part) for part in parts]).mean() if compile is plain else step(x, y)
        )
        return loss, everything(net, optimizer)

    both_ways(script)


def test_replicas_stages_and_recomputation_reach_the_engine(executables):
    def script(compile):
        net = Net()
        settings = {"replicas": 2, "stages": [net.head], "recompute": True}
        step = compile(net, sgd(net), 4 if compile is plain else 2, **settings)
        return step(*batch(rows=8)), net.state_dict()

    both_ways(script)
    (executable,) = executables
    summary = executable.summary()
    assert (executable.plan.replicas, summary.stages, summary.recomputed_segments) == (2, 2, 1)


def test_precision_is_autocast():
    layer, (x, _) = nn.Linear(3, 2), batch()
    run = strict(layer)
    assert run(x).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        expected = layer(x)
        assert_close(run(x), expected)
    assert_close(strict(layer, precision=torch.bfloat16)(x), expected)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_under_autocast_is_not_unrolled(kind, executables):
    torch.manual_seed(0)
    layer, x = kind(3, 4), torch.randn(100, 2, 3)

    def loss_fn(x):
        return (layer(x)[0].float() - 0.3).square().mean()

    loss = strict(loss_fn, gradients=True, precision=torch.bfloat16)(x)
    weights, exact = list(layer.parameters()), loss_fn(x)
    assert_close(loss, exact, atol=0, rtol=0.02)
    found, expected = (torch.autograd.grad(y, weights) for y in (loss, exact))
    assert_close(found, expected, atol=2e-3, rtol=0.02)
    assert len(executables[-1].program.graph.nodes) < 100


@pytest.mark.parametrize("shape", [(), (2,), (3, 2)])
def test_resize(shape):
    def function(x):
        y = x + 1
        return y.resize_(shape).mul_(2), torch.empty(0).resize_(shape).fill_(3) * x.sum()

    assert_close(strict(function)(batch()[0]), function(batch()[0]))


def test_no_gradient_passes_through_a_normal_draw():
    def script(compile):
        net = Net(lambda net, out, y: F.mse_loss(out, y) + torch.normal(out, std=0 * out).sum())
        compile(net, sgd(net))(*batch())
        return net.state_dict()

    both_ways(script)


def test_conjugate_views_as_arguments_and_as_state():
    z = torch.complex(*batch()[0][:2]).conj()
    assert_close(strict(lambda z: z.imag * 2)(z), z.imag * 2)
    with pytest.warns(tremula.EagerWarning, match="conjugate view"):
        assert_close(tremula.compile(lambda x: z.imag * x)(z.real), z.imag * z.real)


def test_a_view_cannot_grow():
    with pytest.raises(tremula.CaptureError, match=r"(?s)cannot resize_.*Make a new one.*x \+ 1"):
        strict(lambda x: (x + 1)[0].resize_(99).zero_())(batch()[0])


def test_the_compiled_back_end(executables):
    def script(compile):
        net = Net(lambda net, out, y: F.mse_loss(out * net.gain, y))
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.1)
        net.gain = torch.ones(())
        step = compile(net, optimizer, clip_norm=0.5, backend="inductor")
        for number in range(4):
            step(*batch(number))
            net.head.bias.data, net.gain = net.head.bias.data + 1, net.gain / 2
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return everything(net, optimizer), step.grad_norm

    both_ways(script)
    assert [executable.summary().backend for executable in executables] == ["inductor"]


class TestGradients:
    def test_they_accumulate_as_eager_ones_do(self):
        net = Net()
        twin = copy.deepcopy(net)
        net.forward = strict(net.forward, gradients=True)
        for model in (net, twin):
            losses = [model(*batch(number, rows=4 + number % 2)) for number in range(3)]
            (losses[0] / 3 + losses[1].exp()).backward()
            losses[2] /= 2
            losses[2].backward()
        assert_close([x.grad for x in net.parameters()], [x.grad for x in twin.parameters()])
        with torch.no_grad():
            assert_close(net(*batch()), twin(*batch()))

    def test_only_the_loss_has_them(self):
        net = Net(lambda net, out, y: (F.mse_loss(out, y), out))
        loss, out = strict(net, gradients=True)(*batch())
        with pytest.raises(RuntimeError, match="Only the loss"):
            (loss + out.sum()).backward()

    def test_a_copy_of_the_model_is_independent(self):
        net = Net()
        net.forward = strict(net.forward, gradients=True)
        net(*batch())
        twin = copy.deepcopy(net)
        twin(*batch()).backward()
        assert net.head.bias.grad is None
        assert twin.head.bias.grad is not None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"accumulation": 0}, "accumulation"),
        ({"clip_norm": -1}, "clip_norm"),
        ({"precision": "bf16"}, "precision"),
        ({"gradients": True}, "no optimiser"),
        ({"shard": True}, "processes"),
        ({"stages": [1]}, "modules"),
        ({"backend": "fast"}, "back end"),
    ],
)
def test_bad_settings(settings, message):
    net = Net()
    with pytest.raises((ValueError, TypeError), match=message):
        tremula.compile(net, sgd(net), **settings)


@pytest.mark.filterwarnings("ignore::tremula.EagerWarning")
def test_bad_calls():
    net = Net()
    step = tremula.compile(net, sgd(net), 2)
    with pytest.raises(ValueError, match=r"\[2, 4\]"):
        step(torch.ones(4, 3), torch.ones(2))
    with torch.no_grad(), pytest.raises(RuntimeError, match="without the optimiser"):
        step(*batch())
    with pytest.raises(ValueError, match="loss of one element"):
        tremula.compile(net.body, sgd(net))(batch()[0])


def test_importing_the_package_leaves_pytorch_alone():
    code = "import sys, tremula; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.filterwarnings("error::tremula.EagerWarning")
def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
    names = {"__name__": "manual"}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), names)
    assert names["accuracy"] > 0.8
