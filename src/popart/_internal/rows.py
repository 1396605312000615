"""ONNX's and PopART's operators, as plain functions of tensors."""

from typing import Any

import onnx

from popart._dialect import GRAPHCORE, OPERATORS
from popart._internal.ir.base import Function
from tremula.onnx import STANDARD, Node, Value


class _Immediate:
    """What a row that emits one step needs of a Lowering."""

    def emit(self, function: Function, node: Node, *values: Value) -> Any:
        return function(node, *(value.tensor for value in values))

    def static(self, node: Node, value: Value, what: str) -> None:
        raise ValueError(f"the {what} must not depend on data")


def borrowed(name: str, version: int, **attributes: Any) -> Function:
    """Attributes that are None are left out."""
    row = STANDARD.find("", name, version) or OPERATORS.find(GRAPHCORE, name, version)
    assert row is not None
    given = {key: value for key, value in attributes.items() if value is not None}
    node = Node(onnx.NodeProto(op_type=name, output=["y"]), version, given, {}, training=False)
    if row.macro:
        return lambda *tensors: row.function(_Immediate(), node, *map(Value, tensors))
    return lambda *tensors: row.function(node, *tensors)
