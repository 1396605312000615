"""The Builder and the GraphTransformer. ONNX's checker and ONNX Runtime judge what they write."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, defs, helper, numpy_helper

import popart
from popart import popart_exception
from tests.test_onnx.models import assert_same, build, floats, ints, normal, oracle

X, W, B = normal(2, 3), normal(3, 4), normal(4)


def model_of(source):
    return onnx.load_from_string(source.getModelProto())


def dense(**options):
    builder = popart.Builder(**options)
    x = builder.addInputTensor("FLOAT", [2, 3], "x")
    w, b = builder.addInitializedInputTensor(W, "w"), builder.addInitializedInputTensor(B, "b")
    builder.addOutputTensor(builder.aiOnnx.add([builder.aiOnnx.matmul([x, w]), b]))
    return builder


def attributes(node):
    return {item.name: helper.get_attribute_value(item) for item in node.attribute}


@pytest.mark.parametrize("opset", [7, 8, 9, 10, 11, 13, 17, 18, 21])
def test_models_of_every_opset_run_in_onnx_runtime(opset):
    builder = dense(opsets={"ai.onnx": opset})
    operators = builder.aiOnnx
    left, right = operators.split(builder.getOutputTensorIds(), 2, axis=1)
    joined = operators.concat([operators.leakyrelu([right], 0.5), operators.relu([left])], 0)
    builder.addOutputTensor(builder.reshape_const(operators, [joined], [-1]))
    model = model_of(builder)
    onnx.checker.check_model(model, full_check=opset > 8)  # Constant had no integers.
    y = X @ W + B
    expected = np.concatenate([np.maximum(y[:, 2:], y[:, 2:] / 2), np.maximum(y[:, :2], 0)])
    assert_same(oracle(model, {"x": X}), [y, expected.ravel()])


@pytest.mark.parametrize("opset", [6, 11, defs.onnx_opset_version()])
def test_every_schema_has_a_method(opset):
    operators = popart.Builder(opsets={"ai.onnx": opset}).aiOnnx
    schemas = [s for s in defs.get_all_schemas_with_history() if not s.domain]
    names = {schema.name.lower() for schema in schemas if schema.since_version <= opset}
    assert names <= {name.removeprefix("logical_") for name in dir(operators)}


def test_the_first_opset_used_is_the_only_one():
    assert popart.Builder().aiOnnx.version == 10
    builder = popart.Builder()
    assert builder.aiOnnxOpset11 is builder.aiOnnx
    with pytest.raises(RuntimeError, match="already defined as 11"):
        builder.aiOnnxOpset9  # noqa: B018


def test_names_follow_types_and_scopes():
    builder = popart.Builder()
    x, y = (builder.addInputTensor(popart.TensorInfo(X)) for _ in range(2))
    names = [x, y, builder.addInitializedInputTensor(X), builder.aiOnnx.add([x, y], "debug")]
    with builder.nameScope("outer"), builder.nameScope("inner"):
        names.append(builder.aiOnnx.add([x, y]))
    names += [builder.createSubgraphBuilder().aiOnnx.add([x, y]), builder.aiOnnx.add([x, y])]
    assert " ".join(names) == "input input/1 init_input Add:0 outer/inner/Add:0 Add:0/1 Add:0/2"


def test_shapes_are_known_as_nodes_are_added_and_edited():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT16", [2, 3, 8, 8])
    w = builder.addInitializedInputTensor(np.zeros((5, 3, 3, 3), np.float16))
    y = builder.aiOnnx.conv([x, w], pads=[1, 1, 1, 1])
    like = builder.aiOnnx.constantofshape([builder.aiOnnx.shape([y])], np.array([1], np.int32))
    assert (builder.getTensorShape(y), builder.getTensorDtypeString(y)) == ([2, 5, 8, 8], "float16")
    builder.addNodeAttribute("strides", [2, 4], {y})
    assert builder.getTensorShape(like) == [2, 5, 4, 2]
    assert builder.getTensorDtypeString(like) == "int32"
    with pytest.raises(popart_exception, match=r"shape of tensor 'Relu:0' is not known.*MatMul"):
        builder.getTensorShape(builder.aiOnnx.relu([builder.aiOnnx.matmul([x, w])]))


def test_a_loaded_model_with_a_symbolic_batch_can_be_extended():
    model = build("y = MatMul(x, w)", {"x": X}, {"w": W})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    builder = popart.Builder(model.SerializeToString())
    z = builder.aiOnnx.tanh(["y"])
    builder.addOutputTensor(z)
    assert (builder.aiOnnx.version, builder.getTensorShape(z)) == (17, [0, 4])
    assert_same(oracle(model_of(builder), {"x": X[:1]})[1:], [np.tanh(X[:1] @ W)])


def test_loops_and_branches_run_in_onnx_runtime():
    builder = popart.Builder(opsets={"ai.onnx": 11})
    x, flag = builder.addInputTensor("FLOAT", [2, 3]), builder.addInputTensor("BOOL", [])
    body, yes, no = (builder.createSubgraphBuilder() for _ in range(3))
    body.addInputTensor("INT64", [])
    body.addOutputTensor(body.aiOnnx.identity([body.addInputTensor("BOOL", [])]))
    body.addOutputTensor(body.aiOnnx.mul([body.addInputTensor("FLOAT", [2, 3]), x]))
    limits = [builder.aiOnnx.constant(np.array(value)) for value in (2, True)]
    (cube,) = builder.aiOnnx.loop([*limits, x], 1, body)
    yes.addOutputTensor(yes.aiOnnx.neg([cube]))
    no.addOutputTensor(no.aiOnnx.abs([cube]))
    (y,) = builder.aiOnnx.logical_if([flag], 1, no, yes)
    builder.addOutputTensor(y)
    assert builder.getTensorShape(y) == [2, 3]
    assert_same(oracle(model_of(builder), {x: X, flag: np.array(True)}), [-(X**3)])


def test_annotations_nest_and_end_with_their_scope():
    builder = dense()
    with builder.virtualGraph(1), builder.pipelineStage(2):
        with builder.virtualGraph(3), builder.recomputeOutput(popart.RecomputeType.Recompute):
            builder.aiOnnx.neg(["x"])
        builder.aiOnnx.abs(["x"])
    builder.executionPhase(builder.aiOnnx.exp(["x"]), 4)
    assert [attributes(node) for node in model_of(builder).graph.node[2:]] == [
        {"__ipu_number": 3, "__pipeline_stage": 2, "__recompute_output_in_backward_pass": 2},
        {"__ipu_number": 1, "__pipeline_stage": 2},
        {"__execution_phase": 4},
    ]


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda b: b.aiOnnx.neg(["ghost"]), popart_exception, "Unknown tensor 'ghost'"),
        (lambda b: b.aiOnnx.add(["x"]), popart_exception, "invalid number of inputs 1"),
        (lambda b: b.aiOnnx.split(["x"], 10**9), popart_exception, "invalid number of outputs"),
        (lambda b: b.aiOnnx.neg("x"), TypeError, "is not a list"),
        (lambda b: b.aiOnnx.softmax(["x"], dim=1), TypeError, "'dim' is unknown"),
        (lambda b: b.aiOnnx.gelu(["x"]), AttributeError, "no operator 'gelu'"),
        (lambda b: b.addInputTensor("REAL", [1]), popart_exception, "No ONNX type REAL"),
        (lambda b: b.virtualGraph(-1), popart_exception, "must not be negative"),
        (lambda b: b.setSerializeMatMul("MatMul:0", "rows"), popart_exception, "Supported modes"),
        (lambda b: b.saveModelProto("absent/m.onnx"), popart_exception, "does not exist"),
        (lambda b: popart.Builder(b"\xff\xff"), popart_exception, "not a valid ONNX model"),
        (lambda b: popart.Builder("absent.onnx"), popart_exception, "Cannot read"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(mistake, kind, message):
    builder = dense()
    before = builder.getModelProto()
    with pytest.raises(kind, match=message):
        mistake(builder)
    assert builder.getModelProto() == before


@pytest.mark.parametrize("reader", [popart.Builder, popart.GraphTransformer])
def test_external_data_must_be_in_the_models_folder(tmp_path, reader):
    (tmp_path / "models").mkdir()
    (tmp_path / "outside.bin").write_bytes(W.tobytes())
    model = build("y = MatMul(x, w)", {"x": X}, {"w": W})
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "unset")
    model.graph.initializer[0].external_data[0].value = "../outside.bin"
    (tmp_path / "models" / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(popart_exception, match=r"tensor 'w'.*outside the model's folder"):
        reader(tmp_path / "models" / "m.onnx")


def test_a_saved_model_takes_its_external_data_along(tmp_path):
    builder = dense()
    builder.saveInitializersExternally(["w"], tmp_path / "weights.bin")
    assert (tmp_path / "weights.bin").read_bytes() == W.tobytes()
    builder.saveModelProto(tmp_path / "m.onnx")
    (tmp_path / "copy").mkdir()
    popart.Builder(tmp_path / "m.onnx").saveModelProto(tmp_path / "copy" / "m.onnx")
    assert_same(oracle(onnx.load(tmp_path / "m.onnx"), {"x": X}), [X @ W + B])
    (tmp_path / "weights.bin").unlink()
    assert_same(oracle(onnx.load(tmp_path / "copy" / "m.onnx"), {"x": X}), [X @ W + B])


def transformed(model, edit, *args):
    transformer = popart.GraphTransformer(model.SerializeToString())
    getattr(transformer, edit)(*args)
    return model_of(transformer)


def test_floats_become_halves_but_scales_do_not():
    nodes = """c = Constant<value=float {2}>() f = Cast<to=1>(n) a = Mul(x, c) b = Add(a, f)
        m = MatMul(b, w) y = Resize(m, , s)"""
    weights = {"w": W, "s": floats(1, 2), "n": ints(1)}
    model = transformed(build(nodes, {"x": X}, weights), "convertFloatsToHalfs")
    expected = ((2 * X + 1) @ W).repeat(2, 1).astype(np.float16)
    assert_same(oracle(model, {"x": X.astype(np.float16)}), [expected], tolerance=2e-2)


def test_narrowing_integers_refuses_or_clamps():
    model = build("y = Neg(w)", {}, {"w": ints(1, 2**40)})
    with pytest.raises(popart_exception, match=r"too large.*'w'"):
        transformed(model, "convertINT64ToINT32")
    (tensor,) = transformed(model, "convertINT64ToINT32", True).graph.initializer
    assert tensor.data_type == TensorProto.INT32
    assert numpy_helper.to_array(tensor).tolist() == [1, 2**31 - 1]


def test_frozen_initializers_give_the_same_results():
    model = transformed(model_of(dense()), "convertInitializersToConstants", ["w"])
    onnx.checker.check_model(model)
    assert [tensor.name for tensor in model.graph.initializer] == ["b"]
    assert_same(oracle(model, {"x": X}), [X @ W + B])


def test_a_loss_can_be_taken_off_again():
    builder = dense()
    labels = builder.addInputTensor("INT32", [2])
    builder.aiGraphcore.nllloss([*builder.getOutputTensorIds(), labels])
    assert transformed(model_of(builder), "keepOnly") == model_of(dense())


@pytest.mark.parametrize("opset", [9, 15])
def test_batch_norm_is_prepared_for_training(opset):
    ones = {name: np.ones(3, np.float32) for name in "sbmv"}
    model = build("y = BatchNormalization(x, s, b, m, v)", {"x": X}, ones, opset=opset)
    (y,) = oracle(transformed(model, "prepareNodesForTraining"), {"x": X})
    assert_same([y], [(X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5) + 1], tolerance=1e-3)


def test_replica_groupings_agree_with_their_comm_groups():
    group = popart.CommGroup(popart.CommGroupType.Orthogonal, 2)
    settings = popart.VariableSettings(group)
    assert settings.groups(6) == [[0, 3], [1, 4], [2, 5]]
    assert settings.shapeOnReplica([3, 7], 6, "w") == [7]
    assert popart.CommGroup(popart.ReplicaGrouping(6, 3, 2)) == group
    assert group.toReplicaGrouping(6).getTranspose().getReplicasAt(1) == [3, 4, 5]


def test_internal_operators_are_those_without_a_method():
    public, every = (set(popart.getSupportedOperations(flag)) for flag in (False, True))
    assert public < every
    assert {operator.domain for operator in every - public} == {"com.microsoft", "custom.ops"}


def test_a_likelihood_of_misfit_labels_has_their_shape_until_a_session_refuses_it():
    builder = popart.Builder()
    inputs = [builder.addInputTensor("FLOAT", [5, 2, 3]), builder.addInputTensor("INT32", [2, 3])]
    loss = builder.aiGraphcore.nllloss(inputs, popart.ReductionType.NoReduction)
    assert builder.getTensorShape(loss) == [2, 3]
    device = popart.DeviceManager().createCpuDevice()
    with pytest.raises(popart.popart_exception, match="must have shape"):
        popart.InferenceSession(builder.getModelProto(), popart.DataFlow(1, [loss]), device)


def test_operators_are_defined_as_their_schemas_and_methods_say():
    found = popart.getSupportedOperationsDefinition(True)
    assert list(found) == popart.getSupportedOperations(True)
    top = found[popart.OperatorIdentifier("ai.onnx", "TopK", 10)]
    assert [x.name for x in top.inputs] == ["X", "K"]
    assert popart.DataType.FLOAT16 in top.inputs[0].supportedTensors
    assert top.outputs[1].supportedTensors == [popart.DataType.INT64]
    tile = found[popart.OperatorIdentifier("ai.onnx", "Tile", 13)]
    assert [x.constant for x in tile.inputs] == [False, True]
    sort = found[popart.OperatorIdentifier("ai.graphcore", "Sort", 1)]
    assert (len(sort.inputs), len(sort.outputs)) == (1, 2)
    assert sort.attributes.keys() == {"axis", "descending", "stable"}
