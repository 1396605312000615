"""One training step, and comparisons at the SDK's tolerances, for the serialised LAMB test."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import test_util

import popart

_TOLERANCES = {"rtol": 1e-5, "atol": 1.5e-8, "equal_nan": False}


def run_py(proto, *, data, outputs, loss, optimizer, patterns, user_options, skip_execution):
    """Returns the output's values, the trained model, and the output's name."""
    assert not skip_execution
    options = popart.SessionOptions(**user_options)
    batch = {name: np.stack([x] * options.accumulationFactor) for name, x in data.items()}
    flow = popart.DataFlow(1, [outputs])
    with test_util.create_test_device() as device, tempfile.TemporaryDirectory() as folder:
        session = popart.TrainingSession(
            proto, flow, loss, optimizer, device, patterns=patterns, userOptions=options
        )
        session.prepareDevice()
        session.weightsFromHost()
        anchors = session.initAnchorArrays()
        session.run(popart.PyStepIO(batch, anchors))
        session.modelToHost(Path(folder, "trained.onnx"))
        return [anchors[outputs]], onnx.load(Path(folder, "trained.onnx")), [outputs]


def check_tensors(expected, actual, expected_names, actual_names):
    for left, right, *names in zip(expected, actual, expected_names, actual_names, strict=True):
        np.testing.assert_allclose(right, left, err_msg=" and ".join(names), **_TOLERANCES)


def check_onnx_model(expected, actual, **tolerances):
    """Both have the same initializers, the optimiser's state included."""
    left, right = (
        {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        for model in (expected, actual)
    )
    assert left and left.keys() == right.keys()
    for name, x in left.items():
        np.testing.assert_allclose(right[name], x, err_msg=name, **_TOLERANCES | tolerances)
