"""ONNX's own node tests, through the backend. The failures are exactly those listed."""

import functools
import warnings
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.test_onnx.models import DIRECT
from tremula.onnx import UnknownOperatorError, backend

SHARDS = 16
COUNTED_WITH = "1.24"

# Each reason: the error that it gives, and patterns for the tests' names.
FAILURES = {
    "not implemented": (
        UnknownOperatorError,
        "ai_onnx_ml_* adagrad* adam* momentum* nesterov_momentum dequantizepacked_* "
        "image_decoder_* tfidfvectorizer_*",
    ),
    "expects NumPy's random numbers": (
        AssertionError,
        "bernoulli* training_dropout training_dropout_mask training_dropout_default*",
    ),
    "expects log-probabilities too small to survive adding 1": (
        AssertionError,
        "logsoftmax_small_log_probability_float[36]*[01d8] sce_small_loss_float[36]*",
    ),
    "rounds differently": (
        AssertionError,
        "basic_deform_conv_with_padding dft_inverse dft_inverse_opset19",
    ),
    "counts the overhang of ceil_mode, unlike ONNX Runtime": (
        AssertionError,
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    ),
}


@functools.cache
def cases():
    """Those whose inputs are all numeric tensors."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        everything = collect_testcases(None)
    refused = (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING)
    return [
        case
        for case in everything
        if all(info.type.tensor_type.elem_type not in refused for info in case.model.graph.input)
    ]


def reason(case):
    name = case.name.removeprefix("test_")
    for text, (_, patterns) in FAILURES.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return text
    return None


def as_array(data):
    if isinstance(data, list):
        return [as_array(item) for item in data]
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)


def error_of(case, tuning):
    from onnx.backend.test.runner import Runner

    # With AVX-512, PyTorch's own GELU is off by 4e-7 far below zero.
    atol = max(case.atol, 1e-6) if "geglu" in case.name else case.atol
    try:
        prepared = backend.prepare(case.model, tuning=tuning)
        for inputs, outputs in case.data_sets:
            results = prepared.run(inputs)
            Runner.assert_similar_outputs(as_array(list(outputs)), results, case.rtol, atol)
    except Exception as error:
        return error
    return None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("tuning", [None, DIRECT], ids=["interpreted", "built"])
@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_tests(shard, tuning):
    surprises = []
    for case in cases()[shard::SHARDS]:
        error = error_of(case, tuning)
        expected = FAILURES[reason(case)][0] if reason(case) else type(None)
        if not isinstance(error, expected):
            surprises.append(f"{case.name}: {' '.join(repr(error).split())[:400]}")
    assert not surprises, "\n".join(surprises)


def test_the_documented_figure_is_true():
    total, passing = len(cases()), sum(reason(case) is None for case in cases())
    assert passing >= 0.95 * total
    if onnx.__version__.startswith(COUNTED_WITH):
        page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
        assert f"{passing:,} of the {total:,}" in page
        for text, count in Counter(filter(None, map(reason, cases()))).items():
            assert f"| {count} | {text[0].upper()}{text[1:]} |" in page
