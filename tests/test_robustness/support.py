"""Small models in both front ends, and a child process in which things may go wrong."""

import multiprocessing
import sys

import numpy as np
import torch
from torch import nn

import popart
import poptorch


class Network(nn.Module):
    def __init__(self, dropout=0.0, width=16):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(6, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 4)
        )

    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.layers(x), labels)


class Counting(nn.Module):
    """With SGD at a rate of 1, every weight falls by one in every update."""

    def __init__(self, weights):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(3) for _ in range(weights))

    def forward(self, x):
        return poptorch.identity_loss(sum(self.weights) * x, "sum")


def data(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 6, generator=generator), torch.randint(4, [rows], generator=generator)


def trainer_of(model, options=None, optimizer="AdamW", **settings):
    optimizer = getattr(poptorch.optim, optimizer)(model.parameters(), lr=0.01, **settings)
    return poptorch.trainingModel(model, options, optimizer), optimizer


def onnx_model(dropout=0.0, external=None):
    """Two layers. With ``external``, the first one's weight is kept in that file."""
    builder, random = popart.Builder(), np.random.default_rng(0)
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [2, 6]), "x")
    for name, shape in (("first", (6, 64)), ("second", (64, 4))):
        weight = builder.addInitializedInputTensor(random.normal(size=shape).astype("f"), name)
        x = builder.aiOnnx.tanh([builder.aiOnnx.matmul([x, weight])])
        if dropout:
            (x,) = builder.aiOnnx.dropout([x], 1, dropout)
    loss = builder.aiGraphcore.l1loss([x], 1.0, popart.ReductionType.Mean)
    builder.addOutputTensor(loss)
    if external:
        builder.saveInitializersExternally(["first"], str(external))
    return builder.getModelProto(), loss


class Session:
    """Trains on four micro-batches in each update."""

    def __init__(self, model, loss, replicas=1):
        options = popart.SessionOptions()
        options.enableReplicatedGraphs, options.replicatedGraphCount = replicas > 1, replicas
        options.enableGradientAccumulation, options.accumulationFactor = True, 4 // replicas
        options.enableLoadAndOffloadRNGState = True
        optimizer = popart.Adam({"defaultLearningRate": (0.01, True)})
        device = popart.DeviceManager().acquireAvailableDevice(replicas)
        self.popart = popart.TrainingSession(
            model, popart.DataFlow(1, [loss]), loss, optimizer, device, userOptions=options
        )
        self.popart.prepareDevice()
        self.popart.weightsFromHost()
        self._anchors = self.popart.initAnchorArrays()
        self._shape = (*self._anchors[loss].shape, 2, 6)

    def train(self, steps):
        for step in steps:
            x = data(8, step)[0].numpy().reshape(self._shape)
            self.popart.run(popart.PyStepIO({"x": x}, self._anchors))
        return self

    def weights(self):
        arrays = {"first": np.empty((6, 64), "f"), "second": np.empty((64, 4), "f")}
        self.popart.weightsToHost()
        self.popart.readWeights(popart.PyWeightsIO(arrays))
        return arrays


def fork(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    return child


def status(child):
    child.join(120)
    code = child.exitcode
    child.kill()
    return code


def at_event(number, wanted, action):
    """Act at the ``number``-th call or return that is ``wanted``. Returns a list of those seen."""
    seen = []

    def profile(frame, event, function):
        if wanted(frame, event, function):
            seen.append(event)
            if len(seen) == number:
                sys.setprofile(None)
                action()

    sys.setprofile(profile)
    return seen
