"""What ``train()`` and ``eval()`` mean for a graph that was exported in training mode."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from tremula.onnx._dialect import Dialect
from tremula.onnx._lowering import Lowering
from tremula.onnx._node import Node, Value
from tremula.onnx._operators.normalization import batch_norm, uses_batch_statistics
from tremula.onnx._operators.random import dropout
from tremula.onnx._table import STANDARD, Operators

_OPERATORS = Operators(STANDARD)
WITH_MODES = Dialect(_OPERATORS)


@_OPERATORS.macro("Dropout")
def dropout_in_training(lowering: Lowering, node: Node, x: Value, *settings: Value) -> Any:
    return dropout(lowering, node, x, *(settings if lowering.training else ()))


def _storing_statistics(node: Node, x: Tensor, *parameters: Tensor) -> Any:
    results = batch_norm(node, x, *parameters)
    node.writable(3).copy_(results[1])
    node.writable(4).copy_(results[2])
    return results


def _with_stored_statistics(node: Node, x: Tensor, *parameters: Tensor) -> Any:
    fixed = replace(node, version=14, attributes={**node.attributes, "training_mode": 0})
    return batch_norm(fixed, x, *parameters), *parameters[2:] * 2


@_OPERATORS.macro("BatchNormalization")
def batch_norm_in_modes(lowering: Lowering, node: Node, *inputs: Value) -> Any:
    if not uses_batch_statistics(node):
        return lowering.emit_all(batch_norm, node, *inputs)
    function = _storing_statistics if lowering.training else _with_stored_statistics
    return lowering.emit_all(function, node, *inputs)
