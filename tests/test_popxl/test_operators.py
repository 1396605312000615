"""Operators and their gradients, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import popxl
from popxl import ops
from tests.test_popxl.support import assert_close, evaluate, normal

INDICES = [2, 0, 2]


def called_twice(x, w):
    layer = popxl.gir().create_graph(lambda x, w: ops.tanh(x @ w), x, w)
    return ops.call(layer, *ops.call(layer, x, w), w)[0]


def branched(x, w):
    ir = popxl.gir()
    first, second = ir.create_graph(ops.mul, x, w), ir.create_graph(ops.add, x, w)
    return ops.conditional(
        ops.greater(ops.sum(x), popxl.constant(0.0)), first, second, [x, w], [x, w]
    )


def indices():
    return popxl.constant(INDICES, popxl.int32)


CASES = {
    "arithmetic": (lambda x, y: (x - y) * x / (y * y + 1), None, (2, 3), (3,)),
    "matmul": (lambda x, y: x @ y, None, (2, 3, 4), (4, 5)),
    "views": (lambda x: x.T.reshape((2, 6))[:, 1:5], None, (3, 4)),
    "gelu": (ops.gelu, lambda x: F.gelu(x, approximate="tanh"), (7,)),
    "geluerf": (ops.geluerf, F.gelu, (7,)),
    "swish": (ops.swish, F.silu, (7,)),
    "softmax": (
        lambda x: ops.softmax(x, 1),
        lambda x: x.flatten(1).softmax(1).view_as(x),
        (2, 3, 2),
    ),
    "layer_norm": (ops.layer_norm, lambda x, w, b: F.layer_norm(x, [4], w, b), (3, 4), (4,), (4,)),
    "group_norm": (
        lambda x, w, b: ops.group_norm(x, w, b, 2),
        lambda x, w, b: F.group_norm(x, 2, w, b),
        *((3, 4, 5), (4,), (4,)),
    ),
    "constants": (lambda x: x * 3.0 / 7.0, None, (3,)),
    "logsumexp": (lambda x: ops.logsumexp(x, 1), lambda x: x.logsumexp(1), (3, 4)),
    "concat": (lambda *xs: ops.concat(xs, 1), lambda *xs: torch.cat(xs, 1), (2, 1), (2, 3)),
    "gather": (lambda x: ops.gather(x, indices()), lambda x: x[INDICES], (4, 2)),
    "conv": (
        lambda x, w: ops.conv(x, w, stride=(2, 1), padding=(1, 0, 1, 0)),
        lambda x, w: F.conv2d(x, w, stride=(2, 1), padding=(1, 0)),
        (1, 2, 5, 4),
        (3, 2, 3, 2),
    ),
    "loss": (
        lambda x: ops.nll_loss(ops.softmax(x, 1), indices()),
        lambda x: F.cross_entropy(x, torch.tensor(INDICES)),
        (3, 4),
    ),
    "detach": (lambda x: x * ops.detach(x), lambda x: x * x.detach(), (3,)),
    "call": (called_twice, lambda x, w: ((x @ w).tanh() @ w).tanh(), (2, 3), (3, 3)),
    "conditional": (branched, lambda x, w: x * w if x.sum() > 0 else x + w, (3,), (3,)),
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_match_pytorch(name):
    function, reference, *shapes = CASES[name]
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = (reference or function)(*leaves)
    seed = torch.randn_like(expected)
    gradients = torch.autograd.grad(expected, leaves, seed)

    def build(dy, *inputs):
        graph = popxl.gir().create_graph(lambda *xs: function(*xs), *inputs)
        backward = popxl.transforms.autodiff(graph)
        site = ops.call_with_info(graph, *inputs)
        back = ops.call_with_info(backward.graph, dy, inputs_dict=backward.inputs_dict(site))
        found = backward.fwd_parent_ins_to_grad_parent_outs(site, back)
        return site.outputs[0], *(found[x] for x in inputs)

    assert_close(evaluate(build, seed.numpy(), *arrays), [expected.detach(), *gradients])


def test_the_gradient_takes_the_activations_that_poparts_does():
    ir, specs = popxl.Ir(), [popxl.TensorSpec(s, popxl.float32) for s in ((3, 4), (4,), (4,))]
    with ir.main_graph:
        graph = ir.create_graph(lambda x, w, b: ops.layer_norm(x, w, b) * 2.0, *specs)
        shapes = sorted(tensor.shape for tensor in popxl.transforms.autodiff(graph).inputs)
    # The constant, two statistics, the weight; the gradient, x, and the product's input and result.
    assert shapes == [(), (3,), (3,), *[(3, 4)] * 4, (4,)]


def test_adam_matches_pytorch():
    start, gradients = normal(5), normal(3, 5, seed=1)
    weight = torch.tensor(start, requires_grad=True)
    optimizer = torch.optim.AdamW([weight], 0.1, (0.9, 0.99), 1e-6, weight_decay=0.2)
    for weight.grad in torch.tensor(gradients):
        optimizer.step()

    def build(*gradients):
        updates = ops.var_updates
        w, m, v, step = map(popxl.variable, (start, 0 * start, 0 * start, 0.0))
        for gradient in gradients:
            updates.accumulate_moving_average_(m, gradient, 0.9)
            updates.accumulate_moving_average_square_(v, gradient, 0.99)
            change = updates.adam_updater(m, v, w, step, 0.2, 0.9, 0.99, 1e-6)
            ops.scaled_add_(w, change, b=-0.1)
        return w

    assert_close(evaluate(build, *gradients), [weight.detach()])


def test_dropout_follows_its_seed():
    def build(x, seed):
        return [ops.dropout(x, each, 0.25) for each in (seed, seed, ops.split_random_seed(seed)[1])]

    first, again, other = evaluate(build, np.ones(4000, np.float32), popxl.create_seeds(1))
    assert (first == again).all() and (first != other).any()
    assert_close([np.unique(first)], [[0, 4 / 3]])
    assert abs((first == 0).mean() - 0.25) < 0.03


@pytest.mark.parametrize(("kind", "step"), [(popxl.float8_143, 1 / 8), (popxl.float8_152, 1 / 4)])
def test_float8_rounds_to_its_mantissa(kind, step):
    def build(x):
        small = ops.pow2scale_cast_to_fp8(x, popxl.constant(2, popxl.int32), kind)
        return ops.pow2scale_cast_from_fp8(small, popxl.constant(-2, popxl.int32), popxl.float32)

    x = np.linspace(1.01, 1.99, 20, dtype=np.float32)
    assert_close(evaluate(build, x), [np.round(x / step) * step])
