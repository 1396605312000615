import copy
import random

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import poptorch
from tests.test_kernels.support import assert_within, bound, check_training, scrambled
from tremula.kernels.recurrent import Recurrence

LAYERS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *args, **settings: nn.RNN(*args, nonlinearity="relu", **settings),
}


def by_pytorch(cell, given, hidden, memory, lengths, weight, bias, reverse):
    """PyTorch's cell, with an identity for the input's weight."""
    step = getattr(torch, f"{cell}_cell" if cell in ("lstm", "gru") else f"rnn_{cell}_cell")
    identity = torch.eye(len(weight), dtype=weight.dtype)
    weights = (identity, weight, None if bias is None else torch.zeros_like(bias), bias)
    state = [x.flatten(0, 1) for x in (hidden, memory) if x is not None]
    outputs = {}
    for time in sorted(range(given.shape[1]), reverse=reverse):
        x = given[:, time].flatten(0, 1)
        new = step(x, state, *weights) if cell == "lstm" else [step(x, *state, *weights)]
        live = torch.tensor(True) if lengths is None else lengths.reshape(-1, 1) > time
        state = [torch.where(live, *pair) for pair in zip(new, state, strict=True)]
        outputs[time] = torch.where(live, state[0], 0).view(hidden.shape)
    sequence = torch.stack([outputs[time] for time in sorted(outputs)], 1)
    return sequence, *(x.view(hidden.shape) for x in state)


@pytest.mark.parametrize("cell", LAYERS)
def test_any_sizes_and_strides(cell, threads):
    draw = random.Random(threads)
    torch.manual_seed(0)
    shapes = [(1, 9, 1, 300), (2, 4, 80, 33), (1, 3, 0, 5), (1, 5, 9, 150), (1, 4, 2, 270)]
    for _ in range(14):
        shapes.append([draw.choice(x) for x in ([1, 3], [1, 2, 7], [1, 2, 5, 13], [1, 7, 16, 67])])
    for lanes, steps, batch, units in shapes:
        width = {"lstm": 4, "gru": 3}.get(cell, 1) * units
        operands = [
            torch.randn(lanes, steps, batch, width),
            torch.randn(lanes, batch, units),
            torch.randn(lanes, batch, units) if cell == "lstm" else None,
            torch.randint(steps + 1, (lanes, batch)) if draw.random() < 0.4 else None,
            torch.randn(width, units) / units**0.5,
            torch.randn(width) if draw.random() < 0.6 else None,
        ]
        if operands[3] is None and batch and draw.random() < 0.2:
            operands[0][0, 0, 0] = float("nan")
        ours = [None if x is None else scrambled(draw, x) for x in operands]
        exact = [x if x is None or not x.is_floating_point() else x.double() for x in operands]
        leaves = [
            [x.requires_grad_() for x in side if x is not None and x.is_floating_point()]
            for side in (ours, exact)
        ]
        reverse = draw.random() < 0.5
        found = Recurrence.apply(*ours, cell, reverse, True)
        wanted = by_pytorch(cell, *exact, reverse)
        for pair in zip(found, Recurrence.apply(*ours, cell, reverse, False), strict=True):
            torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True)
        seeds = [scrambled(draw, torch.randn(x.shape)) for x in found]
        found += torch.autograd.grad(found, leaves[0], seeds)
        wanted += torch.autograd.grad(wanted, leaves[1], [x.double() for x in seeds])
        for pair in zip(found, wanted, strict=True):
            assert_within(*pair, bound("recurrence"))


def test_an_infinite_input_passes_through_relu():
    given = torch.tensor([float("inf"), 1.0]).view(1, 2, 1, 1)
    operands = (given, torch.zeros(1, 1, 1), None, None, torch.ones(1, 1), None)
    assert Recurrence.apply(*operands, "relu", False, False)[0].isposinf().all()


class Sequences(nn.Module):
    def __init__(self, layer, lengths=None):
        super().__init__()
        self.layer, self.lengths = layer, lengths

    def forward(self, x):
        if self.lengths:
            x = pack_padded_sequence(x, self.lengths, batch_first=True, enforce_sorted=False)
        y, state = self.layer(x)
        y = pad_packed_sequence(y)[0] if self.lengths else y
        last = state[1] if isinstance(state, tuple) else state
        return poptorch.identity_loss(y.sin().mean() + last.square().mean(), "none")


@pytest.mark.parametrize(
    ("cell", "settings", "lengths", "accumulation", "backend"),
    [
        ("lstm", {"num_layers": 2, "bidirectional": True}, None, 2, "direct"),
        ("lstm", {"bidirectional": True}, [2, 5, 1], 1, "direct"),
        ("gru", {"num_layers": 2, "bidirectional": True}, [2, 5, 5], 2, "direct"),
        ("gru", {"bias": False}, None, 1, "inductor"),
        ("tanh", {}, None, 3, "direct"),
        ("relu", {"bidirectional": True}, None, 1, "direct"),
    ],
)
def test_training(cell, settings, lengths, accumulation, backend):
    model = Sequences(LAYERS[cell](4, 9, batch_first=True, **settings), lengths)
    x = torch.randn(3 * accumulation, 5, 4)
    check_training(model, [x], ["recurrence"], accumulation, backend)


def test_projections_are_unrolled():
    model = Sequences(nn.LSTM(4, 9, proj_size=3, bidirectional=True, batch_first=True))
    assert "recurrence" not in check_training(model, [torch.randn(4, 3, 4)], [], 2).kernels


class Penalised(Sequences):
    def forward(self, x):
        x = x.clone().requires_grad_()
        y = self.layer(x)[0].sum()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        return poptorch.identity_loss(y + slope.square().sum(), "none")


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_model_may_take_gradients_itself(cell):
    model = Penalised(LAYERS[cell](4, 5, batch_first=True))
    check_training(model, [torch.randn(4, 3, 4)], ["recurrence"], 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_other_types_with_float_checks_survive_saving(dtype, tmp_path):
    layer, x = nn.LSTM(4, 9).to(dtype), torch.randn(3, 2, 4, dtype=dtype)
    options = poptorch.Options()
    options.Precision.enableFloatingPointExceptions(True)
    poptorch.inferenceModel(layer, options).compileAndExport(str(tmp_path / "saved"), x)
    loaded = poptorch.load(str(tmp_path / "saved"))
    exact = copy.deepcopy(layer).double()(x.double())[0]
    assert_within(loaded(x)[0], exact, 2e-3 if dtype == torch.float16 else 1e-6)
    assert "recurrence" in loaded.summary().kernels  # Both are computed in float32.
    loaded.destroy()


class Widened(Sequences):
    def forward(self, x):
        weights = [weight.double() for weight in self.layer.parameters()]
        first = torch.zeros(1, len(x), 5, dtype=torch.float64)
        y, _ = torch.gru(x.double(), first, weights, True, 1, 0.0, True, False, True)
        return poptorch.identity_loss(y.sin().mean(), "none")


def test_float64_is_unrolled():
    summary = check_training(Widened(nn.GRU(4, 5)), [torch.randn(2, 3, 4)], [])
    assert "recurrence" not in summary.kernels


def test_the_graph_does_not_grow_with_the_sequence():
    layer, sizes = nn.LSTM(4, 9), []
    for steps in (3, 300):
        x, compiled = torch.randn(steps, 2, 4), poptorch.inferenceModel(layer)
        torch.testing.assert_close(compiled(x), layer(x))
        assert "recurrence" in compiled.summary().kernels
        sizes.append(len(compiled._executable.program.graph.nodes))
        compiled.destroy()
    assert sizes[0] == sizes[1]
