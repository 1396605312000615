"""Memory for tensors that should not stay on their device.

For a GPU that is pinned host memory, which copies asynchronously. For a CPU it is a
memory-mapped file, whose pages leave the process after each use.
"""

import mmap
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from tremula.errors import DeviceError
from tremula.graph import Spec


class MappedTensors:
    """CPU tensors in one file, which has no name, and so disappears with the process."""

    def __init__(self, specs: Sequence[Spec], folder: Path) -> None:
        page = mmap.PAGESIZE
        self._lengths = [-(-max(spec.nbytes, 1) // page) * page for spec in specs]
        self._offsets = [sum(self._lengths[:index]) for index in range(len(specs))]
        size = sum(self._lengths)
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                _reserve(file.fileno(), size)
                self._memory = mmap.mmap(file.fileno(), size)
        except OSError as error:
            raise DeviceError(
                f"There is no room for {size / 2**20:.0f} MB of off-chip tensors in {folder} "
                f"({error}). Free some space, or set TREMULA_CACHE_DIR to another folder."
            ) from error
        self.tensors = [self._view(s, at) for s, at in zip(specs, self._offsets, strict=True)]

    def _view(self, spec: Spec, offset: int) -> Tensor:
        count = max(spec.numel, 1)
        flat = torch.frombuffer(self._memory, dtype=spec.dtype, count=count, offset=offset)
        return flat.as_strided(spec.shape, spec.empty("meta").stride())

    def evict(self, index: int) -> None:
        """Give a tensor's pages back to the system. Its contents stay in the file."""
        self._memory.madvise(mmap.MADV_DONTNEED, self._offsets[index], self._lengths[index])


def _reserve(descriptor: int, size: int) -> None:
    """Claim the space now: a full disk would kill the process when a page is first written."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
    else:
        os.ftruncate(descriptor, size)


def pinned(spec: Spec) -> Tensor:
    strides = spec.empty("meta").stride()
    return torch.empty_strided(spec.shape, strides, dtype=spec.dtype, pin_memory=True)


def spill(tensors: Sequence[Tensor], folder: Path) -> list[Tensor]:
    """Off-chip copies of tensors that are on one device."""
    specs = [Spec.of(tensor) for tensor in tensors]
    if tensors[0].device.type != "cpu":
        pairs = zip(specs, tensors, strict=True)
        return [pinned(spec).copy_(tensor, non_blocking=True) for spec, tensor in pairs]
    mapped = MappedTensors(specs, folder)
    for index, tensor in enumerate(tensors):
        mapped.tensors[index].copy_(tensor)
        mapped.evict(index)
    return mapped.tensors
