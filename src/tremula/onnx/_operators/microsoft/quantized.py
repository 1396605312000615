"""Quantised layers. The weights of products and lookups stay as small as the file has them."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.kernels.quantized import block_product, unpacked
from tremula.onnx._lowering import Lowering
from tremula.onnx._node import Node, Value
from tremula.onnx._operators import activations, pooling, recurrent
from tremula.onnx._operators.common import as_type, axis_of
from tremula.onnx._operators.indexing import gather
from tremula.onnx._operators.microsoft.attention import SELF_ATTENTION, attend_to_self
from tremula.onnx._operators.microsoft.layers import normalised_embedding
from tremula.onnx._operators.quantization import (
    dequantize,
    dynamic_quantize,
    integer_product,
    quantize,
    saturate,
)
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


def _product(
    x: tuple[Any, ...], weight: tuple[Any, ...], bias: Tensor | None, constant: bool
) -> Tensor:
    """Each factor is its integers, scale and zero point."""
    total = integer_product(x[0], x[2], weight[0], weight[2], constant)
    result = as_type(total.float() * (x[1].float() * weight[1].float()), weight[1].dtype)
    return result if bias is None else result + bias


def _from_blocks(numbers: Tensor, scales: Tensor, zeros: Any, axis: int, blocks: Tensor) -> Tensor:
    """``blocks`` says which scale and zero point each position along the axis has."""
    zeros = zeros.index_select(axis, blocks) if isinstance(zeros, Tensor) else zeros
    return (numbers.to(scales.dtype) - zeros) * scales.index_select(axis, blocks)


def _block_weight(
    node: Node, packed: Tensor, scales: Tensor, zeros: Any, blocks: Tensor | None
) -> Tensor:
    columns, depth, bits = node["N"], node["K"], node["bits"]
    numbers, scales = unpacked(packed.reshape(columns, -1), bits), scales.reshape(columns, -1)
    if zeros is None:
        zeros = 2 ** (bits - 1)
    else:
        zeros = zeros.reshape(columns, -1)
        zeros = unpacked(zeros, bits) if zeros.dtype == torch.uint8 else zeros
    blocks = torch.arange(depth) // node["block_size"] if blocks is None else blocks[:depth].long()
    return _from_blocks(numbers[:, :depth], scales, zeros, 1, blocks)


def _linear(node: Node, *operands: Tensor) -> Tensor:
    return F.linear(*operands)


def _shaped(x: Tensor, *shape: int) -> Tensor:
    """It usually has the shape already, and for one token even a view's cost shows."""
    return x if x.shape == shape else x.reshape(shape)


def _times_blocks(
    node: Node, x: Tensor, packed: Tensor, scales: Tensor, zeros: Any, bias: Tensor | None
) -> Tensor:
    columns, depth, bits, size = node["N"], node["K"], node["bits"], node["block_size"]
    blocks = -(-depth // size)
    packed = _shaped(packed, columns, blocks, size * bits // 8)
    scales = _shaped(as_type(scales, torch.float32), columns, blocks)
    zeros = None if zeros is None else _shaped(zeros, columns, -(-blocks * bits // 8))
    wide = as_type(x, torch.float32)
    padded = F.pad(wide, (0, -depth % size)) if depth % size else wide
    result = block_product(padded, packed, scales, zeros, bits, False)
    return as_type(result if bias is None else result + bias, x.dtype)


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
    usual = blocks is None and (zeros is None or zeros.dtype == torch.uint8)
    if usual and all(value.constant for value in (packed, scales, zeros) if value):
        return lowering.emit(_times_blocks, node, x, packed, scales, zeros, bias)
    weight = lowering.emit_once(_block_weight, node, packed, scales, zeros, blocks)
    return lowering.emit(_linear, node, x, weight, bias)


_BNB4_LEVELS = {
    0: [sign * x / 12 for sign in (1, -1) for x in (0, 0.0625, 8, 12, 4, 6, 2, 3)],
    1: [
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
}
"""FP4, and the quantiles of a normal distribution that QLoRA calls NF4."""


def _bnb4_weight(node: Node, packed: Tensor, scales: Tensor) -> Tensor:
    levels = torch.tensor(node.choice("quant_type", _BNB4_LEVELS), dtype=scales.dtype)
    count = node["N"] * node["K"]
    numbers = unpacked(packed.reshape(-1, 1), 4).flip(1).flatten()[:count]
    factors = scales.flatten().repeat_interleave(node["block_size"])[:count]
    return (levels[numbers.int()] * factors).reshape(node["N"], node["K"])


@microsoft_macro(
    "MatMulBnb4",
    attributes={
        **dict.fromkeys(("K", "N", "block_size", "quant_type")),
        "training_mode": 0,  # Only whether ONNX Runtime keeps a gradient's operands.
        "transB": Only(1),
    },
)
def matmul_bnb4(lowering: Lowering, node: Node, x: Value, packed: Value, scales: Value) -> Value:
    return lowering.emit(_linear, node, x, lowering.emit_once(_bnb4_weight, node, packed, scales))


def _block_table(node: Node, table: Tensor, scales: Tensor, zeros: Any) -> Tensor:
    axis = axis_of(node["quantize_axis"], table.dim())
    if node["packed"]:
        table = unpacked(table, node["bits"])
        zeros = 2 ** (node["bits"] - 1) if zeros is None else unpacked(zeros, node["bits"])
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
    if len(table.shape) == 2 and node["axis"] in (0, -2) and node["quantize_axis"] in (1, -1):
        flat = lowering.emit(lambda _, x: x.flatten(), node, indices)
        parts = (x and lowering.emit(gather, node, x, flat) for x in (table, scales, zeros))
        rows = lowering.emit(_block_table, node, *parts)
        return lowering.emit(lambda _, x, at: x.reshape(*at.shape, x.shape[1]), node, rows, indices)
    real = lowering.emit_once(_block_table, node, table, scales, zeros)
    return lowering.emit(gather, node, real, indices)


def _padded(inputs: tuple[Any, ...], count: int) -> list[Any]:
    if len(inputs) > count:
        raise ValueError(f"it cannot take {len(inputs)} inputs")
    return [*inputs, *[None] * (count - len(inputs))]


@microsoft_row("DynamicQuantizeMatMul")
def dynamic_matmul(node: Node, *inputs: Tensor) -> Tensor:
    x, weight, scale, zero, bias = _padded(inputs, 5)
    return _product(dynamic_quantize(node, x), (weight, scale, zero), bias, node.is_constant(1))


@microsoft_row("MatMulIntegerToFloat")
def integer_matmul(node: Node, *inputs: Tensor) -> Tensor:
    x, weight, x_scale, scale, x_zero, zero, bias = _padded(inputs, 7)
    return _product((x, x_scale, x_zero), (weight, scale, zero), bias, node.is_constant(1))


@microsoft_row("QAttention", attributes=SELF_ATTENTION)
def quantized_attention(node: Node, *inputs: Tensor) -> Any:
    x, weight, bias, x_scale, scale, mask, x_zero, zero, past = _padded(inputs, 9)
    projected = _product((x, x_scale, x_zero), (weight, scale, zero), bias, node.is_constant(1))
    return attend_to_self(node, projected, mask, past, None)


@microsoft_row("QEmbedLayerNormalization", attributes={"epsilon": 1e-12})
def quantized_embedding(node: Node, *inputs: Tensor) -> tuple[Tensor, ...]:
    words, segments, *weights, mask = _padded(inputs[:8], 8)
    scales, zeros = _padded(inputs[8:13], 5), _padded(inputs[13:], 5)
    indices = words, torch.arange(words.shape[1]), segments
    total: Any = sum(
        _real(F.embedding(node.guarded(at.long(), 0), table), scale, zero)
        for at, table, scale, zero in zip(indices, weights, scales, zeros, strict=False)
        if at is not None
    )
    scale, shift = map(_real, weights[3:], scales[3:], zeros[3:])
    return normalised_embedding(node, total, scale, shift, mask)


@microsoft_macro("QGemm", attributes={"alpha": 1.0, "transA": 0, "transB": 0})
def quantized_gemm(lowering: Lowering, node: Node, *inputs: Value) -> Value:
    def multiply(node: Node, *tensors: Any) -> Tensor:
        x, x_scale, x_zero, weight, scale, zero, bias, y_scale, y_zero = tensors
        left = x.t() if node["transA"] else x, x_scale, x_zero
        bias = None if bias is None else _real(bias, x_scale * scale)
        result = _product(left, (weight, scale, zero), bias, node.is_constant(3)) * node["alpha"]
        return result if y_scale is None else _quantized(result, y_scale, y_zero, x.dtype)

    values = _padded(inputs, 9)
    if node["transB"]:
        values[3] = lowering.emit_once(_transposed, node, values[3])
    return lowering.emit(multiply, node, *values)


def _transposed(node: Node, weight: Tensor) -> Tensor:
    return weight.t().contiguous()


def _recurrent_weight(node: Node, weight: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return _real(weight.mT, *(x.reshape(len(weight), -1, 1) for x in (scale, zero))).contiguous()


@microsoft_macro(
    "DynamicQuantizeLSTM",
    attributes={
        **dict.fromkeys(("activations", "activation_alpha", "activation_beta", "clip")),
        **{"direction": "forward", "hidden_size": None, "input_forget": 0},
    },
)
def dynamic_lstm(lowering: Lowering, node: Node, *inputs: Value) -> tuple[Value, ...]:
    def run(node: Node, *tensors: Tensor) -> list[Tensor]:
        return recurrent.lstm(node, *tensors, rounded=lambda x: _real(*dynamic_quantize(node, x)))

    values = _padded(inputs, 12)
    values[1] = lowering.emit_once(_recurrent_weight, node, values[1], *values[8:10])
    values[2] = lowering.emit_once(_recurrent_weight, node, values[2], *values[10:12])
    return lowering.emit_all(run, node, *values[:8])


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
