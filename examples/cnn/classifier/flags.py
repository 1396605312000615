"""The command-line flags. Names and defaults follow Graphcore's CNN application."""

import argparse
import math
import os
from collections.abc import Callable
from typing import Any

SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "default": False}


def _number(kind: type, wanted: str, accepts: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
            if math.isfinite(value) and accepts(value):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


count = _number(int, "a whole number of 1 or more", lambda value: value >= 1)
whole = _number(int, "a whole number of 0 or more", lambda value: value >= 0)
seed = _number(int, "a whole number from 0 to 2**32 - 1", lambda value: 0 <= value < 2**32)
last = _number(int, "-1 or a positive whole number", lambda value: value == -1 or value > 0)
positive = _number(float, "a number above 0", lambda value: value > 0)
amount = _number(float, "a number of 0 or more", lambda value: value >= 0)
fraction = _number(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)


def path(text: str) -> str:
    """Absolute, so that a checkpoint's settings hold in any working directory."""
    return os.path.abspath(os.path.expanduser(text)) if text else ""


def add_machine(parser: argparse.ArgumentParser) -> None:
    """Flags that belong to the machine, so that validate.py takes them too."""
    add = parser.add_argument_group("machine").add_argument
    add("--data-dir", type=path, help="the folder that holds cifar10/ or imagenet/ ($TREMULA_DATA)")
    add("--imagenet-data-path", type=path, help="a folder that holds train/ and validation/")
    add("--data-cache-dir", type=path, help="for decoded images ($TREMULA_DATA_CACHE)")
    add("--disable-image-cache", **SWITCH, help="decode image files afresh in every epoch")
    add("--dataloader-worker", type=whole, help="loader processes, at most the spare cores")
    add("--backend", choices=["auto", "direct", "inductor"], help="default: $TREMULA_BACKEND, auto")
    add("--model-cache-path", type=path, help="where compiled code goes")
    add("--log-dir", type=path, help="for log.txt and CSV files (--checkpoint-output-dir)")


def add_common(parser: argparse.ArgumentParser, *, data: str) -> None:
    add = parser.add_argument
    add("--config", help="a named configuration; flags override its settings")
    add("--config-file", type=path, help="the YAML file of configurations (configs.yml here)")
    add("--seed", type=seed, help="default: a random one, which is logged")

    add = parser.add_argument_group("data").add_argument
    add("--data", choices=["cifar10", "imagenet", "generated", "synthetic"], default=data)
    add("--image-size", type=count, help="default: 32 for cifar10, otherwise the model's own")
    add("--iterations", type=count, default=100, help="steps per benchmark or generated epoch")
    add("--normalization-location", choices=["host", "ipu", "none"], default="host")
    add("--eight-bit-io", **SWITCH, help="pass images as bytes, and normalise on the device")

    add = parser.add_argument_group("model").add_argument
    add("--model", default="resnet18", help="any torchvision classifier")
    add("--precision", choices=["16.16", "16.32", "32.32"], default="16.16", help="data.weights")
    add("--norm-type", choices=["batch", "group", "none"], default="batch")
    add("--norm-num-groups", type=count, default=32)
    add("--norm-eps", type=positive, default=1e-5)
    add("--batchnorm-momentum", type=fraction, default=0.1)
    add("--enable-fast-groupnorm", **SWITCH, help="group strided channels, not adjacent ones")

    add = parser.add_argument_group("scaling").add_argument
    add("--micro-batch-size", type=count, default=1)
    add("--device-iterations", type=count, default=1)
    add("--replicas", type=count, default=1, help="poprun's --num-replicas overrides it")
    add("--pipeline-splits", nargs="*", default=[], help="layers that start a stage: layer3/0")
    add("--compile-only", **SWITCH, help="fill the cache of compiled code, then stop")
    add("--profile", **SWITCH, help="write a report of the first steps to --log-dir or profile/")

    add = parser.add_argument_group("hints for IPU hardware, with no effect here").add_argument
    add("--half-partial", **SWITCH)
    add("--available-memory-proportion", type=fraction, nargs="*", default=[])
    add("--exchange-memory-target", choices=["cycles", "balanced", "memory"])
    add("--disable-stable-batchnorm", **SWITCH)
    add_machine(parser)


def add_training(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("optimiser").add_argument
    add("--epoch", type=count, default=10, help="the number of epochs")
    add("--gradient-accumulation", type=count, default=1)
    optimizers = ["sgd", "sgd_combined", "adamw", "lamb", "rmsprop", "rmsprop_tf"]
    add("--optimizer", choices=optimizers, default="sgd")
    add("--momentum", type=fraction, default=0.0)
    add("--weight-decay", type=amount, default=1e-4, help="not applied to biases and norms")
    add("--optimizer-eps", type=positive, default=1e-8)
    add("--rmsprop-decay", type=fraction, default=0.99)
    add("--label-smoothing", type=fraction, default=0.0)

    add = parser.add_argument_group("learning rate").add_argument
    add("--lr", type=amount, default=0.01)
    add("--lr-schedule", choices=["step", "cosine", "exponential"], default="step")
    add("--lr-decay", type=positive, default=0.5, help="the factor of step and exponential")
    add("--lr-epoch-decay", type=whole, nargs="*", default=[], help="epochs after which it drops")
    add("--lr-scheduler-freq", type=amount, default=0.0, help="updates per epoch (0: every step)")
    add("--warmup-epoch", type=amount, default=0.0)

    add = parser.add_argument_group("half precision").add_argument
    add("--loss-scaling", type=positive, default=1.0)
    add("--initial-loss-scaling", type=positive, help="doubles until it reaches --loss-scaling")
    add("--auto-loss-scaling", **SWITCH)
    add("--enable-stochastic-rounding", **SWITCH)
    add("--enable-fp-exceptions", **SWITCH, help="stop at the first NaN or infinity")

    add = parser.add_argument_group("memory").add_argument
    add("--recompute-mode", choices=["none", "auto", "manual"], default="none")
    add("--recompute-checkpoints", nargs="*", default=[], help="patterns of layer names")
    add("--offload-optimizer", **SWITCH, help="keep the optimiser's state off chip")
    add("--enable-optimizer-rts", **SWITCH, help="shard the optimiser's state over the replicas")

    add = parser.add_argument_group("checkpoints and validation").add_argument
    add("--checkpoint-output-dir", type=path, default="")
    add("--checkpoint-save-freq", type=count, default=1, help="in epochs; the last is always saved")
    add("--checkpoint-input-dir", type=path, default="", help="validate these after training")
    add(
        "--checkpoint-input-path",
        "--resume",
        type=path,
        help="continue from this checkpoint, or from the latest in this folder",
    )
    add("--validation-mode", choices=["none", "during", "after"], default="after")
    add("--validation-frequency", type=count, default=4, help="in epochs, for 'during'")
    add("--logs-per-epoch", type=count, default=1, help="rows in training.csv")
    add("--weight-avg-strategy", choices=["none", "mean", "exponential"], default="none")
    add("--weight-avg-exp-decay", type=fraction, default=0.99)
    add("--weight-avg-N", type=last, default=-1, help="average the last N checkpoints (-1: all)")
