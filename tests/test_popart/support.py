"""A small network for sessions to run, and the same network in eager PyTorch."""

from types import SimpleNamespace

import numpy as np
import torch

import popart

WIDTH, BATCH = 6, 3
WEIGHTS = ("w0", "w1", "w2")


def network(annotate=False, dropout=0.0, serialize=0, dtype=np.float32, seed=0):
    """Three layers of tanh(x @ w), each a stage if annotated. The loss is the mean square."""
    random = np.random.default_rng(seed)
    values = {name: (random.normal(size=(WIDTH, WIDTH)) / 2).astype(dtype) for name in WEIGHTS}
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo(dtype, [BATCH, WIDTH]), "x")
    for layer, (name, value) in enumerate(values.items()):
        with builder.virtualGraph(layer if annotate else 0), builder.executionPhase(layer):
            x = builder.aiOnnx.matmul([x, builder.addInitializedInputTensor(value, name)])
            if serialize:
                builder.setSerializeMatMul({x}, "output_channels", serialize, True)
            x = builder.aiOnnx.tanh([x])
            if dropout:
                (x,) = builder.aiOnnx.dropout([x], 1, dropout)
            if name == WEIGHTS[-1]:
                loss = builder.aiGraphcore.identityloss([builder.aiOnnx.mul([x, x])])
    builder.addOutputTensor(x)
    return SimpleNamespace(
        builder=builder, proto=builder.getModelProto(), output=x, loss=loss, weights=values
    )


def reference(weights, x):
    """The output, the loss and the weights' gradients, in double precision."""
    leaves = {
        n: torch.tensor(w, dtype=torch.float64, requires_grad=True) for n, w in weights.items()
    }
    y = torch.tensor(x, dtype=torch.float64)
    for name in WEIGHTS:
        y = torch.tanh(y @ leaves[name])
    loss = y.square().mean()
    loss.backward()
    return y.detach().numpy(), loss.item(), {n: w.grad.numpy() for n, w in leaves.items()}


def summed_gradients(weights, batch):
    each = [reference(weights, x)[2] for x in batch.reshape(-1, BATCH, WIDTH)]
    return {name: sum(gradients[name] for gradients in each) for name in weights}


def descend(weights, batches, rate=0.1):
    """Plain SGD on each batch's summed gradients."""
    for batch in batches:
        gradients = summed_gradients(weights, batch)
        weights = {name: w - rate * gradients[name] for name, w in weights.items()}
    return weights


def data(*axes, seed=1, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=(*axes, BATCH, WIDTH)).astype(dtype)


def options(accumulation=1, replicas=1, **others):
    return popart.SessionOptions(
        enableGradientAccumulation=accumulation > 1,
        accumulationFactor=accumulation,
        enableReplicatedGraphs=replicas > 1,
        replicatedGraphCount=replicas,
        **others,
    )


def device(ipus=1):
    return popart.DeviceManager().createIpuModelDevice({"numIPUs": ipus})


def _ready(session):
    session.prepareDevice()
    session.weightsFromHost()
    return session


def training(net, optimizer=None, opts=None, anchors=(), batches=1, ipus=1, model=None, on=None):
    flow, optimizer = popart.DataFlow(batches, anchors), optimizer or popart.ConstSGD(0.1)
    return _ready(
        popart.TrainingSession(
            model or net.proto, flow, net.loss, optimizer, on or device(ipus), userOptions=opts
        )
    )


def inference(net, opts=None, anchors=None, batches=1, ipus=1, model=None, on=None):
    flow = popart.DataFlow(batches, anchors or [net.output])
    return _ready(
        popart.InferenceSession(model or net.proto, flow, on or device(ipus), userOptions=opts)
    )


def step(session, x):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({"x": x}, anchors))
    return anchors


def read(session, names=WEIGHTS):
    infos = {name: session.getInfo(name) for name in names}
    arrays = {name: np.empty(i.shape(), i.data_type_lcase()) for name, i in infos.items()}
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(arrays))
    return arrays


def assert_close(actual, expected, tolerance=2e-5):
    if not isinstance(expected, dict):
        actual, expected = {"": actual}, {"": expected}
    assert actual.keys() == expected.keys()
    for name, x in expected.items():
        assert np.shape(actual[name]) == np.shape(x)
        np.testing.assert_allclose(actual[name], x, tolerance, tolerance, False, name)
