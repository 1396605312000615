"""Sums over replicas of products and of lookups' gradients, against PyTorch in float64."""

import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from tests.test_kernels.support import assert_within, bound
from tests.test_popxl.support import load, normal, store

REPLICAS, HEIGHT = 4, 7


def _lookup_gradient(gradient, indices):
    table = popxl.constant(np.zeros((HEIGHT, gradient.shape[1]), np.float32))
    graph = popxl.gir().create_graph(ops.gather, table, indices)
    backward = popxl.transforms.autodiff(graph)
    saved = backward.inputs_dict(ops.call_with_info(graph, table, indices))
    return ops.call(backward.graph, gradient, inputs_dict=saved)[0]


# Of a product and a lookup's gradient: what is summed, and whether the row applies.
FORMS = {
    "product": (lambda product, rows: [product], True),
    "lookup": (lambda product, rows: [rows * 0.25], True),
    "both": (lambda product, rows: [(product * -3.0 + rows) * 0.5], True),
    "read again": (lambda product, rows: [product + rows, product * product], False),
    "broadcast": (lambda product, rows: [product + rows[:1]], False),
}


@pytest.mark.parametrize(
    ("name", "stride", "size"), [*((name, 1, 4) for name in FORMS), ("both", 2, 2), ("both", 1, 2)]
)
def test_a_sum_over_replicas(name, stride, size):
    form, applies = FORMS[name]
    indices = np.random.default_rng(0).integers(0, HEIGHT, (REPLICAS, 9), np.int32)
    arrays = normal(REPLICAS, 9, HEIGHT), normal(REPLICAS, 9, 5, seed=1), indices
    ir = popxl.Ir(REPLICAS)
    with ir.main_graph:
        streams, (x, y, at) = zip(*(load(array[0]) for array in arrays), strict=True)
        group, terms = ir.replica_grouping(stride, size), form(x.T @ y, _lookup_gradient(y, at))
        outputs = [store(ops.collectives.replicated_all_reduce(t, group=group)) for t in terms]
    with popxl.Session(ir, "ipu_model") as session:
        found = session.run(dict(zip(streams, arrays, strict=True)))
        kernels = session._pb_session.executable.summary().kernels
    assert ("summed stack" in kernels) == (applies and size == REPLICAS)

    each = [
        form(x.T @ y, y.new_zeros(HEIGHT, 5).index_add(0, at.long(), y))
        for x, y, at in zip(*(torch.tensor(array).double() for array in arrays), strict=True)
    ]
    members = [r for r in range(REPLICAS) if group.assignment[r] == 0]
    for number, output in enumerate(outputs):
        exact = sum(each[replica][number] for replica in members)
        assert_within(torch.tensor(found[output][0]), exact, bound("summed stack"))
