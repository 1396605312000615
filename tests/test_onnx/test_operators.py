"""The table of cases, against ONNX Runtime and against finite differences."""

import numpy as np
import pytest
import torch
from onnx import defs

import tremula.onnx as importer
from tests.test_onnx.cases import CASES
from tests.test_onnx.models import (
    DIRECT,
    assert_same,
    build,
    eagerly,
    execute,
    normal,
    oracle,
    run,
    sgd_step,
)
from tremula.plan import Plan

DIFFERENTIABLE = [name for name, case in CASES.items() if case.differentiable]


@pytest.mark.parametrize("name", CASES)
def test_values_match_onnx_runtime(name):
    case = CASES[name]
    expected = oracle(case.model(), case.inputs)
    assert_same(run(case.model(), case.inputs), expected)
    module = importer.load(case.model()).train("training" in name)
    assert_same(eagerly(module, case.inputs), expected)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_finite_differences(name):
    """The engine differentiates; ONNX Runtime gives the slope along a random direction."""
    case = CASES[name]
    weights = {key: array for key, array in case.inputs.items() if array.dtype == np.float32}
    data = {key: array for key, array in case.inputs.items() if key not in weights}
    probe = normal(*oracle(case.model(), case.inputs)[0].shape, seed=5)
    nodes = case.nodes + " weighted = Mul(y, probe) loss = ReduceSum<keepdims=0>(weighted)"
    model = build(nodes, data, case.constants | weights | {"probe": probe}, ["loss"], case.opset)
    imported = importer.import_model(model, loss="loss", trainable=list(weights))
    after = sgd_step(imported.program, imported.state, data)
    for key, array in weights.items():
        direction, step = normal(*array.shape, seed=7), np.float32(1e-3)
        above, below = (
            oracle(case.model(), case.inputs | {key: np.asarray(array + sign * step * direction)})[
                0
            ]
            for sign in (1, -1)
        )
        slope = np.sum((above - below) * probe, dtype=np.float64) / (2 * step)
        gradient = array - after[key].numpy()
        assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-2, abs=1e-2), key


@pytest.mark.parametrize("name", CASES)
def test_fused_micro_batches_keep_their_own_results(name):
    case = CASES[name]
    second = {
        key: np.asarray(x / 2) if x.dtype == np.float32 else x for key, x in case.inputs.items()
    }
    both = {key: np.stack([case.inputs[key], second[key]]) for key in second}
    imported = importer.import_model(case.model())
    _, results = execute(imported.program, {}, both, Plan(iterations=2, tuning=DIRECT))
    assert_same([result[1, 0, 0].numpy() for result in results], oracle(case.model(), second))


def test_opset_6_broadcasts_from_an_axis():
    x, w = normal(2, 3, 4), normal(3)
    model = build("a = Add<broadcast=1, axis=1>(x, w) y = PRelu(a, w)", {"x": x}, {"w": w}, opset=6)
    total = x + w[:, None]
    assert_same(run(model, {"x": x}), [np.where(total > 0, total, total * w[:, None])])


def test_uint64_is_exact_above_the_sign_bit():
    values = np.array([1, 3, 2**63 - 1, 2**63, 2**63 + 5, 2**64 - 1], np.uint64)
    inputs = {"a": values[:, None], "b": values}
    nodes = "q = Div(a, b) r = Mod(a, b) m = Max(a, b) l = Less(a, b) s = Add(a, b)"
    expected = [f(*inputs.values()) for f in (np.floor_divide, np.mod, np.maximum, np.less, np.add)]
    for ours, theirs in zip(
        run(build(nodes, inputs, outputs="qrmls"), inputs), expected, strict=True
    ):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("nodes", "mean", "deviation"),
    [
        ("y = RandomNormalLike<mean=1.0, scale=2.0>(x)", 1, 2),
        ("y = RandomUniform<shape=[4000], low=-1.0, high=3.0>()", 1, 4 / 12**0.5),
        ("y = Bernoulli(x)", 0.25, (0.25 * 0.75) ** 0.5),
        ("y = Dropout(x, ratio, on)", 0.25, 0.5),
        ("y = Multinomial<sample_size=4000>(logits)", 1.3, 0.61**0.5),
    ],
)
def test_random_operators_draw_afresh_from_their_distribution(nodes, mean, deviation):
    constants = {
        "x": np.full(4000, 0.25, np.float32),
        "ratio": np.float32(0.8),
        "on": np.True_,
        "logits": np.log(np.float32([[0.2, 0.3, 0.5]])),
    }
    program = importer.import_model(build(nodes, {}, constants)).program
    _, (draws,) = execute(program, {}, {}, Plan(iterations=2, tuning=DIRECT))
    assert not torch.equal(draws[0], draws[1])
    assert draws.float().mean().item() == pytest.approx(mean, abs=deviation / 15)
    assert draws.float().std().item() == pytest.approx(deviation, rel=0.07)


def test_old_dropout_follows_the_mode():
    x = np.ones(100, np.float32)
    model = build("y = Dropout<ratio=0.5>(x)", {"x": x}, opset=10)
    for training, values in ((False, {1}), (True, {0, 2})):
        (y,) = importer.lower(model, training=training).run({}, [torch.tensor(x)])
        assert set(y.tolist()) == values


def test_only_the_documented_operators_are_missing():
    missing = {
        schema.name
        for schema in defs.get_all_schemas_with_history()
        if schema.domain == ""
        and not (schema.has_function or schema.has_context_dependent_function)
        and not importer.STANDARD.find("", schema.name, schema.since_version)
    }
    text = {"RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer"}
    assert missing == text | {"DequantizePacked", "ImageDecoder"}
