"""``POPTORCH_EXPORT_PROTO_FILE`` writes a model that ONNX Runtime can run."""

import onnx
import pytest
import torch
from torch import nn

import poptorch


@pytest.mark.parametrize(
    ("given", "written", "binary"), [("a/m.proto", "a/m.proto", 0), ("b", "b/model.proto", 1)]
)
def test_the_file_computes_one_micro_batch(tmp_path, monkeypatch, given, written, binary):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.setenv("POPTORCH_EXPORT_PROTO_FILE", str(tmp_path / given))
    monkeypatch.setenv("POPTORCH_EXPORT_PROTO_AS_BINARY", str(binary))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))
    x = torch.randn(4, 1, 4, 4)
    poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2))(x)

    proto = onnx.load(tmp_path / written, "protobuf" if binary else "textproto")
    assert {tensor.name for tensor in proto.graph.initializer} >= {"0.weight", "3.bias"}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (result,) = session.run(["output"], {"input": x[:2].numpy()})
    torch.testing.assert_close(torch.from_numpy(result), model(x[:2]))


def test_a_model_that_onnx_cannot_express_runs_with_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("POPTORCH_EXPORT_PROTO_FILE", str(tmp_path / "model.proto"))
    x = torch.arange(3.0)
    result = poptorch.inferenceModel(lambda x: poptorch.CPU(torch.sin, "sine")(x))(x)
    torch.testing.assert_close(result, x.sin())
    assert "was not written" in caplog.text and not list(tmp_path.iterdir())
