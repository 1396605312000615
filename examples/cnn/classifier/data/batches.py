"""Data sets whose items are whole batches, each a function of its step number alone.

So the order and the augmentation do not depend on workers, and a run resumes at any step.
"""

import logging
import math
from argparse import Namespace
from collections.abc import Sequence

import numpy as np
import torch

import poptorch
from classifier import distributed
from classifier.data import augment
from classifier.data.cache import Images
from classifier.data.folders import FolderImages
from classifier.data.sources import open_images
from classifier.errors import UsageError

PADDING = -1
"""The label of an image that only fills a batch up."""

Batch = tuple[torch.Tensor, torch.Tensor]
logger = logging.getLogger(__name__)


class _Batches(torch.utils.data.Dataset):
    def __init__(self, args: Namespace, images: Images, size: int) -> None:
        self.args, self.images, self.size = args, images, size
        self.classes = images.classes

    def _finish(self, pixels: torch.Tensor, labels: np.ndarray) -> Batch:
        if self.args.eight_bit_io:
            pixels = (pixels.round() if pixels.is_floating_point() else pixels).byte()
        elif self.args.normalization_location == "host":
            pixels = augment.normalize(pixels).to(augment.compute_dtype(self.args))
        else:
            pixels = pixels.to(augment.compute_dtype(self.args))
        return pixels.contiguous(), torch.from_numpy(labels.astype(np.int64))


class TrainingBatches(_Batches):
    """Shuffled and augmented. A replica gets the same images whichever instance holds it."""

    def __init__(
        self, args: Namespace, images: Images, size: int, layout: tuple[int, ...], instance: int
    ) -> None:
        """``layout`` is (micro-batches in a call, instances, images in each instance's share)."""
        super().__init__(args, images, size)
        self._layout, self._instance = layout, instance
        self.steps_per_epoch = len(images) // math.prod(layout)
        if not self.steps_per_epoch:
            raise UsageError(
                f"One step takes {math.prod(layout)} images, and there are only {len(images)}. "
                "Lower --micro-batch-size, --gradient-accumulation or --device-iterations."
            )
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def __len__(self) -> int:
        return self.steps_per_epoch * self.args.epoch

    def __getitem__(self, step: int) -> Batch:
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            shuffler = np.random.default_rng([self.args.seed, 0, epoch])
            self._epoch, self._order = epoch, shuffler.permutation(len(self.images))
        count = math.prod(self._layout)
        mine = np.arange(count).reshape(self._layout)[:, self._instance].ravel()
        draws = np.random.default_rng([self.args.seed, 1, step]).random((count, augment.DRAWS))
        images, labels = self.images.read(self._order[position * count + mine])
        if self.args.data == "cifar10":
            pixels = augment.shift_and_flip(images, draws[mine], self.size)
        elif self.args.data == "imagenet":
            pixels = augment.crop_and_flip(images, draws[mine], self.size)
        else:
            pixels = augment.resize(images, self.size)
        return self._finish(pixels, labels)


class ValidationBatches(_Batches):
    """In order, and padded to whole batches."""

    def __init__(self, args: Namespace, images: Images, size: int, batch_size: int) -> None:
        super().__init__(args, images, size)
        self._batch_size = batch_size

    def __len__(self) -> int:
        return math.ceil(len(self.images) / self._batch_size)

    def __getitem__(self, step: int) -> Batch:
        indices = np.arange(step * self._batch_size, (step + 1) * self._batch_size)
        images, labels = self.images.read(indices % len(self.images))
        labels = np.where(indices < len(self.images), labels.astype(np.int64), PADDING)
        fit = augment.center_crop if self.args.data == "imagenet" else augment.resize
        return self._finish(fit(images, self.size), labels)


def training_batches(args: Namespace, size: int, options: poptorch.Options) -> TrainingBatches:
    layout = (
        args.device_iterations * args.gradient_accumulation,
        distributed.instances(),
        options.replication_factor * args.micro_batch_size,
    )
    images = open_images(args, size, train=True, generated=args.iterations * math.prod(layout))
    return TrainingBatches(args, images, size, layout, distributed.instance())


def validation_batches(
    args: Namespace, size: int, options: poptorch.Options, classes: list[str] | None
) -> ValidationBatches:
    batch_size = options.device_iterations * options.replication_factor * args.micro_batch_size
    generated = args.iterations * args.micro_batch_size
    images = open_images(args, size, train=False, generated=generated, classes=classes)
    return ValidationBatches(args, images, size, batch_size)


def loader(
    args: Namespace, options: poptorch.Options, batches: _Batches, steps: Sequence[int]
) -> poptorch.DataLoader:
    """Loads the batches of ``steps``, ahead of time when there are cores for workers."""
    spare_cores = torch.get_num_threads() - 1
    cheap = batches.size <= 64 and not isinstance(batches.images, FolderImages)
    workers = args.dataloader_worker
    if workers is None:
        workers = 0 if cheap else min(spare_cores, 8)
    elif workers > spare_cores:
        logger.info(
            "Using %d data workers, not %d: more would take this instance's last core.",
            spare_cores,
            workers,
        )
        workers = spare_cores
    return poptorch.DataLoader(
        options,
        batches,
        batch_size=None,
        sampler=steps,
        drop_last=False,
        num_workers=workers,
        persistent_workers=False,
        auto_distributed_partitioning=False,
    )
