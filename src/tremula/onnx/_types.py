"""ONNX's element types and tensors in PyTorch's terms."""

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from tremula.onnx._errors import ModelError
from tremula.onnx._limits import check_size

_NATIVE: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.BOOL: torch.bool,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
    TensorProto.FLOAT8E4M3FN: torch.float8_e4m3fn,
    TensorProto.FLOAT8E4M3FNUZ: torch.float8_e4m3fnuz,
    TensorProto.FLOAT8E5M2: torch.float8_e5m2,
    TensorProto.FLOAT8E5M2FNUZ: torch.float8_e5m2fnuz,
    TensorProto.FLOAT8E8M0: torch.float8_e8m0fnu,
}
_ELEMENT_TYPES = {dtype: element for element, dtype in _NATIVE.items()}

NARROW: dict[int, torch.dtype] = {
    TensorProto.INT4: torch.int8,
    TensorProto.INT2: torch.int8,
    TensorProto.UINT4: torch.uint8,
    TensorProto.UINT2: torch.uint8,
    TensorProto.FLOAT4E2M1: torch.float8_e4m3fn,
}
"""Types below a byte, which PyTorch cannot compute with, and the type that holds each exactly."""


def type_name(element: int) -> str:
    known = element in TensorProto.DataType.values()
    return TensorProto.DataType.Name(element) if known else f"number {element}"


def torch_dtype(element: int) -> torch.dtype:
    """The type that holds values of a ``TensorProto.DataType``."""
    dtype = _NATIVE.get(element) or NARROW.get(element)
    if dtype is None:
        raise ModelError(f"Tensors of type {type_name(element)} are not supported.")
    return dtype


def element_type(dtype: torch.dtype) -> int:
    if dtype not in _ELEMENT_TYPES:
        raise ModelError(f"ONNX has no real-valued tensor type for {dtype}.")
    return _ELEMENT_TYPES[dtype]


def from_numpy(array: np.ndarray) -> Tensor:
    """A copy of an array, which may have one of ONNX's ``ml_dtypes`` types."""
    dtype = torch_dtype(helper.np_dtype_to_tensor_dtype(array.dtype))
    stored = helper.tensor_dtype_to_np_dtype(element_type(dtype))
    copy = np.array(array, dtype=stored, order="C")
    return torch.from_numpy(copy.view(f"i{copy.itemsize}")).view(dtype)


def is_shareable(array: np.ndarray) -> bool:
    """Whether PyTorch can use the array's memory."""
    flags = array.flags
    native = array.dtype.kind in "bif" and array.dtype.isbuiltin == 1
    return native and flags.c_contiguous and flags.writeable and flags.aligned


def borrowed(array: np.ndarray) -> Tensor:
    """As ``from_numpy``, but sharing the array's memory where PyTorch can."""
    return torch.from_numpy(array) if is_shareable(array) else from_numpy(array)


def to_numpy(tensor: Tensor, element: int | None = None) -> np.ndarray:
    """An array of the ONNX type ``element``, by default the tensor's own."""
    bits = getattr(torch, f"int{8 * tensor.element_size()}")
    stored = helper.tensor_dtype_to_np_dtype(element_type(tensor.dtype))
    array = tensor.detach().contiguous().view(bits).cpu().numpy().view(stored)
    if element is None:
        return array
    return array.astype(helper.tensor_dtype_to_np_dtype(element), copy=False)


def from_proto(proto: onnx.TensorProto | onnx.SparseTensorProto) -> Tensor:
    """A dense tensor. This never opens a file: only loading a model does."""
    named = proto.values if isinstance(proto, onnx.SparseTensorProto) else proto
    if named.data_location == TensorProto.EXTERNAL:
        raise ModelError(
            f"Tensor {named.name!r} is stored in another file. Load the model by its path, "
            "so that the file can be found."
        )
    try:
        check_size(proto.dims)
        if isinstance(proto, onnx.SparseTensorProto):
            return _densify(proto)
        torch_dtype(proto.data_type)
        return from_numpy(numpy_helper.to_array(proto))
    except (ModelError, ValueError, TypeError, IndexError, RuntimeError) as error:
        raise ModelError(f"Tensor {named.name!r} cannot be read: {error}") from error


def _densify(proto: onnx.SparseTensorProto) -> Tensor:
    values, indices = from_proto(proto.values), from_proto(proto.indices)
    dense = torch.zeros(tuple(proto.dims), dtype=values.dtype)
    if indices.dim() == 1:
        dense.view(-1)[indices] = values
    else:
        dense[indices.unbind(1)] = values
    return dense
