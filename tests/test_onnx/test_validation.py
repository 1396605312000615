"""Bad files and bad requests get an error that names the cause."""

import re

import numpy as np
import onnx
import pytest
from onnx import external_data_helper

import tremula.onnx as importer
from tests.test_onnx.models import assert_same, build, eagerly, gradients, ints, normal, oracle, run
from tremula.onnx import ModelError, backend

X, W = {"x": normal(2, 3)}, {"w": normal(3, 4)}


def test_nodes_may_be_in_any_order():
    assert_same(run(build("y = Neg(a) a = Abs(x)", X), X), [-abs(X["x"])])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Neg(a) a = Add(x, b) b = Abs(a)", "cycle: Add node with output 'a' <- Abs .* <- Add"),
        ("y = Neg(ghost)", "Neg node with output 'y' reads tensor 'ghost'"),
        ("y = Neg(x) y = Abs(x)", "Tensor 'y' is made by both"),
        ("w = Neg(x) y = Abs(w)", "makes 'w', which is an input or initializer"),
        ("z = Neg(x)", "no tensor 'y'"),
        ("y = MatMul(w, x)", r"MatMul node .*'w' float32\[3, 4\], 'x' float32\[2, 3\]"),
        ("y = Relu<alpha=1.0>(x)", "Relu node .* no attribute 'alpha'"),
        ("y = Concat(x, x)", "'axis' is missing"),
        ("y = Concat<axis=1.0>(x, x)", "'axis' must be of type INT"),
        ("y = Add(x)", "cannot take 1 inputs"),
        ("y, z = Neg(x)", "has 1 outputs, not 2"),
        ("y = Gelu(x)", "opset 17 has no such operator"),
        ("y = Softmax<axis=2>(x)", "axis 2 is out of range"),
        ("y = Gather(x, big)", "index 1000000 is outside a size of 2"),
        ("y = ConstantOfShape(big)", "ConstantOfShape .* the limit"),
        ("s = Cast<to=7>(x) y = Reshape(w, s)", "'shape' of Reshape .* values in 'x'"),
        ("y = NonZero(x)", "output shape of NonZero"),
        ("y = Cast<to=8>(x)", "(?s)STRING are not supported.*Cast node"),
    ],
)
def test_faults_in_a_graph(nodes, message):
    with pytest.raises(ModelError, match=message):
        importer.lower(build(nodes, X, W | {"big": ints(10**6, 10**6)}))


def test_unknown_operators_are_listed_together():
    nodes = """a = Foo(x) b = other.Bar(a)
        y = If(b) <then_branch = t () => (float p) { p = Baz(x) },
                   else_branch = e () => (float q) { q = Foo(x) }>"""
    with pytest.raises(importer.UnknownOperatorError, match=r"(?s)Baz.*Foo.*other\.Bar") as caught:
        importer.check_model(build(nodes, X))
    assert caught.value.operators == (("", "Baz"), ("", "Foo"), ("other", "Bar"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {"x": (2, 4)}}, r"Input 'x' has shape \['n', 3\], not \[2, 4\]"),
        ({"inputs": {"q": (2,)}}, "no input 'q'"),
        ({"inputs": {}}, "depend on input 'x'"),
        ({"inputs": None}, "Input 'x' has the open shape"),
        ({"loss": "y"}, r"one element, but 'y' has shape \[2, 4\]"),
        ({"trainable": ["x"]}, "'x' is not one"),
        ({"trainable": ["count"]}, "'count' holds integers"),
    ],
)
def test_faults_in_a_request(options, message):
    model = build("y = MatMul(x, w)", X, W | {"count": ints(1)})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    with pytest.raises(ModelError, match=message):
        importer.import_model(model, **{"inputs": X} | options)


def test_damaged_files_import_or_raise_our_error():
    nodes = "a = Gemm<alpha=2.0>(x, w) b = Reshape(a, s) y = Softmax<axis=0>(b)"
    data = build(nodes, X, W | {"s": ints(4, 2)}).SerializeToString()
    random, refused = np.random.default_rng(0), 0
    for trial in range(1500):
        damaged = bytearray(data[: random.integers(1, len(data))] if trial % 10 == 0 else data)
        damaged[random.integers(len(damaged))] = random.integers(256)
        try:
            importer.lower(importer.load_model(bytes(damaged)))
        except ModelError:
            refused += 1
    assert refused > 750


def test_a_tensor_with_too_little_data_is_named():
    model = build("y = MatMul(x, w)", X, W)
    model.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(ModelError, match="Tensor 'w' cannot be read"):
        importer.lower(model)


@pytest.fixture
def save_with_data_at(tmp_path):
    folder = tmp_path / "model"
    (folder / "data").mkdir(parents=True)
    for file in (tmp_path / "outside.bin", folder / "data" / "inside.bin"):
        file.write_bytes(bytes(8) + W["w"].tobytes())
    (folder / "link-out").symlink_to(tmp_path / "outside.bin")
    (folder / "link-up").symlink_to(tmp_path)
    (folder / "link-in").symlink_to(folder / "data" / "inside.bin")

    def save(location, offset=8):
        model = build("y = MatMul(x, w)", X, W)
        tensor = model.graph.initializer[0]
        external_data_helper.set_external_data(tensor, "unset", offset, 48)
        tensor.external_data[0].value = location.format(root=tmp_path)
        tensor.ClearField("raw_data")
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        return folder / "model.onnx"

    return save


@pytest.mark.parametrize("location", ["data/inside.bin", "link-in"])
def test_external_data_inside_the_folder_loads(save_with_data_at, location):
    assert_same(run(importer.load_model(save_with_data_at(location)), X), [X["x"] @ W["w"]])


@pytest.mark.parametrize(
    ("location", "offset", "message"),
    [
        ("../outside.bin", 8, "outside the model's folder"),
        ("{root}/outside.bin", 8, "outside the model's folder"),
        ("link-out", 8, "outside the model's folder"),
        ("link-up/outside.bin", 8, "outside the model's folder"),
        ("absent.bin", 8, "is missing"),
        ("data", 8, "not a regular file"),
        ("data/inside.bin", 9, "has 56 bytes"),
    ],
)
def test_other_external_data_is_refused(save_with_data_at, location, offset, message):
    with pytest.raises(ModelError, match=f"tensor 'w'.*{message}"):
        importer.load_model(save_with_data_at(location, offset))


def test_external_data_is_not_looked_for_in_the_working_directory(save_with_data_at, monkeypatch):
    path = save_with_data_at("data/inside.bin")
    monkeypatch.chdir(path.parent)
    with pytest.raises(ModelError, match="Load the model by its path"):
        importer.lower(importer.load_model(path.read_bytes()))


def test_names_are_only_data():
    odd = {name: f'{name}"""\'\n) */ raise SystemExit #{{0}}' for name in "xway"}
    model = build("a = MatMul(x, w) y = ReduceSum<keepdims=0>(a)", X, W)
    graph = model.graph
    for item in (*graph.input, *graph.output, *graph.initializer):
        item.name = odd[item.name]
    for node in graph.node:
        node.input[:], node.output[:] = map(odd.get, node.input), map(odd.get, node.output)
        node.name = node.output[0]
    inputs = {odd["x"]: X["x"]}
    expected = np.repeat(X["x"].sum(0)[:, None], 4, 1)
    assert_same(gradients(model, inputs, [odd["w"]], odd["y"]), [expected])
    for node in importer.import_model(model, state=[odd["w"]]).program.graph.nodes:
        assert "SystemExit" not in node.format_node()
        assert not set('"\n*#{') & set(node.meta["note"].source)


def test_a_future_opset_is_refused():
    with pytest.raises(ModelError, match="Upgrade it"):
        importer.check_model(build("y = Neg(x)", X, opset=onnx.defs.onnx_opset_version() + 1))


@pytest.mark.parametrize(
    "w", [np.float16([0.5, -3, 7]), np.int8([-1, 2, 3]), np.uint16([1, 60000, 3]), np.ones(3, bool)]
)
def test_tensors_that_the_sdk_packed_have_their_values_on_every_path(w, tmp_path):
    model = build("a = Cast<to=1>(w) y = Mul(x, a)", X, {"w": w})
    tensor, entries = model.graph.initializer[0], 2 if w.dtype == np.float16 else 3
    tensor.ClearField("raw_data")
    tensor.int32_data.extend(np.frombuffer(w.tobytes().ljust(4 * entries, b"\0"), "<i4"))
    data, expected = model.SerializeToString(), [X["x"] * w.astype(np.float32)]
    (tmp_path / "sdk.onnx").write_bytes(data)
    for source in (model, data, tmp_path / "sdk.onnx"):
        assert_same(eagerly(importer.load(source), X), expected)
        assert_same(backend.prepare(source).run(X), expected)
    assert_same(run(model, X), expected)
    assert model.SerializeToString() == data
    importer.save(importer.load(data), tmp_path / "saved.onnx")
    assert_same(oracle(onnx.load(tmp_path / "saved.onnx"), X), expected)


CALLS = {
    "lowered": importer.lower,
    "module": eagerly,
    "interpreted": lambda model, inputs: backend.prepare(model).run(inputs),
    "built": lambda model, inputs: backend.prepare(model).build(inputs),
}


@pytest.mark.parametrize("call", CALLS)
def test_one_error_names_all_independent_shape_faults(call):
    nodes = """first = MatMul(w, x) after = MatMul(first, x) fine = Neg(x)
        second = Add(fine, w) found = NonZero(x) more = Cast<to=1>(found)
        z = If(yes) <then_branch = t () => (float p) {
                third = Concat<axis=1>(x, w) fourth = Softmax<axis=5>(x) p = Add(third, fourth) },
            else_branch = e () => (float q) { q = Neg(x) }>
        y = Sum(after, second, z)"""
    model = build(nodes, X, W | {"yes": np.array(True)}, outputs=("y", "more"))
    with pytest.raises(ModelError) as caught:
        CALLS[call](model, X)
    named = re.findall(r"Cannot \w+ \w+ node with output '(\w+)'", str(caught.value))
    assert named == ["first", "second", "third", "fourth"]


@pytest.mark.parametrize("call", CALLS)
def test_one_error_names_all_inputs_of_the_wrong_shape(call):
    with pytest.raises(ModelError, match=r"(?s)'x' has shape .*'w' has shape"):
        CALLS[call](build("y = MatMul(x, w)", X | W), {"x": normal(2), "w": normal(2)})


def test_a_function_that_calls_itself_twice_is_one_fault():
    function = """<domain: "own", opset_import: ["": 17, "own": 1]>
        F (a) => (d) { b = own.F(a) c = own.F(a) d = Add(b, c) }"""
    with pytest.raises(ModelError) as caught:
        importer.lower(build("y = own.F(x)", X, functions=function, domains=["own"]))
    assert str(caught.value).count("calling itself") == 1
