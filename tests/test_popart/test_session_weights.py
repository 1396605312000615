"""How weights move between the device, the host and files."""

import json
import os

import numpy as np
import onnx
import onnxruntime
import pytest

import popart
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

OPTIMIZERS = {
    "Accl___": popart.SGD({"defaultMomentum": (0.9, True), "defaultWeightDecay": (0.1, True)}),
    "Accl1___ Accl2___ Step___": popart.Adam({}),
    "Accl1___ Accl3___": popart.Adaptive({"defaultMomentum": (0.5, True)}),
}


@pytest.mark.parametrize("prefixes", OPTIMIZERS)
def test_a_saved_model_resumes_bit_for_bit(prefixes, tmp_path):
    net, x, file, optimizer = network(), data(2), tmp_path / "model.onnx", OPTIMIZERS[prefixes]
    session, reset = training(net, optimizer), training(net, optimizer)
    step(session, x[0])
    session.modelToHost(file)
    names = {tensor.name for tensor in onnx.load(file).graph.initializer}
    assert names == {p + name for p in ("", *prefixes.split()) for name in net.weights}
    reset.resetHostWeights(file)
    with pytest.raises(popart.popart_exception, match="Must call weightsFromHost"):
        step(reset, x[1])
    reset.weightsFromHost()
    step(session, x[1])
    for resumed in (training(net, optimizer, model=file), reset):
        step(resumed, x[1])
        assert_close(read(resumed, names), read(session, names), 0)


def test_a_checkpoint_can_be_loaded_before_the_device_is_prepared(tmp_path):
    net, file, optimizer = network(), tmp_path / "model.onnx", popart.Adam({})
    session = training(net, optimizer)
    step(session, data())
    session.modelToHost(file)
    new = popart.TrainingSession(
        net.proto, popart.DataFlow(1), net.loss, optimizer, support.device()
    )
    new.resetHostWeights(file)
    new.prepareDevice()
    new.weightsFromHost()
    names = ["w0", "Accl2___w1", "Step___w2"]
    assert_close(read(new, names), read(session, names), 0)


def test_onnx_runtime_runs_the_trained_model(tmp_path):
    net, x = network(), data(1)
    session = training(net)
    step(session, x)
    session.modelToHost(tmp_path / "model.onnx")
    transformer = popart.GraphTransformer(tmp_path / "model.onnx")
    transformer.keepOnly()
    (y,) = onnxruntime.InferenceSession(transformer.getModelProto()).run(None, {"x": x[0]})
    assert_close(y, reference(support.descend(net.weights, x), x[0])[0])


def test_the_host_and_the_device_have_their_own_copies():
    net, other, x = network(), network(seed=5), data()
    session = inference(net, options(constantWeights=False))
    session.writeWeights(popart.PyWeightsIO(other.weights))
    assert_close(step(session, x)[net.output], reference(net.weights, x)[0])
    session.weightsFromHost()
    assert_close(step(session, x)[net.output], reference(other.weights, x)[0])


def test_named_buffers_change_in_a_frozen_model():
    net, x = network(), data()
    session, new = inference(net, options(updatableNamedBuffers=["w1"])), {"w1": net.weights["w0"]}
    with pytest.raises(popart.popart_exception, match="when constantWeights is set"):
        session.writeWeights(popart.PyWeightsIO(net.weights))
    session.writeWeights(popart.PyWeightsIO(new))
    session.buffersFromHost()
    assert_close(step(session, x)[net.output], reference(net.weights | new, x)[0])


@pytest.mark.parametrize(
    "bad", [{"w1": np.zeros(3, np.float32)}, {"w1": np.zeros((6, 6))}, {"w9": np.zeros(1)}]
)
def test_a_bad_write_changes_no_weight(bad):
    net = network()
    session = training(net)
    with pytest.raises(popart.popart_exception, match=next(iter(bad))):
        session.writeWeights(popart.PyWeightsIO({"w0": net.weights["w2"], **bad}))
    session.weightsFromHost()
    assert_close(read(session), net.weights, 0)


def test_a_failed_save_keeps_the_old_files(tmp_path, monkeypatch):
    net, file = network(), tmp_path / "model.onnx"
    net.builder.saveInitializersExternally(["w0"], str(tmp_path / "weights.bin"))
    session = training(net, popart.Adam({}), model=net.builder.getModelProto())
    session.modelToHost(file)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    step(session, data())

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(popart.popart_exception, match="No space"):
            session.modelToHost(file)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    session.modelToHost(file)
    saved = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(file).graph.initializer}
    assert_close(saved, read(session, saved), 0)


@pytest.mark.parametrize(("record", "message"), [({"version": 2}, "Upgrade"), ([], "damaged")])
def test_a_checkpoint_has_a_version(record, message, tmp_path):
    net, file = network(), tmp_path / "model.onnx"
    training(net).modelToHost(file)
    model = onnx.load(file)
    (entry,) = (entry for entry in model.metadata_props if entry.key == "tremula.checkpoint")
    assert json.loads(entry.value)["version"] == 1
    entry.value = json.dumps(record)
    with pytest.raises(popart.popart_exception, match=message):
        training(net, model=model.SerializeToString())


def test_an_exported_executable_loads_into_a_like_session(tmp_path):
    net, x, manager, opts = (
        network(),
        data(),
        popart.DeviceManager(),
        options(constantWeights=False),
    )
    offline = inference(net, opts, on=manager.createOfflineIPUDevice({}))
    with pytest.raises(popart.popart_exception, match="not configured for execution"):
        step(offline, x)
    offline.compileAndExport(tmp_path)
    session = inference(network(seed=5), opts)
    session.loadExecutable(tmp_path)
    assert_close(step(session, x)[net.output], reference(net.weights, x)[0])
    with pytest.raises(popart.popart_exception, match="was not exported by a session"):
        inference(net, opts, batches=2).loadExecutable(tmp_path)


def test_a_session_keeps_its_weights_while_another_has_the_ipus():
    net, x, manager = network(), data(2), popart.DeviceManager()
    with manager.acquireDeviceById(0) as device:
        session = training(net, on=device)
        step(session, x[0])
    with manager.acquireDeviceById(0), pytest.raises(popart.popart_exception, match="to attach"):
        step(session, x[1])
    with device:
        step(session, x[1])
    assert_close(read(session), support.descend(net.weights, x))


def test_groups_of_replicas_train_their_own_weights():
    builder, start = popart.Builder(), np.float32([[1, 2], [3, 4]])
    group = popart.CommGroup(popart.CommGroupType.Orthogonal, 2)
    settings = popart.VariableSettings(group, popart.VariableRetrievalMode.AllReplicas)
    builder.embedReplicationFactor(4)
    w = builder.addInitializedInputTensor(start, settings, "w")
    y = builder.aiOnnx.mul([builder.addInputTensor("FLOAT", [2], "x"), w])
    net = network()
    net.proto, net.loss = None, builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)
    session = training(net, None, options(replicas=4), [y], 1, 4, builder.getModelProto())
    x, found = np.float32(np.arange(8).reshape(4, 2)), np.empty((4, 2), np.float32)
    assert_close(step(session, x)[y], x * start[[0, 1, 0, 1]])
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({w: found}))
    assert_close(found, (start - 0.1 * (x[:2] + x[2:]))[[0, 1, 0, 1]])


@pytest.mark.parametrize(
    ("values", "layout"),
    [
        (np.float16([0.5, -3, 7, 1e-3, -2]), "packed"),
        (np.float16([0.5, -3, 0, 0]), "standard"),
        (np.int8([-1, 2, 3, 4, -5]), "packed"),
        (np.int8([-1, 0, 0, 0]), "standard"),
        (np.uint16([1, 60000, 3]), "packed"),
        (np.uint32([1, 2, 2**31]), "packed"),
        (np.array([True, True, False]), "packed"),
        (np.uint8([1, 0, 0, 0, 1]), "packed and marked"),
        (np.uint8([1, 1, 0, 0, 0]), "standard"),
    ],
)
def test_narrow_tensors_are_read_as_the_sdk_or_onnx_wrote_them(values, layout):
    kind = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
    tensor = onnx.helper.make_tensor("w", kind, values.shape, values)
    if layout != "standard":
        field = getattr(tensor, onnx.helper.tensor_dtype_to_field(kind))
        count = (len(values) + 1) // 2 if values.dtype == np.float16 else len(values)
        entries = np.zeros(count, np.uint64 if values.dtype == np.uint32 else np.int32)
        entries.view(values.dtype)[: len(values)] = values
        field[:] = entries.tolist()
    mark = {"__debug_info_id": 1} if "marked" in layout else {}
    node = onnx.helper.make_node("Identity", ["w"], ["y"], **mark)
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "g", [], [], [tensor]))
    session = inference(None, anchors=["y"], model=model.SerializeToString())
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({}, anchors))
    np.testing.assert_array_equal(anchors["y"], values, strict=True)
