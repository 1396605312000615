"""Element types."""

from __future__ import annotations

import builtins
import contextlib
from typing import Any

import numpy as np
import torch

from popart._enums import DataType
from popart._internal.types import FLOAT8, HOST_TYPES


class dtype:
    """There is one instance for each type, such as ``popxl.float32``."""

    _name: str
    _pb_dtype: DataType

    def __init__(self) -> None:
        raise TypeError("Cannot create popxl.dtype instances. Use popxl.float32 and the like.")

    name = property(lambda self: self._name)
    is_complex = property(lambda self: self._name.startswith("complex"))
    is_int = property(lambda self: "int" in self._name)
    is_floating_point = property(lambda self: self._name.startswith("float"))
    is_signed = property(lambda self: not self._name.startswith(("bool", "uint")))

    @classmethod
    def from_name(cls, name: str) -> dtype:
        if not isinstance(name, str) or name not in _BY_NAME:
            raise ValueError(f"There is not a `popxl.dtype` that has a name: {name}.")
        return _BY_NAME[name]

    @classmethod
    def as_dtype(cls, type_value: Any) -> dtype:
        """From a name, a type of Python, NumPy or PyTorch, or an array or tensor of one."""
        if isinstance(type_value, dtype):
            return type_value
        for candidate in (type_value, getattr(type_value, "dtype", None)):
            for table in (_BY_NAME, _BY_OTHER, _PT_TO_POPXL):
                with contextlib.suppress(KeyError, TypeError):
                    if not isinstance(candidate, builtins.int) or isinstance(candidate, DataType):
                        return table[candidate]
            with contextlib.suppress(KeyError, TypeError, ValueError):
                if candidate is not None:
                    return _NP_TO_POPXL[np.dtype(candidate)]
        raise ValueError(
            f"There is not a `popxl.dtype` that is compatible with value: {type_value}, "
            f"type: {type(type_value)}."
        )

    def as_numpy(self) -> np.dtype:
        return HOST_TYPES[self._pb_dtype]

    def as_torch(self) -> torch.dtype:
        if self not in _PT_TO_POPXL.values():
            raise TypeError(f"`popxl.{self._name}` does not have a corresponding PyTorch dtype.")
        return getattr(torch, self._name)

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self._name}"

    def __reduce__(self) -> str:
        return self._name  # Copies and pickles are this very instance.


_BY_NAME: dict[Any, dtype] = {}


def _define(name: str, kind: DataType | None = None) -> dtype:
    own = _BY_NAME[name] = object.__new__(dtype)
    own._name, own._pb_dtype = name, DataType[name.upper()] if kind is None else kind
    return own


bool = _define("bool")
int8, int16, int32, int64 = (_define(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (_define(f"uint{bits}") for bits in (8, 16, 32, 64))
float8_143, float8_152 = _define("float8_143"), _define("float8_152")
float16 = half = _define("float16")
float32 = float = _define("float32", DataType.FLOAT)
float64 = double = _define("float64", DataType.DOUBLE)
complex64, complex128 = _define("complex64"), _define("complex128")

np_dtype_float8_143, np_dtype_float8_152 = float8_143.as_numpy(), float8_152.as_numpy()

_BY_OTHER: dict[Any, dtype] = {own._pb_dtype: own for own in _BY_NAME.values()}
_BY_OTHER |= {builtins.bool: bool, builtins.float: float32}
_NP_TO_POPXL = {own.as_numpy(): own for own in _BY_NAME.values()}
_PT_TO_POPXL: dict[Any, dtype] = {
    getattr(torch, name): own
    for name, own in _BY_NAME.items()
    if own._pb_dtype not in FLOAT8 and own not in (uint16, uint32, uint64)
}
