"""PyTorch's copy-on-write storage."""

import ctypes
from typing import Any

import torch
from torch import Tensor

address = torch._C._data_address  # type: ignore[attr-defined]
"""Of a tensor's storage. Unlike ``data_ptr``, asking does not count as writing."""


def snapshot(tensor: Tensor) -> Tensor | None:
    """The tensor's present value, only for reading. It shares memory until the tensor is written.

    None where writes might go unseen: to memory that NumPy, a file or another process also has.
    """
    storage = tensor.untyped_storage()
    if tensor.device.type != "cpu" or not storage.resizable() or tensor.is_pinned():
        return None
    lazy = torch._lazy_clone(tensor)
    # Kernels ask for a writable address, at which the lazy clone itself would make its copy.
    memory: Any = (ctypes.c_byte * storage.nbytes()).from_address(address(lazy))
    memory.owner = lazy
    flat = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return tensor.new_empty(0).set_(flat, tensor.storage_offset(), tensor.shape, tensor.stride())
