"""The training run."""

import itertools
import math
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import torch

import poptorch
from classifier import checkpoints, data, distributed, models, optimizers, options
from classifier.errors import UsageError
from classifier.log import Log, Progress, logger
from classifier.validation import Validator


def run(args: Namespace, resumed: checkpoints.Checkpoint | None) -> None:
    log = Log(args.log_dir or args.checkpoint_output_dir)
    if args.checkpoint_output_dir:
        distributed.from_primary(lambda: _prepare(Path(args.checkpoint_output_dir)))
    trainer = Trainer(args, log, resumed)
    if args.compile_only:
        trainer.model.compile(*trainer.batches[0])
        logger.info("%s", trainer.model.summary())
        logger.info("Graph compilation complete, --compile-only was set, exiting.")
        return
    # Made now, so that missing validation data is not found out after hours of training.
    validator = None if args.validation_mode == "none" else Validator(args, trainer.classes, log)

    started = time.perf_counter()
    for epoch in trainer.epochs():
        last = epoch == args.epoch
        if args.checkpoint_output_dir and (last or epoch % args.checkpoint_save_freq == 0):
            trainer.save(epoch)
        due = last or epoch % args.validation_frequency == 0
        if validator and args.validation_mode == "during" and due:
            weights = trainer.weights()
            trainer.model.detachFromDevice()
            logger.info("Validation Accuracy: %.2f%%", validator.measure(weights, epoch))
            trainer.model.attachToDevice()
    logger.info("Finished training. It took %.1f s.", time.perf_counter() - started)
    weights = trainer.weights()
    trainer.model.destroy()

    averaged = None
    if args.weight_avg_strategy != "none":
        averaged = distributed.from_primary(lambda: _save_average(args))
    if validator and args.validation_mode == "after":
        files = distributed.from_primary(lambda: _files_to_validate(args))
        for file in files:
            validator.measure_file(Path(file))
        if str(Path(args.checkpoint_output_dir, checkpoints.name(args, args.epoch))) not in files:
            validator.measure(weights, args.epoch)
    if validator and averaged:
        validator.measure_file(Path(averaged))


class Trainer:
    def __init__(self, args: Namespace, log: Log, resumed: checkpoints.Checkpoint | None) -> None:
        self.args, self._log = args, log
        self._options = options.for_training(args)
        self._epochs_done = resumed["epoch"] if resumed else 0
        if self._epochs_done >= args.epoch:
            raise UsageError(
                f"The checkpoint has finished epoch {self._epochs_done}. "
                "Pass a higher --epoch to train further."
            )
        size = models.image_size(args)
        self.batches = data.training_batches(args, size, self._options)
        self.classes = self.batches.classes
        self._results = {"loss": math.nan, "train_accuracy": math.nan}

        torch.manual_seed(args.seed)
        self._network = models.create(args, len(self.classes))
        models.add_recomputation_checkpoints(self._network, args.recompute_checkpoints)
        self._optimizer = optimizers.create(args, self._network)
        if resumed:
            self._load(resumed)
        else:
            self._network.load_state_dict(distributed.from_primary(self._network.state_dict))
        classifier = models.Classifier(self._network, args, args.label_smoothing)
        self.model = poptorch.trainingModel(classifier, self._options, self._optimizer)
        if resumed:
            self.model.compile(*self.batches[0])  # The random state can only be set afterwards.
            self.model.rng_state = resumed["rng_state"]

        replicas = self._options.replication_factor * distributed.instances()
        logger.info("Model: %s on %dx%d images, seed %d", args.model, size, size, args.seed)
        logger.info("Total replicas: %d", replicas)
        logger.info(
            "Global batch size: %d", replicas * args.micro_batch_size * args.gradient_accumulation
        )
        logger.info("Number of IPUs required: %d", replicas * options.stages(args))

    def epochs(self) -> Iterator[int]:
        """Train, and yield the number of each epoch as it ends."""
        steps = self.batches.steps_per_epoch
        remaining = range(self._epochs_done * steps, self.args.epoch * steps)
        # One pass over all the epochs, so that loading runs ahead across their boundaries.
        batches = iter(data.loader(self.args, self._options, self.batches, remaining))
        summary = None
        for epoch in range(self._epochs_done + 1, self.args.epoch + 1):
            logger.info("Epoch %d/%d", epoch, self.args.epoch)
            self._train_epoch(epoch, itertools.islice(batches, steps))
            if summary != (summary := str(self.model.summary())):
                logger.info("%s", summary)
            yield epoch

    def weights(self) -> dict[str, torch.Tensor]:
        """The first instance's weights and BatchNorm statistics. Every instance must call it."""
        self.model.copyWeightsToHost()
        weights = self._network.state_dict()
        return distributed.from_primary(lambda: weights)

    def save(self, epoch: int) -> None:
        """Every instance must call it, because gathering sharded state is a collective."""
        self.model.copyWeightsToHost()
        checkpoint = {
            "epoch": epoch,
            "args": vars(self.args),
            "classes": self.classes,
            "model_state_dict": self._network.state_dict(),
            "optimizer_state_dict": self._optimizer.state_dict(),
            "rng_state": self.model.rng_state,
            "execution": {"summary": str(self.model.summary()), "threads": torch.get_num_threads()},
            **self._results,
        }
        path = Path(self.args.checkpoint_output_dir, checkpoints.name(self.args, epoch))
        distributed.from_primary(lambda: checkpoints.save(path, checkpoint))
        logger.info("Checkpoint saved to: %s", path)

    def _load(self, checkpoint: checkpoints.Checkpoint) -> None:
        if checkpoint["classes"] != self.classes:
            raise UsageError("The data's classes are not those that the checkpoint was trained on.")
        logger.info("Resuming after epoch %d", checkpoint["epoch"])
        self._network.load_state_dict(checkpoint["model_state_dict"])
        # The flags decide the hyper-parameters, so that a resumed run can change them.
        self._optimizer.set_state_dict(checkpoint["optimizer_state_dict"])

    def _train_epoch(self, epoch: int, batches: Iterator[data.Batch]) -> None:
        args, steps = self.args, self.batches.steps_per_epoch
        logs = min(args.logs_per_epoch, steps)
        logged_steps = {steps * (index + 1) // logs for index in range(logs)}
        loss_sum = correct = seen = 0.0
        started = time.perf_counter()
        with Progress(steps, f"Epoch {epoch}") as progress:
            for done, (images, labels) in enumerate(batches, start=1):
                step = (epoch - 1) * steps + done - 1
                rate = optimizers.learning_rate(args, step, steps)
                self._set_schedule(rate, optimizers.loss_scale(args, epoch))
                losses, hits = self.model(images, labels)
                loss_sum += losses.sum().item() * args.micro_batch_size
                correct += hits.sum().item()
                seen += len(labels)
                progress.advance(f"Loss:{loss_sum / seen:.4f} | Accuracy:{correct / seen:.2%}")
                if done in logged_steps:
                    all_loss, all_correct, all_seen = distributed.total(loss_sum, correct, seen)
                    loss, accuracy = all_loss / all_seen, 100 * all_correct / all_seen
                    throughput = all_seen / (time.perf_counter() - started)
                    row = {
                        "epoch": (step + 1) / steps,
                        "iteration": step + 1,
                        "loss_avg": loss,
                        "train_accuracy_avg": accuracy,
                        "learning_rate": rate,
                        "train_img_per_sec": throughput,
                    }
                    self._log.record("training", row)
        self._results = {"loss": loss, "train_accuracy": accuracy}
        logger.info("loss: %.4f,", loss)
        logger.info("accuracy: %.2f %%", accuracy)
        logger.info("throughput: %.1f samples/sec", throughput)
        if not math.isfinite(loss) and not args.auto_loss_scaling:
            logger.warning("The loss has diverged. Try a lower --lr or --loss-scaling.")

    def _set_schedule(self, rate: float, scale: float) -> None:
        optimizer = self._optimizer
        if self.args.auto_loss_scaling:
            scale = optimizer.loss_scaling
        if (rate, scale) != (optimizer.param_groups[0]["lr"], optimizer.loss_scaling):
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.loss_scaling = scale
            self.model.setOptimizer(optimizer)


def _prepare(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make {folder}: {error.strerror}.") from None


def _files_to_validate(args: Namespace) -> list[str]:
    if not args.checkpoint_input_dir:
        return []
    files = checkpoints.of_run(Path(args.checkpoint_input_dir), args)
    if not files:
        logger.warning("%s holds no checkpoints of this run.", args.checkpoint_input_dir)
    return [str(file) for file in files]


def _save_average(args: Namespace) -> str:
    folder = Path(args.checkpoint_output_dir)
    files = checkpoints.of_run(folder, args)
    if args.weight_avg_N > 0:
        files = files[-args.weight_avg_N :]
    decay = args.weight_avg_exp_decay if args.weight_avg_strategy == "exponential" else None
    path = folder / checkpoints.name(args, args.epoch, "_averaged")
    checkpoints.save(path, checkpoints.average(files, decay))
    logger.info("Average of %d checkpoints saved to: %s", len(files), path)
    return str(path)
