"""Loading runs no code from a file, and a runaway file is refused."""

import pickle

import onnx
import pytest
import torch
from onnx import TensorProto, helper

import popart
import poptorch
from tests.test_robustness.support import Network, Session, data, onnx_model, trainer_of


class Touches:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "LAMB"])
def test_a_poptorch_checkpoint_needs_no_pickled_classes(tmp_path, name):
    trainer, optimizer = trainer_of(Network(), optimizer=name)
    state = [trainer(*data(4)), trainer.state_dict(), optimizer.state_dict(), trainer.rng_state]
    torch.save(state, tmp_path / "checkpoint.pt")
    assert torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "checkpoint.pt") == []


def test_popart_and_option_files_are_never_unpickled_or_executed(tmp_path):
    mark, file = tmp_path / "mark", tmp_path / "model.onnx"
    model, loss = onnx_model()
    session = Session(model, loss).popart
    file.write_bytes(pickle.dumps(Touches(mark)))
    loaders = (session.resetHostWeights, session.loadExecutable, popart.Builder)
    for load in (*loaders, lambda path: Session(path, loss)):
        with pytest.raises(popart.popart_exception):
            load(str(file))
    file.write_text(f"deviceIterations(open({str(mark)!r}, 'w').write('ab'))")
    with pytest.raises(poptorch.ConfigFileError):
        poptorch.Options().loadFromFile(file)
    assert not mark.exists()


def test_a_checkpoint_of_a_later_release_is_refused(tmp_path):
    model, loss = onnx_model()
    path = str(tmp_path / "model.onnx")
    Session(model, loss).train([0]).popart.modelToHost(path)
    saved = onnx.load(path)
    (record,) = (entry for entry in saved.metadata_props if entry.key == "tremula.checkpoint")
    record.value = record.value.replace('"version": 1', '"version": 99')
    with pytest.raises(popart.popart_exception, match=r"version 99.*Upgrade"):
        Session(saved.SerializeToString(), loss)


def scalar(name, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, [])


def constant(name, value, kind=TensorProto.INT64, shape=()):
    return helper.make_node(
        "Constant", [], [name], value=helper.make_tensor("", kind, shape, value)
    )


def nested_branches():
    nodes = [helper.make_node("Neg", ["x"], ["y26"])]
    for depth in reversed(range(26)):
        inner = helper.make_graph(nodes, "then", [], [scalar(f"y{depth + 1}")])
        other = helper.make_graph(
            [helper.make_node("Abs", ["x"], ["z"])], "else", [], [scalar("z")]
        )
        nodes = [helper.make_node("If", ["c"], [f"y{depth}"], then_branch=inner, else_branch=other)]
    return [helper.make_node("Cast", ["x"], ["c"], to=TensorProto.BOOL), *nodes]


def endless_loop():
    flags = [scalar(name, TensorProto.BOOL) for name in ("go", "on")]
    steps = [helper.make_node("Identity", ["go"], ["on"]), helper.make_node("Neg", ["a"], ["b"])]
    inputs = [scalar("i", TensorProto.INT64), flags[0], scalar("a")]
    body = helper.make_graph(steps, "body", inputs, [flags[1], scalar("b")])
    return [constant("n", [10**12]), helper.make_node("Loop", ["n", "", "x"], ["y0"], body=body)]


def huge_tensor():
    return [
        constant("shape", [10**6, 10**6], shape=[2]),
        helper.make_node("Expand", ["x", "shape"], ["big"]),
        helper.make_node("ReduceSum", ["big"], ["y0"], keepdims=0),
    ]


@pytest.mark.parametrize(
    ("nodes", "limit"),
    [(nested_branches, "24"), (endless_loop, "10,?000"), (huge_tensor, "4,294,967,296")],
)
def test_a_runaway_onnx_model_is_refused_with_its_limit(nodes, limit):
    graph = helper.make_graph(nodes(), "main", [scalar("x")], [scalar("y0")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])
    device = popart.DeviceManager().createCpuDevice()
    with pytest.raises(popart.popart_exception, match=limit):
        popart.InferenceSession(model.SerializeToString(), popart.DataFlow(1, ["y0"]), device)


def test_a_flipped_bit_in_a_saved_models_directory_is_harmless_or_called_damage(tmp_path):
    model, x, path = torch.nn.Linear(2, 2), torch.ones(1, 2), tmp_path / "saved.poptorch"
    poptorch.inferenceModel(model).compileAndExport(path, x)
    whole, damaged = path.read_bytes(), 0
    for position in range(whole.rindex(b"manifest.json") - 46, len(whole)):
        data = bytearray(whole)
        data[position] ^= 1 << position % 2 * 3
        path.write_bytes(data)
        try:
            loaded = poptorch.load(path)
        except poptorch.Error as error:
            damaged += 1
            assert "damaged" in str(error), position  # noqa: PT017
        else:
            assert torch.equal(loaded(x), model(x))
            loaded.destroy()
    assert damaged > 50
