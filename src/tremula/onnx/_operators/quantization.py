"""Linear quantisation. Integer products are exact, and no faster than floating-point ones."""

import torch
from onnx import TensorProto
from torch import Tensor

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


def _factor(node: Node, b: Tensor, zero: Tensor | None) -> Tensor:
    """Doubles hold the sums exactly, and have kernels on every device."""
    return _centred(b, zero, -1).double()


def _narrowest_factor(node: Node, b: Tensor, zero: Tensor | None) -> Tensor:
    """So does float32, for most weights."""
    factor = _factor(node, b, zero)
    exact = b.dim() > 1 and bool((255 * factor.abs().sum(-2) < 2**24).all())
    return factor.float() if exact else factor


def _times_factor(node: Node, a: Tensor, zero: Tensor | None, factor: Tensor) -> Tensor:
    return (_centred(a, zero, -2).to(factor.dtype) @ factor).int()


@macro("MatMulInteger")
def matmul_integer(lowering: Lowering, node: Node, a: Value, b: Value, *zeros: Value) -> Value:
    a_zero, b_zero = (*zeros, None, None)[:2]
    constant = b.static and (b_zero is None or b_zero.static)
    factor = lowering.emit_once(_narrowest_factor if constant else _factor, node, b, b_zero)
    return lowering.emit(_times_factor, node, a, a_zero, factor)


@row("ConvInteger")
def conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    return convolution(node, _centred(x, x_zero, 1).double(), _centred(w, w_zero, 0).double()).int()


@row("QLinearMatMul")
def quantized_matmul(node: Node, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    total = _times_factor(node, a, a_zero, _factor(node, b, b_zero))
    factor = _per_axis(a_scale.float(), -2, a.dim()) * _per_axis(b_scale.float(), -1, b.dim())
    return _requantize(total, factor, scale, zero)


@row("QLinearConv")
def quantized_conv(node: Node, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    total = conv_integer(node, x, w, x_zero, w_zero)
    if bias and bias[0] is not None:
        total = total + along(bias[0], 1, x.dim())
    return _requantize(total, x_scale.reshape(()) * _per_axis(w_scale, 1, x.dim()), scale, zero)
