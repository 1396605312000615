"""Memory for slots, on their device or off it.

Off chip is, for a GPU, pinned host memory, which copies asynchronously. For a CPU it is a
memory-mapped file, whose pages leave the process after each use.
"""

import ctypes
import itertools
import mmap
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tremula.cache import Cache
from tremula.errors import DeviceError
from tremula.graph import Key, Spec
from tremula.transforms.layout import Slot

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def allocate_mapped(slots: Mapping[Key, Slot], folder: Path) -> dict[Key, Tensor]:
    """Zeros for the mapped slots, in one file that has no name, and so goes with its tensors."""
    specs = {key: slot.spec for key, slot in slots.items() if slot.mapped}
    return dict(zip(specs, _mapped([*specs.values()], folder), strict=True)) if specs else {}


def allocate(slot: Slot) -> Tensor:
    """For a slot that is not mapped."""
    if not slot.off_chip:
        return slot.spec.empty(slot.device)
    spec = slot.spec
    return torch.empty_strided(spec.shape, spec.stride(), dtype=spec.dtype, pin_memory=True)


def evict(mapped: Tensor) -> None:
    """Give a mapped tensor's pages back to the system. Its contents stay in the file."""
    _madvise(mapped.data_ptr(), mapped.nbytes, mmap.MADV_DONTNEED)


def _mapped(specs: Sequence[Spec], folder: Path) -> list[Tensor]:
    lengths = (-(-max(spec.nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE for spec in specs)
    *offsets, size = itertools.accumulate(lengths, initial=0)
    try:
        Cache(folder).create()
        with tempfile.TemporaryFile(dir=folder) as file:
            _reserve(file.fileno(), size)
            memory = mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise DeviceError(
            f"There is no room for {size / 2**20:.0f} MB of off-chip tensors in {folder} "
            f"({error}). Free some space, or set TREMULA_CACHE_DIR to another folder."
        ) from error

    def view(spec: Spec, offset: int) -> Tensor:
        flat = torch.frombuffer(memory, dtype=spec.dtype, count=max(spec.numel, 1), offset=offset)
        return flat.as_strided(spec.shape, spec.stride())

    return list(map(view, specs, offsets))


def _reserve(descriptor: int, size: int) -> None:
    """Claim the space now: a full disk would kill the process when a page is first written."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
    else:
        os.ftruncate(descriptor, size)
