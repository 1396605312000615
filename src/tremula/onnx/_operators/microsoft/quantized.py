"""Quantised layers. Their weights become floating-point once, and the arithmetic is in floats."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.onnx._lowering import Lowering
from tremula.onnx._node import Node, Value
from tremula.onnx._operators import activations, pooling
from tremula.onnx._operators.common import axis_of
from tremula.onnx._operators.indexing import gather
from tremula.onnx._operators.microsoft.attention import SELF_ATTENTION, attend_to_self
from tremula.onnx._operators.quantization import dequantize, dynamic_quantize, quantize, saturate
from tremula.onnx._operators.windows import WINDOW
from tremula.onnx._table import Only, microsoft_macro, microsoft_row

microsoft_macro("QuantizeLinear", attributes={"axis": 1})(quantize)
microsoft_row("DequantizeLinear", attributes={"axis": 1})(dequantize)


def _real(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    """The scale and zero point are for the whole tensor, or for each entry of its last axis."""
    return (x.to(scale.dtype) if zero is None else x.to(scale.dtype) - zero) * scale


def _quantized(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: torch.dtype) -> Tensor:
    rounded = (x / scale).round()
    return saturate(rounded, dtype) if zero is None else saturate(rounded + zero, zero.dtype)


def _weight(node: Node, weight: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return _real(weight.t() if node.get("transB") else weight, scale, zero)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dim() == 2:
        return F.linear(x, weight.t(), bias)
    return x @ weight if bias is None else x @ weight + bias


def _unpacked(x: Tensor, bits: int) -> Tensor:
    """The numbers in the bytes of the last axis, lowest bits first."""
    if bits not in (2, 4, 8):
        raise ValueError(f"bits must be 2, 4 or 8, not {bits}")
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    return ((x[..., None] >> shifts) & (2**bits - 1)).flatten(-2)


def _from_blocks(numbers: Tensor, scales: Tensor, zeros: Any, axis: int, blocks: Tensor) -> Tensor:
    """``blocks`` says which scale and zero point each position along the axis has."""
    zeros = zeros.index_select(axis, blocks) if isinstance(zeros, Tensor) else zeros
    return (numbers.to(scales.dtype) - zeros) * scales.index_select(axis, blocks)


def _block_weight(
    node: Node, packed: Tensor, scales: Tensor, zeros: Any, blocks: Tensor | None
) -> Tensor:
    columns, depth, bits = node["N"], node["K"], node["bits"]
    numbers, scales = _unpacked(packed.reshape(columns, -1), bits), scales.reshape(columns, -1)
    if zeros is None:
        zeros = 2 ** (bits - 1)
    else:
        zeros = zeros.reshape(columns, -1)
        zeros = _unpacked(zeros, bits) if zeros.dtype == torch.uint8 else zeros
    blocks = torch.arange(depth) // node["block_size"] if blocks is None else blocks[:depth].long()
    return _from_blocks(numbers[:, :depth], scales, zeros, 1, blocks)


@microsoft_macro(
    "MatMulNBits",
    attributes={
        **dict.fromkeys(("K", "N", "block_size")),
        "accuracy_level": 0,  # The least accuracy that will do.
        "bits": 4,
        "weight_prepacked": Only(0),
    },
)
def matmul_n_bits(
    lowering: Lowering,
    node: Node,
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    blocks: Value | None = None,
    bias: Value | None = None,
) -> Value:
    weight = lowering.emit_once(_block_weight, node, packed, scales, zeros, blocks)
    return lowering.emit(lambda _, *operands: F.linear(*operands), node, x, weight, bias)


def _block_table(node: Node, table: Tensor, scales: Tensor, zeros: Any) -> Tensor:
    axis = axis_of(node["quantize_axis"], table.dim())
    if node["packed"]:
        table = _unpacked(table, node["bits"])
        zeros = 2 ** (node["bits"] - 1) if zeros is None else _unpacked(zeros, node["bits"])
    blocks = torch.arange(table.shape[axis]) // node["block_size"]
    return _from_blocks(table, scales, 0 if zeros is None else zeros, axis, blocks)


@microsoft_macro(
    "GatherBlockQuantized",
    attributes={"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
)
def gather_blocks(
    lowering: Lowering,
    node: Node,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
) -> Value:
    settings = {"axis": node["gather_axis"], "packed": not table.narrow}
    node = replace(node, attributes={**node.attributes, **settings})
    real = lowering.emit_once(_block_table, node, table, scales, zeros)
    return lowering.emit(gather, node, real, indices)


def _padded(inputs: tuple[Value, ...], count: int) -> list[Any]:
    if len(inputs) > count:
        raise ValueError(f"it cannot take {len(inputs)} inputs")
    return [*inputs, *[None] * (count - len(inputs))]


@microsoft_macro("DynamicQuantizeMatMul")
def dynamic_matmul(lowering: Lowering, node: Node, *inputs: Value) -> Value:
    def multiply(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _product(_real(*dynamic_quantize(node, x)), weight, bias)

    x, weight, scale, zero, bias = _padded(inputs, 5)
    return lowering.emit(
        multiply, node, x, lowering.emit_once(_weight, node, weight, scale, zero), bias
    )


@microsoft_macro("MatMulIntegerToFloat")
def integer_matmul(lowering: Lowering, node: Node, *inputs: Value) -> Value:
    def multiply(node: Node, weight: Tensor, bias: Tensor | None, *left: Tensor) -> Tensor:
        return _product(_real(*left), weight, bias)

    x, weight, x_scale, scale, x_zero, zero, bias = _padded(inputs, 7)
    weight = lowering.emit_once(_weight, node, weight, scale, zero)
    return lowering.emit(multiply, node, weight, bias, x, x_scale, x_zero)


@microsoft_macro("QAttention", attributes=SELF_ATTENTION)
def quantized_attention(lowering: Lowering, node: Node, *inputs: Value) -> tuple[Value, ...]:
    def attend(node: Node, weight: Tensor, bias: Tensor, mask: Any, past: Any, *x: Tensor) -> Any:
        return attend_to_self(node, _product(_real(*x), weight, bias), mask, past, None)

    x, weight, bias, x_scale, scale, mask, x_zero, zero, past = _padded(inputs, 9)
    weight = lowering.emit_once(_weight, node, weight, scale, zero)
    return lowering.emit_all(attend, node, weight, bias, mask, past, x, x_scale, x_zero)


@microsoft_macro("QGemm", attributes={"alpha": 1.0, "transA": 0, "transB": 0})
def quantized_gemm(lowering: Lowering, node: Node, *inputs: Value) -> Value:
    def multiply(node: Node, *tensors: Any) -> Tensor:
        x, x_scale, x_zero, weight, scale, _, bias, y_scale, y_zero = tensors
        real = _real(x.t() if node["transA"] else x, x_scale, x_zero)
        bias = None if bias is None else _real(bias, x_scale * scale)
        result = (real @ weight if bias is None else real @ weight + bias) * node["alpha"]
        return result if y_scale is None else _quantized(result, y_scale, y_zero, x.dtype)

    values = _padded(inputs, 9)
    values[3] = lowering.emit_once(_weight, node, *values[3:6])
    return lowering.emit(multiply, node, *values)


@microsoft_row("QLinearAdd", "QLinearMul")
def quantized_binary(node: Node, *inputs: Any) -> Tensor:
    function = torch.add if node.op_type == "QLinearAdd" else torch.mul
    scale, zero = inputs[6], inputs[7] if len(inputs) > 7 else None
    result = function(_real(*inputs[:3]), _real(*inputs[3:6]))
    return _quantized(result, scale, zero, inputs[0].dtype)


@microsoft_row("QLinearConcat", attributes={"axis": None})
def quantized_concat(node: Node, scale: Tensor, zero: Tensor, *inputs: Tensor) -> Tensor:
    parts = [_real(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return _quantized(torch.cat(parts, node["axis"]), scale, zero, zero.dtype)


_UNARY: dict[str, tuple[Any, dict[str, Any]]] = {
    "QLinearAveragePool": (
        pooling.average_pool,
        {**WINDOW, "ceil_mode": 0, "channels_last": 0, "count_include_pad": 0},
    ),
    "QLinearGlobalAveragePool": (
        lambda node, x: x.mean(list(range(2, x.dim())), keepdim=True),
        {"channels_last": 0},
    ),
    "QLinearLeakyRelu": (lambda node, x: F.leaky_relu(x, node["alpha"]), {"alpha": 0.01}),
    "QLinearSigmoid": (lambda node, x: x.sigmoid(), {}),
    "QLinearSoftmax": (
        lambda node, x: activations.along_axis(torch.softmax, x, node["axis"], node["opset"]),
        {"axis": -1, "opset": None},
    ),
}


def quantized_unary(
    node: Node, x: Tensor, x_scale: Tensor, x_zero: Any, scale: Tensor, zero: Any = None
) -> Tensor:
    function, real = _UNARY[node.op_type][0], _real(x, x_scale, x_zero)
    if node.get("channels_last"):
        result = function(node, real.movedim(-1, 1)).movedim(1, -1)
    else:
        result = function(node, real)
    return _quantized(result, scale, zero, x.dtype)


for _name, (_, _attributes) in _UNARY.items():
    microsoft_row(_name, attributes=_attributes)(quantized_unary)
