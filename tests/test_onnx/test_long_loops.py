"""A Loop or Scan of many trips is one loop in the schedule."""

import numpy as np
import pytest
import torch

import tremula.onnx as importer
from tests.test_onnx.models import assert_same, build, eagerly, gradients, normal, oracle, run

TRIPS = 40
CELL = "p = MatMul(v, w) q = Add(p, row) next = Tanh(q) item = Mul(next, next)"


def check(nodes, inputs, weights, outputs, most_steps=60):
    model = build(nodes, inputs, weights, outputs)
    expected = oracle(model, inputs)
    assert_same(run(model, inputs), expected)
    assert_same(eagerly(model, inputs), expected)
    assert len(importer.lower(model).steps) <= most_steps


def loop(body, condition="on", scanned=True):
    results, item = ("y, items", ", float[] item") if scanned else ("y", "")
    return (
        f"{results} = Loop(n, {condition}, x) <body = step (int64 i, bool going, float[] v)"
        f" => (bool again, float[] next{item}) {{ {body} }}>"
    )


def gradient_of_sum(nodes, inputs, weights):
    model = build(f"{nodes} sum = ReduceSum<keepdims=0>(y)", inputs, weights, ("sum",))
    return gradients(model, inputs, ["w"], "sum")


def cell_weights():
    return {"w": normal(3, 3) / 2, "n": np.array(TRIPS), "on": np.True_}


@pytest.mark.parametrize("condition", ["on", '""'])
def test_a_counted_loop(condition):
    nodes = loop(f"row = Gather(rows, i) {CELL} again = Identity(going)", condition)
    inputs = {"x": normal(2, 3), "rows": normal(TRIPS, 2, 3)}
    check(nodes, inputs, cell_weights(), ("y", "items"))


@pytest.mark.parametrize("limit", [0.5, 30, 1e9])
def test_a_loop_that_stops_early(limit):
    body = "next = Add(v, w) total = ReduceSum<keepdims=0>(next) again = Less(total, limit)"
    inputs = {"x": np.zeros(2, np.float32), "limit": np.array(limit, np.float32)}
    weights = {"w": np.ones(2, np.float32), "n": np.array(TRIPS), "on": np.True_}
    check(loop(body, scanned=False), inputs, weights, ("y",))
    trips = min(np.ceil(limit / 2), TRIPS)
    found = gradient_of_sum(loop(body, scanned=False), inputs, weights)
    assert_same(found, [np.full(2, trips, np.float32)])


def test_a_trips_number_that_gives_a_shape_unrolls_the_loop():
    body = (
        "at = Unsqueeze(i, zero) part = Slice(rows, zero, at) row = ReduceSum(part)"
        f" {CELL} again = Identity(going)"
    )
    weights = cell_weights() | {"zero": np.array([0])}
    check(loop(body), {"x": normal(2, 3), "rows": normal(TRIPS)}, weights, ("y", "items"), 1000)


@pytest.mark.parametrize(("axis", "backwards"), [(0, 0), (1, 1), (-1, 0)])
def test_a_scan_and_its_gradient(axis, backwards):
    settings = ", ".join(
        f"scan_{side}_axes = [{axis}], scan_{side}_directions = [{backwards}]"
        for side in ("input", "output")
    )
    nodes = (
        f"last, y = Scan(x, rows) <num_scan_inputs = 1, {settings}, body = step"
        f" (float[] v, float[] row) => (float[] next, float[] item) {{ {CELL} }}>"
    )
    rows = normal(TRIPS, 2, 3)
    inputs = {"x": normal(2, 3), "rows": np.moveaxis(rows, 0, axis).copy()}
    weights = {"w": normal(3, 3) / 2}
    check(nodes, inputs, weights, ("last", "y"))
    w, state, total = torch.tensor(weights["w"], requires_grad=True), torch.tensor(inputs["x"]), 0
    for row in rows[:: -1 if backwards else 1]:
        state = (state @ w + torch.tensor(row)).tanh()
        total = total + state.square().sum()
    total.backward()
    assert_same(gradient_of_sum(nodes, inputs, weights), [w.grad.numpy()])


@pytest.mark.parametrize(
    ("layer", "gates"),
    [
        ('GRU<hidden_size=3, direction="bidirectional">(x, w, r, "", n)', 3),
        ('LSTM<hidden_size=3, direction="bidirectional">(x, w, r, "", "", "", "", p)', 4),
        ('RNN<hidden_size=3, direction="bidirectional", clip=0.5>(x, w, r)', 1),
    ],
)
def test_a_cell_that_pytorch_lacks_is_recorded_once(layer, gates):
    nodes = f"all, last = {layer} y = Add(all, last)"
    weights = {"w": normal(2, 3 * gates, 2), "r": normal(2, 3 * gates, 3) / 2, "p": normal(2, 9)}
    inputs = {"x": normal(TRIPS, 2, 2), "n": np.int32([TRIPS, 7])}
    check(nodes, inputs, weights, ("y",))
    module = importer.load(build(nodes, inputs, weights))
    module(*map(torch.tensor, inputs.values())).sum().backward()
    assert_same(gradient_of_sum(nodes, inputs, weights), [module.w.grad.numpy()], 1e-3)
    long = build(nodes, inputs | {"x": normal(20_000, 2, 2)}, weights)
    assert len(list(importer.import_model(long).program.graph.nodes)) < 200
