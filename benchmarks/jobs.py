"""Two real training jobs, run by their examples or by a plain PyTorch loop on the same batches."""

import contextlib
import io
import re
import runpy
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

_EXAMPLES = Path(__file__).parents[1] / "examples"


@dataclass(frozen=True)
class Curve:
    steps: list[int]
    losses: list[float]
    seconds: list[float]
    """Since the model and the data were loaded, so tracing and building kernels count."""
    accuracy: float | None = None


class Jobs:
    def smollm2(self, flags: Sequence[str], eager: bool, steps: int) -> Curve:
        main = runpy.run_path(str(_EXAMPLES / "huggingface" / "finetune_smollm2.py"))["main"]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            main([*flags, f"--steps={steps}", *["--eager"] * eager])
        lines = re.findall(r"step (\d+): loss (\S+) at (\S+) s", printed.getvalue())
        numbers, losses, seconds = zip(*lines, strict=True)
        return Curve([*map(int, numbers)], [*map(float, losses)], [*map(float, seconds)])

    def cifar10(self, flags: Sequence[str], eager: bool, steps: int) -> Curve:
        """The application's ``Trainer``, or its model, batches and schedule in a plain loop."""
        sys.path.append(str(_EXAMPLES / "cnn"))
        from classifier import arguments, errors, log, training, validation

        with errors.reported(), contextlib.redirect_stdout(sys.stderr):
            args, _ = arguments.for_training(flags)
            records = log.Log(None)
            trainer = training.Trainer(args, records, None)
            # The schedule spans the run, which is whole epochs or else a part of one.
            whole = trainer.batches.steps_per_epoch
            args.epoch, trainer.batches.steps_per_epoch = max(steps // whole, 1), min(steps, whole)
            validator = validation.Validator(args, trainer.classes, records)
            losses, seconds, weights = (_plain_loop if eager else _application)(args, trainer)
            accuracy = validator.measure(weights, args.epoch)
        return Curve(list(range(1, len(losses) + 1)), losses, seconds, accuracy)


_Trained = tuple[list[float], list[float], dict[str, torch.Tensor]]


class _Watched:
    """Stands in for a training model, and notes the loss and the time of each call."""

    def __init__(self, model: object, micro_batches: int) -> None:
        self._model, self._micro_batches, self._start = model, micro_batches, time.perf_counter()
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def __call__(self, *batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        losses, hits = self._model(*batch)
        self.losses.append(losses.sum().item() / self._micro_batches)
        self.seconds.append(time.perf_counter() - self._start)
        return losses, hits


def _application(args: Namespace, trainer: object) -> _Trained:
    trainer.model = watched = _Watched(trainer.model, args.gradient_accumulation)
    for _ in trainer.epochs():
        pass
    return watched.losses, watched.seconds, trainer.weights()


def _plain_loop(args: Namespace, trainer: object) -> _Trained:
    from classifier import models, optimizers

    torch.manual_seed(args.seed)
    network = models.create(args, len(trainer.classes)).to(memory_format=torch.channels_last)
    model, batches = models.Classifier(network, args, args.label_smoothing), trainer.batches
    start, losses, seconds = time.perf_counter(), [], []
    groups = optimizers.parameter_groups(args, network)
    optimizer = torch.optim.SGD(groups, args.lr, args.momentum, fused=True)
    for step in range(len(batches)):
        images, labels = batches[step]
        for group in optimizer.param_groups:
            group["lr"] = optimizers.learning_rate(args, step, batches.steps_per_epoch)
        loss, _ = model(images.contiguous(memory_format=torch.channels_last), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, seconds, network.state_dict()
