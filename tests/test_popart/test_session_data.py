"""What goes into a session and what comes out."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import popart
from popart import AnchorReturnType as Returns
from tests.test_popart import support
from tests.test_popart.support import (
    assert_close,
    data,
    inference,
    network,
    options,
    read,
    reference,
    step,
    training,
)

SELECTIONS = {
    "All": (Returns("All"), lambda x: x),
    "Final": (Returns("Final"), lambda x: x[-1, -1]),
    "Sum": (Returns("Sum"), lambda x: x.sum((0, 1))),
    "EveryN": (
        Returns("EveryN", 2),
        lambda x: x.reshape(-1, *x.shape[2:])[1::2].reshape(-1, *x.shape[1:]),
    ),
}


def history(net, x):
    """Each anchor's value for ``[batches, accumulation, replicas]`` micro-batches."""
    rows, weights = [], net.weights
    for batch in x:
        updated = support.descend(weights, [batch])
        for micro_batch in batch.reshape(-1, *x.shape[3:]):
            y, loss, gradients = reference(weights, micro_batch)
            rows.append((y, loss, 4 * gradients["w1"], updated["w0"]))
        weights = updated
    names = net.output, net.loss, "Gradient___w1", "UpdatedVar___w0"
    columns = (np.array(column) for column in zip(*rows, strict=True))
    found = {n: c.reshape(*x.shape[:3], *c.shape[1:]) for n, c in zip(names, columns, strict=True)}
    return found | {"Accum___w1": found["Gradient___w1"].cumsum(1)}


@pytest.mark.parametrize("between_batches", [False, True])
@pytest.mark.parametrize("kind", SELECTIONS)
def test_anchors(kind, between_batches):
    net, x, (returns, select) = network(), data(4, 3, 2), SELECTIONS[kind]
    expected = {name: select(values) for name, values in history(net, x).items()}
    if not between_batches:
        del expected["UpdatedVar___w0"]
    optimizer, anchors = popart.ConstSGD(0.1, loss_scaling=4), dict.fromkeys(expected, returns)
    session = training(net, optimizer, options(3, 2), anchors, batches=4, ipus=2)
    assert_close(step(session, x), expected, 1e-4)
    assert_close(read(session), support.descend(net.weights, x))


def test_an_anchored_weight_is_read_after_its_update():
    net, x = network(), data(2)
    anchors = step(training(net, anchors=["w0"], batches=2), x)
    assert_close(anchors["w0"], [support.descend(net.weights, x[:n])["w0"] for n in (1, 2)])


def test_callbacks_may_feed_results_back():
    net, x = network(), data()
    session, latest, outputs = inference(net, batches=3), x.copy(), []
    io = popart.PyStepIOCallback(
        lambda name, prefetch: latest,
        lambda name: None,
        lambda name: latest,
        lambda name: outputs.append(latest.copy()),
    )
    session.run(io)
    assert len(outputs) == 3
    for output in outputs:
        x = reference(net.weights, x)[0]
        assert_close(output, x)


def test_changing_to_callbacks_keeps_the_training_state():
    net, x, optimizer = network(dropout=0.3), data(2, 2), popart.Adam({})
    plain, mixed = (training(net, optimizer, batches=2) for _ in range(2))
    for session in (plain, mixed):
        session.setRandomSeed(1)
        step(session, x[0])
    step(plain, x[1])
    batches = iter(x[1])
    mixed.run(popart.PyStepIOCallback(lambda *_: next(batches), len, len, len))
    assert_close(read(mixed), read(plain), 0)


def test_a_broadcast_input_has_no_replica_axis():
    builder = popart.Builder()
    info = popart.TensorInfo("FLOAT", [2])
    shared = builder.addInputTensor(
        info, popart.InputSettings(popart.ReplicatedStreamMode.Broadcast)
    )
    own = builder.addInputTensor(info)
    total = builder.aiOnnx.add([shared, own])
    session = inference(None, options(replicas=2), [total], 3, 2, builder.getModelProto())
    a, b = np.float32(np.arange(6).reshape(3, 2)), np.float32(np.arange(12).reshape(3, 2, 2))
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({shared: a, own: b}, anchors))
    assert_close(anchors[total], a[:, None] + b)


def exported(batch="batch"):
    """As an exporter writes it: an open batch size, 64-bit indices, shapes in initializers."""
    graph = helper.make_graph(
        [
            helper.make_node("Gather", ["table", "ids"], ["rows"]),
            helper.make_node("Reshape", ["rows", "shape"], ["y"]),
            helper.make_node("ReduceSum", ["y"], ["total"], keepdims=0),
        ],
        "exported",
        [
            helper.make_tensor_value_info("ids", TensorProto.INT64, [batch]),
            helper.make_tensor_value_info("unused", TensorProto.FLOAT, ["other"]),
        ],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [
            numpy_helper.from_array(np.arange(8, dtype=np.float32).reshape(4, 2), "table"),
            numpy_helper.from_array(np.array([-1]), "shape"),
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def lookup(model, **settings):
    shapes = popart.InputShapeInfo()
    shapes.add("ids", popart.TensorInfo("INT32", [3]))
    flow, opts = popart.DataFlow(1, ["y"]), options(**settings)
    session = popart.InferenceSession(model, flow, support.device(), shapes, userOptions=opts)
    session.prepareDevice()
    return session


@pytest.mark.parametrize(("batch", "frozen"), [("batch", True), (1, False)])
def test_input_shape_info_sets_open_and_fixed_sizes(batch, frozen):
    session = lookup(exported(batch), constantWeights=frozen)
    anchors = session.initAnchorArrays()
    for dtype in (np.int32, np.int64):
        session.run(popart.PyStepIO({"ids": np.array([3, 0, 1], dtype)}, anchors))
        assert anchors["y"].tolist() == [6, 7, 0, 1, 2, 3]
    assert session.getInfo("rows") == popart.TensorInfo("FLOAT", [3, 2])


def test_an_initializer_that_decides_a_shape_cannot_change():
    session = lookup(exported(), constantWeights=False)
    session.resetHostWeights(exported())
    with pytest.raises(popart.popart_exception, match="'shape' is a constant"):
        session.writeWeights(popart.PyWeightsIO({"shape": np.array([6])}))


def test_a_bad_index_changes_nothing():
    flow = popart.DataFlow(2)
    session = popart.TrainingSession(
        exported(1), flow, "total", popart.ConstSGD(1), support.device()
    )
    session.prepareDevice()
    session.weightsFromHost()
    with pytest.raises(popart.popart_runtime_error, match=r"(?s)17.*Gather"):
        session.run(popart.PyStepIO({"ids": np.array([1, 17])}, {}))
    assert read(session, ["table"])["table"].ravel().tolist() == list(range(8))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": data(2)}, "input elements for Tensor x. Expected 18, but received 36"),
        ({"x": data(dtype=np.float64)}, "Type discrepancy for tensor x"),
        ({"x": data().T}, "'x' as it is not c-contiguous"),
        ({"x": data(), "z": data()}, "The tensor 'z' has been provided"),
        ({}, "No tensor x provided"),
    ],
)
def test_bad_inputs(inputs, message):
    session = inference(network())
    with pytest.raises(popart.popart_exception, match=message):
        session.run(popart.PyStepIO(inputs, session.initAnchorArrays()))


def edited(change):
    model = onnx.load_from_string(exported(1))
    change(model.graph)
    return model.SerializeToString()


def make_cycle(graph):
    graph.node[0].input[0] = "y"


def rename_operators(graph):
    graph.node[0].op_type, graph.node[1].op_type = "Foo", "Bar"


def point_outside(graph):
    graph.initializer[0].ClearField("raw_data")
    graph.initializer[0].data_location = TensorProto.EXTERNAL
    graph.initializer[0].external_data.add(key="location", value="../table.bin")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (exported()[:40], "not a valid ONNX model"),
        (exported(), r"'ids' must be specified in InputShapeInfo, as it has shape \[batch\]"),
        (edited(make_cycle), "cycle: Gather"),
        (edited(rename_operators), r"(?s)(?=.*Foo)(?=.*Bar)"),
        (edited(point_outside), "'table'.*outside the model's folder"),
    ],
    ids=["corrupt", "open shape", "cycle", "unknown operators", "external data"],
)
def test_bad_models(contents, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(popart.popart_exception, match=message):
        inference(None, anchors=["y"], model=tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("anchor", "loss", "message"),
    [
        ("Tanh:O", None, "closest names are .'Tanh:0'"),
        ("Accl___w0", None, "not in Ir Tensors"),
        ("x", "Tanh:0", "must be a scalar"),
        ("x", "nothing", "Could not find loss tensor 'nothing'"),
    ],
)
def test_bad_anchors_and_losses(anchor, loss, message):
    net = network()
    net.loss = loss or net.loss
    with pytest.raises(popart.popart_exception, match=message):
        training(net, anchors=[anchor])


def test_calls_out_of_order():
    net = network()
    session = popart.TrainingSession(
        net.proto, popart.DataFlow(1), net.loss, popart.ConstSGD(0.1), support.device()
    )
    with pytest.raises(popart.popart_runtime_error, match=r"prepare\(\) must be called"):
        session.weightsFromHost()
    session.prepareDevice()
    with pytest.raises(popart.popart_runtime_error, match="Must call weightsFromHost"):
        step(session, data())


def test_seeds_repeat_and_resume_the_random_numbers():
    net = network(dropout=0.5)
    opts = options(enableLoadAndOffloadRNGState=True)
    session = training(net, popart.SGD({"defaultLearningRate": (0, False)}), opts, [net.output])

    def draw():
        return step(session, data())[net.output].tolist()

    session.setRandomSeed(7)
    assert session.getRandomSeed() == 7
    first, seed, state, second = draw(), session.getRandomSeed(), session.getRNGState(), draw()
    assert first != second
    session.setRandomSeed(seed)
    assert draw() == second
    session.setRNGState(state)
    assert draw() == second
    session.setRandomSeed(8)
    assert draw() not in (first, second)
    session.setRandomSeed(7)
    assert draw() == first


def test_synthetic_data_needs_no_arrays():
    net = network()
    session = training(net, opts=options(syntheticDataMode=popart.SyntheticDataMode.RandomNormal))
    session.run(popart.PyStepIO({}, {}))
    x = np.random.default_rng(0).standard_normal((1, support.BATCH, support.WIDTH))
    assert_close(read(session), support.descend(net.weights, x))


def test_an_exporters_scalars_are_trained_with_a_warning(capsys):
    builder = popart.Builder()
    half = builder.addInitializedInputTensor(np.array(0.5, np.float32), "half")
    net = network()
    net.loss = builder.aiOnnx.mul([builder.addInputTensor("FLOAT", [1], "x"), half])
    model = onnx.load_from_string(builder.getModelProto())
    model.producer_name = "pytorch"
    session = training(net, model=model.SerializeToString())
    assert "['half'] will be trained" in capsys.readouterr().err
    step(session, np.float32([2]))
    assert_close(read(session, [half]), {half: 0.3})


def test_a_tensor_that_a_node_passes_through_has_its_own_gradient():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [1], "x")
    same = builder.aiOnnx.identity([x])
    net = network()
    net.loss = builder.aiOnnx.add([x, builder.aiGraphcore.scale([same], 3.0)])
    expected = {"Gradient___x": [4], f"Gradient___{same}": [3]}
    session = training(net, anchors=list(expected), model=builder.getModelProto())
    assert_close(step(session, np.float32([1])), expected)


def test_a_detached_tensor_has_no_gradient_to_anchor():
    builder = popart.Builder()
    net = network()
    net.loss = builder.aiGraphcore.detach([builder.addInputTensor("FLOAT", [1], "x")])
    with pytest.raises(popart.popart_exception, match="`x' does not lead to the loss"):
        training(net, anchors=["Gradient___x"], model=builder.getModelProto())
