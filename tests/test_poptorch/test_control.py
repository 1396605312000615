"""``for_loop`` and ``cond``, against Python's own ``for`` and ``if``."""

import pytest
import torch
from torch import nn

import poptorch
from tests.test_poptorch.support import Regression, batch


def iterations(count):
    return poptorch.Options().deviceIterations(count)


@pytest.mark.parametrize("count", [0, 1, 4, 40])
def test_a_loop_feeds_its_body_its_own_results(count):
    layer, x = nn.Linear(3, 3), torch.randn(4, 3)

    def body(state, total):
        total += state
        return layer(state).tanh(), total

    def model(x):
        return *poptorch.for_loop(count, body, [x, x]), x

    expected = (x, x.clone())
    for _ in range(count):
        expected = body(*expected)
    torch.testing.assert_close(poptorch.inferenceModel(model, iterations(2))(x), (*expected, x))
    torch.testing.assert_close(model(x), (*expected, x))


def test_loops_and_branches_nest():
    def step(n):
        return poptorch.cond(n % 2 == 0, lambda n: n // 2, [n], lambda n: 3 * n + 1, [n])

    def collatz(n):
        return poptorch.for_loop(2, lambda n: poptorch.for_loop(3, step, [n]), [n])[0]

    expected = numbers = [6, 7, 27, 1]
    for _ in range(6):
        expected = [3 * n + 1 if n % 2 else n // 2 for n in expected]
    compiled = poptorch.inferenceModel(collatz, iterations(4))
    assert compiled(torch.tensor(numbers)).tolist() == expected


def test_the_branch_not_taken_neither_fails_nor_writes_nor_calls_the_host():
    seen = []

    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(3, 2)
            self.register_buffer("hits", torch.zeros(1))
            self.report = poptorch.CPU(lambda i: seen.append(int(i)) or i, "report")

        def found(self, index):
            self.hits += 1
            return self.table(self.report(index)) * (12 // (index - 7))

        def forward(self, index):
            missing = lambda: torch.zeros(1, 2)  # noqa: E731
            return poptorch.cond(index < 3, self.found, [index], missing, [])[0]

    model, indices = Lookup(), torch.tensor([1, 7, 2, 99])
    compiled = poptorch.inferenceModel(model, iterations(4))
    compiled.compile(indices)
    seen.clear()
    result = compiled(indices)
    compiled.copyWeightsToHost()
    rows, zeros = model.table.weight.detach(), torch.zeros(2)
    torch.testing.assert_close(result, torch.stack([rows[1] * -2, zeros, rows[2] * -3, zeros]))
    assert (model.hits.item(), seen) == (2, [1, 2])


def test_the_branch_taken_still_checks_its_indices():
    def model(x, index):
        return poptorch.cond(index > 0, lambda: x[index], [], lambda: x[:1], [])[0]

    with pytest.raises(poptorch.Error, match="9"):
        poptorch.inferenceModel(model)(torch.ones(3), torch.tensor([9]))


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (lambda x: poptorch.for_loop(2, torch.sin, x), ValueError, "not list"),
        (lambda x: poptorch.for_loop(2, torch.add, [x, 1]), ValueError, "index 1"),
        (lambda x: poptorch.for_loop(2, torch.add, [x, x]), poptorch.Error, "return as many"),
        (lambda x: poptorch.for_loop(10**6, torch.rand_like, [x]), poptorch.Error, "0 to 10,000"),
        (lambda x: poptorch.for_loop(-1, torch.sin, [x]), poptorch.Error, "negative"),
        (lambda x: poptorch.for_loop(1, lambda x: None, [x]), poptorch.Error, "must return a"),
        (lambda x: poptorch.cond(x, torch.sin, [x], torch.cos, [x]), poptorch.Error, "one value"),
        (
            lambda x: poptorch.cond(x[0], torch.sin, [x], torch.sum, [x]),
            poptorch.Error,
            "same shapes",
        ),
    ],
)
def test_misuse(model, error, message):
    with pytest.raises(error, match=message):
        poptorch.inferenceModel(model)(torch.ones(2))


def test_training_is_refused_with_a_way_round():
    class Looping(Regression):
        def forward(self, x, target):
            return super().forward(poptorch.for_loop(2, torch.sin, [x])[0], target)

    with pytest.raises(poptorch.Error, match="Python's own for"):
        poptorch.trainingModel(Looping())(*batch())
