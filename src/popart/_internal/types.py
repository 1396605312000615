"""Element types: how the host holds each, and the PyTorch type that carries it in a graph.

PyTorch has next to no arithmetic on wide unsigned integers, so a wider signed type carries them.
An 8-bit float is carried as its byte.
"""

import warnings

import numpy as np
import torch
from torch import Tensor

from popart._enums import DataType
from popart._tensor_info import NUMPY_TYPES, TensorInfo
from tremula._torch.tracing import is_fake, real_tensors
from tremula.graph import Spec

FLOAT8 = {DataType.FLOAT8_143: torch.float8_e4m3fnuz, DataType.FLOAT8_152: torch.float8_e5m2fnuz}
HOST_TYPES = NUMPY_TYPES | {kind: np.dtype([(kind.name.lower(), "u1")]) for kind in FLOAT8}
_CARRIED_AS = {
    DataType.UINT16: "int32",
    DataType.UINT32: "int64",
    DataType.UINT64: "int64",
    **dict.fromkeys(FLOAT8, "uint8"),
}
_MASKS = {DataType.UINT16: 0xFFFF, DataType.UINT32: 0xFFFFFFFF}


def _carrier_name(kind: DataType) -> str:
    return _CARRIED_AS.get(kind) or HOST_TYPES[kind].name


def carrier(kind: DataType) -> torch.dtype:
    return getattr(torch, _carrier_name(kind))


def spec_of(info: TensorInfo) -> Spec:
    return Spec(tuple(info.shape()), carrier(info.dataType()))


def is_float(info: TensorInfo) -> bool:
    return carrier(info.dataType()).is_floating_point


def conformed(x: Tensor, kind: DataType) -> Tensor:
    """A result in the carrier of ``kind``, wrapped round if that is unsigned."""
    x = x.to(carrier(kind))
    return x & _MASKS[kind] if kind in _MASKS else x


def from_host(array: np.ndarray, kind: DataType) -> Tensor:
    """It may share the array's memory, and is only ever read."""
    plain = array.view(np.uint8) if kind in FLOAT8 else array
    with warnings.catch_warnings(), real_tensors():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(np.asarray(plain, _carrier_name(kind), order="C"))


def to_host(x: Tensor, kind: DataType) -> np.ndarray:
    array = x.numpy()
    return array.view(HOST_TYPES[kind]) if kind in FLOAT8 else np.asarray(array, HOST_TYPES[kind])


def is_known(x: object) -> bool:
    """Whether a value follows from constants alone, and has been worked out."""
    return isinstance(x, Tensor) and not is_fake(x)


def number(x: Tensor) -> "Tensor | float":
    """A known scalar as Python's number, which is how the kernels' patterns expect one."""
    if not is_known(x) or x.dim():
        return x
    with real_tensors():
        return x.item()


def decoded(x: Tensor, kind: DataType) -> Tensor:
    """The value of an 8-bit float."""
    return x.view(FLOAT8[kind]).float()


def encoded(x: Tensor, kind: DataType) -> Tensor:
    """As an 8-bit float. What is too large becomes NaN."""
    return x.to(FLOAT8[kind]).view(torch.uint8)
