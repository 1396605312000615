"""An ONNX file as a module: it trains as the module that was exported does, and saves again."""

import copy
import io
import pickle
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import poptorch
import tremula.onnx
from tests.test_onnx.models import assert_same, build, eagerly, floats, ints, normal, oracle
from tests.test_onnx.test_control import LOOP_WEIGHTS, WHILE_SMALL, branch, loop
from tests.test_onnx.test_models import Encoder, export
from tremula.errors import InputError
from tremula.onnx import ModelError

X, W = {"x": normal(2, 3)}, {"w": normal(3, 4)}


def convolutional():
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Upsample(scale_factor=2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1)),
    )
    for tensor in (*network[1].parameters(), network[1].running_mean, network[1].running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)  # The exporter merges tensors that are equal.
    return network


def train(module, batches, **settings):
    optimizer = torch.optim.SGD(module.parameters(), 0.05, **settings)
    for x in batches:
        optimizer.zero_grad()
        module(x).square().mean().backward()
        optimizer.step()


def test_it_trains_like_the_exported_module_and_onnx_runtime_serves_the_result(tmp_path):
    original = convolutional().eval()
    model = export(original, torch.zeros(1, 2, 5, 5))
    module = tremula.onnx.load(model)
    assert [*dict(module.named_parameters())] == [*dict(original.named_parameters())]
    batches = [torch.tensor(normal(size, 2, 5, 5)) for size in (3, 1, 4)]
    train(original, batches, momentum=0.9)
    train(module.train(), batches, momentum=0.9)
    tremula.onnx.save(module, tmp_path / "tuned.onnx")
    saved = onnx.load(tmp_path / "tuned.onnx")
    assert_same(oracle(saved, {"x": batches[0].numpy()}), [original(batches[0]).detach().numpy()])
    assert saved != model
    for proto in (saved, model):
        for tensor in proto.graph.initializer:
            tensor.ClearField("raw_data")
    assert saved == model


def test_a_graph_in_training_mode_follows_the_modules_mode():
    original = convolutional().append(nn.Dropout(1e-9))
    model = export(
        copy.deepcopy(original),
        torch.zeros(2, 2, 5, 5),
        opset=15,
        training=torch.onnx.TrainingMode.TRAINING,
    )
    module, x = tremula.onnx.load(model), torch.tensor(normal(50, 2, 5, 5))
    original.load_state_dict(module.state_dict(), strict=False)
    torch.testing.assert_close(module(x), original.eval()(x))
    torch.testing.assert_close(module.train()(x), original.train()(x))
    torch.testing.assert_close(module.get_buffer("1.running_mean"), original[1].running_mean)

    weights = {"rate": np.float32(0.5), "on": np.True_}
    dropout = tremula.onnx.load(build("y = Dropout(x, rate, on)", {"x": normal(99)}, weights))
    assert set(dropout(torch.ones(99)).tolist()) == {1}
    assert set(dropout.train()(torch.ones(99)).tolist()) == {0, 2}


class WithLoss(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return poptorch.identity_loss(self.inner(x).square().mean(), "none")


@pytest.mark.parametrize("kind", ["encoder", "batch norm"])
def test_it_trains_under_poptorch(kind):
    original, shape = (
        (Encoder(), (3, 5, 8)) if kind == "encoder" else (convolutional(), (3, 2, 5, 5))
    )
    x = torch.tensor(normal(*shape))
    module = tremula.onnx.load(
        export(original, x, opset=15, training=torch.onnx.TrainingMode.TRAINING)
    )
    eager = copy.deepcopy(module.train())
    train(eager, [x, x])
    optimizer = poptorch.optim.SGD(module.parameters(), 0.05)
    step = poptorch.trainingModel(WithLoss(module), optimizer=optimizer)
    step(x), step(x)
    step.copyWeightsToHost()
    torch.testing.assert_close(module.state_dict(), eager.state_dict())


def test_it_trains_under_compile_with_changing_shapes():
    original = convolutional().eval()
    module = tremula.onnx.load(export(original, torch.zeros(1, 2, 5, 5)))
    optimizer = torch.optim.SGD(module.parameters(), 0.05, momentum=0.9)
    step = tremula.compile(lambda x: module(x).square().mean(), optimizer, strict=True)
    batches = [torch.tensor(normal(size, 2, 5, 5)) for size in (3, 3, 2)]
    for x in batches:
        step(x)
    train(original, batches, momentum=0.9)
    torch.testing.assert_close(list(module.parameters()), list(original.parameters()))


def test_compile_runs_a_shape_that_depends_on_data_eagerly():
    nodes = "c = Greater(x, zero) p = NonZero(c) a = Gather(w, p) y = ReduceSum<keepdims=0>(a)"
    weights = {"zero": np.float32(0), "w": floats(1, 2, 3)}
    module = tremula.onnx.load(build(nodes, {"x": normal(3)}, weights))
    step = tremula.compile(module, torch.optim.SGD(module.parameters(), 1.0))
    with pytest.warns(tremula.EagerWarning, match="NonZero node"):
        assert step(torch.tensor([1.0, -1, 1])) == 4
    assert module.w.tolist() == [0, 2, 2]


def test_only_weights_are_parameters():
    nodes = """a = Resize(x, "", scales) b = Mul(a, half) c = MatMul(b, w) d = Add(c, bias)
        e = Greater(d, limits) q = DequantizeLinear<axis=0>(bytes, steps) y = Where(e, d, q)"""
    weights = {"scales": floats(1, 1), "half": floats(0.5), "w": normal(3, 1), "bias": floats(2)}
    weights |= {
        "limits": normal(2),
        "bytes": np.int8([1, 2]),
        "steps": normal(2),
        "idle": normal(2),
    }
    model = build(nodes, X, weights)
    assert [*dict(tremula.onnx.load(model).named_parameters())] == ["w", "bias"]
    module = tremula.onnx.load(model, trainable=["half"], outputs=["b"])
    module(torch.tensor(X["x"])).sum().backward()
    assert_same([module.half_.grad.numpy()], [floats(X["x"].sum())])
    with pytest.raises(ModelError, match=r"\['bytes', 'x'\] cannot be trained"):
        tremula.onnx.load(model, trainable=["bytes", "w", "x"])


def test_any_initializers_name_will_do(tmp_path):
    names = [
        "a",
        "a.b",
        "a..b",
        "b.c",
        "b",
        "training",
        "forward.x",
        "/m/onnx::MatMul_9",
        "paths",
        ".",
    ]
    model = build("y = Sum(x)", X, {name: normal(3, seed=i) for i, name in enumerate(names)})
    model.graph.node[0].input.extend(names)
    module = pickle.loads(pickle.dumps(tremula.onnx.load(model)))
    assert len(set(module.paths.values())) == len(names) and module.paths["b.c"] == "b.c"
    module.load_state_dict({name: 2 * x for name, x in module.state_dict().items()})
    tremula.onnx.save(module, tmp_path / "m.onnx")
    (before,), (after,) = oracle(model, X), oracle(onnx.load(tmp_path / "m.onnx"), X)
    assert_same([after, *eagerly(module, X)], [2 * before - X["x"]] * 2)


def test_branches_and_trip_counts_may_depend_on_data():
    nodes = loop(WHILE_SMALL + " item = Neg(next)", trips='""', outputs="z, all")
    nodes += "n = Size(all) c = Greater(n, six)" + branch("t = Concat<axis=0>(z, z)", "e = Neg(z)")
    weights = {name: x for name, x in LOOP_WEIGHTS.items() if name != "n"} | {"six": np.array(6)}
    model = build(nodes, {"x": floats(1, 1)}, weights, ["y", "all"])
    module = tremula.onnx.load(model)
    for start, steps, factor in ((1, 4, 2), (4, 2, -1)):
        inputs = {"x": floats(start, start)}
        assert_same(eagerly(module, inputs), oracle(model, inputs))
        (gradient,) = torch.autograd.grad(module(torch.tensor(inputs["x"]))["y"].sum(), module.w)
        assert_same([gradient.numpy()], [factor * start * steps * floats(2, 3) ** (steps - 1)])


def test_what_is_remembered_from_one_run_does_not_spoil_the_next():
    nodes = "t = Exp(k) a = Mul(x, t) b = Mul(a, w) n = RandomNormalLike(k) y = Identity(t)"
    module = tremula.onnx.load(
        build(nodes, X, {"k": normal(3), "w": normal(3)}, "bny"), trainable=["w"]
    )
    x = torch.tensor(X["x"], requires_grad=True)
    with torch.inference_mode(), torch.autocast("cpu"):
        first = module(x)
        first.y.zero_()
    second = module(x)
    second.b.sum().backward()
    assert not torch.equal(first.n, second.n)
    torch.testing.assert_close(second.y, torch.tensor(normal(3)).exp())


def test_a_detector_runs_and_trains():
    detection = pytest.importorskip("torchvision.models.detection")
    from torchvision.ops import MultiScaleRoIAlign

    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1))
    backbone.out_channels = 8
    original = detection.FasterRCNN(
        backbone,
        min_size=64,
        max_size=64,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16, 32),), ((0.5, 1.0),)),
        rpn_post_nms_top_n_test=20,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(72, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
    ).eval()
    for weight in original.parameters():
        nn.init.normal_(weight, std=0.1)
    file, options = io.BytesIO(), {"input_names": ["x"], "do_constant_folding": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(original, ([torch.rand(3, 64, 64)],), file, dynamo=False, **options)
    module, image = tremula.onnx.load(file.getvalue()), torch.rand(3, 64, 64)
    inputs = {"x": image.numpy()}
    assert_same(
        eagerly(module, inputs), oracle(onnx.load_from_string(file.getvalue()), inputs), 1e-3
    )
    (found,), (boxes, _, scores) = original([image]), module(image)
    assert len(scores) > 5
    (found["scores"].log().sum() + found["boxes"].mean()).backward()
    (scores.log().sum() + boxes.mean()).backward()
    for name, weight in original.named_parameters():
        if name.startswith("roi_heads"):
            torch.testing.assert_close(
                module.get_parameter(name).grad, weight.grad, atol=1e-4, rtol=1e-3
            )
    assert module.get_parameter("backbone.0.weight").grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda m, x, i: m(x), InputError, "Input 'i' is missing"),
        (lambda m, x, i: m(x, i, i), TypeError, r"takes the inputs \['x', 'i'\]"),
        (lambda m, x, i: m(x, i, labels=i), TypeError, r"\['labels'\] are unknown"),
        (lambda m, x, i: m(x.numpy(), i), TypeError, "'x' must be a torch.Tensor"),
        (lambda m, x, i: m(x.double(), i), InputError, "'x' has type torch.float32"),
        (lambda m, x, i: m(x.T, i), ModelError, r"'x' has shape \[2, 3\], not \[3, 2\]"),
        (lambda m, x, i: m(x, i + 5), InputError, "Gather node .* index 5 is outside"),
        (lambda m, x, i: m.half()(x, i), InputError, "'w' has become torch.float16"),
    ],
)
def test_bad_calls(call, kind, message):
    module = tremula.onnx.load(build("a = MatMul(x, w) y = Gather(a, i)", X | {"i": ints(0)}, W))
    with pytest.raises(kind, match=message):
        call(module, torch.tensor(X["x"]), torch.tensor([0]))


def test_one_error_names_every_fault():
    nodes = "a = Foo(x) b = Relu<alpha=1.0>(a) c = MatMul(b, w) y = Sum(c, v, ghost, phantom)"
    model = build(nodes, X, W | {"v": normal(4)})
    for tensor in model.graph.initializer:
        tensor.raw_data = b"1234"
    with pytest.raises(tremula.onnx.UnknownOperatorError) as caught:
        tremula.onnx.load(model)
    for name in ("Foo", "'alpha'", "'w'", "'v'", "'ghost'", "'phantom'"):
        assert name in str(caught.value)


def test_damaged_files_run_or_raise_our_errors():
    nodes = "a = Gemm<alpha=2.0>(x, w) b = Reshape(a, s) c = Add(b, b) y = Softmax<axis=0>(c)"
    data = build(nodes, X, W | {"s": ints(4, 2)}).SerializeToString()
    random, refused = np.random.default_rng(0), 0
    for _ in range(1500):
        damaged = bytearray(data)
        damaged[random.integers(len(damaged))] = random.integers(256)
        try:
            module = tremula.onnx.load(bytes(damaged))
            module(*[torch.tensor(X["x"])] * len(module.input_names))
        except (ModelError, InputError):
            refused += 1
    assert refused > 750


def test_it_trains_under_autocast():
    module, x = (
        tremula.onnx.load(export(Encoder(), torch.zeros(1, 5, 8), opset=14)),
        torch.randn(3, 5, 8),
    )
    with torch.autocast("cpu", torch.bfloat16):
        loss = module(x)
    loss.backward()
    torch.testing.assert_close(loss.float(), module(x), rtol=0.05, atol=0)
    assert all(weight.grad.dtype == torch.float32 for weight in module.parameters())


def test_operators_after_the_chosen_outputs_need_not_be_supported():
    module = tremula.onnx.load(build("a = MatMul(x, w) y = Foo(a, w)", X, W), outputs=["a"])
    assert_same(eagerly(module, X), [X["x"] @ W["w"]])


def test_a_shape_too_large_for_the_machine_is_named():
    inputs = {"x": np.zeros((2**22, 1), np.float32)}
    model = build("t = Transpose(x) y = Add(x, t)", inputs)
    with pytest.raises(ModelError, match=r"Add node .* needs 65,536.0 GiB, more memory"):
        eagerly(model, inputs)
    with pytest.raises(ModelError, match=r"(?s)do not fit.*Add node .*\[4194304, 4194304\]"):
        tremula.onnx.import_model(model)
    nodes = "a = MatMul(x, w) t = Transpose(a) b = Add(a, t) y = ReduceSum<keepdims=0>(b)"
    module = tremula.onnx.load(build(nodes, inputs, {"w": normal(1, 1)}))
    step = tremula.compile(module, torch.optim.SGD(module.parameters(), 1.0))
    with pytest.raises(ModelError, match=r"Add node"):
        step(torch.tensor(inputs["x"]))


def test_a_missing_data_file_is_one_fault(tmp_path):
    weights = {f"w{number}": normal(1024) for number in range(30)}
    module = tremula.onnx.load(build(f"y = Sum({', '.join(weights)})", {}, weights))
    tremula.onnx.save(module, tmp_path / "m.onnx", external_data=True)
    (tmp_path / "m.onnx.data").unlink()
    with pytest.raises(ModelError, match=r"'w0', 'm.onnx.data', is missing.*\n.* 29 more: 'w1'"):
        tremula.onnx.load(tmp_path / "m.onnx")


def large_module():
    return tremula.onnx.load(build("y = MatMul(x, w)", X, {"w": normal(3, 512)}))


@pytest.mark.parametrize("external", [False, True])
def test_a_failed_save_leaves_the_earlier_model(tmp_path, monkeypatch, external):
    module, path = large_module(), tmp_path / "m.onnx"
    tremula.onnx.save(module, path, external_data=external)
    before = eagerly(module, X)
    nn.init.ones_(module.w)

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        tremula.onnx.save(module, path, external_data=external)
    monkeypatch.undo()
    assert_same(onnxruntime.InferenceSession(path).run(None, X), before)
    tremula.onnx.save(module, path, external_data=external)
    assert_same(onnxruntime.InferenceSession(path).run(None, X), eagerly(module, X))
    assert {file.name for file in tmp_path.iterdir()} == {"m.onnx", "m.onnx" + ".data" * external}


def test_external_data_in_hugging_faces_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    tremula.onnx.save(module := large_module(), snapshot / "m.onnx", external_data=True)
    for number, file in enumerate(list(snapshot.iterdir())):
        file.symlink_to(file.rename(blobs / str(number)))
    assert_same(eagerly(snapshot / "m.onnx", X), eagerly(module, X))
