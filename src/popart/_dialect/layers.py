"""Normalisation, dropout and serial matrix products, as PopART defines them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from popart._dialect import names
from popart._dialect.table import dialect_of, macro, override, refusal, spelled, standard
from tremula.onnx import Lowering, Node, Value
from tremula.onnx.internal import as_type, widened
from tremula.ops import serial_matmul
from tremula.ops.normalization import gather_groups, strided_group_norm


def _store(node: Node, variable: Tensor, value: Tensor) -> Tensor:
    node.writable(0).copy_(value.detach().reshape(variable.shape))
    return value


def store(lowering: Lowering, node: Node, variable: Value, value: Value) -> Value:
    """Writes to the initializer that ``variable`` is, or is a detached form of, if it is state."""
    while variable not in lowering.state:
        step = lowering.producer(variable)
        if step is None or step.node.op_type not in ("Detach", "Identity") or not step.inputs[0]:
            return value
        variable = step.inputs[0]
    return lowering.emit(_store, node, variable, value, folds=False)


@macro("CopyVarUpdate")
def copy_variable(lowering: Lowering, node: Node, variable: Value, value: Value) -> Value:
    if variable.shape != value.shape:
        raise ValueError("the variable and its new value must have the same shape")
    if variable not in lowering.state and not dialect_of(lowering).building:
        raise refusal(
            node,
            f"CopyVarUpdate cannot change '{node.proto.input[0]}', which is a constant. Set "
            "SessionOptions.constantWeights to False.",
        )
    return store(lowering, node, variable, value)


def _check_batch_norm(node: Node, x: Value, parameters: tuple[Value, ...]) -> None:
    if len(x.shape) < 2:
        raise refusal(node, f"batch norm requires X to have a rank >= 2. x has rank {len(x.shape)}")
    spatial = node.get("spatial", 1)
    expected = x.shape[1:2] if spatial else x.shape[1:]
    for name, value in zip(("scale", "B", "mean", "var"), parameters, strict=True):
        if value.shape != expected:
            part = "dimension 1" if spatial else "all but the first dimension"
            raise refusal(
                node,
                f"expected shape of batch norm input tensor {name} ({spelled(value.shape)}) to be "
                f"{spelled(expected)} to match {part} of X ({spelled(x.shape)})",
            )


@macro("BatchNormalization")
@override("BatchNormalization")
def batch_norm(lowering: Lowering, node: Node, x: Value, *parameters: Value) -> tuple[Value, ...]:
    _check_batch_norm(node, x, parameters)
    node = replace(node, attributes={"epsilon": 1e-5, "momentum": 0.9, **node.attributes})
    result, *statistics = standard(lowering, node, (x, *parameters))
    if statistics and node.get("unbiased_variance", node.proto.domain == names.GRAPHCORE):
        count = x.tensor.numel() // max(parameters[0].tensor.numel(), 1)
        extra = 1 / max(count - 1, 1)

        def corrected(node: Node, running: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
            return running + batch * (extra * (1 - node["momentum"])), batch * (1 + extra)

        statistics[1::2] = lowering.emit_all(corrected, node, *statistics[1::2])
    if lowering.training:
        for variable, running in zip(parameters[2:], statistics, strict=False):
            store(lowering, node, variable, running)
    return result, *statistics


@macro("GroupNormalization")
def group_norm(lowering: Lowering, node: Node, *inputs: Value) -> tuple[Value, ...]:
    groups, epsilon = node["num_groups"], node.get("epsilon", 1e-5)
    strided = dialect_of(lowering).options.strided_channel_grouping
    if len(inputs[0].shape) < 2 or groups < 1 or inputs[0].shape[1] % groups:
        raise ValueError(f"the channels cannot be split into {groups} groups")

    def normalise(node: Node, x: Tensor, *affine: Tensor) -> Tensor:
        scale, bias = (as_type(item, x.dtype) for item in affine)
        function: Any = strided_group_norm if strided else torch.group_norm
        return function(x, groups, scale, bias, epsilon)

    def statistics(node: Node, x: Tensor) -> tuple[Tensor, Tensor]:
        grouped = gather_groups(x.detach(), 1, groups) if strided else x.detach()
        rows = widened(grouped).reshape(len(x) * groups, -1)
        variance, mean = torch.var_mean(rows, 1, correction=0)
        return as_type(mean, x.dtype), as_type((variance + epsilon).rsqrt(), x.dtype)

    return lowering.emit(normalise, node, *inputs), *lowering.emit_all(statistics, node, inputs[0])


def _ratio(node: Node) -> float:
    ratio = node.get("ratio", 0.5)
    if not 0 <= ratio < 1:
        raise refusal(
            node,
            f"{node.op_type} ratio value {ratio:g} is not valid. Please use a value in the "
            "interval [0,1)",
        )
    return ratio


@override("Dropout")
def dropout(lowering: Lowering, node: Node, *inputs: Value | None) -> tuple[Value, ...]:
    if node.version < 12:
        _ratio(node)
    if node.version < 10 and not dialect_of(lowering).building:
        node = replace(node, version=10)  # The mask is boolean in every opset.
    return standard(lowering, node, inputs)


@macro("ShapedDropout")
def shaped_dropout(lowering: Lowering, node: Node, x: Value) -> Value:
    ratio, shape = _ratio(node), tuple(node["shape"])
    try:
        fits = np.broadcast_shapes(shape, x.shape) == x.shape
    except ValueError:
        fits = False
    if not fits:
        raise refusal(
            node,
            "ShapedDropout: incompatible input tensor and dropout shape. The shape "
            f"{spelled(shape)} is not broadcastable to the input's, {spelled(x.shape)}.",
        )
    if not lowering.training or not ratio:
        return lowering.emit(lambda _, data: data, node, x)

    def drop(node: Node, data: Tensor) -> Tensor:
        return data * (torch.rand(shape) >= ratio) * (1 / (1 - ratio))

    return lowering.emit(drop, node, x, folds=False)


@override("MatMul")
def matmul(lowering: Lowering, node: Node, left: Value, right: Value) -> Any:
    mode = node.get(names.SERIAL_MODE, "none")
    if mode == "none":
        return standard(lowering, node, (left, right))
    axis = node.choice(names.SERIAL_MODE, names.SERIAL_AXES)
    parts = node.get(names.SERIAL_FACTOR, 0)
    sizes = {"rows": left.shape[-2:-1], "inner": left.shape[-1:], "columns": right.shape[1:][-1:]}
    if parts > 1 and (size := math.prod(sizes[axis])) % parts:
        raise refusal(
            node,
            f"Invalid serialisation factor {parts} for {mode.replace('_', ' ')} dim {size}. {mode} "
            "dim should be a multiple of the serialisation factor",
        )

    def serially(node: Node, a: Tensor, b: Tensor) -> Tensor:
        if axis == "inner" and node.get(names.SERIAL_PRECISION):
            return as_type(serial_matmul(widened(a), widened(b), axis, parts), a.dtype)
        return serial_matmul(a, b, axis, parts)

    return lowering.emit(serially, node, left, right)
