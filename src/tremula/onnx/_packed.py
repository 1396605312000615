"""Reads the tensors of files that the SDK wrote.

ONNX gives each element of a narrow type a whole entry of ``int32_data`` or ``uint64_data``. The
SDK copies the tensor's bytes into the field instead, and fills what is left of it with zeros.
"""

import copy
import math

import numpy as np
import onnx
from onnx import TensorProto, helper

from tremula.onnx._structure import all_nodes, tensors_of

_SDK_MARK = "__debug_info_id"
"""The SDK's Builder gives this attribute to its nodes."""
_ENTRIES = {"int32_data": "<i4", "uint64_data": "<u8"}
_LIMITS: dict[int, tuple[int, int]] = {
    TensorProto.BOOL: (0, 1),
    TensorProto.FLOAT16: (0, 2**16 - 1),
    TensorProto.INT8: (-(2**7), 2**7 - 1),
    TensorProto.INT16: (-(2**15), 2**15 - 1),
    TensorProto.UINT8: (0, 2**8 - 1),
    TensorProto.UINT16: (0, 2**16 - 1),
    TensorProto.UINT32: (0, 2**32 - 1),
}
"""The entries that ONNX's own encoding can have, by type."""


def unpacked(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, or if it has packed tensors, a copy with their bytes in ``raw_data``."""
    nodes = all_nodes(model.graph.node)
    by_sdk = any(item.name == _SDK_MARK for node in nodes for item in node.attribute)
    found = [_packed_bytes(tensor, by_sdk) for tensor in tensors_of(model)]
    if not any(found):
        return model
    model = copy.deepcopy(model)
    for tensor, data in zip(tensors_of(model), found, strict=True):
        if data:
            tensor.ClearField(helper.tensor_dtype_to_field(tensor.data_type))
            tensor.raw_data = data
    return model


def _packed_bytes(tensor: TensorProto, by_sdk: bool) -> bytes | None:
    if tensor.data_type not in _LIMITS:
        return None
    field, count = helper.tensor_dtype_to_field(tensor.data_type), math.prod(tensor.dims)
    half = tensor.data_type == TensorProto.FLOAT16
    if count < 2 or len(getattr(tensor, field)) != ((count + 1) // 2 if half else count):
        return None
    entries = np.array(getattr(tensor, field), _ENTRIES[field])
    size = count * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    data, rest = np.split(entries.view(np.uint8), [size])
    low, high = _LIMITS[tensor.data_type]
    if half or (not rest.any() and (by_sdk or entries.min() < low or entries.max() > high)):
        return data.tobytes()
    return None
