import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.test_engine.models import Classifier
from tests.test_kernels.passes import ROW, in_float64, run, with_gradients
from tests.test_kernels.support import assert_within, bound, check_training, scrambled
from tremula.kernels.elementwise.passes import fused_pass
from tremula.ops import random_bits

SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 3.0, -3.0, 6.0, 1.0, -1.0, 30.0, -30.0, 1e-5]
UNARY = {
    **{f.__name__: f for f in (F.relu, F.relu6, F.gelu, F.silu, F.hardswish, F.hardsigmoid)},
    **{f.__name__: f for f in (torch.tanh, torch.sigmoid, torch.exp, torch.expm1, torch.log)},
    **{f.__name__: f for f in (torch.log1p, torch.sqrt, torch.rsqrt, torch.abs, torch.neg)},
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "leaky_relu": lambda x: F.leaky_relu(x, 0.25),
    "elu": lambda x: F.elu(x, 0.5),
    "selu": F.selu,
    "softplus": lambda x: F.softplus(x, 2.0, 5.0),
    "threshold": lambda x: F.threshold(x, 0.5, 2.0),
    "clamp": lambda x: x.clamp(-1, 0.5),
    "reciprocal": lambda x: 2 / x,
    "rsub": lambda x: torch.rsub(x, 2, alpha=3),
    **{f"power {p}": lambda x, p=p: x**p for p in (2, 3, -1, -2, 1.7)},
}
BINARY = {
    **{f.__name__: f for f in (torch.mul, torch.div, torch.maximum, torch.minimum)},
    "add": lambda x, y: torch.add(x, y, alpha=2),
    "sub": lambda x, y: torch.sub(x, y, alpha=0.5) - x * 3,
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=2),
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y, value=2),
    "clamp": lambda x, y: x.clamp(min=y),
    "where": lambda x, y: torch.where((x > y) & ~(x >= 1) | (x == y) | y.isnan(), x, y * 2),
    "masked_fill": lambda x, y: (x * y).masked_fill((x != 0) & (y <= 1), 7.0),
}


def assert_close(found, exact, error=None):
    assert len(found) == len(exact)
    for x, y in zip(found, exact, strict=True):
        assert_within(x, y.double(), error or bound(ROW))


def assert_like_pytorch(found, expected):
    for x, y in zip(found, expected, strict=True):
        torch.testing.assert_close(x, y, rtol=4e-6, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize("name", UNARY)
def test_functions_and_their_gradients(name):
    torch.manual_seed(0)
    # Special values fill whole vectors, where PyTorch's kernels agree with themselves.
    x = torch.cat([torch.tensor(SPECIAL), 3 * torch.randn(243)])
    function, inputs = with_gradients(UNARY[name]), (torch.randn_like(x), x)
    outcome = run(function, *inputs)
    assert fused_pass in outcome.operators
    found, exact = outcome.results, [y.float() for y in in_float64(function, *inputs)]
    assert_like_pytorch([y[3:] for y in found], [y[3:] for y in exact])
    assert_like_pytorch([y[:1] for y in found], [y[:1] for y in function(*inputs)])
    assert not found[0][1:3][~exact[0][1:3].isfinite()].isfinite().any()


@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two(name):
    torch.manual_seed(0)
    values = torch.cat([torch.tensor(SPECIAL), torch.randn(8)])
    x, y = values[:, None].expand(21, 21).contiguous(), values
    outcome = run(BINARY[name], x, y)
    assert fused_pass in outcome.operators
    assert_like_pytorch(outcome.results, [BINARY[name](x, y)])


def _random_program(seed, count):
    """Arithmetic, views and sums, drawn anew in the same way at each call."""

    def program(*inputs):
        draw, values = random.Random(seed), list(inputs)
        for _ in range(count):
            x = draw.choice(values[-4:] if draw.random() < 0.7 else values)
            axes = list(range(x.dim()))
            kind = draw.choice(["binary"] * 5 + ["unary"] * 2 + ["view", "sum"] * bool(axes))
            if kind == "binary":
                y = draw.choice([y for y in values if _broadcasts(x, y)])
                y = x + y if draw.random() < 0.5 else x.tanh() * y
            elif kind == "unary":
                y = draw.choice([F.silu, torch.abs, torch.Tensor.contiguous, lambda x: x / 2])(x)
            elif kind == "sum":
                chosen = draw.choice([[-1], axes, draw.sample(axes, draw.randint(1, len(axes)))])
                y = (x.abs() + 1).mean(chosen, keepdim=draw.random() < 0.7)
            else:
                views = [x.permute(draw.sample(axes, len(axes))), x.flatten(-min(2, len(axes)))]
                y = draw.choice([*views, x.reshape(x.shape[::-1]), x[..., 1:], x.chunk(2)[-1]])
            values.append(y if y.numel() else x)
        return [x * 1 for x in (values[-1], *draw.sample(values, 3))]

    return program


def _broadcasts(x, y):
    pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
    return y.dim() <= x.dim() and all(b in (1, a) for a, b in pairs)


@pytest.mark.parametrize("seed", range(4))
def test_any_program_shapes_and_strides(seed, threads):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(25):
        sizes = [1, 2, 3, 8, 16, 17, 32, 40, 64, 200, 1100]
        shape = [draw.choice(sizes) for _ in range(draw.randint(1, 4))]
        while math.prod(shape) > 100_000:
            shape.remove(max(shape))
        thin = [size if draw.random() < 0.5 else 1 for size in shape]
        inputs = [torch.randn(each) for each in ([], thin, shape, shape)]
        inputs = [scrambled(draw, x) if x.dim() and draw.random() < 0.5 else x for x in inputs]
        program = _random_program(draw.random(), draw.randint(2, 14))
        before = [x.clone() for x in inputs]
        for found, exact in zip(
            run(program, *inputs).results, in_float64(program, *inputs), strict=True
        ):
            torch.testing.assert_close(found, exact.float(), rtol=1e-5, atol=1e-5)
        assert all(map(torch.equal, inputs, before))


def test_empty_tensors():
    (y, total) = run(lambda x: (x * 2 + 1, x.exp().sum(0)), torch.ones(0, 3)).results
    assert y.shape == (0, 3)
    assert total.tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_types_round_where_pytorch_does(dtype):
    def function(x, y, mask):
        narrow = x.to(dtype)
        return (
            narrow,
            (narrow * y * 0.3 + y) * mask,
            narrow.float() - x,
            narrow > y,
            (y * y).t() + 1,
        )

    torch.manual_seed(0)
    x = torch.randn(37, 53) * 10 ** torch.randint(-9, 6, (37, 53)).float()
    x[0, : len(SPECIAL)] = torch.tensor(SPECIAL)
    inputs = (x, torch.randn(53, 37).to(dtype).t(), torch.rand(37, 1) < 0.7)
    outcome = run(function, *inputs)
    assert set(outcome.operators) == {fused_pass}
    for found, expected in zip(outcome.results, function(*inputs), strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def _rms_norm(x, weight):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))


OVER_ROWS = {
    "layer norm": lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    "plain layer norm": lambda x, w, b: F.layer_norm(x * w + b, x.shape[-2:]),
    "rms norm": lambda x, w, b: F.rms_norm(x + b, w.shape, w, 1e-5),
    "written out": lambda x, w, b: _rms_norm(x + b, w),
    "softmax": lambda x, w, b: (x * w + b).softmax(-1),
    "safe softmax": lambda x, w, b: torch.ops.aten._safe_softmax(
        (x * w + b).masked_fill(x[..., :1] > 1, -math.inf), -1
    ),
    "softmax across": lambda x, w, b: (x * w).softmax(1) + b,
}


@pytest.mark.parametrize("name", OVER_ROWS)
def test_norms_and_their_gradients(name, threads):
    draw = random.Random(name)
    torch.manual_seed(0)
    function = with_gradients(OVER_ROWS[name])
    for shape in [(1, 2, 5), (3, 50, 17), (2, 37, 64), (2, 40, 576), (1, 5, 1001), (2, 2, 9000)]:
        inputs = [torch.randn(each) for each in (shape, shape, shape[-1:], shape[-1:])]
        inputs = [scrambled(draw, x) if draw.random() < 0.3 else x for x in inputs]
        if draw.random() < 0.3:
            inputs[1][0, 1, 2] = draw.choice([math.nan, math.inf])
        assert_close(run(function, *inputs).results, in_float64(function, *inputs))


@pytest.mark.parametrize("name", ["layer norm", "rms norm", "written out", "softmax"])
def test_a_norm_is_one_pass_each_way(name):
    def function(x, w, b, matrix):
        leaves = [each.detach().requires_grad_() for each in (x, w, b)]
        y = OVER_ROWS[name](*leaves).view(-1, 32) @ matrix
        return torch.autograd.grad(y, leaves, y.detach())

    inputs = (torch.randn(3, 7, 32), torch.randn(32), torch.randn(32), torch.randn(32, 32))
    outcome = run(function, *inputs)
    assert outcome.operators == [fused_pass, *[torch.ops.aten.mm.default] * 2, fused_pass]
    assert_close(outcome.results, in_float64(function, *inputs))


def _turned(x, how):
    half = x.shape[-1] // 2
    first, second = x.chunk(2, -1) if how == "chunk" else (x[..., :half], x[..., half:])
    return torch.cat([-second, first], -1)


@pytest.mark.parametrize("how", ["slice", "chunk"])
@pytest.mark.parametrize("width", [2, 6, 20, 64])
def test_rotary_embeddings(how, width, threads):
    cos, sin = torch.randn(2, 37, width)

    def rotate(x):
        x = x.transpose(1, 2)
        return x * cos + _turned(x, how) * sin

    inputs = torch.randn(2, 3, 37, width), torch.randn(2, 37, 3, width)
    outcome = run(with_gradients(rotate), *inputs)
    assert set(outcome.operators) == {fused_pass}
    assert_close(outcome.results, in_float64(with_gradients(rotate), *inputs))


NOT_TURNS = {
    "no swap": lambda x, y: torch.cat([-x[:, :4], x[:, 4:]], -1),
    "no sign": lambda x, y: torch.cat([x[:, 4:], x[:, :4]], -1),
    "uneven": lambda x, y: torch.cat([-x[:, 3:], x[:, :3]], -1),
    "two tensors": lambda x, y: torch.cat([-y[:, 4:], x[:, :4]], -1),
    "other axis": lambda x, y: torch.cat([-x[:, 4:], x[:, :4]], 0),
    "interleaved": lambda x, y: torch.cat([-x[:, 1::2], x[:, ::2]], -1),
    "half returned": lambda x, y: (torch.cat([half := -(x := x * y)[:, 4:], x[:, :4]], -1), half),
}


@pytest.mark.parametrize("name", NOT_TURNS)
def test_other_concatenations(name):
    inputs = torch.randn(2, 8, 8).unbind()
    assert_close(run(NOT_TURNS[name], *inputs).results, in_float64(NOT_TURNS[name], *inputs))


def test_long_sums_stay_accurate(threads):
    x = torch.rand(300_000, 6) + 1
    function = lambda x: ((x * x).sum(0), (x * 2).mean(), (x > 1.5).sum(0, dtype=torch.float32))  # noqa: E731
    assert_close(run(function, x).results, in_float64(function, x), 2e-7)


@pytest.mark.parametrize("lanes", [None, 3])
def test_random_numbers_are_the_same_bits(lanes, threads):
    def dropout(x, key):
        numbers = random_bits.uniform(key, x.shape)
        return numbers, x * (numbers < 0.9)

    function = torch.vmap(dropout) if lanes else dropout
    leading = [lanes] if lanes else []
    x = torch.randn(*leading, 33, 7, 130).transpose(-1, -3)
    key = torch.randint(2**31, 2**32, leading)
    outcome = run(function, x, key)
    assert outcome.operators.count(fused_pass) >= 1
    assert torch.ops.aten.arange.default not in outcome.operators
    assert all(map(torch.equal, outcome.results, function(x, key)))


def test_stochastic_rounding_is_the_same_bits_in_one_pass():
    torch.manual_seed(0)
    x = (torch.randn(67, 45) * 10 ** torch.randint(-9, 6, (67, 45)).float()).t()
    key = torch.tensor([-123456789, 1987654321], dtype=torch.int32)
    outcome = run(lambda x, key: random_bits.round_stochastically(x, key, 99), x, key)
    assert outcome.is_one_pass
    assert torch.equal(outcome.results[0], random_bits.round_stochastically(x, key, 99))


@pytest.mark.parametrize("accumulation", [1, 2])
def test_training(accumulation):
    layers = [nn.Linear(6, 40), nn.LayerNorm(40), nn.GELU(), nn.Linear(40, 24), nn.RMSNorm(24)]
    model = Classifier(*layers, nn.SiLU(), nn.Linear(24, 4))
    check_training(model.eval(), model.data(10), [ROW], accumulation)
