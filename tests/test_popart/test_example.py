"""The fine-tuning example, on scikit-learn's handwritten digits."""

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

from examples.onnx import finetune_popart


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_onnx_runtime_shows_the_gain(tmp_path):
    digits = load_digits()
    for index in range(600):
        folder = tmp_path / ("train" if index % 4 else "test") / str(digits.target[index])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(digits.images[index] * 15)).save(folder / f"{index}.png")
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
    source, result = tmp_path / "model.onnx", tmp_path / "tuned.onnx"
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model, (torch.zeros(1, 3, 8, 8),), source, dynamo=False, **names)

    before, after = finetune_popart.main([str(source), str(tmp_path), str(result), "--rate=0.05"])

    assert before < 0.3 and after > 0.85
    old, new = onnx.load(source).graph, onnx.load(result).graph
    assert (old.node, old.input, old.output) == (new.node, new.input, new.output)
    assert [tensor.name for tensor in old.initializer] == [
        tensor.name for tensor in new.initializer
    ]
