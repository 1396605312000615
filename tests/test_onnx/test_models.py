"""Exported networks match ONNX Runtime and train as PyTorch does."""

import io
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import tremula.onnx as importer
from tests.test_onnx.models import DIRECT, assert_same, build, gradients, normal, oracle, run
from tremula.errors import DeviceError, InputError
from tremula.onnx import backend


def export(module, *inputs, opset=13, **options):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            inputs,
            file,
            dynamo=False,
            opset_version=opset,
            input_names=["x"],
            output_names=["y"],
            dynamic_axes={"x": {0: "batch"}},
            do_constant_folding=False,
            **options,
        )
    return onnx.load_from_string(file.getvalue())


def layers(graph):
    """Counts steps by the function that computes them."""
    return Counter(step.row.function.__name__ for step in graph.steps)


def test_resnet_18():
    torchvision = pytest.importorskip("torchvision")
    torch.manual_seed(0)
    network = torchvision.models.resnet18()
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
    model = export(network.eval(), torch.zeros(1, 3, 64, 64))
    inputs = {"x": normal(3, 3, 64, 64)}
    (ours,), (expected,) = run(model, inputs), oracle(model, inputs)
    np.testing.assert_allclose(ours, expected, atol=1e-5 * abs(expected).max())
    assert sum(node.op_type == "BatchNormalization" for node in model.graph.node) == 20
    counts = layers(importer.lower(model, inputs))
    assert (counts["convolution"], counts["batch_norm"]) == (20, 0)


def test_minilm():
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")
    model = importer.load_model(path)
    inputs = {
        "input_ids": np.random.default_rng(0).integers(1000, 30000, (2, 12)),
        "attention_mask": (np.arange(12) < [[12], [7]]).astype(np.int64),
        "token_type_ids": np.zeros((2, 12), np.int64),
    }
    assert_same(run(model, inputs), oracle(model, inputs), tolerance=1e-3)
    counts = layers(importer.lower(model, inputs))
    assert [counts[name] for name in ("attention", "gelu", "layer_norm", "linear")] == [
        6,
        6,
        13,
        36,
    ]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(8), nn.Linear(8, 24)

    def forward(self, x):
        heads = self.project(self.norm(x)).reshape(x.shape[0], x.shape[1], 3, 2, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4).unbind(0))
        return nn.functional.gelu(mixed).square().mean()


def test_fused_layers_train_as_the_module_does():
    torch.manual_seed(0)
    module, inputs = Encoder(), {"x": normal(3, 5, 8)}
    nn.init.normal_(module.norm.bias)
    model = export(module, torch.zeros(1, 5, 8), opset=14)
    module(torch.tensor(inputs["x"])).backward()
    parameters = dict(module.named_parameters())
    expected = [parameter.grad.numpy() for parameter in parameters.values()]
    assert_same(gradients(model, inputs, list(parameters)), expected)
    counts = layers(importer.lower(model, inputs, state=parameters, training=True))
    assert [counts[name] for name in ("attention", "gelu", "layer_norm", "linear")] == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("activation", "layer"),
    [
        (lambda x: nn.functional.gelu(x, approximate="tanh"), "tanh_gelu"),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))), "tanh_gelu"),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.05 * x**3))), None),
        (lambda x: x * 0.5 * (1 + torch.erf(x / 2**0.5)), "gelu"),
        (lambda x: x * 0.5 * (1 + torch.erf(x / 2)), None),
        (nn.functional.silu, "silu"),
        (lambda x: x * torch.sigmoid(1.702 * x), None),
    ],
)
def test_activations_are_put_together_only_if_they_are_exact(activation, layer):
    module = type("Activation", (nn.Module,), {"forward": staticmethod(activation)})()
    model, inputs = export(module, torch.zeros(1, 5)), {"x": normal(4, 5)}
    assert_same(run(model, inputs), oracle(model, inputs))
    counts = layers(importer.lower(model, inputs))
    assert counts == {layer: 1} if layer else not {"gelu", "tanh_gelu", "silu"} & set(counts)


def test_attention_with_a_boolean_mask_is_one_step():
    class Masked(nn.Module):
        def forward(self, x):
            return nn.functional.scaled_dot_product_attention(x, x, x, x[..., :3] > 0.5)

    model = export(Masked(), torch.zeros(1, 2, 3, 4), opset=14)
    inputs = {"x": normal(3, 2, 3, 4)}
    assert (inputs["x"][..., :3] <= 0.5).all(-1).any(), "some row must be masked wholly"
    assert_same(run(model, inputs), oracle(model, inputs))
    assert layers(importer.lower(model, inputs))["attention"] == 1


def test_every_intermediate_can_be_an_output():
    """Asking for one from inside a fused pattern keeps the pattern apart."""
    model, inputs = export(Encoder(), torch.zeros(1, 5, 8), opset=14), {"x": normal(2, 5, 8)}
    names = [name for node in model.graph.node for name in node.output if name != "y"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    final, *expected = oracle(model, inputs)
    for name, value in zip(names, expected, strict=True):
        results = importer.lower(model, inputs, [name, "y"]).run({}, [torch.tensor(inputs["x"])])
        assert_same([result.numpy() for result in results], [value, final])


def test_shape_arithmetic_and_unneeded_inputs_leave_nothing():
    nodes = """s = Shape(x) n = Gather(s, first) t = Concat<axis=0>(n, rest) y = Reshape(x, t)
        loss = Sub(y, labels)"""
    weights = {"first": np.array([0]), "rest": np.array([-1])}
    model = build(nodes, {"x": normal(2, 3, 4), "labels": normal(2, 12)}, weights, ["loss"])
    program = importer.import_model(model, {"x": None}, ["y"]).program
    assert [node.target for node in program.graph.nodes] == [torch.ops.aten.view.default]
    assert not program.graph.constants


def test_the_backend_follows_changing_shapes_and_shape_inputs():
    model = build("y = Reshape(x, s)", {"x": normal(6), "s": np.array([2, 3])})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    prepared = backend.prepare(model, tuning=DIRECT)
    for seed, shape in enumerate([(2, 3), (3, 2), (2, 2), (2, 3)]):
        x = normal(*shape, seed=seed)
        assert_same([prepared.run([x.reshape(-1), np.array(shape)])["y"]], [x])
    assert prepared.specialised == {"s"}
    with pytest.raises(InputError, match="'x' has type FLOAT, not float64"):
        prepared.run({"x": np.zeros(6), "s": np.array([2, 3])})
    with pytest.raises(DeviceError, match="no device 'TPU'"):
        backend.prepare(model, "TPU")


def test_the_backend_runs_one_node():
    x = normal(3)
    node = onnx.helper.make_node("Clip", ["x", "", "top"], ["y"])
    assert_same(backend.run_node(node, [x, np.float32(0)], tuning=DIRECT), [np.minimum(x, 0)])
