"""Conversions between element types."""

import torch
from onnx import TensorProto
from torch import Tensor

from tremula.onnx._lowering import Lowering
from tremula.onnx._node import Node, Value
from tremula.onnx._operators.common import as_type
from tremula.onnx._table import macro, row
from tremula.onnx._types import NARROW, torch_dtype

NARROW_RANGES: dict[int, tuple[int, int]] = {
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT2: (-2, 1),
    TensorProto.UINT2: (0, 3),
}


def _to_float4(x: Tensor) -> Tensor:
    size = x.abs().clamp(max=6)
    spacing = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return torch.where(x.isnan(), -0.0, ((size / spacing).round() * spacing).copysign(x))


def _to_exponent(node: Node, x: Tensor) -> Tensor:
    """Float8 E8M0 is a bare biased exponent, with 255 for NaN."""
    bits = x.abs().contiguous().view(torch.int32)
    carry = node.choice("round_mode", {"up": 2**23 - 1, "nearest": 2**22, "down": 0}, "up")
    exponent = ((bits.long() + carry) >> 23).clamp(max=254 if node.get("saturate", 1) else 255)
    return torch.where(x.isnan(), 255, exponent).to(torch.uint8).view(torch.float8_e8m0fnu)


def _to_float8(node: Node, x: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    if node.get("saturate", 1):
        return x.clamp(-largest, largest).to(dtype)
    if dtype == torch.float8_e4m3fn:  # PyTorch saturates this type, from half a step above.
        x = torch.where(x.abs() > largest + 16, torch.nan, x)
    return x.to(dtype)


def convert(node: Node, x: Tensor, element: int) -> Tensor:
    dtype = torch_dtype(element)
    if x.dtype == dtype and element not in NARROW:
        return x
    if x.is_floating_point() and x.element_size() == 1:
        x = x.float()
    if element in NARROW_RANGES:
        low, high = NARROW_RANGES[element]
        if x.is_floating_point():  # Out of range is undefined; ONNX's reference gives zero.
            x = torch.where((x > low - 1) & (x < high + 1), x, 0)
        return (((x.long() - low) & (high - low)) + low).to(dtype)
    if element == TensorProto.FLOAT4E2M1:
        return _to_float4(x.float()).to(dtype)
    if element == TensorProto.FLOAT8E8M0:
        return _to_exponent(node, x.float())
    if dtype.is_floating_point and dtype.itemsize == 1:
        return _to_float8(node, x.float(), dtype)
    return as_type(x, dtype)


def typed(value: Value, element: int) -> Value:
    """Records a fresh value's ONNX type, which its tensor cannot show if it is narrow."""
    value.narrow = element if element in NARROW else None
    return value


@macro("Cast", "CastLike")
def cast(lowering: Lowering, node: Node, x: Value, like: Value | None = None) -> Value:
    element = node["to"] if like is None else like.element_type
    if element == x.element_type and not node.annotations:
        return x
    return typed(lowering.emit(lambda _, data: convert(node, data, element), node, x), element)


@row("BitCast")
def bit_cast(node: Node, x: Tensor) -> Tensor:
    dtype = torch_dtype(node["to"])
    if node["to"] in NARROW or any(value and value.narrow for value in node.operands):
        raise ValueError("types narrower than a byte cannot be reinterpreted")
    if dtype.itemsize != x.element_size():
        raise ValueError(f"{dtype} does not have the input's width")
    return x.view(dtype)
