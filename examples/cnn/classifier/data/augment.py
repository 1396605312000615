"""Augmentation of whole batches of bytes, shaped [image, row, column, channel].

The caller supplies the randomness, as ``DRAWS`` uniform numbers for each image.
"""

import math
from argparse import Namespace

import numpy as np
import torch
from torch.nn import functional

DRAWS = 5
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
_SHIFT = 4


def compute_dtype(args: Namespace) -> torch.dtype:
    return torch.float32 if args.precision == "32.32" else torch.float16


def normalize(images: torch.Tensor) -> torch.Tensor:
    """Pixel values of 0 to 255, channels first, to about zero mean and unit variance."""
    mean, std = (torch.tensor(x, device=images.device).view(3, 1, 1) * 255 for x in (MEAN, STD))
    return (images.float() - mean) / std


def shift_and_flip(images: np.ndarray, draws: np.ndarray, size: int) -> torch.Tensor:
    """CIFAR's recipe: move by up to four pixels, reflecting at the edges, and mirror half."""
    count, side = images.shape[:2]
    offsets = (draws[:, :2] * (2 * _SHIFT + 1)).astype(np.int64)
    source = np.pad(np.arange(side), _SHIFT, mode="reflect")
    rows, columns = (source[offsets[:, axis, None] + np.arange(side)] for axis in (0, 1))
    columns = np.where(draws[:, 2, None] < 0.5, columns[:, ::-1], columns)
    moved = images[np.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]
    return resize(moved, size)


def crop_and_flip(images: np.ndarray, draws: np.ndarray, size: int) -> torch.Tensor:
    """ImageNet's recipe: enlarge a part of 8% or more, aspect 3:4 to 4:3, and mirror half."""
    area, aspect, flip, across, down = torch.from_numpy(draws).float().unbind(dim=1)
    area = 0.08 + 0.92 * area
    aspect = torch.exp((2 * aspect - 1) * math.log(4 / 3))
    width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
    affine = torch.zeros(len(images), 2, 3)
    affine[:, 0, 0] = torch.where(flip < 0.5, -width, width)
    affine[:, 1, 1] = height
    affine[:, 0, 2] = (1 - width) * (2 * across - 1)
    affine[:, 1, 2] = (1 - height) * (2 * down - 1)
    grid = functional.affine_grid(affine, [len(images), 3, size, size], align_corners=False)
    pixels = _channels_first(images).float()
    return functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False)


def center_crop(images: np.ndarray, size: int) -> torch.Tensor:
    start = (images.shape[1] - size) // 2
    return _channels_first(images[:, start : start + size, start : start + size])


def resize(images: np.ndarray, size: int) -> torch.Tensor:
    pixels = _channels_first(images)
    if images.shape[1] == size:
        return pixels
    return functional.interpolate(pixels, size, mode="bilinear", antialias=True)


def _channels_first(images: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(images)).permute(0, 3, 1, 2)
