"""A command's settings: defaults, then a checkpoint's, then a configuration's, then the flags."""

import argparse
import os
import secrets
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from classifier import ROOT, checkpoints, config, distributed, flags
from classifier.errors import UsageError

# A run cannot continue with other values of these: the saved state would not fit.
_FIXED = ("model", "data", "precision", "norm_type", "norm_num_groups", "optimizer")
_NOT_INHERITED = {"config": None, "config_file": None, "profile": False}


def for_training(
    argv: Sequence[str] | None = None, *, must_resume: bool = False
) -> tuple[Namespace, checkpoints.Checkpoint | None]:
    """The settings, and the checkpoint to continue from."""
    parser = _parser("Train an image classifier.")
    flags.add_common(parser, data="cifar10")
    flags.add_training(parser)
    given = parser.parse_args(argv)
    if must_resume and not given.checkpoint_input_path:
        parser.error("--checkpoint-input-path is required")
    distributed.start()

    resumed = None
    if given.checkpoint_input_path:
        source = Path(given.checkpoint_input_path)
        resumed = distributed.from_primary(lambda: checkpoints.load_latest(source))
        parser.set_defaults(**{**resumed["args"], **_NOT_INHERITED})
    args = _parse(parser, argv, ROOT / "train")
    if resumed:
        for name in _FIXED:
            if getattr(args, name) != resumed["args"][name]:
                raise UsageError(
                    f"The checkpoint was trained with --{name.replace('_', '-')} "
                    f"{resumed['args'][name]}, and cannot continue with {getattr(args, name)}."
                )
    _check_training(args)
    return args, resumed


def for_validation(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Only the flags that were given: each checkpoint supplies the rest."""
    parser = _parser("Measure the validation accuracy of checkpoints.")
    parser.add_argument(
        "--checkpoint-input-path", type=flags.path, required=True, help="a file or a folder"
    )
    flags.add_machine(parser)
    parser.set_defaults(disable_image_cache=None)
    given = vars(parser.parse_args(argv))
    distributed.start()
    return {name: value for name, value in given.items() if value is not None}


def for_benchmark(argv: Sequence[str] | None = None) -> Namespace:
    parser = _parser("Measure inference throughput and latency.")
    flags.add_common(parser, data="generated")
    parser.add_argument(
        "--random-weights", action="store_true", help="always so: speed does not depend on them"
    )
    parser.parse_args(argv)  # --help and mistakes should not wait for the other instances.
    distributed.start()
    return _parse(parser, argv, ROOT / "inference")


def _parser(description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, usage="%(prog)s [flags]", formatter_class=_Help, allow_abbrev=False
    )


class _Help(argparse.HelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        shown = action.default and action.default is not argparse.SUPPRESS
        return f"{action.help} (default: %(default)s)" if shown else action.help


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None, folder: Path) -> Namespace:
    args = parser.parse_args(argv)
    if args.config:
        file = Path(args.config_file or folder / "configs.yml")
        parser.set_defaults(**config.read(file, args.config, parser))
        args = parser.parse_args(argv)
    elif args.config_file:
        raise UsageError("--config-file needs --config, to name one of its configurations.")

    args.backend = args.backend or os.environ.get("TREMULA_BACKEND") or "auto"
    if args.seed is None:
        args.seed = distributed.from_primary(lambda: secrets.randbits(32))
    if args.eight_bit_io and args.normalization_location == "host":
        args.normalization_location = "ipu"
    stages = len(args.pipeline_splits) + 1
    if len(args.available_memory_proportion) not in (0, 1, stages):
        raise UsageError(
            f"--available-memory-proportion takes one value, or one for each stage ({stages})."
        )
    return args


def _check_training(args: Namespace) -> None:
    if args.recompute_mode == "manual" and not args.recompute_checkpoints:
        raise UsageError("--recompute-mode manual needs --recompute-checkpoints.")
    if args.recompute_checkpoints and args.recompute_mode == "none" and not args.pipeline_splits:
        raise UsageError("--recompute-checkpoints needs --recompute-mode manual or auto.")
    if args.initial_loss_scaling and args.initial_loss_scaling > args.loss_scaling:
        raise UsageError("--initial-loss-scaling must not be above --loss-scaling.")
    if args.weight_avg_strategy != "none" and not args.checkpoint_output_dir:
        raise UsageError("--weight-avg-strategy averages checkpoints: set --checkpoint-output-dir.")
    if args.momentum and args.optimizer in ("adamw", "lamb"):
        raise UsageError(f"--optimizer {args.optimizer} has no momentum. Use --momentum 0.")
    if args.lr_epoch_decay and args.lr_schedule != "step":
        raise UsageError("--lr-epoch-decay needs --lr-schedule step.")
