"""Values for which eager PyTorch raises are errors here too, and the call changes nothing."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor

import poptorch

ROWS = tensor([0, 1, 2, 3])
SQUARE = torch.eye(4) * 9


def bag(mode, **options):
    return lambda w, offsets: F.embedding_bag(ROWS, w, offsets, mode=mode, **options)


def spread(index):
    return index[:, None].expand(-1, 4)


# A function of a 4x4 weight and a tensor, then a good value of that tensor, then bad ones.
CASES = {
    "sum of bags": (bag("sum"), [0, 2], [1, 2], [0, 5], [0, -1]),
    "mean of bags": (bag("mean", include_last_offset=True), [0, 1, 4], [0, 1, 9], [2, 2, 4]),
    "largest of bags": (bag("max"), [0, 2, 3], [0, 2, 10**9]),
    "rows of bags": (lambda w, i: F.embedding_bag(i, w), [[0, 3]], [[0, 4]], [[-1, 0]]),
    "renormalised rows": (lambda w, i: F.embedding(i, w.clone(), max_norm=9.0), [1], [4]),
    "broadcast index": (lambda w, i: w.scatter_add(0, spread(i), w[:2]), [0, 3], [0, 4], [-1, 0]),
    "broadcast maximum": (
        lambda w, i: w.scatter_reduce(0, spread(i), w[:2], "amax"),
        [0, 3],
        [4, 0],
    ),
    "one broadcast index": (lambda w, i: w.scatter_add(0, i.expand(4, 4), w), [3], [4]),
    "copied rows": (lambda w, i: w.index_copy(0, i, w[:1] * 2), [3], [4], [-1]),
    "filled rows": (lambda w, i: w.index_fill(0, i, 2.0), [-4], [4], [-5]),
    "put": (lambda w, i: w.put(i, w[0, :1]), [-16], [16]),
    "margin": (lambda w, i: F.multi_margin_loss(w[:1], i), [3], [4], [-1]),
    "unpooling": (lambda w, i: F.max_unpool1d(w[None, :1, :1], i, 2), [[[1]]], [[[2]]]),
    "repeats": (
        lambda w, n: w[:2].repeat_interleave(n, 0, output_size=3),
        *([1, 2], [2, 2], [-1, 4], [1, 1]),
    ),
    "segments": (lambda w, n: torch.segment_reduce(w, "sum", lengths=n), [1, 3], [1, 4], [5, -1]),
    "sorter": (
        lambda w, i: w * torch.searchsorted(tensor([1.0, 0.0]), w.detach(), sorter=i),
        *([1, 0], [1, 2], [-1, 0]),
    ),
    "pivots": (
        lambda w, p: torch.linalg.lu_solve(w + SQUARE, p.int(), w),
        *([1, 2, 3, 4], [0, 2, 3, 4], [1, 2, 3, 5]),
    ),
    "singular values": (lambda w, x: torch.linalg.svdvals(w * x), [1.0], [math.nan]),
    "inverse": (lambda w, x: torch.linalg.inv((w + SQUARE) * x), [1.0], [0.0]),
    "cross entropy": (
        lambda w, p: F.binary_cross_entropy(w[0, :1].sigmoid(), p),
        *([0.5], [1.5], [math.nan]),
    ),
    "multinomial": (
        lambda w, p: w[torch.multinomial(p, 1)],
        *([0.0, 2.0], [0.0, 0.0], [-1.0, 2.0], [math.nan, 1.0], [math.inf, 1.0]),
    ),
    "multinomial again": (lambda w, p: w[torch.multinomial(p, 3, True)], [[0.0, 2]], [[0.0, 0]]),
    "bernoulli": (lambda w, p: w * torch.bernoulli(p), [1.0], [1.5], [-0.1], [math.nan]),
    "bernoulli in place": (lambda w, p: w * torch.empty(1).bernoulli_(p), [1.0], [1.5]),
    "normal": (lambda w, s: w + torch.normal(torch.ones(1), s), [0.0], [-1.0]),
}


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(4, 4))

    def forward(self, values):
        return poptorch.identity_loss(self.function(self.weight, values[0]).sin(), "sum")


def trainer_of(model, options=None):
    options = (options or poptorch.Options()).deviceIterations(2)
    options.Training.gradientAccumulation(2)
    return poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=0.1))


@pytest.mark.parametrize("name", CASES)
def test_a_bad_value_in_the_last_micro_batch_changes_nothing(name):
    function, good, *bad_values = CASES[name]
    model = Model(function)
    eager, trainer = copy.deepcopy(model), trainer_of(model)
    for bad in bad_values:
        with pytest.raises((RuntimeError, IndexError)):
            eager(tensor([bad]))
        with pytest.raises(poptorch.Error, match="test_checked_values"):
            trainer(tensor([good, good, good, bad]))
        assert torch.equal(model.weight, eager.weight)
    trainer(tensor([good] * 4))
    for _ in range(2):
        eager.weight.data -= 0.1 * torch.autograd.grad(eager(tensor([good])), eager.weight)[0]
    torch.testing.assert_close(model.weight, eager.weight)


@pytest.mark.parametrize("name", CASES)
def test_a_bad_value_does_no_harm_in_a_branch_that_is_not_taken(name):
    function, _, bad, *_ = CASES[name]

    def choose(condition, weight, values):
        sides = (lambda w, x: function(w, x).sum()), (lambda w, x: w.sum())
        return poptorch.cond(condition, sides[0], [weight, values], sides[1], [weight, values])[0]

    model, weight = poptorch.inferenceModel(choose), torch.randn(4, 4)
    torch.testing.assert_close(model(tensor(False), weight, tensor(bad)), weight.sum())
    with pytest.raises(poptorch.Error, match="test_checked_values"):
        model(tensor(True), weight, tensor(bad))


@pytest.mark.parametrize("widths", [(16, 32, 16), (16, 16, 32), (16, 32, 32), (16, 16, 16)])
def test_a_broadcast_index_may_be_narrower_than_its_operands(widths):
    """Eager PyTorch misplaces these rows, so NumPy is the oracle."""
    width, base, rows = widths[0], torch.randn(5, widths[1]), torch.randn(3, widths[2])
    index, expected = tensor([4, 1, 4]), base.numpy().copy()
    np.add.at(expected[:, :width], index.numpy(), rows[:, :width].numpy())

    def function(base, index, rows):
        index = index[:, None].expand(-1, width)
        return base.scatter_add(0, index, rows), base.gather(0, index)

    added, gathered = poptorch.inferenceModel(function)(base, index, rows)
    np.testing.assert_allclose(added, expected, atol=1e-6)
    assert torch.equal(gathered, base[index, :width])


@pytest.mark.parametrize("widths", [(32, 16, 32), (32, 32, 16)])
def test_a_broadcast_index_may_not_be_wider_than_its_operands(widths):
    def function(base, index, rows):
        return base.scatter_add(0, index[:, None].expand(-1, widths[0]), rows)

    operands = torch.randn(5, widths[1]), tensor([4, 1, 4]), torch.randn(3, widths[2])
    with pytest.raises((RuntimeError, poptorch.Error), match="index"):
        poptorch.inferenceModel(function)(*operands)


def with_float_checks():
    options = poptorch.Options()
    options.Precision.enableFloatingPointExceptions(True)
    return options


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (lambda w, x: (w / x).sigmoid(), 0.0, "div"),
        (lambda w, x: w * x.log().nan_to_num(), -1.0, "log"),
        (lambda w, x: w * (x**0.5 > 0), -1.0, "pow"),
        (lambda w, x: w * x * x, 1e30, "this output"),
    ],
)
def test_a_floating_point_exception_names_its_operator(function, bad, message):
    model = Model(function)
    before, trainer = model.weight.detach().clone(), trainer_of(model, with_float_checks())
    with pytest.raises(poptorch.Error, match=f"Floating point exception: (aten.)?{message}"):
        trainer(tensor([1.0, 1, 1, bad]))
    assert torch.equal(model.weight, before)


def test_a_mask_of_minus_infinity_is_no_exception():
    def attend(scores, mask):
        return (scores + mask).exp(), scores.masked_fill(scores > 0, -math.inf)

    operands = torch.randn(4), tensor([0, -math.inf, 0, 0])
    model = poptorch.inferenceModel(attend, with_float_checks())
    torch.testing.assert_close(model(*operands), attend(*operands))


def test_floating_point_checks_leave_fusion_and_kernels_alone():
    def summary(options):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 4))
        model = Model(lambda w, x: layers(x) @ w)
        model.layers = layers
        trainer = trainer_of(model, options)
        trainer(torch.randn(4, 8, 4))
        return trainer.summary()

    plain, checked = summary(None), summary(with_float_checks())
    assert checked.fusion_width == plain.fusion_width == 2
    assert checked.kernels.keys() >= plain.kernels.keys()
