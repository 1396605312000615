"""What a front end can change, and node-by-node inference."""

import contextlib

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

import tremula.onnx as importer
from tests.test_onnx.cases import CASES
from tests.test_onnx.models import DIRECT, assert_same, build, execute, ints, normal, oracle, run
from tremula.capture import set_block
from tremula.plan import SGD, Group, Optimizer, Plan
from tremula.program import Block

OPERATORS = importer.Operators(importer.STANDARD)


@OPERATORS.row("Scale", domain="vendor")
def scale(node, x):
    return x * node["factor"]


@OPERATORS.macro("ArgMax")
def narrow_arg_max(lowering, node, x):
    (wide,) = lowering.apply(importer.STANDARD.find("", "ArgMax", node.version), node, [x])
    return lowering.emit(lambda _, indices: indices.int(), node, wide)


@OPERATORS.row("Tally", domain="vendor")
def tally(node, x, total):
    with torch.no_grad():
        node.writable(1).add_(x)
    return x


@contextlib.contextmanager
def staged(node):
    stage = node.annotations.get("__stage", 0)
    set_block(Block(stage, stage))
    yield


DIALECT = importer.Dialect(OPERATORS, staged, opsets={"vendor": 1})
X = {"x": normal(2, 3)}


def test_rows_are_added_and_replaced_for_the_dialect_alone():
    model = build("a = vendor.Scale<factor=-2.0>(x) y = ArgMax<keepdims=0>(a)", X)
    assert_same(run(model, X, dialect=DIALECT), [X["x"].argmin(0).astype(np.int32)])
    with pytest.raises(importer.UnknownOperatorError, match="Scale"):
        importer.check_model(model)


def test_a_row_can_change_state():
    model = build("y = vendor.Tally(x, total)", X, {"total": np.ones((2, 3), np.float32)})
    imported = importer.import_model(model, state=["total"], dialect=DIALECT)
    executable, _ = execute(imported.program, imported.state, X)
    assert_same([executable.read_state()["total"].numpy()], [X["x"] + 1])


def test_annotations_reach_the_program_and_stop_fusion():
    model = build(
        "a = MatMul(x, w) y = Add<__stage=1>(a, b)", X, {"w": normal(3, 4), "b": normal(4)}
    )
    program = importer.import_model(model, dialect=DIALECT).program
    assert program.blocks == (Block(0, 0), Block(1, 1))


def test_gradients_of_intermediates_are_outputs():
    w = normal(3, 4)
    model = build("a = MatMul(x, w) y = ReduceSumSquare(a)", X, {"w": w})
    graph = importer.lower(model, state=["w"], keep=["a"], training=True)
    program = graph.capture("y", ["w"], gradients=["a", "w"])
    plan = Plan(optimizer=Optimizer(SGD(), (Group(("w",)),)), tuning=DIRECT)
    hyper = {"lr": 1, "momentum": 0, "dampening": 0, "weight_decay": 0, "velocity_scaling": 1}
    _, (_, of_a, of_w) = execute(program, graph.state, X, plan, [hyper])
    expected = 2 * X["x"] @ w
    assert_same([of_a[0, 0, 0].numpy(), of_w[0, 0, 0].numpy()], [expected, X["x"].T @ expected])


@pytest.mark.parametrize("name", CASES)
def test_inference_agrees_with_onnx_runtime(name):
    case = CASES[name]
    inference = importer.Inference({"": case.opset})
    for key, array in case.inputs.items():
        inference.declare(key, array.shape, array.dtype)
    for key, array in case.constants.items():
        inference.constant(key, array)
    for node in case.model().graph.node:
        inference.add(node)
    for key, expected in zip(case.outputs, oracle(case.model(), case.inputs), strict=True):
        assert inference.get(key).shape == expected.shape
        assert inference.get(key).element_type == helper.np_dtype_to_tensor_dtype(expected.dtype)


def test_inference_scopes_and_unknowns():
    outer = importer.Inference({"": 11}, DIALECT)
    outer.declare("x", (2, 3), TensorProto.FLOAT16)
    outer.declare("shape", (2,), torch.int64)
    outer.constant("flat", ints(-1))
    inner = outer.child()
    (y,) = inner.add(helper.make_node("Reshape", ["x", "flat"], ["y"]))
    assert (y.shape, y.dtype) == ((6,), torch.float16)
    assert outer.get("y") is None
    assert outer.add(helper.make_node("Reshape", ["x", "shape"], ["open"])) == [None]
    assert outer.add(helper.make_node("Neg", ["open"], ["also"])) == [None]
    with pytest.raises(importer.ModelError, match="MatMul node 'square'"):
        outer.add(helper.make_node("MatMul", ["x", "x"], ["z"], "square"))
