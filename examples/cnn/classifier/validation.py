"""Validation, in which each image counts exactly once."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

import poptorch
from classifier import checkpoints, data, distributed, models, options
from classifier.log import Log, Progress, logger


def run(given: dict[str, Any]) -> None:
    """Validate checkpoints, each with its own settings, overridden by the ``given`` flags."""
    log = Log(given.get("log_dir"))
    source = Path(given["checkpoint_input_path"])
    files = distributed.from_primary(lambda: [str(file) for file in checkpoints.find(source)])
    validator = None
    for file in files:
        checkpoint = _read(Path(file))
        args = Namespace(**{**checkpoint["args"], **given})
        if "data_dir" in given and "imagenet_data_path" not in given:
            args.imagenet_data_path = None
        if validator is None or (validator.args, validator.classes) != (
            args,
            checkpoint["classes"],
        ):
            validator = Validator(args, checkpoint["classes"], log)
        validator.measure(checkpoint["model_state_dict"], checkpoint["epoch"])


class Validator:
    """Instances take turns at whole batches. The last is padded, with labels that never match."""

    def __init__(self, args: Namespace, classes: list[str], log: Log) -> None:
        self.args, self.classes, self._log = args, classes, log
        settings = options.for_validation(args)
        batches = data.validation_batches(args, models.image_size(args), settings, classes)
        steps = range(distributed.instance(), len(batches), distributed.instances())
        self._loader = data.loader(args, settings, batches, steps)
        self._network = models.create(args, len(classes))
        classifier = models.Classifier(self._network, args).eval()
        self._model = poptorch.inferenceModel(classifier, settings)

    def measure(self, weights: dict[str, torch.Tensor], epoch: int) -> float:
        """The accuracy in per cent. Every instance must call it, with the same weights."""
        self._network.load_state_dict(weights)
        if self._model.isCompiled():
            self._model.attachToDevice()
            self._model.copyWeightsToDevice()
        correct = seen = 0.0
        with Progress(len(self._loader), "Validating") as progress:
            for images, labels in self._loader:
                correct += (self._model(images).argmax(dim=1) == labels).sum().item()
                seen += (labels != data.PADDING).sum().item()
                progress.advance(f"Accuracy:{correct / seen:.2%}")
        if self._model.isCompiled():
            self._model.detachFromDevice()

        correct, seen = distributed.total(correct, seen)
        accuracy = 100 * correct / seen
        logger.info("Accuracy on test set: %.2f%% (%d of %d images)", accuracy, correct, seen)
        self._log.record("validation", {"validation_epoch": epoch, "validation_accuracy": accuracy})
        return accuracy

    def measure_file(self, file: Path) -> float:
        checkpoint = _read(file)
        return self.measure(checkpoint["model_state_dict"], checkpoint["epoch"])


def _read(file: Path) -> checkpoints.Checkpoint:
    logger.info("Validating %s", file)
    return distributed.from_primary(
        lambda: {**checkpoints.load(file), "optimizer_state_dict": None}
    )
