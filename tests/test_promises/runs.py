"""Short runs that store their state halfway. Each returns its final weights.

With ``resume``, a run skips its first half, and takes the state from the files in ``folder``.
The saved executable names ``Model`` by this module, so both must keep their names.
"""

import json
import shlex
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torchvision
from PIL import Image

import popart
import poptorch
from tests.test_popart.support import BATCH, WIDTH, network

OPTIMIZERS = {
    "AdamW": lambda weights: poptorch.optim.AdamW(weights, 0.1, loss_scaling=4.0),
    "LAMB": lambda weights: poptorch.optim.LAMB(weights, 0.1),
    "RMSprop": lambda weights: poptorch.optim.RMSprop(weights, 0.01, momentum=0.5, centered=True),
    "SGD": lambda weights: poptorch.optim.SGD(weights, 0.1, 0.9, use_combined_accum=True),
}


def _numbers(*shape, phase=0):
    """The same with every version of every library."""
    return torch.arange(np.prod(shape)).add(phase).mul(1.7).sin().view(shape)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(3, 4)
        self.second = poptorch.BeginBlock(torch.nn.Linear(4, 2), "second", ipu_id=1)
        for phase, weight in enumerate(self.parameters()):
            weight.data = _numbers(*weight.shape, phase=phase)

    def forward(self, x, target):
        hidden = torch.nn.functional.dropout(self.first(x).tanh(), 0.25)
        return torch.nn.functional.mse_loss(self.second(hidden), target)


def _trainer(optimizer):
    model, options = Model(), poptorch.Options().replicationFactor(2).randomSeed(5)
    options.setExecutionStrategy(poptorch.ShardedExecution(poptorch.AutoStage.AutoIncrement))
    options.Training.gradientAccumulation(2)
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    return poptorch.trainingModel(model, options, optimizer), optimizer


def _batch(step):
    return _numbers(8, 3, phase=step), _numbers(8, 2, phase=-step)


def _train(trainer, steps):
    for step in steps:
        trainer(*_batch(step))
    return {name: weight.clone() for name, weight in trainer.state_dict().items()}


def saved_executable(folder, resume):
    if resume:
        trainer = poptorch.load(folder / "trainer.poptorch")
    else:
        trainer, _ = _trainer("AdamW")
        _train(trainer, [0, 1])
        trainer.save(folder / "trainer.poptorch")
    return _train(trainer, [2, 3])


def _optimizer_state(name):
    def run(folder, resume):
        (trainer, optimizer), path = _trainer(name), folder / f"{name}.pt"
        if resume:
            trainer.compile(*_batch(0))
            saved = torch.load(path, weights_only=True)
            trainer.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            trainer.rng_state = saved["rng_state"]
        else:
            state = {"model": _train(trainer, [0, 1]), "optimizer": optimizer.state_dict()}
            torch.save(state | {"rng_state": trainer.rng_state}, path)
        return _train(trainer, [2, 3])

    return run


def _onnx(name, write, reads_executable):
    def run(folder, resume):
        net, path = network(), str(folder / name)
        session = popart.TrainingSession(
            path if resume and not reads_executable else net.proto,
            popart.DataFlow(1, [net.loss]),
            net.loss,
            popart.Adam({"defaultLearningRate": (0.1, False)}),
            popart.DeviceManager().acquireAvailableDevice(1),
        )
        if resume and reads_executable:
            session.loadExecutable(path)
        session.prepareDevice()
        session.weightsFromHost()
        for step in range(2 if resume else 0, 4):
            x = _numbers(BATCH, WIDTH, phase=step).numpy()
            session.run(popart.PyStepIO({"x": x}, session.initAnchorArrays()))
            session.weightsToHost()
            if step == 1:
                getattr(session, write)(path)
        weights = {name: np.empty_like(weight) for name, weight in net.weights.items()}
        session.readWeights(popart.PyWeightsIO(weights))
        return {name: torch.from_numpy(weight) for name, weight in weights.items()}

    return run


def _small_network(name, num_classes, **_):
    nn = torch.nn
    layers = [nn.Conv2d(3, 2, 8, 8), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(32, num_classes))


def cnn_checkpoint(folder, resume):
    application = str(Path(__file__).parents[2] / "examples/cnn")
    with (
        tempfile.TemporaryDirectory() as data,
        mock.patch.dict("os.environ", TREMULA_DATA=data),
        mock.patch.object(sys, "path", [application, *sys.path]),
        mock.patch.object(torchvision.models, "get_model", _small_network),
    ):
        from classifier import arguments, log, training

        for index in range(12):
            path = Path(data, "cifar10/train", str(index % 3), f"{index}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = (np.arange(32 * 32 * 3) * (index + 3) % 251).astype(np.uint8)
            Image.fromarray(pixels.reshape(32, 32, 3)).save(path)
        flags = (
            "--seed 1 --micro-batch-size 2 --gradient-accumulation 3 --epoch 2 --precision 32.32 "
            "--norm-type batch --momentum 0.9 --disable-image-cache"
        )
        if resume:
            flags = shlex.join(["--checkpoint-input-path", str(folder / "resnet18_cifar10_1.pt")])
        args, resumed = arguments.for_training(shlex.split(flags))
        trainer = training.Trainer(args, log.Log(None), resumed)
        for epoch in trainer.epochs():
            if epoch == 1:
                args.checkpoint_output_dir = "."  # The file keeps it, so it must be relative.
                trainer.save(epoch)
        return dict(trainer.weights())


def trace(folder):
    trainer, _ = _trainer("AdamW")
    _train(trainer, [0])
    page = trainer.report(folder, calls=1)
    _train(trainer, [1])
    return json.loads(page.with_name("trace.json").read_text())


RUNS = {
    "saved executable": saved_executable,
    **{f"state of {name}": _optimizer_state(name) for name in OPTIMIZERS},
    "ONNX checkpoint": _onnx("checkpoint.onnx", "modelToHost", reads_executable=False),
    "ONNX executable": _onnx("executable.onnx", "saveExecutable", reads_executable=True),
    "CNN checkpoint": cnn_checkpoint,
}
