"""If, Loop, Scan and local functions."""

import numpy as np
import pytest
import torch

import tremula.onnx as importer
from tests.test_onnx.models import assert_same, build, floats, gradients, ints, normal, oracle, run
from tremula.errors import InputError


def branch(then, otherwise, condition="c", output="y", kind="float", results="te"):
    return (
        f"{output} = If({condition}) <then_branch = yes () => ({kind}[] {results[0]}) {{ {then} }},"
        f" else_branch = no () => ({kind}[] {results[1]}) {{ {otherwise} }}>"
    )


def loop(body, trips="n", condition="on", outputs="y"):
    scanned = ", float[] item" if "," in outputs else ""
    return (
        f"{outputs} = Loop({trips}, {condition}, x) <body = step (int64 i, bool going, float[] v)"
        f" => (bool again, float[] next{scanned}) {{ {body} }}>"
    )


WHILE_SMALL = "next = Mul(v, w) total = ReduceSum<keepdims=0>(next) again = Less(total, limit)"
LOOP_WEIGHTS = {"w": floats(2, 3), "n": np.array(200), "on": np.True_, "limit": np.float32(50)}


def test_a_static_condition_leaves_only_its_branch():
    x = normal(3)
    nodes = "size = Size(x) c = Equal(size, three)" + branch("t = Neg(x)", "e = Gather(x, size)")
    graph = importer.lower(build(nodes, {"x": x}, {"three": np.array(3)}))
    assert [step.node.op_type for step in graph.steps] == ["Neg"]
    assert_same([graph.run({}, [torch.tensor(x)])[0].numpy()], [-x])


@pytest.mark.parametrize(("flag", "value", "gradient"), [(True, 4, 0.25), (False, -4, -8)])
def test_nans_stay_in_the_branch_not_taken(flag, value, gradient):
    inputs = {"c": np.array(flag)}
    model = build(branch("t = Sqrt(w)", "e = Mul(w, w)"), inputs, {"w": floats(value)})
    assert_same(run(model, inputs), oracle(model, inputs))
    assert_same(gradients(model, inputs, ["w"]), [floats(gradient)])


@pytest.mark.parametrize("outer", [True, False])
@pytest.mark.parametrize("inner", [True, False])
def test_nested_branches_shield_each_other(outer, inner):
    inputs = {"c": np.array(outer), "d": np.array(inner)}
    nested = branch("u = Sqrt(m)", "f = Neg(m)", "d", "picked", results="uf")
    value = 4.0 if outer and inner else -4.0
    nodes = branch(f"m = Add(w, w) {nested} t = Identity(picked)", "e = Mul(w, w)")
    model = build(nodes, inputs, {"w": floats(value / 2)})
    expected = (0.5 if inner else -2) if outer else value
    assert_same(run(model, inputs), oracle(model, inputs))
    assert_same(gradients(model, inputs, ["w"]), [floats(expected)])


@pytest.mark.parametrize("risky", ["t = Gather(x, i)", "t = Gather(x, far)", "t = Div(i, zero)"])
def test_a_bad_index_or_divisor_matters_only_in_the_branch_taken(risky):
    inputs = {"c": np.array(False), "i": ints(9), "zero": ints(0)}
    weights = {"x": ints(5, 6), "far": ints(9)}
    model = build(branch(risky, "e = Neg(i)", kind="int64"), inputs, weights)
    assert_same(run(model, inputs), [ints(-9)])
    with pytest.raises(InputError, match=r"(Gather|Div) node"):
        run(model, inputs | {"c": np.array(True)})


def test_branches_of_different_shapes_are_refused():
    inputs = {"c": np.array(True), "x": normal(2)}
    model = build(branch("t = Concat<axis=0>(x, x)", "e = Neg(x)"), inputs)
    with pytest.raises(importer.NotStaticError, match=r"output shape of If node .* 'c'"):
        importer.lower(model)


def test_a_loop_that_data_ends_is_masked_in_value_and_gradient():
    """The iterations past the end overflow."""
    inputs = {"x": floats(1, 1)}
    weights = LOOP_WEIGHTS | {"n": np.array(12)}
    body = WHILE_SMALL.replace("next = Mul(v, w)", "square = Mul(v, v) next = Mul(square, w)")
    model = build(loop(body, outputs="z") + " y = ReduceSum<keepdims=0>(z)", inputs, weights)
    w, v = torch.tensor([2.0, 3.0], requires_grad=True), torch.ones(2)
    while (v := v * v * w).sum() < 50:
        pass
    v.sum().backward()
    assert_same(run(model, inputs), oracle(model, inputs))
    assert_same(gradients(model, inputs, ["w"]), [w.grad.numpy()])


def test_scan_outputs_of_a_loop_that_data_ends():
    inputs = {"x": floats(1, 1)}
    nodes = loop(WHILE_SMALL + " item = Neg(next)", outputs="y, z")
    model = build(nodes, inputs, LOOP_WEIGHTS | {"n": np.array(6)}, "yz")
    last, items = oracle(model, inputs)
    assert_same(run(model, inputs, outputs=["y"]), [last])
    with pytest.raises(importer.NotStaticError, match="length of a scan output of Loop"):
        importer.lower(model)
    padded = run(model, inputs, dialect=importer.Dialect(pad_scan_outputs=True))
    assert_same(padded, [last, np.pad(items, [(0, 6 - len(items)), (0, 0)])])


def test_a_loop_whose_condition_is_static_needs_no_trip_count():
    inputs = {"x": floats(1, 1)}
    body = "next = Mul(v, w) again = Less(i, n)"
    model = build(loop(body, trips='""'), inputs, LOOP_WEIGHTS | {"n": np.array(2)})
    assert_same(run(model, inputs), [floats(8, 27)])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (loop(WHILE_SMALL, trips='""'), "trip count .* of Loop node .* 'x'"),
        (loop(WHILE_SMALL, trips="k"), "trip count of Loop node .* 'k'"),
        (loop(WHILE_SMALL, trips='""', condition='""'), "limit of 10,000 iterations"),
    ],
)
def test_loops_that_cannot_unroll_are_refused(nodes, message):
    with pytest.raises(importer.ModelError, match=message):
        importer.lower(build(nodes, {"x": floats(1, 1), "k": np.array(3)}, LOOP_WEIGHTS))


def test_scan_with_axes_and_directions():
    inputs, w = {"x": normal(2, 4), "h": normal(2)}, normal(2, seed=1)
    nodes = """
        last, all = Scan(h, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            scan_output_axes=[-1],
            body = step (float[2] v, float[2] u) => (float[2] n, float[2] o) {
                p = Mul(v, w) s = Add(p, u) n = Tanh(s) o = Mul(n, u) }>
        y = ReduceSum<keepdims=0>(all)"""
    model = build(nodes, inputs, {"w": w}, ["y", "last", "all"])
    assert_same(run(model, inputs), oracle(model, inputs))
    weight, state, total = torch.tensor(w, requires_grad=True), torch.tensor(inputs["h"]), 0
    for column in torch.tensor(inputs["x"]).flip(1).unbind(1):
        state = torch.tanh(state * weight + column)
        total = total + (state * column).sum()
    total.backward()
    assert_same(gradients(model, inputs, ["w"]), [weight.grad.numpy()])


def function(name, signature, body):
    return f'<domain: "local", opset_import: ["": 17, "local": 1]> {name} {signature} {{ {body} }}'


def test_local_functions_nest_and_take_attributes():
    functions = function(
        "Leak", "<slope: float = 0.5> (a) => (b)", "b = LeakyRelu<alpha: float = @slope>(a)"
    ) + function("Pass", "<rate> (a) => (b)", "b = local.Leak<slope: float = @rate>(a)")
    inputs = {"x": floats(-8, 1)}
    nodes = "y = local.Pass<rate=0.25>(x) z = local.Pass(x)"
    model = build(nodes, inputs, outputs="yz", functions=functions, domains=["local"])
    assert_same(run(model, inputs), [floats(-2, 1), floats(-4, 1)])


def test_a_recursive_function_is_refused():
    functions = function("Again", "(a) => (b)", "b = local.Again(a)")
    model = build("y = local.Again(x)", {"x": normal(2)}, functions=functions, domains=["local"])
    with pytest.raises(importer.ModelError, match="nest more than 24 deep at Again node"):
        importer.lower(model)


def test_a_counter_stays_static_in_a_loop_that_data_ends():
    nodes = """
        y, end = Loop(n, on, x, zero) <body = step (int64 i, bool going, float[] v, int64[] at)
            => (bool again, float[] next, int64[] after) {
                after = Add(at, one) factor = Slice(w, at, after) next = Mul(v, factor)
                total = ReduceSum<keepdims=0>(next) again = Less(total, limit) }>"""
    weights = {"w": floats(2, 30, 5, 7), "n": np.array(4), "zero": ints(0), "one": ints(1)}
    inputs = {"x": floats(1, 1)}
    model = build(nodes, inputs, LOOP_WEIGHTS | weights, ["y", "end"])
    assert_same(run(model, inputs), [floats(60, 60), ints(2)])
