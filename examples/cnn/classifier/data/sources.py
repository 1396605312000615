"""Finding the data set that the flags name."""

import os
from argparse import Namespace
from pathlib import Path

import numpy as np

from classifier import ROOT
from classifier.data import cache, cifar
from classifier.data.cache import Images
from classifier.data.folders import FolderImages
from classifier.errors import UsageError

_VALIDATION_FOLDERS = ("validation", "val", "test")


class GeneratedImages:
    """A few images of noise, each with its own label, repeated up to any length."""

    DISTINCT = 16

    def __init__(self, length: int, side: int) -> None:
        self.classes = [str(number) for number in range(1000)]
        self._length = length
        shape = (self.DISTINCT, side, side, 3)
        self._images = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)

    def __len__(self) -> int:
        return self._length

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        labels = indices % self.DISTINCT
        return self._images[labels], labels


def open_images(
    args: Namespace, size: int, *, train: bool, generated: int, classes: list[str] | None = None
) -> Images:
    """One split. ``generated`` is its length if the data is made up."""
    if args.data in ("generated", "synthetic"):
        return GeneratedImages(generated, size)

    data_dir = Path(args.data_dir or os.environ.get("TREMULA_DATA") or ROOT / "data").expanduser()
    root = (data_dir / args.data).resolve()
    source: FolderImages | cifar.ArchiveImages
    if args.data == "cifar10":
        side = 32
        archives = [folder / name for folder in (root, root.parent) for name in cifar.NAMES]
    else:
        side = round(size * 256 / 224)  # Validation crops the central 224 of 256 pixels.
        root, archives = Path(args.imagenet_data_path or root), []

    names = ("train",) if train else _VALIDATION_FOLDERS
    if folder := next((root / name for name in names if (root / name).is_dir()), None):
        source = FolderImages(folder, side, classes)
    elif archive := next((path for path in archives if path.exists()), None):
        source = cifar.ArchiveImages(archive, train)
        if classes not in (None, source.classes):
            raise UsageError(f"{archive} does not have the classes of the training data.")
    else:
        raise UsageError(_missing(args.data, root, train))

    if args.disable_image_cache:
        return source
    cache_dir = Path(args.data_cache_dir or cache.default_folder())
    return cache.cached(source, cache_dir, str(root / names[0]), source.files, side)


def _missing(data: str, root: Path, train: bool) -> str:
    problem = f"Found no {data} {'training' if train else 'validation'} data in {root}."
    if data == "cifar10":
        fix = (
            "Put cifar-10-python.tar.gz there, from https://www.cs.toronto.edu/~kriz/cifar.html, "
            "or images as train/CLASS/*.jpg and test/CLASS/*.jpg."
        )
    else:
        fix = "Put images there as train/CLASS/*.jpg and validation/CLASS/*.jpg."
    return (
        f"{problem} {fix} To look elsewhere, set --data-dir or TREMULA_DATA to the folder that "
        f"holds {data}/. To run without data, use --data generated."
    )
