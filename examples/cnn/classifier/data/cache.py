"""Decoded images on disk, as one memory-mapped array that all processes share."""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from filelock import FileLock

from classifier.log import Progress
from tremula.files import replacing

VERSION = 1
FOLDER_VARIABLE = "TREMULA_DATA_CACHE"
_CHUNK = 256
logger = logging.getLogger(__name__)


class Images(Protocol):
    """Square RGB images and their labels."""

    classes: list[str]

    def __len__(self) -> int: ...

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Bytes shaped [image, row, column, channel], and labels."""


class Cached:
    def __init__(self, path: Path, classes: list[str]) -> None:
        self.path, self.classes = path, classes
        self._records = np.load(path, mmap_mode="r")

    def __reduce__(self) -> tuple[Any, ...]:
        return Cached, (self.path, self.classes)  # Workers map the file, and copy nothing.

    def __len__(self) -> int:
        return len(self._records)

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._records["image"][indices], self._records["label"][indices]


def default_folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tremula-cnn"


def cached(source: Images, folder: Path, name: str, files: Iterable[str], side: int) -> Images:
    """``source``, decoded once. Any change to ``files`` replaces the entry that has this name."""
    prefix = _digest([name, side])
    stamps = ((file, (stat := os.stat(file)).st_size, stat.st_mtime_ns) for file in files)
    path = folder / f"{prefix}-{_digest([source.classes, *stamps])}.v{VERSION}.npy"
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with FileLock(folder / f"{prefix}.lock", mode=0o600):
            try:
                return Cached(path, source.classes)
            except (FileNotFoundError, ValueError, EOFError):
                for outdated in folder.glob(f"*{prefix}-*"):
                    outdated.unlink()
            logger.info("Decoding %d images into %s", len(source), path)
            _write(path, source, side)
            return Cached(path, source.classes)
    except OSError as error:
        logger.warning(
            "Cannot cache images in %s (%s), so each epoch decodes them. Set --data-cache-dir.",
            folder,
            error,
        )
        return source


def _write(path: Path, source: Images, side: int) -> None:
    record = np.dtype([("label", "<i8"), ("image", "u1", (side, side, 3))])
    needed = record.itemsize * len(source)
    if needed > 0.9 * shutil.disk_usage(path.parent).free:
        raise OSError(f"they need {needed / 1e9:.1f} GB")
    header = {"descr": record.descr, "fortran_order": False, "shape": (len(source),)}
    progress = Progress(len(source), "Decoding", unit="image", always=True)
    with progress, replacing(path, mode=0o600) as stream:
        np.lib.format.write_array_header_1_0(stream, header)
        for start in range(0, len(source), _CHUNK):
            indices = np.arange(start, min(start + _CHUNK, len(source)))
            records = np.empty(len(indices), record)
            records["image"], records["label"] = source.read(indices)
            stream.write(records.tobytes())
            progress.advance(amount=len(indices))


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(repr(part).encode())
    return digest.hexdigest()[:16]
