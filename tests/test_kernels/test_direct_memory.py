"""What the direct back end overwrites, and how much memory it holds at once."""

import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.test_kernels.passes import routine_of, run
from tremula.backends import direct
from tremula.graph import tensors_in
from tremula.kernels.elementwise import recomputation
from tremula.ops import random_bits


class Allocations(TorchDispatchMode):
    """Follows the memory that operators return."""

    def __init__(self, given):
        super().__init__()
        self.known = {x.untyped_storage().data_ptr() for x in given}
        self.live = self.peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for storage in (x.untyped_storage() for x in tensors_in(result)):
            if storage.data_ptr() not in self.known:
                self.known.add(storage.data_ptr())
                self.live += storage.nbytes()
                self.peak = max(self.peak, self.live)
                weakref.finalize(storage, self._free, storage.data_ptr(), storage.nbytes())
        return result

    def _free(self, address, size):
        self.known.discard(address)
        self.live -= size


def peak_of(function, inputs, written):
    """Also checks the results against eager PyTorch's."""
    expected = [x.clone() for x in function(*inputs)]
    kernel = direct.build(routine_of(function, inputs, written))
    with Allocations(inputs) as allocations:
        results = kernel(inputs)
    torch.testing.assert_close([*(inputs[at] for at in written), *results], expected)
    return allocations.peak


@pytest.mark.parametrize("layout", ["plain", "transposed", "constant"])
def test_adam_allocates_nothing(layout, threads):
    def adam(weight, mean, square, gradient, c):
        gradient = gradient.expand_as(weight) * c[0]
        mean = torch.addcmul(mean * c[1], gradient, c[2])
        square = torch.addcmul(square * c[3], gradient * gradient, c[4])
        direction = torch.addcmul(mean / (square.sqrt() * c[5] + c[6]), weight, c[7])
        return torch.addcmul(weight, direction, c[8]), mean, square

    gradients = {"plain": torch.randn(200, 77), "transposed": torch.randn(77, 200).t()}
    gradient = gradients.get(layout, torch.randn(()))
    inputs = [*(torch.rand(200, 77) for _ in range(3)), gradient, torch.rand(9)]
    assert peak_of(adam, inputs, (0, 1, 2)) == 0


@pytest.mark.parametrize("name", ["index_add", "index_copy", "index_put"])
def test_scatters_run_in_the_slot(name):
    def update(table, rows, values):
        table = table * 0.5 + 1
        if name == "index_put":
            return [table.index_put((rows,), values, accumulate=True)]
        return [getattr(table, name)(0, rows, values)]

    inputs = [torch.randn(50, 8), torch.tensor([3, 1, 40]), torch.randn(3, 8)]
    assert peak_of(update, inputs, (0,)) == 0


HAZARDS = {
    "swap": lambda a, b: (b * 2 + 1, a * 3 + 1),
    "old value read later": lambda a, b: (a * 2 + b, b.exp() * a, a @ b),
    "transposed into itself": lambda a, b: (a.t() * 2 + a, b.t() * 2 + 1),
    "one row into all": lambda a, b: (a * 2 + a[0], b * b.sum(0) + 1),
    "one value in both": lambda a, b: (c := a * b + 1, c),
    "scattered into itself": lambda a, b: (a.index_add(0, torch.arange(47, -1, -1), a), b + 1),
    "cleared": lambda a, b: (a + b * 2, torch.zeros_like(b)),
    "old value returned": lambda a, b: (a * 2 + 1, b * b + a, a, b[1:]),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_nothing_is_overwritten_too_soon(name, threads):
    torch.manual_seed(0)
    inputs = [torch.randn(48, 48), torch.randn(48, 48)]
    expected = [x.clone() for x in HAZARDS[name](*inputs)]
    results = run(HAZARDS[name], *inputs, written=(0, 1)).results
    torch.testing.assert_close([*inputs, *results], expected)


def test_operands_may_have_other_strides_than_were_traced():
    def function(a, b):
        return [a * b + 1]

    kernel = direct.build(routine_of(function, [torch.empty(5, 7)] * 2, (0,)))
    a, b = torch.randn(7, 5).t(), torch.randn(7).expand(5, 7)
    expected = function(a, b)
    kernel([a, b])
    torch.testing.assert_close([a], expected)


def _descend(loss, weights):
    gradients = torch.autograd.grad(loss, weights)
    return [w.detach() - g * 0.01 for w, g in zip(weights, gradients, strict=True)]


def test_gradients_do_not_pile_up():
    def step(*inputs):
        *weights, x = inputs
        weights = [w.detach().requires_grad_() for w in weights]
        for weight in weights:
            x = F.linear(x, weight).tanh()
        return _descend(x.sum(), weights)

    inputs = [*(torch.randn(128, 128) / 11 for _ in range(8)), torch.randn(2, 128)]
    assert peak_of(step, inputs, range(8)) < 1.5 * inputs[0].nbytes


def _blocks(*inputs):
    """Gated layers, each with a norm before it and dropout after it."""
    *weights, x, key = inputs
    weights = [w.detach().requires_grad_() for w in weights]
    for number in range(0, len(weights), 3):
        gate, up, down = weights[number : number + 3]
        normed = F.layer_norm(x, [32]) if number % 2 else F.rms_norm(x, [32], eps=1e-5)
        y = (F.silu(normed @ gate) * (normed @ up)) @ down
        x = x + y * ((random_bits.uniform(random_bits.derive(key, number), y.shape) < 0.9) / 0.9)
    return _descend(x.square().mean(), weights)


@pytest.mark.parametrize(("worth_a_pass", "kept"), [(0, 3), (math.inf, 5)])
def test_cheap_results_are_computed_again(worth_a_pass, kept, monkeypatch):
    monkeypatch.setattr(recomputation, "_WORTH_A_PASS", worth_a_pass)
    monkeypatch.setattr(recomputation, "_LEAST_MULTIPLICATIONS", 32)
    torch.manual_seed(0)
    layers, x = 10, torch.randn(1024, 32)
    weights = [torch.randn(32, 32) / 6 for _ in range(3 * layers)]
    peak = peak_of(_blocks, [*weights, x, torch.tensor(12345)], range(len(weights)))
    # Eager PyTorch keeps seven tensors a layer. The last layer may keep all of its own.
    assert peak < (kept * layers + 8) * x.nbytes
