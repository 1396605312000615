"""A tensor's element type and shape, and the SDK's element types in ONNX's and NumPy's terms."""

import math
import operator
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from popart._enums import DataType
from popart._errors import popart_exception

__all__ = ["TensorInfo", "getTensorInfo"]

_ONNX_NAMES = {"FLOAT8_143": "FLOAT8E4M3FNUZ", "FLOAT8_152": "FLOAT8E5M2FNUZ"}
_LOWER_CASE_NAMES = {"FLOAT": "float32", "DOUBLE": "float64"}

ONNX_TYPES: dict[DataType, int] = {
    kind: getattr(TensorProto, _ONNX_NAMES.get(kind.name, kind.name)) for kind in DataType
}
_FROM_ONNX = {number: kind for kind, number in ONNX_TYPES.items()}
NUMPY_TYPES: dict[DataType, np.dtype] = {
    kind: helper.tensor_dtype_to_np_dtype(number)
    for kind, number in ONNX_TYPES.items()
    if kind is not DataType.UNDEFINED
}
_FROM_NUMPY = {dtype: kind for kind, dtype in NUMPY_TYPES.items()}


def from_onnx_type(number: int) -> DataType:
    if number not in _FROM_ONNX:
        raise popart_exception(f"PopART has no data type for ONNX's element type {number}.")
    return _FROM_ONNX[number]


def to_data_type(kind: Any) -> DataType:
    """From a DataType, its name, or a NumPy type."""
    if isinstance(kind, DataType):
        return kind
    if isinstance(kind, str):
        if kind not in DataType.__members__:
            raise popart_exception(
                f"No ONNX type {kind}, they're [{', '.join(DataType.__members__)}]."
            )
        return DataType[kind]
    if not isinstance(kind, np.dtype | type):
        raise TypeError(f"Expected a DataType, its name or a NumPy type, not {kind!r}.")
    if np.dtype(kind) not in _FROM_NUMPY:
        raise popart_exception(f"PopART has no data type for NumPy's {np.dtype(kind)}.")
    return _FROM_NUMPY[np.dtype(kind)]


def _to_shape(shape: Iterable[int] | str) -> list[int]:
    if isinstance(shape, str):
        if not re.fullmatch(r"\s*\([\d\s,]*\)\s*", shape):
            raise popart_exception(f"Invalid string for shape: {shape!r}. Write it as '(2, 3)'.")
        return [int(size) for size in re.findall(r"\d+", shape)]
    return [operator.index(size) for size in shape]


class TensorInfo:
    """``TensorInfo("FLOAT", [2, 3])``, ``TensorInfo(np.float32, (2, 3))`` or ``TensorInfo(x)``."""

    def __init__(self, *args: Any) -> None:
        if len(args) == 1 and isinstance(args[0], np.ndarray):
            args = (args[0].dtype, args[0].shape)
        if len(args) != 2:
            raise TypeError(f"Can not create TensorInfo with args {args}")
        self._type = to_data_type(args[0])
        self._shape = _to_shape(args[1])
        self._meta_shape: list[int] = []

    def set(
        self,
        dataType: DataType,
        shape: Iterable[int] | None = None,
        metaShape: Iterable[int] | None = None,
    ) -> None:
        self._type = to_data_type(dataType)
        if shape is not None:
            self._shape = _to_shape(shape)
        if metaShape is not None:
            self._meta_shape = _to_shape(metaShape)

    def shape(self) -> list[int]:
        return list(self._shape)

    def metaShape(self) -> list[int]:
        return list(self._meta_shape)

    def rank(self) -> int:
        return len(self._shape)

    def nelms(self) -> int:
        return math.prod(self._shape)

    def nbytes(self) -> int:
        return self.nelms() * NUMPY_TYPES[self._type].itemsize

    def dim(self, i: int) -> int:
        if not 0 <= i < self.rank():
            raise popart_exception(f"Invalid input dimension {i}, tensor of rank {self.rank()}")
        return self._shape[i]

    def strides(self, shape: Iterable[int]) -> list[int]:
        """The strides, in bytes, of a contiguous array of this type and of ``shape``."""
        sizes, item = _to_shape(shape), NUMPY_TYPES[self._type].itemsize
        return [item * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]

    def dataType(self) -> DataType:
        return self._type

    def data_type(self) -> str:
        return self._type.name

    def data_type_lcase(self) -> str:
        return _LOWER_CASE_NAMES.get(self._type.name, self._type.name.lower())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorInfo):
            return NotImplemented
        return (self._type, self._shape) == (other._type, other._shape)

    def __repr__(self) -> str:
        return f"TensorInfo({self._type.name!r}, {self._shape})"


def getTensorInfo(array: np.ndarray) -> TensorInfo:
    return TensorInfo(np.asarray(array))
