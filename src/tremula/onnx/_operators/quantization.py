"""Linear quantisation. Integer products are exact."""

import torch
from onnx import TensorProto
from torch import Tensor

from tremula.kernels.quantized import byte_product
from tremula.onnx._lowering import Lowering
from tremula.onnx._node import Node, Value
from tremula.onnx._operators.casts import NARROW_RANGES, convert, typed
from tremula.onnx._operators.common import along, axis_of
from tremula.onnx._operators.convolution import convolution
from tremula.onnx._table import macro, row
from tremula.onnx._types import torch_dtype


def _spread(node: Node, parameter: Tensor, x: Tensor) -> Tensor:
    """A scale or zero point, per tensor, axis or block, shaped to broadcast against ``x``."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    axis = axis_of(node.get("axis", 1), x.dim())
    if node.get("block_size"):
        return parameter.index_select(axis, torch.arange(x.shape[axis]) // node["block_size"])
    return along(parameter, axis, x.dim())


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@macro("QuantizeLinear")
def quantize(
    lowering: Lowering, node: Node, x: Value, scale: Value, zero: Value | None = None
) -> Value:
    element = zero.element_type if zero else node.get("output_dtype") or TensorProto.UINT8
    dtype = torch_dtype(element)

    def compute(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
        precision = scale.dtype if scale.element_size() > 1 else torch.float32
        if node.get("precision"):
            precision = torch_dtype(node["precision"])
        scaled = (x.to(precision) / _spread(node, scale.to(precision), x)).float()
        offset = 0.0 if zero is None else _spread(node, zero.float(), x)
        if dtype.is_floating_point:
            return convert(node, scaled + offset, element)
        rounded = scaled.round() + offset
        if element in NARROW_RANGES:
            rounded = rounded.clamp(*NARROW_RANGES[element])
        return saturate(rounded, dtype)

    return typed(lowering.emit(compute, node, x, scale, zero), element)


@row("DequantizeLinear")
def dequantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = torch_dtype(node["output_dtype"]) if node.get("output_dtype") else scale.dtype
    centred = x.float() if zero is None else x.float() - _spread(node, zero.float(), x)
    return (centred * _spread(node, scale.float(), x)).to(dtype)


@row("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: Tensor) -> tuple[Tensor, ...]:
    x = x.detach()  # The scale's gradient means nothing without that of the integers.
    low, high = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = torch.where(high == low, 1.0, (high - low) / 255)
    zero = (-low / scale).clamp(0, 255).round()
    return saturate((x / scale).round() + zero, torch.uint8), scale, zero.to(torch.uint8)


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    return x.int() if zero is None else x.int() - _per_axis(zero.int(), axis, x.dim())


def _per_axis(parameter: Tensor, axis: int, rank: int) -> Tensor:
    if parameter.numel() == 1:
        return parameter.reshape(())
    return along(parameter, axis % rank, rank) if parameter.dim() == 1 else parameter


def _requantize(total: Tensor, factor: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    real = total.float() * (factor / scale.float().reshape(()))
    return saturate(real.round() + zero.float().reshape(()), zero.dtype)


def integer_product(
    a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None, constant: bool
) -> Tensor:
    """``constant`` says that ``b`` is a weight, and so the same for all micro-batches."""
    left = _centred(a, a_zero, -2)
    if not constant or b.dim() != 2 or a.element_size() > 1:  # Doubles hold the sums exactly.
        return (left.double() @ _centred(b, b_zero, -1).double()).int()
    total = byte_product(left, b)
    if b_zero is None:
        return total
    return total - left.sum(-1, keepdim=True, dtype=torch.int32) * b_zero.int().flatten()


@row("MatMulInteger")
def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return integer_product(a, a_zero, b, b_zero, node.is_constant(1))


@row("ConvInteger")
def conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    return convolution(node, _centred(x, x_zero, 1).double(), _centred(w, w_zero, 0).double()).int()


@row("QLinearMatMul")
def quantized_matmul(node: Node, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    total = integer_product(a, a_zero, b, b_zero, node.is_constant(3))
    factor = _per_axis(a_scale.float(), -2, a.dim()) * _per_axis(b_scale.float(), -1, b.dim())
    return _requantize(total, factor, scale, zero)


@row("QLinearConv")
def quantized_conv(node: Node, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    total = conv_integer(node, x, w, x_zero, w_zero)
    if bias and bias[0] is not None:
        total = total + along(bias[0], 1, x.dim())
    return _requantize(total, x_scale.reshape(()) * _per_axis(w_scale, 1, x.dim()), scale, zero)
