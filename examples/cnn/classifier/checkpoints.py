"""Checkpoints: atomic, versioned, and free of code, so that ``weights_only=True`` loads them."""

import pickle
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from classifier.errors import UsageError
from tremula.files import replacing

VERSION = 1
Checkpoint = dict[str, Any]


def name(args: Namespace, epoch: int, suffix: str = "") -> str:
    return f"{args.model}_{args.data}_{epoch}{suffix}.pt"


def save(path: Path, checkpoint: Checkpoint) -> None:
    try:
        with replacing(path) as stream:
            torch.save({**checkpoint, "version": VERSION}, stream)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as RuntimeError.
        raise UsageError(
            f"Cannot write {path}: {error}. Check the disk's free space. "
            "Earlier checkpoints are unharmed."
        ) from None


def load(path: Path) -> Checkpoint:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError) as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError):
        checkpoint = None
    if not isinstance(checkpoint, dict) or "version" not in checkpoint:
        raise UsageError(f"{path} is damaged, or is not a checkpoint that train.py wrote.")
    if checkpoint["version"] != VERSION:
        raise UsageError(
            f"{path} has format version {checkpoint['version']}, and this application reads "
            f"version {VERSION}. Use the release that wrote it."
        )
    return checkpoint


def find(path: Path) -> list[Path]:
    """The file itself, or a folder's checkpoints in order of epoch."""
    if not path.is_dir():
        return [path]
    found = sorted(path.glob("[!.]*.pt"), key=lambda file: (_epoch(file), file.name))
    if not found:
        raise UsageError(f"{path} holds no checkpoints (*.pt).")
    return found


def of_run(folder: Path, args: Namespace) -> list[Path]:
    """The checkpoints in ``folder`` that a run with these settings writes."""
    files = (folder / name(args, epoch) for epoch in range(1, args.epoch + 1))
    return [file for file in files if file.is_file()]


def load_latest(path: Path) -> Checkpoint:
    """The checkpoint to continue from."""
    files = [file for file in find(path) if not file.stem.endswith("_averaged")]
    if not files:
        raise UsageError("Averaged weights have no optimiser state. Resume from an epoch's file.")
    runs = {file.stem.rpartition("_")[0] for file in files}
    if len(runs) > 1:
        raise UsageError(f"{path} holds several runs ({', '.join(sorted(runs))}). Name one file.")
    return load(files[-1])


def average(files: list[Path], decay: float | None) -> Checkpoint:
    """The files' mean weights, or with ``decay`` their exponential moving average."""
    totals: dict[str, torch.Tensor] = {}
    for seen, file in enumerate(files, start=1):
        checkpoint = load(file)
        share = 1 / seen if decay is None else 1 - decay
        for key, value in checkpoint["model_state_dict"].items():
            if value.is_floating_point():
                totals[key] = totals.get(key, value.double()).lerp(value.double(), share)
    weights = checkpoint["model_state_dict"]
    weights.update({key: total.to(weights[key].dtype) for key, total in totals.items()})
    del checkpoint["optimizer_state_dict"]
    return checkpoint


def _epoch(file: Path) -> int:
    match = re.search(r"_(\d+)(_averaged)?$", file.stem)
    return int(match[1]) if match else 0
