"""Each optimiser against its formula in NumPy, on gradients from eager PyTorch."""

from collections import defaultdict

import numpy as np
import pytest

import popart
from popart import AdamMode, AdaptiveMode, ClipNormSettings, WeightDecayMode
from tests.test_popart import support
from tests.test_popart.support import assert_close, data, network, options, read, step, training

SEPARATE = {"accumulatorAndMomentum": popart.SGDAccumulatorAndMomentum.Separate}
L2 = {"weight_decay_mode": WeightDecayMode.L2Regularization}
SCALE = 8.0


def sgd(w, g, state, t, h, form):
    g = g + h["weightDecay"] * w
    momentum = h.get("momentum", 0)
    state["v"] = momentum * state["v"] + (1 - h.get("dampening", 0)) * g
    return w - h["learningRate"] * (g + momentum * state["v"] if h.get("nesterov") else state["v"])


def decay(w, h, form):
    """The terms that join the gradient, and the step."""
    term = h["weightDecay"] * w
    return (term, 0) if "weight_decay_mode" in form else (0, term)


def adam(w, g, state, t, h, form):
    mode, (early, late) = form.get("mode", AdamMode.Adam), decay(w, h, form)
    g, b1, b2 = g + early, h["beta1"], h["beta2"]
    corrected = mode not in (AdamMode.AdamNoBias, AdamMode.LambNoBias)
    state["m"] = b1 * state["m"] + (1 - b1) * g
    if mode is AdamMode.AdaMax:
        size = state["v"] = np.maximum(b2 * state["v"], abs(g))
    else:
        state["v"] = b2 * state["v"] + (1 - b2) * g**2
        size = np.sqrt(state["v"] / (1 - corrected * b2**t))
    x = state["m"] / (1 - corrected * b1**t) / (size + h["eps"]) + late
    if mode in (AdamMode.Lamb, AdamMode.LambNoBias) and h["maxWeightNorm"]:
        x = x * min(np.linalg.norm(w), h["maxWeightNorm"]) / np.linalg.norm(x)
    return w - h["learningRate"] * x


def adaptive(w, g, state, t, h, form):
    mode, (early, late) = form.get("mode", AdaptiveMode.RMSProp), decay(w, h, form)
    g, alpha, eps, rate = g + early, h["alpha"], h["eps"], h["learningRate"]
    tensorflow = form.get("rmsprop_tf_variant", False)
    square = state.get("s", float(tensorflow))
    keep, take = (1, 1) if mode is AdaptiveMode.AdaGrad else (alpha, 1 - alpha)
    square = state["s"] = keep * square + take * g**2
    if mode is AdaptiveMode.CenteredRMSProp:
        state["a"] = alpha * state["a"] + (1 - alpha) * g
        square = square - state["a"] ** 2
    if mode is AdaptiveMode.AdaDelta:
        x = g * np.sqrt(state["a"] + eps) / np.sqrt(square + eps)
        state["a"] = alpha * state["a"] + (1 - alpha) * x**2
    else:
        x = rate * g / np.sqrt(square + eps) if tensorflow else g / (np.sqrt(square) + eps)
    state["v"] = h.get("momentum", 0) * state["v"] + x
    if tensorflow:
        return w - state["v"] - (1 if "momentum" in h else rate) * late
    return w - rate * (state["v"] + late)


FORMULAS = {popart.SGD: sgd, popart.Adam: adam, popart.Adaptive: adaptive}
BASE = {"learningRate": 0.05, "weightDecay": 0.1}
MOMENTUM = BASE | {"momentum": 0.8, "dampening": 0.2, "velocityScaling": 4.0}
NESTEROV = BASE | {"momentum": 0.8, "velocityScaling": 4.0, "nesterov": 1.0}
ADAM = BASE | {"beta1": 0.7, "beta2": 0.9, "eps": 1e-3, "maxWeightNorm": 2.5}
ADAPTIVE = BASE | {"alpha": 0.8, "eps": 1e-3}
TENSORFLOW = {"rmsprop_tf_variant": True}
CASES = {
    "SGD": (popart.SGD, BASE | {"dampening": 0.3}, {}),
    "SGD combined": (popart.SGD, MOMENTUM, {}),
    "SGD separate": (popart.SGD, MOMENTUM, SEPARATE),
    "Nesterov combined": (popart.SGD, NESTEROV, {}),
    "Nesterov separate": (popart.SGD, NESTEROV, SEPARATE),
    **{mode.name: (popart.Adam, ADAM, {"mode": mode}) for mode in AdamMode},
    "Adam L2": (popart.Adam, ADAM, L2),
    "Adam scaled": (popart.Adam, ADAM, L2 | {"scaled_optimizer_state": True}),
    "Lamb uncapped": (popart.Adam, ADAM | {"maxWeightNorm": 0.0}, {"mode": AdamMode.Lamb}),
    **{mode.name: (popart.Adaptive, ADAPTIVE, {"mode": mode}) for mode in AdaptiveMode},
    "RMSProp L2": (popart.Adaptive, ADAPTIVE | {"momentum": 0.5}, L2),
    "TensorFlow": (popart.Adaptive, ADAPTIVE | {"momentum": 0.5}, TENSORFLOW),
    "TensorFlow without momentum": (popart.Adaptive, ADAPTIVE, TENSORFLOW),
    "TensorFlow centred": (
        popart.Adaptive,
        ADAPTIVE,
        TENSORFLOW | L2 | {"mode": AdaptiveMode.CenteredRMSProp},
    ),
}


def make(kind, hyper, form, specific=None, scale=SCALE):
    def key(name):
        return name if name == "nesterov" else f"default{name[0].upper()}{name[1:]}"

    values = {key(name): (x, name == "nesterov") for name, x in hyper.items()}
    optimizer = kind(values | {"lossScaling": (scale, False)}, **form)
    if specific:
        optimizer.insertSpecific("w1", {name: (x, False) for name, x in specific.items()})
    return optimizer


@pytest.mark.parametrize("case", CASES)
def test_formula(case):
    """With accumulation, a loss scale, one weight's own values, and a new rate half-way."""
    kind, hyper, form = CASES[case]
    net, own = network(), {"learningRate": 0.02, "weightDecay": 0.3}
    session = training(net, make(kind, hyper, form, own), options(2), batches=2)
    weights, t = dict(net.weights), 0
    states = {name: defaultdict(float) for name in weights}
    for batches in data(2, 2, 2):
        step(session, batches)
        for batch in batches:
            gradients, t = support.summed_gradients(weights, batch), t + 1
            for name, w in weights.items():
                h = hyper | own if name == "w1" else hyper
                weights[name] = FORMULAS[kind](w, gradients[name], states[name], t, h, form)
        assert_close(read(session), weights)
        hyper = hyper | {"learningRate": 0.01}
        session.updateOptimizerFromHost(make(kind, hyper, form, own))


def test_const_sgd():
    net, x = network(), data()
    session = training(net, popart.ConstSGD(0.2, 0.1, SCALE))
    step(session, x)
    gradients = support.summed_gradients(net.weights, x)
    expected = {n: w - 0.2 * (gradients[n] + 0.1 * w) for n, w in net.weights.items()}
    assert_close(read(session), expected)


@pytest.mark.parametrize(
    ("case", "scale"), [("SGD", SCALE), ("SGD separate", 4 * 0.8), ("Adam", 1.0)]
)
def test_clipping_limits_what_the_sdk_limits(case, scale):
    """The scaled gradient, the scaled velocity, or the true gradient."""
    kind, hyper, form = CASES[case]
    net, x, hyper = network(), data(), hyper | {"weightDecay": 0.0}
    clips = [ClipNormSettings.clipWeights(["w0", "w1"], 0.01)]
    session = training(net, make(kind, hyper, form | {"clip_norm_settings": clips}))
    step(session, x)
    gradients = support.summed_gradients(net.weights, x)
    factor = 0.01 / (scale * np.linalg.norm([gradients["w0"], gradients["w1"]]))
    assert factor < 0.5
    expected = {
        n: FORMULAS[kind](
            w, gradients[n] * (1 if n == "w2" else factor), defaultdict(float), 1, hyper, form
        )
        for n, w in net.weights.items()
    }
    assert_close(read(session), expected, 2e-6)


@pytest.mark.parametrize("scaled", [False, True])
def test_adam_state_has_the_sdks_names_types_and_scale(scaled):
    net, x = network(), data()
    form = {"accl1_type": popart.DataType.FLOAT16, "scaled_optimizer_state": scaled}
    session = training(net, make(popart.Adam, ADAM, form))
    step(session, x)
    state = read(session, ["Accl1___w0", "Accl2___w0", "Step___w0"])
    g = support.summed_gradients(net.weights, x)["w0"] * (SCALE if scaled else 1)
    assert [x.dtype for x in state.values()] == [np.float16, np.float32, np.float32]
    assert_close(state, {"Accl1___w0": 0.3 * g, "Accl2___w0": 0.1 * g**2, "Step___w0": 1}, 1e-3)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (popart.Adam({}), "optimizer of type SGD with new optimizer of type Adam"),
        (popart.ConstSGD(0.2), "constant but do not match"),
        (popart.SGD({"defaultLearningRate": (0.1, False)}), "constant value with a non constant"),
        (popart.ConstSGD(0.1, 0, 1, [ClipNormSettings.clipAllWeights(1)]), "Clip norm settings"),
    ],
)
def test_a_refused_replacement_leaves_the_optimiser_as_it_was(new, message):
    net, x = network(), data(1)
    session = training(net)
    with pytest.raises(popart.popart_exception, match=message):
        session.updateOptimizerFromHost(new)
    step(session, x)
    assert_close(read(session), support.descend(net.weights, x))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"learningRate": (0.1, True)}, "Invalid SGD key, learningRate"),
        ({"defaultLearningRate": 0.1}, "must be a tuple"),
        ({"defaultLearningRate": (-0.1, True)}, "Negative learning rate"),
        ({"defaultLearningRate": (float("nan"), True)}, "must be finite"),
        ({"defaultLearningRate": (float("inf"), True)}, "must be finite"),
        ({"lossScaling": (0, True)}, "cannot be 0"),
    ],
)
def test_bad_values(values, message):
    with pytest.raises(popart.popart_exception, match=message):
        popart.SGD(values)
