"""Requests that the SDK refuses, and that are faults here too."""

import numpy as np
import pytest

import popart
from tests.test_popart import support

ONES = np.ones((1, 2, 2), np.float32)


def session(build, patterns=None, train=True):
    builder = popart.Builder()
    x, w = builder.addInputTensor("FLOAT", [1, 2, 2]), builder.addInitializedInputTensor(ONES)
    loss = builder.aiGraphcore.l1loss([build(builder, x, w)], 1.0)
    model, flow = builder.getModelProto(), popart.DataFlow(1, [loss])
    if not train:
        return popart.InferenceSession(model, flow, support.device(), patterns=patterns)
    optimizer = popart.ConstSGD(0.1)
    return popart.TrainingSession(model, flow, loss, optimizer, support.device(), patterns=patterns)


def test_a_missing_pattern_matters_only_for_a_gradient_that_is_needed():
    none = popart.Patterns([]).enableRuntimeAsserts(False)
    session(lambda b, x, w: b.aiOnnx.sub([w, b.aiOnnx.exp([x])]), none)
    session(lambda b, x, w: b.aiOnnx.sub([x, w]), none, train=False)
    session(lambda b, x, w: b.aiOnnx.sub([x, w]))
    with pytest.raises(popart.popart_exception, match=r"Sub node .* pattern SubtractArg1GradOp$"):
        session(lambda b, x, w: b.aiOnnx.sub([x, w]), none)


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("direction", "bidirectional", "one direction's weights"),
        ("activations", [], "only supports 1 activation"),
        ("activation_alpha", [0.5], "activation_alpha is not supported by the activations"),
    ],
)
def test_recurrent_settings_that_do_not_fit(attribute, value, message):
    def build(builder, x, w):
        (y,) = builder.aiOnnx.rnn([x, w, w], 1)
        builder.addNodeAttribute(attribute, value, {y})
        return y

    with pytest.raises(popart.popart_exception, match=message):
        session(build)


def test_an_engine_option_without_a_group():
    with pytest.raises(popart.poplar_exception, match="Unrecognised option 'autoReport'"):
        support.inference(support.network(), support.options(engineOptions={"autoReport": "true"}))


def test_a_serialisation_factor_that_does_not_divide():
    with pytest.raises(popart.popart_exception, match="factor 4 for output channels dim 6"):
        support.inference(support.network(serialize=4))
